"""The status page, and the figures that it polls.

The page holds no data, so it needs no key. The figures need an API key, and reveal no more than /metrics does, but
for the misses of the key's own tenant. Only an admin gets every tenant's misses and usage, what an update
changed, and machines' names and error messages, which may hold paths and addresses.
"""

from collections import Counter
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import json

from spillover.cluster.api.access import ForbiddenError, UnauthenticatedError
from spillover.cluster.api.dashboard import page
from spillover.cluster.api.dashboard.traffic import Totals, Traffic
from spillover.cluster.api.http.gate import tenant_of
from spillover.cluster.api.service import Service
from spillover.cluster.fleet.roster import Member
from spillover.cluster.telemetry.context import MAX_TENANT_CHARACTERS
from spillover.cluster.telemetry.refusals import SHED_LOAD
from spillover.cluster.telemetry.usage import Usage
from spillover.errors import SpilloverError

Json = dict[str, Any]

_MAX_TENANTS = 10  # on the page; /usage has them all
_USAGE = "requests", "prompt_tokens", "cached_tokens", "completion_tokens"


class StatusApi:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._replicas = service.router.replicas
        self._traffic = Traffic(service)
        self._html, self._headers = page.assemble()
        self.routes = APIRouter(include_in_schema=False)  # The figures are private to the page, and change with it.
        self.routes.get("/")(self.page)
        self.routes.get("/status")(self.figures)

    async def page(self) -> Response:
        return Response(self._html, media_type="text/html", headers=self._headers)

    async def figures(self, request: Request) -> Response:
        """Uses each replica's last heartbeat, so that any number of open pages costs the replicas nothing."""
        is_admin = _is_admin(request)
        traffic = await self._traffic.totals(None if is_admin else tenant_of(request, ""))
        store = self._store(is_admin)
        figures = {
            "model": self._service.config.served_model_name,
            "state": self._state(store),
            "key": self._key_status(is_admin),
            "prompt_route": self._prompt_route(),
            "context_length": info.context_length if (info := self._replicas.roster.info) else None,
            "replicas": [self._describe(member, traffic, is_admin) for member in self._replicas.roster.members],
            "store": store,
            "update": self._update(is_admin),
            "recent": traffic.recent,
            "routers": {"counted": traffic.num_routers, "is_partial": traffic.is_partial},
            "shed_reasons": SHED_LOAD,
            "misses": traffic.misses,
            "usage": _largest_tenants(self._service.router.usage) if is_admin else None,
        }
        return Response(json.encode(figures), media_type="application/json", headers={"Cache-Control": "no-store"})

    def _state(self, store: Json | None) -> str:
        if self._service.router.is_closing:
            return "stopping"
        try:
            self._service.check_loaded()
        except SpilloverError:
            return "loading"
        if not (num_ready := len(self._replicas.candidates())):
            return "no replica"
        lacks_store = store is not None and (store["replicas_down"] or store["replicas_degraded"])
        return "degraded" if lacks_store or num_ready < self._replicas.roster.count else "serving"

    def _update(self, is_admin: bool) -> Json:
        roster = self._replicas.roster
        update = roster.update
        return {
            "state": update.state,
            "has_failed": update.reason is not None,
            "is_version": "version" in update.changed,
            "updated_replicas": roster.num_updated,
            "count": roster.count,
            **({"changed": update.changed, "reason": update.reason} if is_admin else {}),
        }

    def _key_status(self, is_admin: bool) -> str:
        """With API keys, the gate has already refused a wrong one. With only an admin key, it lets anyone in."""
        access = self._service.config.access
        if not access.tenants and access.admin_key is None:
            return "needless"
        return "known" if access.tenants or is_admin else "unknown"

    def _prompt_route(self) -> str | None:
        """Returns the route for the page's prompt box, or None if this server cannot answer text."""
        try:
            tokenizer = self._service.editions.check_loaded().preprocessor.require_tokenizer()
        except SpilloverError:
            return None
        if self._service.config.is_embedding:
            return None
        return "v1/chat/completions" if tokenizer.chat_template else "v1/completions"

    def _describe(self, member: Member, traffic: Totals, is_admin: bool) -> Json:
        link, state = self._replicas.links.get(member.id), self._replicas.state(member)
        is_silent = state == "ready" and link is not None and not link.takes_requests
        entry: Json = {
            "id": member.id,
            "state": "silent" if is_silent else state,
            "failures": member.num_failures,
            "failed_at": member.failed_at,
        }
        if is_admin:
            entry |= {"node": member.address and member.address.node, "error": member.error}
        if link is None or is_silent or (info := link.info) is None or (status := link.status) is None:
            return entry
        pools = ("device", status.cache.device, info.device_bytes), ("host", status.cache.host, info.host_bytes)
        return entry | {
            "device": f"{info.device}, {info.dtype}, TP {len(info.pids)}",
            "running": status.running,
            "waiting": status.waiting,
            "tokens_per_s": traffic.tokens_per_s[member.id],
            "pools": {
                tier: {
                    "size_bytes": size_bytes,
                    "total": pool.total * info.page_size,
                    "in_use": pool.in_use * info.page_size,
                    "cached": pool.cached * info.page_size,
                    "checkpoints": pool.checkpoints * info.page_size,
                }
                for tier, pool, size_bytes in pools
            },
        }

    def _store(self, is_admin: bool) -> Json | None:
        roster, history = self._replicas.roster, self._replicas.store_history
        # Until the first roster arrives, the store is the one that the server was started with.
        if (store := roster.store if roster.version >= 0 else self._service.config.replica.cache.store) is None:
            return None
        views = [
            (link.address.node if store.is_local else "", link.status.cache.store)
            for link in self._replicas.links.values()
            if link.status and link.status.cache.store
        ]
        sizes = {place: view.size_bytes for place, view in views if view.up}  # Each machine's folder counts once.
        error, error_at = history.last_error or (None, None)
        return {
            "backend": store.backend,
            "capacity_bytes": store.capacity_bytes,
            "size_bytes": sum(filter(None, sizes.values())) if sizes and None not in sizes.values() else None,
            "replicas": len(views),
            "replicas_down": sum(not view.up for _, view in views),
            "replicas_degraded": sum(view.degraded for _, view in views),
            **{name: history.totals[name] for name in ("put_bytes", "fetched_bytes", "errors", "damaged")},
            "last_error": error if is_admin else None,
            "last_error_at": error_at,
        }


def _largest_tenants(usage: Usage) -> Json | None:
    """Returns None until some tenant with a name has used the server. Other routers' counts are a few seconds old."""
    if not any(totals := usage.totals()):
        return None
    tokens = Counter({name: each["prompt_tokens"] + each["completion_tokens"] for name, each in totals.items()})
    rows = [
        {"name": name[:MAX_TENANT_CHARACTERS], **{field: totals[name][field] for field in _USAGE}}
        for name, _ in tokens.most_common(_MAX_TENANTS)
    ]
    return {"since": usage.since, "num_tenants": len(totals), "total_tokens": tokens.total(), "tenants": rows}


def _is_admin(request: Request) -> bool:
    try:
        request.scope["spillover.gate"].admit_admin(request.headers)
    except (ForbiddenError, UnauthenticatedError):
        return False
    return True
