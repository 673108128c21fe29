"""Launches replicas as Ray actors. A replica is one placement group on one machine, with a bundle for each rank.

A group that finds no room stays pending, which is what makes Ray's autoscaler add a machine. This runs in the fleet's
actor on the head, and so does Mooncake's master.
"""

import asyncio
import logging
import math
import secrets
import time
from contextlib import suppress
from functools import partial

import ray
from msgspec.structs import replace
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from spillover.cluster.config import ServerConfig
from spillover.cluster.launch.machine import Machine, shared_services
from spillover.cluster.launch.ray.actors import FirstRank, OtherRank
from spillover.cluster.launch.ray.calls import START_TIMEOUT_S, Actor, ActorLostError, result_of, start_actor
from spillover.cluster.launch.ray.nodes import Node, live_nodes
from spillover.cluster.launch.ray.remote_machine import RemoteMachine
from spillover.cluster.tasks import first_of
from spillover.cluster.transport import wire
from spillover.errors import ConfigError, ReplicaError
from spillover.hicache.config import StoreConfig
from spillover.workers.config import ReplicaConfig

_LOOPBACK = "127.0.0.1"
_GROUP_PREFIX = "spillover-replica-"
_QUIET_WAIT_S = 3.0  # A stopped replica's resources come back within this, so a shorter wait is not logged.
_IDLE_MACHINE_S = 120.0  # longer than a replica's restart back-off, so that its machine's stored pages survive

logger = logging.getLogger("spillover")


class RayLauncher:
    def __init__(self, config: ServerConfig, nodes: dict[str, Node], may_grow: bool) -> None:
        self.config = config
        self.key = wire.Key.generate()
        self.bundle = {"CPU": 1, "GPU": 1} if config.replica.device == "cuda" else {"CPU": 1}
        self.placements: set[_RayPlacement] = set()
        self._nodes = nodes
        self._may_grow = may_grow
        self._needs = dict.fromkeys(self.bundle, config.replica.tp_size)
        self._needs_text = " and ".join(f"{count} {kind}" for kind, count in self._needs.items()) + " on one machine"
        self._machines: dict[str, RemoteMachine] = {}
        self._head = next(node for node in nodes.values() if node.is_head)
        self._is_one_machine = len(nodes) == 1 and not may_grow
        self._shared = Machine(partial(shared_services, host=self.host_of(self._head)))
        _remove_stale_groups()

    async def check(self, count: int) -> None:
        nodes = (await asyncio.to_thread(live_nodes)).values()
        if (room := sum(node.room_for(self._needs) for node in nodes)) < count and not self._may_grow:
            have = "; ".join(
                " and ".join(f"{node.resources.get(kind, 0):g} {kind}" for kind in self._needs) for node in nodes
            )
            raise ConfigError(
                f"there is room for {room} of {count} replicas: each needs {self._needs_text}, "
                f"but the Ray cluster's machines have {have}, and it has no autoscaler"
            )

    async def place(self, replica_id: int, count: int) -> "_RayPlacement":
        group = await self._reserve(replica_id)
        try:
            node_id = ray.util.placement_group_table(group)["bundles_to_node_id"].get(0)
            self._nodes = live_nodes()
            if (node := self._nodes.get(node_id)) is None:
                raise ReplicaError("its machine left the Ray cluster")
            placement = _RayPlacement(self, replica_id, group, self._machine(node), self._replicas_on(node, count))
        except BaseException:
            ray.util.remove_placement_group(group)
            raise
        self.placements.add(placement)
        try:
            await placement.prepare()
        except BaseException:
            await placement.stop()
            raise
        return placement

    async def open_store(self, machine: RemoteMachine, handle: str, config: StoreConfig) -> StoreConfig:
        if machine.node.is_head or not self._is_one_machine:
            config = await asyncio.to_thread(self._shared.open_store, handle, config)
        return await machine.open_store(handle, config)

    async def close_store(self, handle: str) -> None:
        await asyncio.gather(*(machine.close_store(handle) for machine in self._machines.values()))
        await asyncio.to_thread(self._shared.close_store, handle)

    async def close(self) -> None:
        await asyncio.gather(*(machine.close() for machine in self._machines.values()))
        await asyncio.to_thread(self._shared.close)

    def host_of(self, node: Node) -> str:
        """The address to which a listener on `node` binds."""
        return _LOOPBACK if self._is_one_machine and node.is_head else node.ip

    def update_nodes(self, nodes: dict[str, Node]) -> list[int]:
        """Releases machines that are gone, draining or long idle. Returns the ids of replicas on draining ones."""
        self._nodes, now = nodes, time.monotonic()
        leaving = {node.id for node in nodes.values() if node.is_draining}
        for placement in self.placements:
            placement.machine.used_at = now
        for node_id, machine in list(self._machines.items()):
            idle_s = now - machine.used_at  # 0 for a machine that still has a replica
            is_spare = self._may_grow and not machine.node.is_head and idle_s > _IDLE_MACHINE_S
            if is_spare or (idle_s and (node_id in leaving or node_id not in nodes)):
                self._machines.pop(node_id).abandon()
        return [each.replica_id for each in self.placements if each.machine.node.id in leaving]

    async def _reserve(self, replica_id: int) -> PlacementGroup:
        """Avoids machines that miss our pings: Ray keeps placing groups on one until it declares it dead."""
        remedy = "Ray's autoscaler has been asked for it" if self._may_grow else "the Ray cluster has none free"
        log_at = time.monotonic() + _QUIET_WAIT_S
        while True:
            avoided = self._silent_nodes()
            group = self._request(replica_id, avoided)
            ready = asyncio.create_task(result_of(group.ready(), "its placement group", None))
            is_reserved = False
            try:
                while self._silent_nodes() == avoided:
                    if (await asyncio.wait([ready], timeout=0.5))[0]:
                        ready.result()
                        is_reserved = True
                        return group
                    if time.monotonic() > log_at:
                        log_at = math.inf
                        logger.warning(
                            "replica %d waits for %s; %s (see `ray status`)", replica_id, self._needs_text, remedy
                        )
            finally:
                if not is_reserved:
                    ready.cancel()
                    ray.util.remove_placement_group(group)

    def _request(self, replica_id: int, avoided: set[str]) -> PlacementGroup:
        tp_size = self.config.replica.tp_size
        selector = {"ray.io/node-id": f"!in({','.join(avoided)})"} if avoided else {}
        group: PlacementGroup = ray.util.placement_group(
            [dict(self.bundle)] * tp_size,
            "STRICT_PACK",
            name=f"{_GROUP_PREFIX}{replica_id}-{secrets.token_hex(4)}",
            bundle_label_selector=[selector] * tp_size,
        )
        return group

    def _silent_nodes(self) -> set[str]:
        return {node_id for node_id, machine in self._machines.items() if machine.is_silent}

    def _machine(self, node: Node) -> RemoteMachine:
        if node.id not in self._machines:
            self._machines[node.id] = RemoteMachine(node, self.config.timeouts.replica_s / 2)
            if self._is_one_machine and not node.is_head:
                logger.warning(
                    "%s joined a deployment that began on one machine, "
                    "so it cannot reach a Mooncake master or other store on the head's loopback",
                    node.ip,
                )
        return self._machines[node.id]

    def _replicas_on(self, node: Node, count: int) -> int:
        """How many of `count` replicas this machine should expect, for sharing out its memory and cores."""
        room, total = node.room_for(self._needs), sum(each.room_for(self._needs) for each in self._nodes.values())
        present = sum(each.machine.node.id == node.id for each in self.placements)
        return max(present + 1, min(room, math.ceil(count * room / max(1, total))))


class _RayPlacement:
    address: wire.Address

    def __init__(
        self, launcher: RayLauncher, replica_id: int, group: PlacementGroup, machine: RemoteMachine, num_local: int
    ) -> None:
        self.replica_id = replica_id
        self.machine = machine
        self._launcher = launcher
        self._group = group
        self._replicas_on_machine = num_local
        self._ranks: list[Actor] = []
        self._pids: list[int] = []
        self._runs: list[object] = []  # one object ref for each rank, which resolves when the rank ends

    async def prepare(self) -> None:
        launcher, callee = self._launcher, f"a rank on {self.machine.node.ip}"
        for rank in range(launcher.config.replica.tp_size):
            strategy = PlacementGroupSchedulingStrategy(self._group, placement_group_bundle_index=rank)
            options = {"num_cpus": 1, "num_gpus": launcher.bundle.get("GPU", 0), "scheduling_strategy": strategy}
            self._ranks.append(start_actor(OtherRank if rank else FirstRank, **options))
        self._pids = [await result_of(rank.pid.remote(), callee, START_TIMEOUT_S) for rank in self._ranks]
        await self.machine.watch(self._group.id.hex(), self._pids)
        bound = self._ranks[0].bind.remote(launcher.host_of(self.machine.node), launcher.key)
        self.address = await result_of(bound, callee, START_TIMEOUT_S)

    async def open_store(self, handle: str, config: StoreConfig) -> StoreConfig:
        return await self._launcher.open_store(self.machine, handle, config)

    async def start(self, config: ReplicaConfig) -> None:
        config, rendezvous = replace(config, replicas_on_machine=self._replicas_on_machine), secrets.token_hex(16)
        first, *others = self._ranks
        self._runs = [first.run.remote(config, rendezvous, self._launcher.config.timeouts.drain_s)]
        self._runs += [each.run.remote(config, rank, rendezvous, self._pids[0]) for rank, each in enumerate(others, 1)]

    async def exited(self) -> tuple[int, str]:
        async def end_of(rank: int, run: object) -> tuple[int, str]:
            try:
                await result_of(run, "its actor", None)
            except ActorLostError:
                return rank, "lost its Ray actor, whose process or machine has died"
            except Exception as error:
                return rank, f"exited: {error}"
            return rank, "exited"

        return await first_of(*(end_of(rank, run) for rank, run in enumerate(self._runs)))

    async def stop(self) -> None:
        self._launcher.placements.discard(self)
        try:
            for rank in self._ranks:
                ray.kill(rank)
            if self._pids:  # Their GPU memory must be free before a replacement starts.
                await self.machine.reap(self._group.id.hex())
        finally:
            ray.util.remove_placement_group(self._group)


def _remove_stale_groups() -> None:
    """Removes the groups of a fleet's actor that died. Ray keeps them when it restarts the actor."""
    for entry in ray.util.placement_group_table().values():
        if entry["name"].startswith(_GROUP_PREFIX) and entry["state"] != "REMOVED":
            with suppress(ValueError):
                ray.util.remove_placement_group(ray.util.get_placement_group(entry["name"]))
