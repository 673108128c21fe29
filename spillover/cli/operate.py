"""`spillover status` and `spillover stop`, which reach a server by its admin routes or through Ray."""

import argparse
import asyncio
import json
import time
from collections.abc import Iterator, Sequence

from spillover.client import Client, Json, admin_client, admin_parser, json_object
from spillover.cluster.config import Timeouts
from spillover.cluster.fleet.launcher import most_to_stop_s
from spillover.cluster.launch.ray.session import ray_session
from spillover.errors import SpilloverError
from spillover.terminal import printable, table

_POLL_S = 0.2
_STORE_FAILS = 3  # an exit status; 1 is for no replica, and 2 for a mistake in the command


def status(argv: Sequence[str]) -> int:
    description = (
        "Shows a running server's replicas and store. "
        f"Exits with 1 if no replica is ready, and with {_STORE_FAILS} if the store is down or degraded for any."
    )
    arguments = _parse(admin_parser("status", description), argv)
    if arguments.ray_address is None:
        info = admin_client(arguments.url, arguments.admin_api_key).server_info()
    else:
        with ray_session(arguments.ray_address, show_logs=False):
            from spillover.cluster.launch.ray import driver as ray_driver

            info = asyncio.run(ray_driver.status())
    print(json.dumps(info, indent=2) if arguments.json else "\n".join(_describe(info)))
    if not any(replica["state"] == "ready" for replica in info["replicas"]):
        return 1
    return _STORE_FAILS if any(map(_store_fault, info["replicas"])) else 0


def stop(argv: Sequence[str]) -> int:
    description = "Drains a running server as SIGTERM would, and waits until it has ended."
    arguments = _parse(admin_parser("stop", description, has_json=False), argv)
    if arguments.ray_address is None:
        _stop(admin_client(arguments.url, arguments.admin_api_key))
        was_running = True
    else:
        with ray_session(arguments.ray_address, show_logs=False):
            from spillover.cluster.launch.ray import driver as ray_driver

            was_running = asyncio.run(ray_driver.stop())
    print("stopped" if was_running else "this Ray cluster runs no deployment")
    return 0


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    parser.add_argument("--ray-address", metavar="ADDRESS", help="in place of a URL: auto, or the head's HOST:PORT")
    arguments = parser.parse_args(argv)
    if arguments.ray_address is not None and (arguments.url, arguments.admin_api_key) != (None, None):
        parser.error("--ray-address takes no URL and no key, since Ray's own token admits you")
    if arguments.ray_address == "local":
        parser.error("a server with --ray-address local has a Ray of its own; give the server's URL")
    return arguments


def _stop(client: Client) -> None:
    """Waits until the port closes. A server keeps answering 503 until its replicas and store services have ended."""
    timeout_s = most_to_stop_s(client.server_info().get("drain_timeout", Timeouts().drain_s))
    deadline = time.monotonic() + timeout_s
    client.ask("POST", "/shutdown")
    while _answers(client):
        if time.monotonic() > deadline:
            raise SpilloverError(f"{client.url} was asked to stop, but still answers after {timeout_s:g} s")
        time.sleep(_POLL_S)


def _answers(client: Client) -> bool:
    try:
        _, content = client.request("GET", "/ready")
    except SpilloverError as error:
        return isinstance(error.__cause__, TimeoutError)
    return json_object(content) is not None  # A proxy with nothing behind it sends no JSON.


def _describe(info: Json) -> Iterator[str]:
    replicas = info["replicas"]
    num_ready = sum(replica["state"] == "ready" for replica in replicas)
    faults = [(each, fault) for each in replicas if (fault := _store_fault(each))]
    health = f" ({' or '.join(sorted({fault for _, fault in faults}))} for {len(faults)} of them)" if faults else ""
    yield (
        f"{printable(info['served_model_name'])}: {num_ready} of {len(replicas)} replicas ready, "
        f"store {printable(info.get('hicache_storage_backend') or 'none')}{health}"
    )
    yield from ("", *table(list(map(_replica_row, replicas))))
    if routers := info.get("routers"):
        yield ""
        yield from table([{"router": each["id"], "state": each["state"], "url": each["url"]} for each in routers])
    notes = info.get("events") or [f"replica {each['id']}: {each['error']}" for each in replicas if each.get("error")]
    causes = [f"replica {each['id']}: the store is {fault}: {each['store']['last_error']}" for each, fault in faults]
    if notes or causes:
        yield from ("", *map(printable, [*notes, *causes]))


def _store_fault(replica: Json) -> str | None:
    if not (store := replica.get("store")):
        return None
    return "down" if not store["up"] else "degraded" if store["degraded"] else None


def _replica_row(replica: Json) -> Json:
    row = {"replica": replica["id"]} | {name: replica.get(name) for name in ("state", "node", "running", "waiting")}
    for tier in "device", "host":
        pool = (replica.get("pages") or {}).get(tier)
        row[tier] = f"{1 - pool['free'] / pool['total']:.0%} full" if pool and pool["total"] else None
    return row | {"failures": replica.get("failures")}
