"""What the server says once it is ready: the size of each tier, and a request to paste."""

import json
import shlex
from collections.abc import Iterator

from spillover.cluster.service import Service
from spillover.errors import RequestError
from spillover.hicache.attach import store_capacity_bytes
from spillover.units import format_size

_QUESTION = "Why is the sky blue?"


def banner(service: Service, url: str) -> str:
    config = service.config
    _, info = service.loaded()
    count = service.router.replicas.roster.count
    replicas = "1 replica" if count == 1 else f"{count} replicas"
    lines = [
        "",
        f"{config.served_model_name}: {replicas} at TP {config.replica.tp_size} on {info.device}, {info.dtype}, "
        f"context length {info.context_length:,}",
        *(f"  {tier:<8}{size}" for tier, size in _tiers(service)),
        *_warnings(service),
        "",
        f"Ready at {url} (Ctrl-C stops it). Try:",
        "",
        _example(service, url),
        "",
    ]
    return "\n".join(lines)


def _tiers(service: Service) -> Iterator[tuple[str, str]]:
    _, info = service.loaded()
    each = " on each replica" if service.router.replicas.roster.count > 1 else ""
    yield "device", _size(info.device_bytes, info.device_tokens) + each
    if not service.config.replica.cache.enabled:
        yield "cache", "off"
        return
    staging = ", only to stage the store's pages" if info.host_is_staging else ""
    yield "host", _size(info.host_bytes, info.host_tokens) + each + staging if info.host_tokens else "none"
    if (store := service.router.replicas.roster.store) is None:
        yield "store", "none"
    elif (capacity_bytes := store_capacity_bytes(store)) is None:
        yield "store", f"{store.backend}, of a size set by its own servers"
    else:
        place = f" in {path}" if (path := store.settings.get("path")) else ""
        yield "store", f"{_size(capacity_bytes, capacity_bytes // info.bytes_per_token)}, {store.backend}{place}"


def _size(size_bytes: int, num_tokens: int) -> str:
    return f"{format_size(size_bytes):>10}  {num_tokens:>11,} tokens"


def _warnings(service: Service) -> Iterator[str]:
    _, info = service.loaded()
    if info.context_length == info.device_tokens:
        yield "note: the context length is all that the device pool holds; --max-total-tokens sets that"
    if (attached := service.router.replicas.roster.store) and attached.backend == "mooncake":
        yield "warning: Mooncake listens on all interfaces, with no authentication; keep it on a trusted network"
    for link in service.router.replicas.ready():
        if link.status and (store := link.status.cache.store) and not store.up:
            yield (
                f"warning: replica {link.id} cannot use the {store.backend} store: {store.last_error}. "
                "It serves without it, and keeps trying."
            )


def _example(service: Service, url: str) -> str:
    route, body = _example_request(service)
    return f"  curl {url}/v1/{route} -H 'Content-Type: application/json' \\\n    -d {shlex.quote(json.dumps(body))}"


def _example_request(service: Service) -> tuple[str, dict[str, object]]:
    if service.config.is_embedding:
        return "embeddings", {"input": _QUESTION}
    tokenizer, info = service.loaded()
    messages = [{"role": "user", "content": _QUESTION}]
    body: dict[str, object]
    try:
        route, body, prompt_ids = "chat/completions", {"messages": messages}, tokenizer.encode_chat(messages)
    except RequestError:
        route, body, prompt_ids = "completions", {"prompt": _QUESTION}, tokenizer.encode(_QUESTION)
    body["max_tokens"] = max(1, min(64, info.context_length - len(prompt_ids)))
    return route, body
