"""The status page, and the figures that it polls.

The page holds no data, so it is open. The figures need an API key, and are of the kind that /metrics shows. Only for
an admin do they add machines' names and errors, which may name paths and addresses.
"""

import time
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import json

from spillover.cluster import page
from spillover.cluster.access import ForbiddenError, UnauthenticatedError
from spillover.cluster.roster import Member
from spillover.cluster.service import Service
from spillover.errors import SpilloverError
from spillover.hicache.attach import store_capacity_bytes
from spillover.hicache.config import StoreConfig

Json = dict[str, Any]


class StatusApi:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._replicas = service.router.replicas
        self._html, self._headers = page.assemble()
        self._capacity: tuple[StoreConfig, int | None] | None = None
        self.routes = APIRouter(include_in_schema=False)  # The figures are the page's own, and change with it.
        self.routes.get("/")(self.page)
        self.routes.get("/status")(self.figures)

    async def page(self) -> Response:
        return Response(self._html, media_type="text/html", headers=self._headers)

    async def figures(self, request: Request) -> Response:
        """From each link's last beat, so that any number of open pages costs the replicas nothing."""
        router, is_admin = self._service.router, _is_admin(request)
        figures = {
            "model": self._service.config.served_model_name,
            "state": self._state(),
            "prompt_route": self._prompt_route(),
            "context_length": info.context_length if (info := self._replicas.roster.info) else None,
            "replicas": [self._describe(member, is_admin) for member in self._replicas.roster.members],
            "store": self._store(is_admin),
            "recent": router.metrics.recent.describe(time.monotonic()),
        }
        return Response(json.encode(figures), media_type="application/json", headers={"Cache-Control": "no-store"})

    def _state(self) -> str:
        if self._service.router.is_closing:
            return "stopping"
        try:
            self._service.loaded()
        except SpilloverError:
            return "loading"
        return "serving" if self._replicas.ready() else "no replica"

    def _prompt_route(self) -> str | None:
        """Where the prompt box should send text, if this server can answer it."""
        try:
            tokenizer = self._service.tokenizer()
        except SpilloverError:
            return None
        if self._service.config.is_embedding:
            return None
        return "v1/chat/completions" if tokenizer.chat_template else "v1/completions"

    def _describe(self, member: Member, is_admin: bool) -> Json:
        entry: Json = {"id": member.id, "state": self._replicas.state(member), "failures": member.num_failures}
        if is_admin:
            entry |= {"node": member.address and member.address.node, "error": member.error}
        link = self._replicas.links.get(member.id)
        if link is None or (info := link.info) is None or (status := link.status) is None:
            return entry
        pools = ("device", status.cache.device, info.device_bytes), ("host", status.cache.host, info.host_bytes)
        return entry | {
            "device": f"{info.device}, {info.dtype}, TP {len(info.pids)}",
            "running": status.running,
            "waiting": status.waiting,
            "tokens_per_s": self._service.router.metrics.of_replica(member.id).throughput(),
            "pools": {
                tier: {
                    "size_bytes": size_bytes,
                    "total": pool.total * info.page_size,
                    "in_use": pool.in_use * info.page_size,
                    "cached": pool.cached * info.page_size,
                }
                for tier, pool, size_bytes in pools
            },
        }

    def _store(self, is_admin: bool) -> Json | None:
        if (store := self._replicas.roster.store) is None:
            return None
        if self._capacity is None or self._capacity[0] != store:  # Finding a plug-in searches the installed packages.
            self._capacity = store, store_capacity_bytes(store)
        caches = [link.status.cache for link in self._replicas.links.values() if link.status]
        views = [cache.store for cache in caches if cache.store]
        errors = [view.last_error for view in sorted(views, key=lambda view: view.up) if view.last_error]

        def moved_bytes(direction: str) -> int:
            return sum(totals.size_bytes for cache in caches if (totals := cache.counters.transfers.get(direction)))

        return {
            "backend": store.backend,
            "capacity_bytes": self._capacity[1],
            "replicas": len(views),
            "replicas_up": sum(view.up for view in views),
            "put_bytes": moved_bytes("put"),
            "fetched_bytes": moved_bytes("fetch"),
            "errors": sum(sum(cache.counters.storage_errors.values()) for cache in caches),
            "damaged": sum(cache.counters.storage_errors.get("damaged", 0) for cache in caches),
            "last_error": errors[0] if errors and is_admin else None,
        }


def _is_admin(request: Request) -> bool:
    try:
        request.scope["spillover.gate"].admit_admin(request.headers)
    except (ForbiddenError, UnauthenticatedError):
        return False
    return True
