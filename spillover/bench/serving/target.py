"""The server under test: where it is, what it serves, how requests are sent to it, and how to empty its cache."""

import argparse
import os
from dataclasses import dataclass
from urllib.parse import quote

from spillover.bench.serving.protocols import BACKENDS, TRITON, Backend
from spillover.client import Client, Json, json_object
from spillover.errors import ConfigError, SpilloverError
from spillover.options.access import KEY_VARIABLES

_FLUSH_TIMEOUT_S = 120.0


@dataclass(frozen=True, kw_only=True)
class Target:
    backend: Backend
    client: Client  # has the API key
    flush_client: Client  # has the admin key, if there is one
    url: str  # of the route under test
    model: str
    context_length: int | None
    tokenizers: tuple[str, ...]  # folders or hub names where its tokenizer may be
    stream: bool
    ignore_eos: bool
    extra_body: Json
    timeout_s: float  # of a request

    def flush(self) -> None:
        client, route = self.flush_client, self.backend.flush_route or ""
        code, content = client.request("POST", route)
        if code != 200:
            hint = "; give --admin-api-key" if code in (401, 403) else ""
            raise SpilloverError(f"--flush-cache: {client.url}{route} answers {client.refusal(code, content)}{hint}")


def find_target(arguments: argparse.Namespace) -> Target:
    """Builds the target from the flags, and asks the server for any model, tokenizer or context that they omit."""
    backend, key, admin_key = BACKENDS[arguments.backend], arguments.api_key, arguments.admin_api_key
    if key is None:
        key = next(iter(os.getenv(KEY_VARIABLES["api_key"], "").split()), None)
    if admin_key is None and arguments.flush_cache and arguments.backend.startswith("spillover"):
        admin_key = os.getenv(KEY_VARIABLES["admin_api_key"], "").strip() or None
    client = Client(arguments.base_url or f"127.0.0.1:{backend.port}", key)
    url = client.url

    def get(route: str) -> Json:
        code, content = client.request("GET", route)
        if code in (401, 403) and not arguments.model:
            hint = "" if key else f"; give --api-key or {KEY_VARIABLES['api_key']}"
            raise SpilloverError(f"{url} answers {client.refusal(code, content)}{hint}")
        if code == 503:
            raise SpilloverError(f"{url} is not ready: it answers {client.refusal(code, content)}")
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
    return Target(
        backend=backend,
        client=client,
        flush_client=Client(url, key if admin_key is None else admin_key, _FLUSH_TIMEOUT_S),
        url=url + route,
        model=model,
        context_length=length if isinstance(length, int) and length > 0 else None,
        tokenizers=tuple(dict.fromkeys(tokenizers)),
        stream=not arguments.disable_stream,
        ignore_eos=not arguments.disable_ignore_eos,
        extra_body=arguments.extra_request_body,
        timeout_s=arguments.request_timeout,
    )
