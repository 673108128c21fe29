"""The commands' HTTP client for a running server.

The client follows no redirect and uses no proxy, so a key goes only to the URL that the user gave.
"""

import http.client
import json
import os
import re
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from spillover.errors import ConfigError, SpilloverError
from spillover.options.access import KEY_VARIABLES
from spillover.options.flags import Parser, command_parser
from spillover.terminal import printable

Json = dict[str, Any]

DEFAULT_URL = "http://127.0.0.1:30000"
KEY_VARIABLE = KEY_VARIABLES["admin_api_key"]

_MAX_REPLY_BYTES = 64 << 20
_MAX_MESSAGE_CHARACTERS = 300


class Client:
    def __init__(self, given_url: str, key: str | None, timeout_s: float = 30.0) -> None:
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
        self.key = None if key is None else key.strip()
        if self.key is not None and not re.fullmatch(r"[!-~]+", self.key):
            raise ConfigError("a key is ASCII letters, digits and signs, with no space")
        self.headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}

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
        code, content = self.request(method, route, body)
        if code == 200:
            return content
        if isinstance(refusal := (json_object(content) or {}).get("error"), dict):
            hint = f"; give its admin key in {KEY_VARIABLE}" if code in (401, 403) and not self.key else ""
            raise SpilloverError(f"{self.url} answers {code}: {printable(refusal.get('message'))}{hint}")
        raise SpilloverError(f"{self.url} is not a Spillover server: {route} answers {code}")

    def request(self, method: str, route: str, body: Json | None = None) -> tuple[int, bytes]:
        """Returns the status and the body. If there is no answer, the SpilloverError's `__cause__` says why."""
        headers = self.headers | ({} if body is None else {"Content-Type": "application/json"})
        try:
            with closing(self._connect(self._host, self._port, timeout=self._timeout_s)) as connection:
                connection.request(method, self._prefix + route, None if body is None else json.dumps(body), headers)
                response = connection.getresponse()
                return response.status, response.read(_MAX_REPLY_BYTES)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise SpilloverError(f"no server answers at {self.url}: {self.one_line(error)}") from error

    def refusal(self, code: int, content: bytes) -> str:
        """Describes a status other than 200 from a server of any kind."""
        if 300 <= code < 400:
            return f"HTTP {code}: a redirect, which is not followed"
        return f"HTTP {code}: {self.one_line(json_object(content) or content.decode(errors='replace'))}".rstrip(": ")

    def one_line(self, error: object) -> str:
        """Turns a server's error into one short printable line. It masks the key, which some servers echo."""
        while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
            error = inner
        text = str(error).replace(self.key, "***") if self.key else str(error)
        return printable(text[:_MAX_MESSAGE_CHARACTERS]).strip()


def admin_client(url: str | None, key: str | None, timeout_s: float = 30.0) -> Client:
    """Makes a client for a Spillover server. With no `key`, the admin key comes from the environment."""
    key = os.getenv(KEY_VARIABLE) or None if key is None else key
    return Client(DEFAULT_URL if url is None else url, key, timeout_s)


def admin_parser(command: str, description: str, *, has_json: bool = True) -> Parser:
    """Makes the parser of a command that takes a server's URL and admin key."""
    parser = command_parser(command, "[URL] [options]", description, has_json=has_json)
    parser.add_argument("url", metavar="URL", nargs="?", help=f"of the server (default: {DEFAULT_URL})")
    parser.add_argument("--admin-api-key", metavar="KEY", help=f"also {KEY_VARIABLE}")
    return parser


def json_object(content: bytes) -> Json | None:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
