"""The launcher's handle on one MachineActor. It pings the actor, and restarts it and its stores if it dies."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import ray

from spillover.cluster.launch.ray.actors import MachineActor
from spillover.cluster.launch.ray.calls import START_TIMEOUT_S, Actor, ActorLostError, on_node, result_of, start_actor
from spillover.cluster.launch.ray.nodes import Node
from spillover.cluster.transport.link import NoAnswerError
from spillover.errors import SpilloverError
from spillover.hicache.config import StoreConfig

_PING_EVERY_S = 1.0
_OPEN_TIMEOUT_S = 300.0
_END_TIMEOUT_S = 20.0
_THREADS = 32


class RemoteMachine:
    def __init__(self, node: Node, silence_s: float) -> None:
        self.node = node
        self.used_at = time.monotonic()
        self.is_silent = False  # It missed a ping, so it is probably unreachable, even if Ray has not noticed.
        self._name = f"the machine {node.ip}"
        self._stores: dict[str, StoreConfig] = {}
        self._actor = self._start()
        self._supervisor = asyncio.create_task(self._supervise(silence_s))

    async def open_store(self, handle: str, config: StoreConfig) -> StoreConfig:
        self._stores[handle] = config
        call = self._actor.open_store.remote(handle, config)
        opened: StoreConfig = await result_of(call, self._name, _OPEN_TIMEOUT_S)
        return opened

    async def close_store(self, handle: str) -> None:
        if self._stores.pop(handle, None):
            await self._best_effort(self._actor.close_store.remote(handle))

    async def watch(self, replica: str, pids: list[int]) -> None:
        await result_of(self._actor.watch.remote(replica, pids), self._name, START_TIMEOUT_S)

    async def reap(self, replica: str) -> None:
        await self._best_effort(self._actor.reap.remote(replica))

    async def close(self) -> None:
        try:
            if self._stores:
                await self._best_effort(self._actor.close.remote())
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Kills the actor, which also ends the stores' services."""
        self.is_silent = True
        self._supervisor.cancel()
        ray.kill(self._actor)

    def _start(self) -> Actor:
        return start_actor(MachineActor, max_concurrency=_THREADS, **on_node(self.node.id))

    async def _supervise(self, silence_s: float) -> None:
        timeout_s = START_TIMEOUT_S
        while True:
            try:
                await result_of(self._actor.ping.remote(), self._name, timeout_s)
                self.is_silent, timeout_s = False, silence_s
            except NoAnswerError:
                self.is_silent = True
            except ActorLostError:
                ray.kill(self._actor)
                self._actor, timeout_s = self._start(), START_TIMEOUT_S
                for handle, config in self._stores.items():
                    self._actor.open_store.remote(handle, config)
            await asyncio.sleep(_PING_EVERY_S)

    async def _best_effort(self, call: Any) -> None:
        """Awaits a clean-up call, unless the machine is silent. Ray cleans up a lost machine by itself."""
        if not self.is_silent:
            with suppress(SpilloverError):
                await result_of(call, self._name, _END_TIMEOUT_S)
