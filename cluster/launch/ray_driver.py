"""The command's own process when the server runs on Ray: it places the actors, and relays what the router says.

The driver owns every actor and placement group, so Ray removes them however it ends.
"""

import asyncio
import os
import secrets
import socket
from collections.abc import Callable
from typing import Any

import ray
from msgspec.structs import replace
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from spillover.cluster import wire
from spillover.cluster.config import ServerConfig
from spillover.cluster.launch.interface import CLOSE_TIMEOUT_S
from spillover.cluster.launch.machine import Machine
from spillover.cluster.launch.ray_actors import (
    Actor,
    FirstRank,
    OtherRank,
    RayLauncher,
    RayReplica,
    RouterActor,
    plain_errors,
)
from spillover.cluster.launch.signals import ignore_signals
from spillover.errors import ConfigError
from spillover.workers.config import ReplicaConfig

_PLACEMENT_TIMEOUT_S = 15


def drive(config: ServerConfig, listener: socket.socket, say: Callable[[str], None]) -> None:
    """Serves until interrupted. The router runs on this machine, and takes the port over from `listener`."""
    config = replace(config, replica=_for_cluster(config.replica), port=listener.getsockname()[1])
    groups = _place(config)
    launcher = RayLauncher()
    router = _on_node(RouterActor, ray.get_runtime_context().get_node_id())
    serving = None
    try:
        with plain_errors("an actor while starting"):
            _start_replicas(config, groups, launcher)
        listener.close()
        serving = router.run.remote(config, launcher)
        with plain_errors("the router"):
            while (line := ray.get(router.next_line.remote())) is not None:
                say(line)
            ray.get(serving)
    finally:
        ignore_signals()
        router.stop.remote()
        _wait([serving] if serving else [], timeout_s=1.5)
        _wait([replica.ranks[0].close.remote() for replica in launcher.replicas if replica.runs], CLOSE_TIMEOUT_S)
        _wait([machine.close.remote() for machine in launcher.machines], timeout_s=1.5)


def _for_cluster(config: ReplicaConfig) -> ReplicaConfig:
    """Actors have a working directory of their own, and may use only the GPUs that Ray knows of."""
    if os.path.isdir(config.model):
        config = replace(config, model=os.path.abspath(config.model))
    if config.device == "auto":
        config = replace(config, device="cuda" if ray.cluster_resources().get("GPU") else "cpu")
    return config


def _place(config: ServerConfig) -> list[PlacementGroup]:
    """One group for each replica, with a bundle for each rank, all on one node."""
    tp_size = config.replica.tp_size
    bundle = {"CPU": 1.0, "GPU": 1.0} if config.replica.device == "cuda" else {"CPU": 1.0}
    wanted = (
        f"--dp-size {config.dp_size} with --tp-size {tp_size} needs "
        f"{' and '.join(f'{tp_size} {kind}' for kind in bundle)} on one node for each replica"
    )
    nodes = [{kind: int(node["Resources"].get(kind, 0)) for kind in bundle} for node in _live_nodes()]
    if sum(min(node.values()) // tp_size for node in nodes) < config.dp_size:
        have = "; ".join(" and ".join(f"{count} {kind}" for kind, count in node.items()) for node in nodes)
        raise ConfigError(f"{wanted}, but the Ray cluster's nodes have {have}")

    groups = [ray.util.placement_group([bundle] * tp_size, "STRICT_PACK") for _ in range(config.dp_size)]
    if not all(group.wait(_PLACEMENT_TIMEOUT_S) for group in groups):
        raise ConfigError(f"{wanted}, but other work on the Ray cluster holds them; see `ray status`")
    return groups


def _start_replicas(config: ServerConfig, groups: list[PlacementGroup], launcher: RayLauncher) -> None:
    """Fills `launcher` in as it goes, so that an interrupted start can be undone."""
    node_ids = [ray.util.placement_group_table(group)["bundles_to_node_id"][0] for group in groups]
    machine_ids = list(dict.fromkeys(node_ids))
    launcher.machines = [_on_node(Machine, node_id) for node_id in machine_ids]
    for group, node_id in zip(groups, node_ids, strict=True):
        ranks = [_in_group(group, rank) for rank in range(config.replica.tp_size)]
        launcher.replicas.append(RayReplica(machine_ids.index(node_id), ranks))

    if store := config.replica.cache.store:
        launcher.store = asyncio.run(launcher.open_store(store))
    key, spans_machines = wire.Key.generate(), len(_live_nodes()) > 1
    launcher.addresses = ray.get([replica.ranks[0].bind.remote(key, spans_machines) for replica in launcher.replicas])

    for replica_id, replica in enumerate(launcher.replicas):
        cache = replace(config.replica.cache, store=launcher.store.by_replica[replica_id] if launcher.store else None)
        own = replace(config.replica, cache=cache, replicas_on_machine=node_ids.count(node_ids[replica_id]))
        rendezvous = secrets.token_hex(16)
        first, *others = replica.ranks
        replica.runs = [first.run.remote(own, rendezvous)]
        replica.runs += [actor.run.remote(own, rank, rendezvous) for rank, actor in enumerate(others, start=1)]


def _in_group(group: PlacementGroup, rank: int) -> Actor:
    actor: Any = ray.remote(OtherRank if rank else FirstRank)
    return actor.options(
        num_cpus=1,
        num_gpus=group.bundle_specs[rank].get("GPU", 0),
        max_concurrency=1 if rank else 2,
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=rank),
    ).remote()


def _on_node(kind: type, node_id: str) -> Actor:
    actor: Any = ray.remote(kind)
    return actor.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False)).remote()


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _wait(calls: list[Any], timeout_s: float) -> None:
    """Whatever has not ended by then is killed when the driver leaves Ray."""
    if calls:
        ray.wait(calls, num_returns=len(calls), timeout=timeout_s)
