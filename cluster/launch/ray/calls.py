"""Starting Ray actors, and calling them with a deadline and with errors that are fit for a user."""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from spillover.cluster.transport.link import NoAnswerError
from spillover.errors import ReplicaError, SpilloverError

Actor = Any  # a handle, whose methods Ray makes up at run time

START_TIMEOUT_S = 180.0  # for an actor's first answer, which waits for a new process and its imports


class ActorLostError(ReplicaError):
    """The actor's process or machine has died."""


def start_actor(kind: type, *args: object, **options: Any) -> Actor:
    """It ends with the process that starts it, unless the options detach it."""
    actor_class: Any = ray.remote(kind)
    return actor_class.options(**options).remote(*args)


def on_node(node_id: str) -> dict[str, Any]:
    """The options of an actor that runs on this node, and takes no room from replicas."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


async def answer(call: Any, whom: str, timeout_s: float | None) -> Any:
    """What a remote call returns. It takes Ray about a minute to give a cut-off machine up, hence the deadline."""
    try:
        async with asyncio.timeout(timeout_s):
            return await call
    except RayTaskError as error:
        if isinstance(error.cause, SpilloverError):
            raise error.cause from None
        raise ReplicaError(f"{whom} failed: {type(error.cause).__name__}: {error.cause}") from error
    except RayError as error:
        raise ActorLostError(f"Ray lost {whom}: {_cause(error)}") from None
    except TimeoutError:
        raise NoAnswerError(f"{whom} did not answer within {timeout_s:g} s") from None


def _cause(error: RayError) -> str:
    """Ray's account opens with ids, and ends with the cause and a paragraph of guesses."""
    last_line = str(error).strip().rpartition("\n")[2].strip()
    return "its process has died" if "worker process has died" in last_line else last_line[:300]
