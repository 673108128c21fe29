"""`spillover status` and `spillover stop`: reaching a running server, by its admin routes or through Ray."""

import argparse
import asyncio
import http.client
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from spillover.access_options import KEY_VARIABLES
from spillover.cluster.config import Timeouts
from spillover.cluster.launch.interface import most_to_stop_s
from spillover.cluster.launch.ray_session import ray_session
from spillover.errors import ConfigError, SpilloverError
from spillover.flags import Parser

Json = dict[str, Any]

_DEFAULT_URL = "http://127.0.0.1:30000"
_KEY_VARIABLE = KEY_VARIABLES["admin_api_key"]
_TIMEOUT_S = 30.0
_POLL_S = 0.2
_MAX_REPLY_BYTES = 64 << 20


def status(argv: Sequence[str]) -> int:
    parser = _parser("status", "Shows a running server's replicas. Exits with 0 if one of them is ready.")
    parser.add_argument("--json", action="store_true", help="print all that the server tells, as one JSON object")
    arguments = _parse(parser, argv)
    if arguments.ray_address is None:
        info = _Admin(arguments).server_info()
    else:
        with ray_session(arguments.ray_address, show_logs=False):
            from spillover.cluster.launch import ray_driver

            info = asyncio.run(ray_driver.status())
    print(json.dumps(info, indent=2) if arguments.json else "\n".join(_describe(info)))
    return 0 if any(replica["state"] == "ready" for replica in info["replicas"]) else 1


def stop(argv: Sequence[str]) -> int:
    arguments = _parse(_parser("stop", "Drains a running server as SIGTERM would, and waits until it has ended."), argv)
    if arguments.ray_address is None:
        _Admin(arguments).stop()
        was_running = True
    else:
        with ray_session(arguments.ray_address, show_logs=False):
            from spillover.cluster.launch import ray_driver

            was_running = asyncio.run(ray_driver.stop())
    print("stopped" if was_running else "this Ray cluster runs no deployment")
    return 0


def _parser(command: str, description: str) -> Parser:
    parser = Parser(prog=f"spillover {command}", description=description, allow_abbrev=False)
    parser.add_argument("url", metavar="URL", nargs="?", help=f"of the server (default: {_DEFAULT_URL})")
    parser.add_argument("--admin-api-key", metavar="KEY", help=f"for a URL; also {_KEY_VARIABLE}")
    parser.add_argument("--ray-address", metavar="ADDRESS", help="in place of a URL: auto, or the head's HOST:PORT")
    return parser


def _parse(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    arguments = parser.parse_args(argv)
    if arguments.ray_address is not None and (arguments.url, arguments.admin_api_key) != (None, None):
        parser.error("--ray-address takes no URL and no key, since Ray's own token admits you")
    if arguments.ray_address == "local":
        parser.error("a server with --ray-address local has a Ray of its own; give the server's URL")
    return arguments


class _Admin:
    """Follows no redirect and uses no proxy, so the key goes only to the server that was named."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        given = _DEFAULT_URL if arguments.url is None else arguments.url
        try:
            url = urlsplit(given if "://" in given else f"http://{given}")
            self._port = url.port
        except ValueError as error:
            raise ConfigError(f"the URL is not valid: {error}") from None
        if url.scheme not in ("http", "https") or not url.hostname or "@" in url.netloc or url.query:
            raise ConfigError(f"the URL should look like {_DEFAULT_URL}")
        self._connect = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        self._host, self._prefix = url.hostname, url.path.rstrip("/").removesuffix("/v1")
        self._port = self._connect.default_port if self._port is None else self._port
        self._url = f"{url.scheme}://{url.netloc}{self._prefix}"
        key = os.getenv(_KEY_VARIABLE) or None if arguments.admin_api_key is None else arguments.admin_api_key
        if key is not None and not re.fullmatch(r"[!-~]+", key.strip()):
            raise ConfigError("admin-api-key: a key is ASCII letters, digits and signs, with no space")
        self._headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}

    def server_info(self) -> Json:
        info = self._ask("GET", "/server_info")
        if "replicas" not in info or "served_model_name" not in info:
            raise SpilloverError(f"{self._url} is not a Spillover server")
        return info

    def stop(self) -> None:
        """A server answers, if only with 503, until its replicas and its store's services have ended."""
        timeout_s = most_to_stop_s(self.server_info().get("drain_timeout", Timeouts().drain_s))
        deadline = time.monotonic() + timeout_s
        self._ask("POST", "/shutdown")
        while self._answers():
            if time.monotonic() > deadline:
                raise SpilloverError(f"{self._url} was asked to stop, but still answers after {timeout_s:g} s")
            time.sleep(_POLL_S)

    def _answers(self) -> bool:
        try:
            return self._request("GET", "/ready")[1] is not None  # A proxy with nothing behind it sends no JSON.
        except TimeoutError:
            return True
        except (OSError, http.client.HTTPException):
            return False

    def _ask(self, method: str, route: str) -> Json:
        try:
            code, body = self._request(method, route)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise SpilloverError(f"no server answers at {self._url}: {_printable(error)}") from None
        if code == 200 and body is not None:
            return body
        if body and isinstance(refusal := body.get("error"), dict):
            hint = f"; give its admin key in {_KEY_VARIABLE}" if code in (401, 403) and not self._headers else ""
            raise SpilloverError(f"{self._url} answers {code}: {_printable(refusal.get('message'))}{hint}")
        raise SpilloverError(f"{self._url} is not a Spillover server: {route} answers {code}")

    def _request(self, method: str, route: str) -> tuple[int, Json | None]:
        connection = self._connect(self._host, self._port, timeout=_TIMEOUT_S)
        try:
            connection.request(method, self._prefix + route, headers=self._headers)
            response = connection.getresponse()
            content = response.read(_MAX_REPLY_BYTES)
        finally:
            connection.close()
        try:
            body = json.loads(content)
        except (ValueError, RecursionError):
            body = None
        return response.status, body if isinstance(body, dict) else None


def _describe(info: Json) -> Iterator[str]:
    replicas = info["replicas"]
    num_ready = sum(replica["state"] == "ready" for replica in replicas)
    yield (
        f"{_printable(info['served_model_name'])}: {num_ready} of {len(replicas)} replicas ready, "
        f"store {_printable(info.get('hicache_storage_backend') or 'none')}"
    )
    yield from _table("replica|state|node|running|waiting|device|host|failures", list(map(_replica_row, replicas)))
    yield from _table(
        "router|state|url", [[each["id"], each["state"], each["url"]] for each in info.get("routers", [])]
    )
    notes = info.get("events") or [f"replica {each['id']}: {each['error']}" for each in replicas if each.get("error")]
    if notes:
        yield from ("", *map(_printable, notes))


def _replica_row(replica: Json) -> list[object]:
    pools = [(replica.get("pages") or {}).get(tier) for tier in ("device", "host")]
    fills = [f"{1 - pool['free'] / pool['total']:.0%} full" if pool and pool["total"] else None for pool in pools]
    counts = [replica.get(name) for name in ("running", "waiting")]
    return [replica["id"], replica["state"], replica["node"], *counts, *fills, replica.get("failures")]


def _table(headings: str, rows: list[list[object]]) -> Iterator[str]:
    if rows:
        lines = [headings.split("|"), *(["-" if cell is None else _printable(cell) for cell in row] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        yield ""
        yield from ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _printable(value: object) -> str:
    """What a server sends must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in str(value))
