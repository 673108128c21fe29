"""Starts Ray actors, and awaits their calls with a deadline, turning Ray's errors into ours."""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from spillover.cluster.transport.link import NoAnswerError
from spillover.errors import ReplicaError, SpilloverError

Actor = Any  # an actor handle, whose methods exist only at run time

START_TIMEOUT_S = 180.0  # for an actor's first answer, which waits for a new process and its imports


class ActorLostError(ReplicaError):
    """The actor's process or machine has died."""


def start_actor(kind: type, *args: object, **options: Any) -> Actor:
    """The actor dies with the process that starts it, unless the options detach it."""
    actor_class: Any = ray.remote(kind)
    return actor_class.options(**options).remote(*args)


def on_node(node_id: str) -> dict[str, Any]:
    """Actor options that pin it to a node and reserve no CPU, so that it displaces no replica."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


async def result_of(call: Any, callee: str, timeout_s: float | None) -> Any:
    """Awaits a remote call. It has a deadline because Ray takes about a minute to declare an unreachable node dead."""
    try:
        async with asyncio.timeout(timeout_s):
            return await call
    except RayTaskError as error:
        if isinstance(error.cause, SpilloverError):
            raise error.cause from None
        raise ReplicaError(f"{callee} failed: {type(error.cause).__name__}: {error.cause}") from error
    except RayError as error:
        raise ActorLostError(f"Ray lost {callee}: {_cause(error)}") from None
    except TimeoutError:
        raise NoAnswerError(f"{callee} did not answer within {timeout_s:g} s") from None


def _cause(error: RayError) -> str:
    """Ray's message starts with ids. Its last line has the cause, followed by a long list of guesses."""
    last_line = str(error).strip().rpartition("\n")[2].strip()
    return "its process has died" if "worker process has died" in last_line else last_line[:300]
