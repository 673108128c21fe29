"""The operator's routes: inspecting the server, and managing its replicas, cache, store and adapters."""

import asyncio
import difflib
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Query, Response
from msgspec import UNSET, Struct, UnsetType, to_builtins
from msgspec.structs import asdict
from pydantic import Field
from pydantic_core import from_json

from spillover.cluster.api.access import own_tenant
from spillover.cluster.api.admin.guard import admin_routes, quoted
from spillover.cluster.api.http.replies import json_response
from spillover.cluster.api.service import Service
from spillover.cluster.fleet.roster import Cleared, Member
from spillover.cluster.inputs.body import Body
from spillover.cluster.transport.link import State
from spillover.errors import RequestError
from spillover.hicache.groups import CacheLayout
from spillover.hicache.status import PoolStatus, StoreStatus
from spillover.hicache.store.attach import public_settings, store_config
from spillover.workers.messages import Flush

Json = dict[str, Any]

_INSPECT_TIMEOUT_S = 5.0
_FLUSH_TIMEOUT_S = 120.0


class AttachRequest(Body):
    hicache_storage_backend: str
    hicache_storage_backend_extra_config_json: str | None = None
    hicache_storage_backend_extra_config: Json = Field(default={})
    hicache_storage_prefetch_policy: str | None = None
    hicache_write_policy: str | None = None

    def extra_config(self) -> Json:
        name = "hicache_storage_backend_extra_config_json"
        try:
            parsed = from_json(self.hicache_storage_backend_extra_config_json or "{}", allow_inf_nan=False)
        except ValueError as error:
            raise RequestError(f"{name} is not valid JSON: {error}") from None
        if not isinstance(parsed, dict):
            raise RequestError(f"{name} must hold a JSON object")
        if twice := parsed.keys() & self.hicache_storage_backend_extra_config.keys():
            raise RequestError(f"the setting {quoted(min(twice))} is given both in {name} and as an object")
        return parsed | self.hicache_storage_backend_extra_config


class ScaleRequest(Body):
    count: int


class LoadAdapterRequest(Body):
    unsupported: ClassVar = {"pinned": (False,)}

    lora_name: str
    lora_path: str = Field(description="A peft folder on every replica's machine, or a hub name.")
    load_inplace: bool = Field(default=False, description="Replace the adapter that has this name, if there is one.")
    pinned: bool = False


class UnloadAdapterRequest(Body):
    lora_name: str
    lora_int_id: int | None = Field(default=None, description="vLLM's clients may send it. The name decides.")


class Done(Struct):
    success: Literal[True] = True


class AdaptersChanged(Struct):
    """SGLang's reply. `loaded_adapters` has each adapter's path, by name."""

    loaded_adapters: dict[str, str]
    success: Literal[True] = True
    error_message: Literal[""] = ""


class StoreCleared(Cleared, frozen=True):
    """`erased_pages` counts a tenant's pages in the pools. `notes` say what could not be deleted."""

    success: Literal[True] = True


class Pools(Struct):
    device: PoolStatus
    host: PoolStatus


class Replica(Struct, kw_only=True):
    id: int
    state: State
    node: str | None
    pids: list[int] = []
    responsive: bool
    device: str | UnsetType = UNSET
    dtype: str | UnsetType = UNSET
    page_size: int | UnsetType = UNSET
    bytes_per_token: int | UnsetType = UNSET
    cache_layout: CacheLayout | UnsetType = UNSET
    context_length: int | UnsetType = UNSET
    root: str | UnsetType = UNSET
    requests: int
    running: int = 0
    waiting: int = 0
    pending_transfers: int = 0
    pages: Pools | None = None
    store: StoreStatus | None = None
    failures: int
    error: str | None


class Replicas(Struct):
    count: int
    replicas: list[Replica]


class ReplicasChanged(Replicas):
    success: Literal[True] = True


class _StoreOptions(Struct):
    hicache_storage_backend: str | None
    hicache_storage_backend_extra_config: Json
    hicache_storage_prefetch_policy: str
    hicache_write_policy: str


class ServerInfo(_StoreOptions):
    """It also has every option of the server except the keys, spelt with underscores."""

    served_model_name: str
    replicas: list[Replica]


class StoreAtReplica(StoreStatus, frozen=True, kw_only=True):
    id: int


class Store(_StoreOptions):
    replicas: list[StoreAtReplica]


class StoreChanged(Store):
    success: Literal[True] = True


class AdminApi:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._control = service.control
        self._replicas = service.router.replicas
        self.routes = admin_routes(service.control.say)
        self.routes.get("/server_info")(self.server_info)
        self.routes.get("/get_server_info", include_in_schema=False)(self.server_info)  # SGLang's older name
        self.routes.post("/flush_cache")(self.flush_cache)
        self.routes.get("/hicache/storage-backend")(self.inspect_store)
        self.routes.put("/hicache/storage-backend")(self.attach_store)
        self.routes.delete("/hicache/storage-backend")(self.detach_store)
        self.routes.post("/hicache/storage-backend/clear")(self.clear_store)
        self.routes.get("/replicas")(self.list_replicas)
        self.routes.put("/replicas")(self.scale)
        self.routes.post("/replicas/{replica_id}/drain")(self.drain)
        for prefix in "", "/v1":  # SGLang's paths, and vLLM's
            self.routes.post(f"{prefix}/load_lora_adapter")(self.load_adapter)
            self.routes.post(f"{prefix}/unload_lora_adapter")(self.unload_adapter)
        self.routes.post("/shutdown")(self.shut_down)

    async def server_info(self) -> Json:
        config, replicas = self._service.config, await self._describe_replicas()
        info = ServerInfo(**self._store_options(), served_model_name=config.served_model_name, replicas=replicas)
        return {**config.options, **to_builtins(info)}

    async def list_replicas(self) -> Response:
        return await self._replicas_response(Replicas)

    async def scale(self, body: ScaleRequest) -> Response:
        """Sets the number of replicas, and answers at once. New ones are `starting`, and surplus ones `draining`."""
        self._service.check_loaded()
        await self._control.scale(body.count)
        await self._replicas.catch_up()
        return await self._replicas_response(ReplicasChanged)

    async def drain(self, replica_id: int) -> Response:
        """Starts another replica, and answers at once. This one drains when the other is ready, or needs its room."""
        self._service.check_loaded()
        await self._control.drain(replica_id)
        await self._replicas.catch_up()
        return await self._replicas_response(ReplicasChanged)

    async def shut_down(self) -> Response:
        await self._control.shut_down()
        return json_response(Done())

    async def load_adapter(self, body: LoadAdapterRequest) -> Response:
        """Loads a LoRA adapter on every replica, or on none."""
        self._service.check_loaded()
        await self._control.load_adapter(body.lora_name, body.lora_path, body.load_inplace)
        return self._adapters_response()

    async def unload_adapter(self, body: UnloadAdapterRequest) -> Response:
        """Takes an adapter's name out of service. The requests that have begun finish with it."""
        self._service.check_loaded()
        await self._control.unload_adapter(body.lora_name)
        return self._adapters_response()

    async def flush_cache(self, tier: Literal["device"] | None = None) -> Response:
        self._service.check_loaded()
        await asyncio.gather(
            *(
                link.ask(lambda call_id: Flush(call_id, device_only=tier == "device"), _FLUSH_TIMEOUT_S)
                for link in self._replicas.ready()
            )
        )
        return json_response(Done())

    async def inspect_store(self) -> Response:
        return await self._store_response(Store)

    async def attach_store(self, body: AttachRequest) -> Response:
        self._service.check_loaded()
        present = self._store_options()
        for policy in "hicache_storage_prefetch_policy", "hicache_write_policy":
            if getattr(body, policy) not in (None, present[policy]):
                raise RequestError(f"{policy} is {present[policy]}, and only PUT /config can change it")
        settings, secret = body.extra_config(), self._service.config.replica.cache.store_secret
        store = await asyncio.to_thread(store_config, body.hicache_storage_backend, settings, secret)
        if store is None and settings:
            raise RequestError("the backend none takes no settings")
        await self._control.set_store(store)
        await self._replicas.catch_up()
        return await self._store_response(StoreChanged)

    async def detach_store(self) -> Response:
        self._service.check_loaded()
        await self._control.set_store(None)
        await self._replicas.catch_up()
        return await self._store_response(StoreChanged)

    async def clear_store(
        self,
        tenant: Annotated[str | None, Query(description="Erase only this tenant's pages, from every tier.")] = None,
        every_model: Annotated[bool, Query(alias="all", description="Every model's pages, not only ours.")] = False,
        force: Annotated[bool, Query(description="Erase the tenant even if no API key belongs to it.")] = False,
    ) -> Response:
        """Removes this model's pages from the store."""
        self._service.check_loaded()
        if tenant is not None and every_model:
            raise RequestError("a tenant is erased from this model only; all=true clears every tenant of every model")
        if tenant is None and force:
            raise RequestError("force goes only with tenant")
        if tenant is not None and not force:
            self._check_tenant(tenant)
        return json_response(StoreCleared(**asdict(await self._control.clear_store(tenant, every_model))))

    def _adapters_response(self) -> Response:
        adapters = self._replicas.roster.adapters
        return json_response(AdaptersChanged({name: adapter.path for name, adapter in adapters.items()}))

    def _check_tenant(self, tenant: str) -> None:
        """Refuses a tenant that has no API key. On a server without keys, requests may name any tenant."""
        access = self._service.config.access
        known = {*access.tenants.values(), *([own_tenant(access.admin_key)] if access.admin_key else [])}
        if access.tenants and tenant not in known:
            guess = "".join(f"; did you mean {quoted(each)}?" for each in difflib.get_close_matches(tenant, known, n=1))
            raise RequestError(
                f"nothing was erased, since no API key belongs to that tenant{guess or '.'} "
                "For a tenant whose keys have been removed, add force=true."
            )

    def _store_options(self) -> Json:
        store, cache = self._replicas.roster.store, self._service.config.replica.cache
        backend, settings = (store.backend, public_settings(store)) if store else (None, {})
        return asdict(_StoreOptions(backend, settings, cache.prefetch_policy, cache.write_policy))

    async def _store_response(self, kind: type[Store]) -> Response:
        await self._replicas.refresh(_INSPECT_TIMEOUT_S)
        replicas = [
            StoreAtReplica(id=link.id, **asdict(link.status.cache.store))
            for link in self._replicas.ready()
            if link.status and link.status.cache.store
        ]
        return json_response(kind(**self._store_options(), replicas=replicas))

    async def _replicas_response(self, kind: type[Replicas]) -> Response:
        return json_response(kind(self._replicas.roster.count, await self._describe_replicas()))

    async def _describe_replicas(self) -> list[Replica]:
        answered = await self._replicas.refresh(_INSPECT_TIMEOUT_S)
        return [self._describe(member, member.id in answered) for member in self._replicas.roster.members]

    def _describe(self, member: Member, answered: bool) -> Replica:
        link, load = self._replicas.links.get(member.id), self._service.router.routing.loads.get(member.id)
        replica = Replica(
            id=member.id,
            state=self._replicas.state(member),
            node=member.address.node if member.address else None,
            responsive=answered,
            requests=load.requests if load else 0,
            failures=member.num_failures,
            error=member.error,
        )
        if link and (info := link.info):
            replica.pids, replica.device, replica.dtype = info.pids, info.device, info.dtype
            replica.page_size, replica.bytes_per_token = info.page_size, info.bytes_per_token
            replica.context_length, replica.root = info.context_length, info.root.hex()
            replica.cache_layout = info.layout
        if link and (status := link.status):
            replica.running, replica.waiting = status.running, status.waiting
            replica.pending_transfers, replica.store = status.cache.pending_transfers, status.cache.store
            replica.pages = Pools(status.cache.device, status.cache.host)
        return replica
