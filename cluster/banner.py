"""The banner that the server prints once it is ready: each tier's size, warnings, and a request to paste.

Programs wait for its `Ready at URL` line, so it is printed as plain text at every log level.
"""

import json
import shlex
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

from spillover.cluster.api.service import Service
from spillover.cluster.config import AccessConfig
from spillover.cluster.listener import is_loopback, url
from spillover.cluster.tls import certified_names
from spillover.cluster.transport.wire import authority
from spillover.errors import RequestError
from spillover.process.logs import escape
from spillover.units import format_size
from spillover.workers.messages import ReplicaInfo

_PROTECTIONS = {"none": "not encrypted", "sign": "signed", "encrypt": "encrypted"}
_MAX_LISTED_ADAPTERS = 8  # that it names
_QUESTION = "Why is the sky blue?"
_TOKEN_IDS = [1, 2, 3]


def banner(service: Service, listener: socket.socket) -> str:
    config = service.config
    address = url(listener, tls=bool(config.access.certfile))
    info = service.info
    count = service.router.replicas.roster.count
    num_loading = count - len(service.router.replicas.ready())
    replicas = "1 replica" if count == 1 else f"{count} replicas"
    dtype = f"{info.dtype} with {info.quantization} weights" if info.quantization else info.dtype
    lines = [
        "",
        f"{config.served_model_name}: {replicas} at TP {config.replica.tp_size} on {info.device}, {dtype}, "
        f"context length {info.context_length:,}",
        *(f"  {tier:<8}{size}" for tier, size in _tiers(service)),
        *_checkpoints(info),
        *_adapters(list(service.router.replicas.roster.adapters)),
        *_warnings(service),
        *([f"note: {num_loading} of the replicas have yet to load"] if num_loading > 0 else []),
        *(() if is_loopback(listener) else exposure(config.access, config.host)),
        "",
        f"Ready at {address} ({'detached' if config.detach else 'Ctrl-C stops it'}). Try{_needs(config.access)}:",
        "",
        *_example(service, address),
        "",
    ]
    return "\n".join(map(escape, lines))


def exposure(access: AccessConfig, host: str) -> Iterator[str]:
    """Yields the warnings for a server that listens beyond loopback."""
    if not access.tenants and not access.client_ca_file:
        yield f"warning: anyone who can reach {host} can use this server and its cache; --api-key closes it"
    if (access.tenants or access.admin_key) and not access.certfile:
        yield "warning: keys cross the network in the clear, unless a proxy adds TLS; --ssl-certfile adds it here"
    if not access.admin_key:
        yield "note: the admin routes are off; --admin-api-key turns them on"


def _needs(access: AccessConfig) -> str:
    needs = [
        *(["one key in SPILLOVER_API_KEY"] if access.tenants else []),
        *(["a client's certificate and key files in CLIENT_CERT and CLIENT_KEY"] if access.client_ca_file else []),
    ]
    return f", with {' and '.join(needs)}" if needs else ""


def _tiers(service: Service) -> Iterator[tuple[str, str]]:
    info = service.info
    each = " on each replica" if service.router.replicas.roster.count > 1 else ""
    yield "device", _size(info.device_bytes, _longest_request(info)) + each
    if not service.config.replica.cache.enabled:
        yield "cache", "off"
        return
    staging = ", only to stage the store's pages" if info.host_is_staging else ""
    yield "host", _size(info.host_bytes, info.host_tokens) + each + staging if info.host_tokens else "none"
    if (store := service.router.replicas.roster.store) is None:
        yield "store", "none"
    elif store.capacity_bytes is None:
        yield "store", f"{store.backend}, {_PROTECTIONS[store.protection]}, of a size set by its own servers"
    else:
        place = f" in {path}" if (path := store.settings.get("path")) else ""
        if store.backend == "mooncake" and service.config.ray_address is not None:
            place = " on each machine"
        size = _size(store.capacity_bytes, store.capacity_bytes // info.bytes_per_token)
        yield "store", f"{size}, {store.backend}{place}, {_PROTECTIONS[store.protection]}"


def _longest_request(info: ReplicaInfo) -> int:
    """The tokens that the device pool holds, beside one request's windows and state."""
    return info.layout.max_tokens(info.device_tokens // info.page_size, info.page_size)


def _size(size_bytes: int, num_tokens: int) -> str:
    return f"{format_size(size_bytes):>10}  {num_tokens:>11,} tokens"


def _checkpoints(info: ReplicaInfo) -> Iterator[str]:
    """Windows and states share each tier's room with the tokens."""
    layout, size = info.layout, info.page_size
    if layout.bounded:
        kept = size * layout.num_checkpoint_pages(info.context_length, size)
        running = size * layout.num_bounded_pages(info.context_length, size)
        yield (
            f"  a checkpoint of the {'state' if layout.has_state else 'windows'} takes the room of {kept:,} tokens "
            f"({format_size(kept * info.bytes_per_token)}), and a running request that of {running:,} more than its own"
        )


def _adapters(names: list[str]) -> Iterator[str]:
    if names:
        more = f" and {len(names) - _MAX_LISTED_ADAPTERS} more" if len(names) > _MAX_LISTED_ADAPTERS else ""
        yield f"adapters, to send as the model: {', '.join(names[:_MAX_LISTED_ADAPTERS])}{more}"


def _warnings(service: Service) -> Iterator[str]:
    info = service.info
    if info.context_length == _longest_request(info):
        yield "note: the context length is all that the device pool holds; --max-total-tokens sets that"
    if (attached := service.router.replicas.roster.store) and attached.backend == "mooncake":
        harm = "read and forge" if attached.protection == "none" else "delete"
        yield f"warning: Mooncake listens on all interfaces, and whoever reaches it can {harm} pages"
    for link in service.router.replicas.ready():
        store = link.status.cache.store if link.status else None
        if store and not store.up:
            yield (
                f"warning: replica {link.id} cannot use the {store.backend} store: {store.last_error}. "
                "It serves without it, and keeps trying."
            )
        elif store and store.degraded:
            yield f"warning: the {store.backend} store is degraded for replica {link.id}: {store.last_error}"


def _example(service: Service, address: str) -> Iterator[str]:
    """Yields a curl command. Keys appear in it as shell variables."""
    access = service.config.access
    route, body = _example_request(service)
    target, *lines = _tls_arguments(access, address) if access.certfile else [address]
    if access.tenants:
        lines.append('-H "Authorization: Bearer $SPILLOVER_API_KEY"')
    yield f"  curl {shlex.quote(f'{target}/v1/{route}')} -H 'Content-Type: application/json' \\"
    yield from (f"    {line} \\" for line in lines)
    yield f"    -d {shlex.quote(json.dumps(body))}"


def _tls_arguments(access: AccessConfig, address: str) -> Iterator[str]:
    """Yields a URL whose host the certificate covers, then curl's TLS arguments."""
    parts, names = urlsplit(address), certified_names(access)
    trust = f"--cacert {shlex.quote(access.certfile or '')}"
    if not names:
        yield from (address, "--insecure")
    elif parts.hostname in names:
        yield from (address, trust)
    else:
        yield f"https://{authority(names[0].replace('*', 'www'), parts.port or 443)}"
        yield f"--connect-to {shlex.quote(f'::{parts.netloc}')} {trust}"
    if access.client_ca_file:
        yield '--cert "$CLIENT_CERT" --key "$CLIENT_KEY"'


def _example_request(service: Service) -> tuple[str, dict[str, object]]:
    tokenizer, info = service.preprocessor.tokenizer, service.info
    if service.config.is_embedding:
        return "embeddings", {"input": _QUESTION if tokenizer else _TOKEN_IDS}
    messages = [{"role": "user", "content": _QUESTION}]
    body: dict[str, object]
    if tokenizer is None:
        route, body, prompt_ids = "completions", {"prompt": _TOKEN_IDS}, _TOKEN_IDS
    else:
        try:
            prompt_ids = tokenizer.encode(tokenizer.render_chat(messages), add_special_tokens=False)
            route, body = "chat/completions", {"messages": messages}
        except RequestError:
            route, body, prompt_ids = "completions", {"prompt": _QUESTION}, tokenizer.encode(_QUESTION)
    body["max_tokens"] = max(1, min(64, info.context_length - len(prompt_ids)))
    return route, body
