"""The server under test: where it is, what it serves, and how to empty its cache."""

import argparse
import os
from dataclasses import dataclass, field
from http.client import HTTPException
from urllib.parse import quote

from spillover.bench.serving.protocols import BACKENDS, TRITON, Backend
from spillover.client import Client, Json, json_object, printable
from spillover.errors import ConfigError, SpilloverError
from spillover.options.access import KEY_VARIABLES

_MAX_MESSAGE_CHARACTERS = 300
_FLUSH_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class Target:
    backend: Backend
    url: str
    route: str
    model: str
    context_length: int | None = None
    tokenizers: tuple[str, ...] = ()  # folders or hub names where its tokenizer may be
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)

    def flush(self) -> None:
        route = self.backend.flush_route or ""
        code, content = _request(self.url, self.admin_key or self.api_key, "POST", route, _FLUSH_TIMEOUT_S)
        if code != 200:
            hint = "; give --admin-api-key" if code in (401, 403) else ""
            cause = refusal(code, content, self.admin_key or self.api_key)
            raise SpilloverError(f"--flush-cache: {self.url}{route} answers {cause}{hint}")


def find_target(arguments: argparse.Namespace) -> Target:
    """Builds the target from the flags, and asks the server for any model, tokenizer or context that they omit."""
    backend = BACKENDS[arguments.backend]
    url = Client.anonymous(arguments.base_url or f"127.0.0.1:{backend.port}").url
    key = arguments.api_key or next(iter(os.getenv(KEY_VARIABLES["api_key"], "").split()), None)
    admin_key = arguments.admin_api_key
    if arguments.backend.startswith("spillover"):
        admin_key = admin_key or os.getenv(KEY_VARIABLES["admin_api_key"], "").strip()

    def get(route: str) -> Json:
        code, content = _request(url, key, "GET", route)
        if code in (401, 403) and not arguments.model:
            hint = "" if key else f"; give --api-key or {KEY_VARIABLES['api_key']}"
            raise SpilloverError(f"{url} answers {refusal(code, content, key)}{hint}")
        if code == 503:
            raise SpilloverError(f"{url} is not ready: it answers {refusal(code, content, key)}")
        return (json_object(content) if code == 200 else None) or {}

    card: Json = {}
    if backend.protocol is TRITON:
        model = arguments.model or "ensemble"
    else:
        cards = get("/v1/models").get("data")
        cards = [each for each in cards if isinstance(each, dict)] if isinstance(cards, list) else []
        card = next((each for each in cards if arguments.model in (None, each.get("id"))), {})
        if not isinstance(model := arguments.model or card.get("id"), str):
            raise ConfigError(f"{url}/v1/models names no model; check --base-url, or give --model")
    places = [card.get("root"), model]
    if not arguments.tokenizer and backend.flush_route == "/flush_cache":
        places.insert(0, get("/get_model_info").get("tokenizer_path"))
    route = arguments.endpoint or backend.protocol.route.format(model=quote(model, safe=""))
    if backend.protocol is TRITON and arguments.disable_stream:
        route = route.removesuffix("_stream")
    length = arguments.context_length or card.get("max_model_len")
    tokenizers = [arguments.tokenizer] if arguments.tokenizer else [each for each in places if isinstance(each, str)]
    context_length = length if isinstance(length, int) and length > 0 else None
    return Target(backend, url, route, model, context_length, tuple(dict.fromkeys(tokenizers)), key, admin_key)


def _request(url: str, key: str | None, method: str, route: str, timeout_s: float = 30.0) -> tuple[int, bytes]:
    client = Client(url, key, timeout_s) if key else Client.anonymous(url, timeout_s)
    try:
        return client.request(method, route)
    except (OSError, ValueError, HTTPException) as error:
        raise SpilloverError(f"no server answers at {url}: {one_line(error, key)}") from None


def refusal(code: int, content: bytes, key: str | None) -> str:
    if 300 <= code < 400:
        return f"HTTP {code}: a redirect, which is not followed"
    return f"HTTP {code}: {one_line(json_object(content) or content.decode(errors='replace'), key)}".rstrip(": ")


def one_line(error: object, key: str | None) -> str:
    """Turns a server's error into one short printable line. It masks the API key, which some servers echo."""
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
        error = inner
    text = str(error).replace(key, "***") if key else str(error)
    return printable(text[:_MAX_MESSAGE_CHARACTERS]).strip()
