"""A server's settings, as checked values that can cross a process boundary."""

from typing import Any, Literal

from msgspec import Struct

from spillover.workers.config import ReplicaConfig

RouterPolicy = Literal["least_loaded", "round_robin"]


class ServerConfig(Struct, frozen=True, kw_only=True):
    replica: ReplicaConfig  # of every replica; the launcher fills in `replicas_on_machine`
    served_model_name: str
    is_embedding: bool = False  # refuse to generate
    host: str = "127.0.0.1"
    port: int = 30000  # 0 takes any free port

    dp_size: int = 1
    ray_address: str | None = None  # `auto`, an address, or `local` to start Ray here; None means child processes
    router_policy: RouterPolicy = "least_loaded"
    max_queued_requests: int | None = None  # of a replica, not yet at their first token; None is 1,024

    metrics_prefix: str = "spillover"
    options: dict[str, Any] = {}  # as the user gave them, without secrets; shown by /server_info
