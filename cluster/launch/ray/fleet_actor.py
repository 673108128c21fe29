"""The named actor on Ray's head that is a deployment: it runs the fleet, and keeps the routers.

It owns every other actor and placement group, so Ray ends them all if it dies. A detached one is then restarted by
Ray, and begins the deployment anew from its configuration.
"""

import asyncio
import traceback
import warnings
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from msgspec.structs import replace

from spillover.cluster.config import ServerConfig
from spillover.cluster.fleet.fleet import Fleet
from spillover.cluster.fleet.roster import Cleared, Roster
from spillover.cluster.launch.ray.launcher import RayLauncher
from spillover.cluster.launch.ray.nodes import cluster_may_grow, live_nodes
from spillover.cluster.launch.ray.router_actor import POLL_S
from spillover.cluster.launch.ray.routers import Routers
from spillover.cluster.shutdown import Shutdown
from spillover.cluster.tasks import first_of
from spillover.errors import ReplicaError, SpilloverError
from spillover.hicache.config import StoreConfig

_WATCH_EVERY_S = 1.0
_LINGER_S = 30.0  # after the end, for a command to learn how it went
_MAX_LINES = 1000
_RECENT_LINES = 5


@dataclass(frozen=True)
class News:
    lines: list[str]
    num_said: int  # since the start
    is_serving: bool
    has_ended: bool
    error: SpilloverError | None


class FleetActor:
    _fleet: Fleet

    def __init__(self, config: ServerConfig, home_id: str) -> None:
        self._config = config
        self._itself = ray.get_runtime_context().current_actor
        with warnings.catch_warnings(action="ignore"):  # Ray warns of a deprecated call that it makes itself.
            self._is_restart = ray.get_runtime_context().was_current_actor_reconstructed
        self._shutdown = Shutdown()
        self._lines: deque[str] = deque(maxlen=_MAX_LINES)
        self._num_said = 0
        self._changed = asyncio.Event()
        self._has_ended = False
        self._error: SpilloverError | None = None
        self._routers = Routers(config, home_id, self._itself, self._say)
        self._life = asyncio.create_task(self._live())

    async def news(self, after: int, *, wait: bool = True) -> News:
        """What was said after the first `after` lines. If nothing, it may wait a while for more, or for the end."""
        if wait and after == self._num_said and not self._has_ended:
            await first_of(self._changed.wait(), asyncio.sleep(POLL_S))
        lines = list(self._lines)[max(0, after - self._num_said + len(self._lines)) :]
        return News(lines, self._num_said, self._routers.serving.is_set(), self._has_ended, self._error)

    async def status(self) -> dict[str, Any]:
        """`/server_info` and more. With no router to ask, the replicas are listed as the fleet knows them."""
        members = (await self._fleet.roster(-1)).members
        replicas = [
            {"id": each.id, "state": each.state, "node": each.address and each.address.node} for each in members
        ]
        return {
            **self._config.options,
            "served_model_name": self._config.served_model_name,
            **(await self._routers.server_info() or {"replicas": replicas}),
            "routers": self._routers.describe(),
            "events": [line for line in self._lines if "\n" not in line][-_RECENT_LINES:],
        }

    async def stop(self, *, hurried: bool) -> tuple[float, bool]:
        """Begins to. Returns the drain timeout, and whether the deployment is detached."""
        (self._shutdown.now if hurried else self._shutdown.gently)()
        return self._config.timeouts.drain_s, self._config.detach

    async def say(self, text: str) -> None:
        self._say(text)

    async def roster(self, after: int) -> Roster | None:
        with suppress(TimeoutError):
            return await asyncio.wait_for(self._fleet.roster(after), POLL_S)
        return None

    async def scale(self, count: int) -> None:
        await self._fleet.scale(count)

    async def drain(self, replica_id: int) -> None:
        await self._fleet.drain(replica_id)

    async def set_store(self, store: StoreConfig | None) -> None:
        await self._fleet.set_store(store)

    async def clear_store(self, tenant: str | None, every_model: bool) -> Cleared:
        return await self._fleet.clear_store(tenant, every_model)

    def _say(self, text: str) -> None:
        if self._config.detach and (self._is_restart or self._routers.serving.is_set()):
            print(text, flush=True)  # Nobody follows the news any more, so it goes to Ray's log of this actor.
        self._lines.append(text)
        self._num_said += 1
        self._changed.set()
        self._changed = asyncio.Event()

    async def _live(self) -> None:
        try:
            await self._deploy()
        except SpilloverError as error:
            self._error = error
        except Exception as error:
            traceback.print_exc()
            self._error = ReplicaError(f"the fleet failed: {type(error).__name__}: {error}")
        if self._error and self._is_restart:
            self._say(f"the deployment has ended: {self._error}")
        self._has_ended = True
        self._changed.set()
        await asyncio.sleep(_LINGER_S)
        ray.kill(self._itself)

    async def _deploy(self) -> None:
        if self._is_restart:
            self._say("warning: the fleet's actor died, so the deployment starts anew, as it was first configured")
        nodes, may_grow, config = live_nodes(), cluster_may_grow(), self._config
        if config.replica.device == "auto":  # Actors may use only the GPUs that Ray knows of.
            has_gpu = any(node.resources.get("GPU") for node in nodes.values())
            config = replace(config, replica=replace(config.replica, device="cuda" if has_gpu else "cpu"))
            if may_grow and not has_gpu:
                self._say("note: the Ray cluster has no GPU yet, so this runs on CPUs; --device cuda would ask for one")
        launcher = RayLauncher(config, nodes, may_grow, self._say)
        fleet = self._fleet = Fleet(config, launcher, self._say, self._shutdown.gently)

        async def route() -> None:
            await first_of(self._routers.run(insist=self._is_restart), self._shutdown.asked.wait())
            await self._routers.drain(self._shutdown.hurried)

        try:
            await first_of(fleet.run(), route(), self._watch_nodes(launcher))
        finally:
            await fleet.close(self._shutdown.hurried)
            await launcher.close()
            self._routers.close()

    async def _watch_nodes(self, launcher: RayLauncher) -> None:
        while True:
            await asyncio.sleep(_WATCH_EVERY_S)
            nodes = await asyncio.to_thread(live_nodes)
            if any(node.is_head and node.is_draining for node in nodes.values()):
                self._shutdown.gently()  # Nothing outlives the head, and routers drain before their replicas.
            else:
                self._routers.follow(nodes)
                for replica_id in launcher.follow(nodes):
                    await self._fleet.drain(replica_id)
