"""The options of a running server: how an update treats each one, and how two sets of them differ."""

import dataclasses
import os
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from msgspec.structs import replace

from spillover.cluster.config import ServerConfig
from spillover.cluster.fleet.options import Changes
from spillover.cluster.paths import with_absolute_paths
from spillover.errors import ConfigError
from spillover.options import advice
from spillover.options.access import AccessOptions
from spillover.options.advice import dashed
from spillover.options.table import ServeOptions
from spillover.options.translation import ALIASES, as_key

# Every option is in exactly one of these four.
AT_ONCE = {
    *("api_key", "admin_api_key", "allowed_origins", "allowed_hosts", "served_model_name"),
    *("allowed_methods", "allowed_headers", "allow_credentials"),
    *("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"),
    *("max_queued_requests", "max_queued_tokens", "router_policy", "failover_timeout", "drain_timeout"),
    *("dp_size", "min_replicas", "max_replicas", "autoscale_queue_time", "autoscale_down_delay"),
    *("tenants", "disable_log_requests"),
}
STORE = {"hicache_storage_backend", "hicache_storage_backend_extra_config"}  # at once, on every replica or on none
ROLLING = {
    *("model", "revision", "tokenizer_path", "load_format", "random_seed", "context_length"),
    *("json_model_override_args", "dtype", "quantization", "kv_cache_dtype", "attention_backend", "tp_size"),
    *("max_total_tokens", "mem_fraction_static", "page_size", "chunked_prefill_size", "max_running_requests"),
    *("disable_cuda_graph", "enable_torch_compile", "disable_overlap_schedule", "enable_deterministic_inference"),
    *("speculative_algorithm", "speculative_draft_model_path", "speculative_num_draft_tokens"),
    *("radix_eviction_policy", "max_held_share", "hicache_ratio", "hicache_size", "hicache_write_policy"),
    *("hicache_storage_prefetch_policy", "checkpoint_interval"),
    *("max_loras_per_batch", "max_lora_rank", "replica_timeout", "watchdog_timeout"),
    # Only routers read these, so the replicas stay.
    *("skip_tokenizer_init", "chat_template", "default_chat_template_kwargs", "tool_call_parser", "reasoning_parser"),
    *("sampling_defaults", "override_generation_config", "limit_mm_per_prompt", "allowed_media_domains"),
}
FIXED = {
    *("host", "port", "grpc_port", "ray_address", "num_routers", "detach", "replace", "device", "is_embedding"),
    *("disable_radix_cache", "store_secret", "lora_paths"),
    *("log_level", "record_trace", "otlp_traces_endpoint", "metrics_prefix", "prompt_tokens_buckets"),
    *("generation_tokens_buckets", "bucket_time_to_first_token", "bucket_inter_token_latency"),
    "bucket_e2e_request_latency",
}

_REMEDIES = {"lora_paths": "use /load_lora_adapter and /unload_lora_adapter"}
_KEYS = "api_key", "admin_api_key"
_TLS_SWITCHES = "ssl_certfile", "ssl_ca_certs"  # A listener cannot begin or cease to speak TLS under its clients.


@dataclasses.dataclass(frozen=True, repr=False)
class RunningOptions:
    """Implements the fleet's `Options`. It holds what it read from files, and reads one again only when it is named."""

    config: ServerConfig
    values: ServeOptions
    launched: ServeOptions  # what the launch line and its files gave, when they were last read
    folder: str  # where relative paths begin

    access_names: ClassVar = {*AccessOptions.model_fields, "tenants"}  # A tenant's entry is refused without its key.

    @classmethod
    def of(cls, values: ServeOptions) -> Self:
        config, folder = values.server_config(), os.getcwd()
        values = values.model_copy(update={"chat_template": config.chat.template})
        return cls(_for_actors(config, folder), values, values, folder)

    def updated(self, changes: Mapping[str, Any]) -> Self:
        named = {as_key(name): value for name, value in changes.items()}
        if len(named) < len(changes):
            raise ConfigError("an option is given twice, spelt with dashes and with underscores")
        given = ServeOptions.compose({"model": self.values.model}, named)
        unset = {ALIASES.get(name, name) for name, value in named.items() if value is None}
        if "model" in unset:
            raise ConfigError("model cannot be unset; name another")
        new = {
            name: getattr(given, name) for name in (given.model_fields_set | unset) & ServeOptions.model_fields.keys()
        }
        return self._with(new, new.get("chat_template", self.config.options["chat_template"]))

    def taking(self, other: Self, names: Collection[str] | None = None) -> Self:
        new = {name: value for name, value in other.values if names is None or name in names}
        source = other if "chat_template" in new else self
        taken = self._with(new, source.config.options["chat_template"], other.folder if names is None else None)
        launched = self.launched.model_copy(update={name: getattr(other.launched, name) for name in new})
        return dataclasses.replace(taken, launched=launched)

    def reloaded(self, relaunched: Self) -> Self:
        """A closed terminal sends SIGHUP too, and must not bring back a key that `PUT /config` has revoked."""
        taken = self.taking(relaunched, _differing(self.launched, relaunched.values))
        return dataclasses.replace(taken, launched=relaunched.values)

    def answering_to(self, names: Collection[str]) -> Self:
        if self.values.served_model_name:
            return self
        others = tuple(name for name in names if name != self.config.served_model_name)
        return dataclasses.replace(self, config=replace(self.config, other_model_names=others))

    def changes_from(self, old: Self) -> Changes:
        names, mistakes = _differing(old.values, self.values), []
        for name in names:
            was_set, is_set = bool(getattr(old.values, name)), bool(getattr(self.values, name))
            if name not in AT_ONCE | STORE | ROLLING:
                remedy = _REMEDIES.get(name, "restart it")
                mistakes.append(f"{dashed(name)} cannot change while the server runs; {remedy}")
            elif name in _KEYS and not is_set:
                mistakes.append(f"{dashed(name)} cannot be removed, which would open the server; give another key")
            elif name in _TLS_SWITCHES and was_set != is_set:
                mistakes.append(f"{dashed(name)} cannot be added or removed while the server runs; restart it")
        if mistakes:
            raise ConfigError(advice.joined(mistakes))
        return Changes(names, rolls=not ROLLING.isdisjoint(names), has_store=not STORE.isdisjoint(names))

    def _with(self, new: dict[str, Any], template_name: str | None, folder: str | None = None) -> Self:
        values, folder = self.values.model_copy(update=new), folder or self.folder
        config = replace(config := values.server_config(), options=config.options | {"chat_template": template_name})
        values = values.model_copy(update={"chat_template": config.chat.template})
        changed = dataclasses.replace(self, config=_for_actors(config, folder), values=values, folder=folder)
        return changed if self.values.served_model_name else changed.answering_to(self.config.model_names)


def _differing(old: ServeOptions, new: ServeOptions) -> list[str]:
    return [name for name, value in new if value != getattr(old, name) and name != "replace"]


def _for_actors(config: ServerConfig, folder: str) -> ServerConfig:
    return config if config.ray_address is None else with_absolute_paths(config, folder)
