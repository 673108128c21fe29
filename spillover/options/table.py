"""Declares every option once, with its type, default and help, and turns the options into a configuration.

The flags, the keys of a config file, the keywords of `Engine` and the manual's tables all come from these classes.
Other servers' names for them are in other_servers.py.
"""

import os
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from msgspec import Struct
from msgspec.structs import replace
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from spillover.cluster.buckets import Buckets
from spillover.cluster.config import Autoscaling, LogLevel, RouterPolicy, ServerConfig, Timeouts, TraceConfig
from spillover.cluster.inputs.chat.config import ChatConfig
from spillover.cluster.inputs.params import MODEL_DEFAULT_FIELDS
from spillover.errors import ConfigError
from spillover.hicache.config import CacheConfig, EvictionPolicy, PrefetchPolicy, StoreConfig, WritePolicy
from spillover.hicache.store.attach import public_settings, store_config
from spillover.hicache.store.secret import secret_from_environment
from spillover.options import advice
from spillover.options.access import AccessOptions, Hosts
from spillover.options.advice import dashed
from spillover.options.chat_template import read_template
from spillover.options.collector import find_collector
from spillover.options.tenants import TenantOptions
from spillover.options.translation import ALIASES, translate_names, translate_values
from spillover.options.value_types import (
    BucketRule,
    ChatTemplate,
    Count,
    ExtraConfig,
    File,
    Fraction,
    HostSize,
    ImagesPerPrompt,
    Integer,
    JsonObject,
    LoraPaths,
    MetricName,
    ModelNames,
    Name,
    NameOrFolder,
    PageSize,
    Port,
    Ratio,
    ReasoningParser,
    SamplingOverrides,
    Seconds,
    Share,
    SpeculativeAlgorithm,
    StoreSecret,
    TemplateArguments,
    Tokens,
    ToolCallParser,
)
from spillover.workers.config import Quantization, ReplicaConfig

_EXTRA_CONFIG = "hicache_storage_backend_extra_config"


def _option(default: Any, text: str) -> Any:
    return Field(default, description=text)


_DEFAULT = ReplicaConfig(model="")
_SERVER = ServerConfig(replica=_DEFAULT, served_model_name="")
_AUTOSCALING = Autoscaling(min_replicas=1, max_replicas=1)


class ReplicaOptions(BaseModel):
    """The options that a server and an `Engine` share."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, str_strip_whitespace=True)

    model: Name = Field(description="a Hugging Face model name, or a folder")
    revision: Name = _option(_DEFAULT.revision, "branch, tag or commit on the hub")
    tokenizer_path: NameOrFolder | None = _option(None, "a tokenizer's hub name or folder (default: the model's)")
    load_format: Literal["auto", "dummy"] = _option("auto", "dummy uses random weights")
    random_seed: Integer = _option(_DEFAULT.random_seed, "seed of dummy weights")
    context_length: Tokens | None = _option(None, "most tokens in prompt plus output (default: the model's)")
    json_model_override_args: JsonObject = _option({}, "keys that replace those of the model's config.json, as JSON")

    device: Literal["auto", "cpu", "cuda"] = _option("auto", "auto is cuda if there is a GPU")
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = _option(
        "auto", "auto is float32 on a CPU, the checkpoint's on a GPU"
    )
    quantization: Quantization | None = _option(
        None, "fp8, int8 or int4 quantises a model while it loads; leave it out for a quantised checkpoint"
    )
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = _option(
        "auto", "auto is the model's dtype; fp8_e4m3 loses some accuracy"
    )
    attention_backend: Literal["auto", "triton", "flashinfer", "cpu", "torch"] = _option(
        "auto", "auto is triton on a GPU, else cpu for float32, else torch"
    )
    tp_size: Count = _option(_DEFAULT.tp_size, "tensor-parallel ranks per replica")

    max_total_tokens: Tokens | None = _option(None, "device pool size in tokens (default: fitted)")
    mem_fraction_static: Fraction = _option(
        _DEFAULT.mem_fraction_static, "share of GPU memory for weights, activations and device pool"
    )
    page_size: PageSize = _option(_DEFAULT.cache.page_size, "tokens per page: a power of two, 4 to 1024")
    chunked_prefill_size: Annotated[Tokens, Field(le=2**20)] | None = _option(
        None, "most tokens per step (default: fitted)"
    )
    max_running_requests: Annotated[Count, Field(le=2**14)] | None = _option(
        None, "most running requests per replica (default: fitted)"
    )
    disable_cuda_graph: bool = _option(False, "run steps without CUDA graphs or CPU recordings")
    enable_torch_compile: bool = _option(False, "use torch.compile")
    disable_overlap_schedule: bool = _option(False, "do not schedule a step while another runs")
    enable_deterministic_inference: bool = _option(
        False, "on a GPU, give the same bits in any batch and from any tier, as the cpu backend always does"
    )

    speculative_algorithm: SpeculativeAlgorithm = _option(
        "auto", "where drafts come from; auto is standalone if there is a draft model, else ngram"
    )
    speculative_draft_model_path: NameOrFolder | None = _option(
        None, "a small model with the same tokenizer: a hub name or a folder"
    )
    speculative_num_draft_tokens: Annotated[Count, Field(le=64)] = _option(
        _DEFAULT.speculative_num_draft_tokens, "most tokens drafted for a request in a step; fewer when that is faster"
    )

    disable_radix_cache: bool = _option(False, "turn off every cache tier")
    radix_eviction_policy: EvictionPolicy = _option(_DEFAULT.cache.eviction_policy, "which pages are evicted first")
    max_held_share: Share = _option(
        _DEFAULT.cache.max_held_share, "share of each pool, and of the store, that holds may take; 0 ignores them"
    )
    checkpoint_interval: Count = _option(
        _DEFAULT.cache.checkpoint_interval, "most tokens between the cached checkpoints of a model's windows or state"
    )
    hicache_ratio: Ratio = _option(
        _DEFAULT.cache.host_ratio, "host pool size over device pool size; 0 keeps only a buffer for the store"
    )
    hicache_size: HostSize = _option(
        None, "host pool per replica, like 40GiB; a bare number is GB; overrides the ratio"
    )
    hicache_write_policy: WritePolicy = _option(_DEFAULT.cache.write_policy, "when pages are copied to lower tiers")
    hicache_storage_backend: Name = _option("file", "file, mooncake, valkey, s3, a plug-in, or none")
    hicache_storage_backend_extra_config: ExtraConfig = _option({}, "the store's settings: JSON or @FILE")
    store_secret: StoreSecret = Field(
        default_factory=secret_from_environment,
        exclude=True,
        description="encrypts stored pages and hides their names (default: SPILLOVER_STORE_SECRET)",
    )
    hicache_storage_prefetch_policy: PrefetchPolicy = _option(
        _DEFAULT.cache.prefetch_policy, "how long a request waits for the store"
    )

    max_loras_per_batch: Annotated[Count, Field(le=256)] = _option(
        _DEFAULT.max_loras_per_batch, "adapters that the device holds, and so that one step runs"
    )
    max_lora_rank: Annotated[Count, Field(le=1024)] | None = _option(
        None, "highest rank of an adapter; if set, a GPU reserves slots for it (default: up to 512, none reserved)"
    )

    @classmethod
    def compose(cls, *sources: Mapping[str, Any]) -> Self:
        """Merges and checks several sources of options. A later source wins, and None leaves an option unset."""
        given: dict[str, Any] = {}
        mistakes: list[str] = []
        for source in sources:
            named, unknown = translate_names(source, cls.model_fields, ServeOptions.model_fields)
            given |= named
            mistakes += unknown
        values, refused = translate_values(given)
        mistakes += refused
        try:
            options = cls.model_validate(values)
        except ValidationError as error:
            firsts = {each["loc"][0]: each for each in reversed(error.errors())}  # One line is enough for an option.
            raise ConfigError(advice.joined([*mistakes, *map(_explain, reversed(firsts.values()))])) from None
        if mistakes:
            raise ConfigError(advice.joined(mistakes))
        return options

    @classmethod
    def names(cls) -> list[str]:
        return [*cls.model_fields, *(alias for alias, name in ALIASES.items() if name in cls.model_fields)]

    def _namesakes(self, config: type[Struct], *, but: Collection[str] = ()) -> dict[str, Any]:
        """The options that pass unchanged into the fields of `config` that have their names."""
        return {name: value for name, value in self if name in config.__struct_fields__ and name not in but}

    def replica_config(self, replicas_on_machine: int = 1, max_replicas: int = 1) -> ReplicaConfig:
        return ReplicaConfig(
            **self._namesakes(ReplicaConfig, but=["speculative_algorithm"]),
            speculative_algorithm=self._speculative_algorithm(),
            model_overrides=self.json_model_override_args,
            deterministic=self.enable_deterministic_inference,
            cuda_graphs=not self.disable_cuda_graph,
            torch_compile=self.enable_torch_compile,
            replicas_on_machine=replicas_on_machine,
            plans_in_flight=1 if self.disable_overlap_schedule else _DEFAULT.plans_in_flight,
            cache=CacheConfig(
                enabled=not self.disable_radix_cache,
                page_size=self.page_size,
                host_ratio=self.hicache_ratio,
                host_size_bytes=self.hicache_size,
                eviction_policy=self.radix_eviction_policy,
                write_policy=self.hicache_write_policy,
                prefetch_policy=self.hicache_storage_prefetch_policy,
                checkpoint_interval=self.checkpoint_interval,
                max_held_share=self.max_held_share,
                max_replicas=max_replicas,
                store=self.store_config(),
                store_secret=self.store_secret,
            ),
        )

    def _speculative_algorithm(self) -> Literal["auto", "none", "ngram", "standalone"]:
        algorithm, has_draft_model = self.speculative_algorithm, self.speculative_draft_model_path is not None
        if algorithm == "auto":
            return "standalone" if has_draft_model else "auto"
        if algorithm == "standalone" and not has_draft_model:
            raise ConfigError("speculative-algorithm standalone needs speculative-draft-model-path")
        if algorithm != "standalone" and has_draft_model:
            raise ConfigError(f"speculative-algorithm {algorithm} uses no speculative-draft-model-path; leave one out")
        return algorithm

    def store_config(self) -> StoreConfig | None:
        if self.disable_radix_cache:
            return None
        return store_config(self.hicache_storage_backend, self.hicache_storage_backend_extra_config, self.store_secret)


class EngineOptions(ReplicaOptions):
    lora_paths: LoraPaths = _option({}, "adapters to load at the start, each a peft folder or a hub name")

    limit_mm_per_prompt: ImagesPerPrompt = _option(
        _SERVER.max_images_per_prompt, 'most images in a prompt: N, image=N or {"image": N}'
    )
    allowed_media_domains: Hosts = _option((), "hosts from which an image's URL may be downloaded")

    skip_tokenizer_init: bool = _option(False, "take and return only token ids")
    chat_template: ChatTemplate | None = _option(
        None, "a Jinja file, the name of one of the tokenizer's templates, or the text (default: the model's)"
    )
    default_chat_template_kwargs: TemplateArguments = _option({}, "the template's arguments, as JSON; a request's win")
    sampling_defaults: Literal["model", "openai"] = _option("model", "openai ignores the model's generation config")
    override_generation_config: SamplingOverrides = _option(
        {}, "sampling defaults that replace the model's, as JSON; a request's win"
    )
    tool_call_parser: ToolCallParser = _option(_SERVER.chat.tool_call_parser, "format of the model's tool calls")
    reasoning_parser: ReasoningParser = _option(_SERVER.chat.reasoning_parser, "format of the model's reasoning")

    def sampling_overrides(self) -> dict[str, Any]:
        dropped = MODEL_DEFAULT_FIELDS if self.sampling_defaults == "openai" else ()
        return dict.fromkeys(dropped) | self.override_generation_config

    def chat_config(self) -> ChatConfig:
        if self.skip_tokenizer_init and (self.chat_template or self.default_chat_template_kwargs):
            raise ConfigError("skip-tokenizer-init takes no chats; leave out it, or the chat template's options")
        return ChatConfig(
            **self._namesakes(ChatConfig),
            template=self.chat_template and read_template(self.chat_template),
            default_arguments=self.default_chat_template_kwargs,
        )


class ServeOptions(TenantOptions, AccessOptions, EngineOptions):
    host: Name = _option(_SERVER.host, "address to listen on")
    port: Port = _option(_SERVER.port, "HTTP port; 0 picks a free one")
    served_model_name: ModelNames | None = _option(None, "names in the API; replies have the first (default: MODEL)")
    is_embedding: bool = _option(False, "serve only embeddings")

    grpc_port: Port | None = _option(None, "also serve gRPC on this port")

    dp_size: Count = _option(_SERVER.dp_size, "replicas at the start")
    min_replicas: Count | None = _option(None, "fewest replicas when autoscaling (default: dp-size)")
    max_replicas: Count | None = _option(None, "most replicas; turns on autoscaling")
    autoscale_queue_time: Seconds = _option(_AUTOSCALING.queue_time_s, "seconds of queueing before scaling up")
    autoscale_down_delay: Seconds = _option(_AUTOSCALING.down_delay_s, "seconds of spare capacity before scaling down")
    replica_timeout: Seconds = _option(_SERVER.timeouts.replica_s, "seconds of silence before a replica is replaced")
    watchdog_timeout: Seconds = _option(
        300.0, "seconds in one step before a replica is replaced; longer for a large image"
    )
    failover_timeout: Seconds = _option(_SERVER.timeouts.failover_s, "seconds a request waits for a replica")
    drain_timeout: Seconds = _option(_SERVER.timeouts.drain_s, "seconds to finish requests, then again to store pages")
    ray_address: Name | None = _option(None, "run on Ray: auto, HOST:PORT, or local to start it (default: no Ray)")
    num_routers: Count = _option(_SERVER.num_routers, "number of routers, on Ray")
    detach: bool = _option(False, "on Ray, return once ready and keep serving")
    replace: bool = _option(False, "with detach, roll a running deployment to these options and this version")
    router_policy: RouterPolicy = _option(_SERVER.router_policy, "how a replica is picked")
    max_queued_requests: Count = _option(_SERVER.max_queued_requests, "queued requests per replica before a 429")
    max_queued_tokens: Count = _option(_SERVER.max_queued_tokens, "queued prompt tokens per replica before a 429")

    metrics_prefix: MetricName = _option(
        _SERVER.metrics_prefix, "prefix of metric names; sglang suits SGLang's dashboards"
    )
    record_trace: File | None = _option(None, "append hashed requests to this file, for `spillover plan`")
    otlp_traces_endpoint: Name | None = _option(
        None, "send OpenTelemetry spans here: HOST:4317 for gRPC, or http://HOST:4318/v1/traces"
    )
    prompt_tokens_buckets: BucketRule = _option(
        None, "histogram buckets: default, tse MIDDLE BASE COUNT, or custom V..."
    )
    generation_tokens_buckets: BucketRule = _option(None, "histogram buckets, in tokens")
    bucket_time_to_first_token: BucketRule = _option(None, "histogram buckets, in seconds")
    bucket_inter_token_latency: BucketRule = _option(None, "histogram buckets, in seconds")
    bucket_e2e_request_latency: BucketRule = _option(None, "histogram buckets, in seconds")
    disable_log_requests: bool = _option(False, "turn off the request log")
    log_level: LogLevel = _option(_SERVER.log_level, "lowest level logged")

    def server_config(self) -> ServerConfig:
        replica = self.replica_config(replicas_on_machine=self.dp_size, max_replicas=self.max_replicas or self.dp_size)
        store, autoscaling = replica.cache.store, self._autoscaling()
        ray_address = None if self.ray_address == "none" else self.ray_address
        if self.num_routers > 1 and ray_address is None:
            raise ConfigError("num-routers needs ray-address: without Ray, the one router is this process")
        if self.detach and ray_address in (None, "local"):
            raise ConfigError("detach needs a Ray cluster that outlives this command; give ray-address auto")
        if self.replace and not self.detach:
            raise ConfigError("replace needs detach; `spillover update` changes a server that is not detached")
        names = [given] if isinstance(given := self.served_model_name or self.model, str) else given
        if taken := [name for name in names if name in self.lora_paths]:
            raise ConfigError(f"lora-paths: {taken[0]!r} is the served model's name; give the adapter another")
        return ServerConfig(
            **self._namesakes(ServerConfig, but=("served_model_name", "dp_size", "ray_address", "tenants")),
            replica=replace(replica, silence_s=self.replica_timeout, watchdog_s=self.watchdog_timeout),
            served_model_name=names[0],
            other_model_names=tuple(names[1:]),
            chat=self.chat_config(),
            sampling_overrides=self.sampling_overrides(),
            max_images_per_prompt=self.limit_mm_per_prompt,
            access=self.access_config(),
            tenants=self.tenant_configs(self.api_key),
            dp_size=max(self.dp_size, self.min_replicas or 1),
            autoscaling=autoscaling,
            timeouts=Timeouts(
                replica_s=self.replica_timeout, failover_s=self.failover_timeout, drain_s=self.drain_timeout
            ),
            ray_address=ray_address,
            trace=TraceConfig(path=self.record_trace, key=secrets.token_bytes(32)) if self.record_trace else None,
            collector=find_collector(self.otlp_traces_endpoint, os.environ) if self.otlp_traces_endpoint else None,
            buckets=Buckets(
                prompt_tokens=self.prompt_tokens_buckets,
                generation_tokens=self.generation_tokens_buckets,
                time_to_first_token_s=self.bucket_time_to_first_token,
                inter_token_latency_s=self.bucket_inter_token_latency,
                e2e_request_latency_s=self.bucket_e2e_request_latency,
            ),
            log_requests=not self.disable_log_requests,
            options=self.model_dump() | {_EXTRA_CONFIG: public_settings(store) if store else {}},
        )

    def _autoscaling(self) -> Autoscaling | None:
        if self.max_replicas is None:
            if self.min_replicas is not None:
                raise ConfigError("min-replicas needs max-replicas, which turns autoscaling on")
            return None
        for name, count in ("min-replicas", self.min_replicas or 1), ("dp-size", self.dp_size):
            if count > self.max_replicas:
                raise ConfigError(f"{name} is {count}, which is more than max-replicas, {self.max_replicas}")
        return Autoscaling(
            min_replicas=self.min_replicas or self.dp_size,
            max_replicas=self.max_replicas,
            queue_time_s=self.autoscale_queue_time,
            down_delay_s=self.autoscale_down_delay,
        )


def _explain(error: Mapping[str, Any]) -> str:
    """Rewords one of pydantic's errors as a line that names the option."""
    name = error["loc"][0]
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, ConfigError):
        return str(cause)
    if error["type"] == "missing":
        return "no model given; name one on the Hugging Face hub, or a folder"
    if name == _EXTRA_CONFIG:  # Its value may hold secrets.
        return f"{dashed(name)} should be a mapping from names to values"
    problem = cause or re.sub(r"^(Input|String) |, unable to parse.*|, got .*", "", error["msg"])
    return f"{dashed(name)} {problem}, not {error['input']!r}"
