"""The OpenAPI document: FastAPI's account of the requests, with the replies, errors and keys that it cannot see."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from spillover.cluster.api import shapes
from spillover.cluster.api.http.gate import OPEN_PATHS

Json = dict[str, Any]

_REPLIES: dict[str, Any] = {
    "post /v1/completions": shapes.Completion,
    "post /v1/chat/completions": shapes.ChatCompletion,
    "post /v1/embeddings": shapes.Embeddings,
    "get /v1/models": shapes.Models,
    "get /v1/models/{model}": shapes.Model,
    **dict.fromkeys(["post /v1/tokenize", "post /tokenize"], shapes.Tokenized),
    **dict.fromkeys(["post /v1/detokenize", "post /detokenize"], shapes.Detokenized),
    "post /generate": shapes.GenerateReply | list[shapes.GenerateReply],
    "post /encode": shapes.EncodeReply | list[shapes.EncodeReply],
    **dict.fromkeys(["get /model_info", "get /get_model_info"], shapes.ModelInfo),
    **dict.fromkeys(["get /health", "get /ready"], shapes.Healthy),
    "get /server_info": shapes.ServerInfo,
    **dict.fromkeys(["post /flush_cache", "post /shutdown"], shapes.Done),
    "post /hicache/storage-backend/clear": shapes.Cleared,
    "get /hicache/storage-backend": shapes.Store,
    **dict.fromkeys(["put /hicache/storage-backend", "delete /hicache/storage-backend"], shapes.StoreChanged),
    "get /replicas": shapes.Replicas,
    **dict.fromkeys(["put /replicas", "post /replicas/{replica_id}/drain"], shapes.ReplicasChanged),
    "post /replicas/{replica_id}/probe": shapes.Probed,
}
_EVENTS = {
    "post /v1/completions": shapes.Completion,
    "post /v1/chat/completions": shapes.ChatChunk,
    "post /generate": shapes.GenerateReply,
}
_NOT_JSON: dict[str, Json] = {"get /metrics": {"text/plain": {"schema": {"type": "string"}}}, "post /abort_request": {}}

_DESCRIPTION = """\
OpenAI's and SGLang's routes, and the operator's. In a body, unknown fields are ignored and null means the default.
A privacy field that is misspelt or out of place is refused.
The operator's routes refuse an argument that is unknown, repeated or empty.
A stream's events are JSON, an error if it fails midway, and at last `[DONE]`."""
_ERRORS = {
    "4XX": "400 invalid, 401 no valid key, 403 not the admin or a web page, 404 another model, 408 sent too slowly, "
    "413 too large, 422 crashes replicas, 429 queue full",
    "500": "The model computed a value that is not finite",
    "503": "Loading, stopping, or no replica can serve",
}


def document(app: FastAPI) -> Json:
    described = get_openapi(title=app.title, version=app.version, description=_DESCRIPTION, routes=app.routes)
    components = described["components"]
    kinds = {*_REPLIES.values(), *_EVENTS.values(), shapes.Error}
    found, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds], ref_template="#/components/schemas/{model}"
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}
    for shape in definitions["$defs"].values():
        for field in shape["properties"].values():
            field.pop("default", None)  # It only marks a field that may be absent.
    requests = {name: schema for name, schema in components["schemas"].items() if "ValidationError" not in name}
    components["schemas"] = dict(**requests, **definitions["$defs"])  # Raises if a name is taken twice.
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer", "description": "If any is set."}}

    error = {"application/json": {"schema": schemas[shapes.Error]}}
    for path, operations in described["paths"].items():
        for method, operation in operations.items():
            content = _content(f"{method} {path}", schemas)
            operation["security"] = [] if path in OPEN_PATHS else [{"key": []}, {}]
            operation["responses"] = {
                "200": operation["responses"]["200"] | ({} if content is None else {"content": content}),
                **{status: {"description": text, "content": error} for status, text in _ERRORS.items()},
            }
    return described


def _content(route: str, schemas: dict[Any, Json]) -> Json | None:
    """None leaves a route as FastAPI describes it."""
    if route not in _REPLIES:
        return _NOT_JSON.get(route)
    content: Json = {"application/json": {"schema": schemas[_REPLIES[route]]}}
    if route in _EVENTS:  # An event's data is not always JSON, so its usual shape is only noted.
        event = {"type": "object", "required": ["data"], "properties": {"data": {"type": "string"}}}
        content["text/event-stream"] = {"schema": event, "x-data-schema": schemas[_EVENTS[route]]}
    return content
