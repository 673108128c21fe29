"""A command's side of a deployment on Ray: starting it, asking how it is, and stopping it.

A Ray cluster has one deployment at most, found by its actor's name. Unless that is detached, the command that starts
it owns it, so Ray ends it however the command ends.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from msgspec.structs import replace

from spillover.cluster.config import ServerConfig
from spillover.cluster.fleet.launcher import most_to_stop_s
from spillover.cluster.launch.ray.calls import START_TIMEOUT_S, Actor, ActorLostError, answer, on_node, start_actor
from spillover.cluster.launch.ray.fleet_actor import FleetActor, News
from spillover.cluster.launch.ray.nodes import live_nodes
from spillover.cluster.launch.signals import on_signal
from spillover.cluster.shutdown import Shutdown
from spillover.cluster.tasks import first_of
from spillover.errors import ConfigError, ReplicaError, SpilloverError
from spillover.process import logs

_NAME = "spillover-fleet"
_FLEET = "the fleet's actor"
_ANSWER_TIMEOUT_S = 60.0
_RELEASE_TIMEOUT_S = 10.0
_OVERSTAYED = "the deployment did not stop in time, so it is killed"

logger = logging.getLogger("spillover")


async def deploy(config: ServerConfig) -> bool:
    """Returns once the deployment has stopped or, if it is detached, serves. Says whether it is still running."""
    if await _running():
        raise _already_deployed(config)
    if ended := _named():
        await _remove(ended)
    loop, shutdown = asyncio.get_running_loop(), Shutdown()
    with on_signal(*(partial(loop.call_soon_threadsafe, stop) for stop in (shutdown.gently, shutdown.now))):
        fleet, is_left_running = _start(config), False

        async def follow() -> None:
            nonlocal is_left_running
            news = await _follow(fleet, logs.write_line, lambda: config.detach and not shutdown.asked.is_set())
            is_left_running = not news.has_ended

        try:
            await first_of(follow(), _pass_on(shutdown, fleet, config.timeouts.drain_s))
        finally:
            if not is_left_running:
                await _remove(fleet)
    return is_left_running


async def status() -> dict[str, Any]:
    if not (fleet := await _running()):
        raise ReplicaError("this Ray cluster runs no deployment")
    return dict(await answer(fleet.status.remote(), _FLEET, _ANSWER_TIMEOUT_S))


async def stop() -> bool:
    """Drains the deployment, and returns once it has ended. False if there was none."""
    if not (fleet := _named()):
        return False
    try:
        drain_s, is_detached = await answer(fleet.stop.remote(hurried=False), _FLEET, _ANSWER_TIMEOUT_S)
        await asyncio.wait_for(_follow(fleet, lambda _: None, lambda: False), most_to_stop_s(drain_s))
        if not is_detached:  # The command that owns it has yet to hear of the end.
            return True
    except (SpilloverError, TimeoutError) as error:
        logger.warning(f"the deployment did not stop cleanly, so it is killed: {error}" if str(error) else _OVERSTAYED)
    await _remove(fleet)
    return True


def _start(config: ServerConfig) -> Actor:
    if os.path.isdir(config.replica.model):  # Actors have a working directory of their own.
        config = replace(config, replica=replace(config.replica, model=os.path.abspath(config.replica.model)))
    head = next(node for node in live_nodes().values() if node.is_head)
    options = on_node(head.id) | ({"lifetime": "detached", "max_restarts": -1} if config.detach else {})
    try:
        return start_actor(FleetActor, config, ray.get_runtime_context().get_node_id(), name=_NAME, **options)
    except ray.exceptions.ActorAlreadyExistsError:
        raise _already_deployed(config) from None


async def _follow(fleet: Actor, show: Callable[[str], object], leaves_once_serving: Callable[[], bool]) -> News:
    last_seen = 0
    while True:
        news: News = await answer(fleet.news.remote(last_seen), _FLEET, START_TIMEOUT_S)
        for number, line in news.lines:
            if last_seen and number > last_seen + 1:
                logger.warning("%d lines of the deployment's log were lost", number - last_seen - 1)
            last_seen = number
            show(line)
        if news.error:
            raise news.error
        if news.has_ended or (news.is_serving and leaves_once_serving()):
            return news


async def _pass_on(shutdown: Shutdown, fleet: Actor, drain_s: float) -> None:
    """Returns if the deployment overstays the time that it has to stop."""

    async def ask(asked: asyncio.Event, hurried: bool) -> None:
        await asked.wait()
        fleet.stop.remote(hurried=hurried)
        await asyncio.sleep(most_to_stop_s(0 if hurried else drain_s))

    await first_of(ask(shutdown.asked, False), ask(shutdown.hurried, True))
    logger.warning(_OVERSTAYED)


def _named() -> Actor | None:
    with suppress(ValueError):
        return ray.get_actor(_NAME)
    return None


async def _running() -> Actor | None:
    """The deployment, unless it has ended. The name outlasts it for a while."""
    if fleet := _named():
        try:
            news: News = await answer(fleet.news.remote(0, wait=False), _FLEET, _ANSWER_TIMEOUT_S)
        except ActorLostError:
            return await _released()  # Or it is being restarted.
        if news.has_ended:
            return None
    return fleet


async def _remove(fleet: Actor) -> None:
    ray.kill(fleet)
    await _released()


async def _released() -> Actor | None:
    """Waits for the name to be free. Returns whatever still has it."""
    deadline = time.monotonic() + _RELEASE_TIMEOUT_S
    while (fleet := _named()) and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    return fleet


def _already_deployed(config: ServerConfig) -> ConfigError:
    return ConfigError(
        f"this Ray cluster already runs a deployment; see `spillover status --ray-address {config.ray_address}`, "
        f"or end it with `spillover stop --ray-address {config.ray_address}`"
    )
