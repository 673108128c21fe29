"""The operator's routes: inspecting the server, and managing its replicas, cache and store."""

import asyncio
import difflib
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import Query
from msgspec import to_builtins
from pydantic import Field
from pydantic_core import from_json

from spillover.cluster.api.access import own_tenant
from spillover.cluster.api.admin.guard import admin_routes, quoted
from spillover.cluster.api.service import Service
from spillover.cluster.fleet.roster import Member
from spillover.cluster.inputs.body import Body
from spillover.errors import RequestError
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
        self.routes.post("/shutdown")(self.shut_down)

    async def server_info(self) -> Json:
        config = self._service.config
        return {
            **config.options,
            "served_model_name": config.served_model_name,
            **self._store_options(),
            "replicas": await self._describe_replicas(),
        }

    async def list_replicas(self) -> Json:
        return {"count": self._replicas.roster.count, "replicas": await self._describe_replicas()}

    async def scale(self, body: ScaleRequest) -> Json:
        """Answers at once. New replicas are `starting`, and those that go are `draining`."""
        self._service.check_loaded()
        await self._control.scale(body.count)
        await self._replicas.catch_up()
        return {"success": True, **await self.list_replicas()}

    async def drain(self, replica_id: int) -> Json:
        """Answers once the replica takes no more requests."""
        self._service.check_loaded()
        link = self._replicas.links.get(replica_id)
        await self._control.drain(replica_id)
        with suppress(TimeoutError):
            async with asyncio.timeout(_INSPECT_TIMEOUT_S):
                while link and link.state == "ready":
                    await asyncio.sleep(0.01)
        return {"success": True, **await self.list_replicas()}

    async def shut_down(self) -> Json:
        await self._control.shut_down()
        return {"success": True}

    async def flush_cache(self, tier: Literal["device"] | None = None) -> Json:
        self._service.check_loaded()
        await asyncio.gather(
            *(
                link.call(lambda call_id: Flush(call_id, device_only=tier == "device"), _FLUSH_TIMEOUT_S)
                for link in self._replicas.ready()
            )
        )
        return {"success": True}

    async def inspect_store(self) -> Json:
        await self._replicas.refresh(_INSPECT_TIMEOUT_S)
        replicas = [
            {"id": link.id, **to_builtins(link.status.cache.store)}
            for link in self._replicas.ready()
            if link.status and link.status.cache.store
        ]
        return {**self._store_options(), "replicas": replicas}

    async def attach_store(self, body: AttachRequest) -> Json:
        self._service.check_loaded()
        present = self._store_options()
        for policy in "hicache_storage_prefetch_policy", "hicache_write_policy":
            if getattr(body, policy) not in (None, present[policy]):
                raise RequestError(f"{policy} is {present[policy]}, and cannot be changed without a restart")
        settings, secret = body.extra_config(), self._service.config.replica.cache.store_secret
        store = await asyncio.to_thread(store_config, body.hicache_storage_backend, settings, secret)
        if store is None and settings:
            raise RequestError("the backend none takes no settings")
        await self._control.set_store(store)
        await self._replicas.catch_up()
        return {"success": True, **await self.inspect_store()}

    async def detach_store(self) -> Json:
        self._service.check_loaded()
        await self._control.set_store(None)
        await self._replicas.catch_up()
        return {"success": True, **await self.inspect_store()}

    async def clear_store(
        self,
        tenant: Annotated[str | None, Query(description="Erase only this tenant's pages, from every tier.")] = None,
        every_model: Annotated[bool, Query(alias="all", description="Every model's pages, not only ours.")] = False,
        force: Annotated[bool, Query(description="Erase the tenant even if no API key belongs to it.")] = False,
    ) -> Json:
        """Removes this model's pages from the store."""
        self._service.check_loaded()
        if tenant is not None and every_model:
            raise RequestError("a tenant is erased from this model only; all=true clears every tenant of every model")
        if tenant is None and force:
            raise RequestError("force goes only with tenant")
        if tenant is not None and not force:
            self._check_tenant(tenant)
        return {"success": True, **to_builtins(await self._control.clear_store(tenant, every_model))}

    def _check_tenant(self, tenant: str) -> None:
        """With no API keys, requests name their own tenants, so any name may be one."""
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
        return {
            "hicache_storage_backend": store.backend if store else None,
            "hicache_storage_backend_extra_config": public_settings(store) if store else {},
            "hicache_storage_prefetch_policy": cache.prefetch_policy,
            "hicache_write_policy": cache.write_policy,
        }

    async def _describe_replicas(self) -> list[Json]:
        answered = await self._replicas.refresh(_INSPECT_TIMEOUT_S)
        return [self._describe(member, member.id in answered) for member in self._replicas.roster.members]

    def _describe(self, member: Member, answered: bool) -> Json:
        link, load = self._replicas.links.get(member.id), self._service.router.routing.loads.get(member.id)
        entry: Json = {
            "id": member.id,
            "state": self._replicas.state(member),
            "node": member.address.node if member.address else None,
            "pids": [],
            "responsive": answered,
        }
        if link and (info := link.info):
            entry |= {
                "pids": info.pids,
                "device": info.device,
                "dtype": info.dtype,
                "page_size": info.page_size,
                "bytes_per_token": info.bytes_per_token,
                "context_length": info.context_length,
                "root": info.root.hex(),
            }
        status = link.status if link else None
        return entry | {
            "requests": load.requests if load else 0,
            "running": status.running if status else 0,
            "waiting": status.waiting if status else 0,
            "pending_transfers": status.cache.pending_transfers if status else 0,
            "pages": to_builtins({"device": status.cache.device, "host": status.cache.host}) if status else None,
            "store": to_builtins(status.cache.store) if status else None,
            "failures": member.num_failures,
            "error": member.error,
        }
