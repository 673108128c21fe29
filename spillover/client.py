"""The commands' HTTP client for a running server, and helpers to print what the server sends.

The client follows no redirect and uses no proxy, so the admin key goes only to the URL that the user gave.
"""

import http.client
import json
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from spillover.errors import ConfigError, SpilloverError
from spillover.options.access import KEY_VARIABLES

Json = dict[str, Any]

DEFAULT_URL = "http://127.0.0.1:30000"
KEY_VARIABLE = KEY_VARIABLES["admin_api_key"]

_MAX_REPLY_BYTES = 64 << 20


class Client:
    def __init__(self, given_url: str | None, key: str | None, timeout_s: float = 30.0) -> None:
        """With no `key`, the admin key comes from the environment."""
        given_url = DEFAULT_URL if given_url is None else given_url
        try:
            url = urlsplit(given_url if "://" in given_url else f"http://{given_url}")
            port = url.port
        except ValueError as error:
            raise ConfigError(f"the URL is not valid: {error}") from None
        if url.scheme not in ("http", "https") or not url.hostname or "@" in url.netloc or url.query:
            raise ConfigError(f"the URL should look like {DEFAULT_URL}")
        self._connect = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        self._host, self._prefix = url.hostname, url.path.rstrip("/").removesuffix("/v1")
        self._port = self._connect.default_port if port is None else port
        self._timeout_s = timeout_s
        self.url = f"{url.scheme}://{url.netloc}{self._prefix}"
        key = os.getenv(KEY_VARIABLE) or None if key is None else key
        if key is not None and not re.fullmatch(r"[!-~]+", key.strip()):
            raise ConfigError("admin-api-key: a key is ASCII letters, digits and signs, with no space")
        self._headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}

    @classmethod
    def anonymous(cls, given_url: str, timeout_s: float = 30.0) -> "Client":
        """Makes a client that never sends the environment's admin key, for a server that may be someone else's."""
        client = cls(given_url, "unused", timeout_s)
        client._headers = {}
        return client

    def server_info(self) -> Json:
        info = self.ask("GET", "/server_info")
        if "replicas" not in info or "served_model_name" not in info:
            raise SpilloverError(f"{self.url} is not a Spillover server")
        return info

    def ask(self, method: str, route: str, body: Json | None = None) -> Json:
        """Calls a route that answers with a JSON object."""
        if (answer := json_object(self.read(method, route, body))) is None:
            raise SpilloverError(f"{self.url} is not a Spillover server: {route} answers 200")
        return answer

    def read(self, method: str, route: str, body: Json | None = None) -> bytes:
        """Raises SpilloverError, with the cause, unless the status is 200."""
        try:
            code, content = self.request(method, route, body)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise SpilloverError(f"no server answers at {self.url}: {printable(error)}") from None
        if code == 200:
            return content
        if isinstance(refusal := (json_object(content) or {}).get("error"), dict):
            hint = f"; give its admin key in {KEY_VARIABLE}" if code in (401, 403) and not self._headers else ""
            raise SpilloverError(f"{self.url} answers {code}: {printable(refusal.get('message'))}{hint}")
        raise SpilloverError(f"{self.url} is not a Spillover server: {route} answers {code}")

    def request(self, method: str, route: str, body: Json | None = None) -> tuple[int, bytes]:
        """Returns the status and the body. Errors from `http.client` are not wrapped."""
        headers = self._headers | ({} if body is None else {"Content-Type": "application/json"})
        connection = self._connect(self._host, self._port, timeout=self._timeout_s)
        try:
            connection.request(method, self._prefix + route, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read(_MAX_REPLY_BYTES)
        finally:
            connection.close()


def json_object(content: bytes) -> Json | None:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def printable(value: object) -> str:
    """Blanks out control characters, so that text from a server cannot steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in str(value))


def table(headings: str, rows: list[list[object]]) -> Iterator[str]:
    """Yields a blank line and aligned columns, or nothing if there are no rows. `|` separates the headings."""
    if rows:
        lines = [headings.split("|"), *(["-" if cell is None else printable(cell) for cell in row] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        yield ""
        yield from ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
