"""From options to the configuration that they compose."""

import dataclasses
import json
import re
from operator import attrgetter
from pathlib import Path

import msgspec
import pytest

from spillover import Completion, Embedding, Engine, SamplingParams
from spillover.cluster.config import ServerConfig
from spillover.cluster.inputs.params import MODEL_DEFAULT_FIELDS
from spillover.cluster.tenants import TenantConfig
from spillover.errors import ConfigError
from spillover.options import config_file
from spillover.options.advice import dashed
from spillover.options.table import EngineOptions, ServeOptions
from spillover.workers.config import ReplicaConfig
from tests.checkout import ROOT

pytestmark = pytest.mark.quick

DOCS = ROOT / "docs" / "reference"
MANUAL = (DOCS / "options.md").read_text()
EXTRA = "hicache_storage_backend_extra_config"
FOUR_IMAGES = ["4", "image=4", "image=4, video=0", '{"image": 4, "audio": 0}', {"image": {"count": 4, "width": 512}}]

# Each option, a value as a flag would give it, where that lands, and as what.
EFFECTS = [
    ("model", "other", "replica.model", "other"),
    ("revision", "0123", "replica.revision", "0123"),
    ("tokenizer_path", "owner/other", "replica.tokenizer_path", "owner/other"),
    ("tokenizer_path", Path("/models/other"), "replica.tokenizer_path", "/models/other"),
    ("max_loras_per_batch", "2", "replica.max_loras_per_batch", 2),
    ("max_lora_rank", "64", "replica.max_lora_rank", 64),
    ("lora_paths", ["sql=/a"], "lora_paths", {"sql": "/a"}),
    ("allowed_media_domains", ["A.test", "*.b.test"], "allowed_media_domains", ("a.test", "*.b.test")),
    *(("limit_mm_per_prompt", value, "max_images_per_prompt", 4) for value in FOUR_IMAGES),
    ("limit_mm_per_prompt", '{"image": 0}', "max_images_per_prompt", 0),
    ("load_format", "dummy", "replica.load_format", "dummy"),
    ("random_seed", "7", "replica.random_seed", 7),
    ("context_length", "512", "replica.context_length", 512),
    ("json_model_override_args", '{"rope_theta": 7}', "replica.model_overrides", {"rope_theta": 7}),
    ("override_generation_config", '{"top_k": "7"}', "sampling_overrides", {"top_k": 7}),
    ("context_length", "25.6k", "replica.context_length", 25600),
    ("chunked_prefill_size", "2K", "replica.chunked_prefill_size", 2048),
    ("sampling_defaults", "openai", "sampling_overrides", dict.fromkeys(MODEL_DEFAULT_FIELDS)),
    ("device", "cpu", "replica.device", "cpu"),
    ("dtype", "bfloat16", "replica.dtype", "bfloat16"),
    ("attention_backend", "torch", "replica.attention_backend", "torch"),
    ("attention_backend", "flashinfer", "replica.attention_backend", "flashinfer"),
    ("quantization", "int4", "replica.quantization", "int4"),
    ("kv_cache_dtype", "fp8_e4m3", "replica.kv_cache_dtype", "fp8_e4m3"),
    ("disable_cuda_graph", "true", "replica.cuda_graphs", False),
    ("enable_torch_compile", "true", "replica.torch_compile", True),
    ("tp_size", "3", "replica.tp_size", 3),
    ("max_total_tokens", "4096", "replica.max_total_tokens", 4096),
    ("mem_fraction_static", "0.5", "replica.mem_fraction_static", 0.5),
    ("page_size", "16", "replica.cache.page_size", 16),
    ("chunked_prefill_size", "32", "replica.chunked_prefill_size", 32),
    ("max_running_requests", "5", "replica.max_running_requests", 5),
    ("disable_overlap_schedule", "true", "replica.plans_in_flight", 1),
    ("enable_deterministic_inference", "true", "replica.deterministic", True),
    ("speculative_algorithm", "NONE", "replica.speculative_algorithm", "none"),
    ("speculative_draft_model_path", "owner/small", "replica.speculative_draft_model_path", "owner/small"),
    ("speculative_draft_model_path", "owner/small", "replica.speculative_algorithm", "standalone"),
    ("speculative_num_draft_tokens", "4", "replica.speculative_num_draft_tokens", 4),
    ("disable_radix_cache", "yes", "replica.cache.enabled", False),
    ("disable_radix_cache", "True", "replica.cache.store", None),
    ("radix_eviction_policy", "lru", "replica.cache.eviction_policy", "lru"),
    ("checkpoint_interval", "512", "replica.cache.checkpoint_interval", 512),
    ("max_held_share", "0", "replica.cache.max_held_share", 0),
    ("hicache_ratio", "0", "replica.cache.host_ratio", 0),
    ("hicache_size", "512MiB", "replica.cache.host_size_bytes", 512 << 20),
    ("hicache_size", "1.5", "replica.cache.host_size_bytes", 1_500_000_000),
    ("hicache_size", "0", "replica.cache.host_size_bytes", None),
    ("hicache_write_policy", "write_back", "replica.cache.write_policy", "write_back"),
    ("hicache_storage_backend", "none", "replica.cache.store", None),
    (EXTRA, '{"batch_size": 3}', "replica.cache.store.tuning.batch_size", 3),
    ("store_secret", "x" * 16, "replica.cache.store.protection", "encrypt"),
    ("hicache_storage_prefetch_policy", "timeout", "replica.cache.prefetch_policy", "timeout"),
    ("host", "::1", "host", "::1"),
    ("port", "0", "port", 0),
    ("served_model_name", "chat", "served_model_name", "chat"),
    ("served_model_name", "my chat, v2", "model_names", ("my chat, v2",)),
    ("served_model_name", ["b", "a", "b"], "model_names", ("b", "a")),
    ("is_embedding", "true", "is_embedding", True),
    ("dp_size", "2", "dp_size", 2),
    ("dp_size", "2", "replica.replicas_on_machine", 2),
    ("ray_address", "auto", "ray_address", "auto"),
    ("ray_address", "none", "ray_address", None),
    ("router_policy", "round_robin", "router_policy", "round_robin"),
    ("tenants", '{"a": {"weight": 2}}', "tenants", {"a": TenantConfig(weight=2)}),
    ("max_queued_requests", "9", "max_queued_requests", 9),
    ("max_queued_tokens", "9", "max_queued_tokens", 9),
    ("min_replicas", "2", "autoscaling.min_replicas", 2),
    ("min_replicas", "2", "dp_size", 2),
    ("max_replicas", "3", "autoscaling.max_replicas", 3),
    ("autoscale_queue_time", "0.5", "autoscaling.queue_time_s", 0.5),
    ("autoscale_down_delay", "7", "autoscaling.down_delay_s", 7),
    ("replica_timeout", "7", "timeouts.replica_s", 7),
    ("replica_timeout", "7", "replica.silence_s", 7),
    ("watchdog_timeout", "7", "replica.watchdog_s", 7),
    ("failover_timeout", "7", "timeouts.failover_s", 7),
    ("drain_timeout", "7", "timeouts.drain_s", 7),
    ("num_routers", "2", "num_routers", 2),
    ("detach", "true", "detach", True),
    ("replace", "true", "replace", True),
    ("grpc_port", "0", "grpc_port", 0),
    ("skip_tokenizer_init", "true", "skip_tokenizer_init", True),
    ("tool_call_parser", "hermes", "chat.tool_call_parser", "hermes"),
    ("reasoning_parser", "none", "chat.reasoning_parser", "none"),
    ("chat_template", " {{ messages }}\n\n", "chat.template", " {{ messages }}\n\n"),
    ("default_chat_template_kwargs", '{"thinking": false}', "chat.default_arguments", {"thinking": False}),
    ("metrics_prefix", "sglang", "metrics_prefix", "sglang"),
    ("prompt_tokens_buckets", "tse 100 2 2", "buckets.prompt_tokens", (98, 100, 102)),
    ("generation_tokens_buckets", ["custom", "8", "4"], "buckets.generation_tokens", (4, 8)),
    ("bucket_time_to_first_token", ["0.1", "1"], "buckets.time_to_first_token_s", (0.1, 1)),
    ("bucket_inter_token_latency", "0.1", "buckets.inter_token_latency_s", (0.1,)),
    ("bucket_e2e_request_latency", [1, 60], "buckets.e2e_request_latency_s", (1, 60)),
    ("disable_log_requests", "true", "log_requests", False),
    ("log_level", "warning", "log_level", "warning"),
    ("api_key", {"k": "team"}, "access.tenants", {"k": "team"}),
    ("record_trace", "/traces/today.jsonl", "trace.path", "/traces/today.jsonl"),
    ("otlp_traces_endpoint", "otel:4317", "collector.url", "http://otel:4317"),
    ("admin_api_key", "k", "access.admin_key", "k"),
    ("allowed_origins", "https://a.test", "access.allowed_origins", ("https://a.test",)),
    ("allowed_methods", '["get", "POST"]', "access.allowed_methods", ("GET", "POST")),
    ("allowed_headers", ["Authorization"], "access.allowed_headers", ("authorization",)),
    ("allow_credentials", "true", "access.allow_credentials", True),
    ("allowed_hosts", "a.test", "access.allowed_hosts", ("a.test",)),
]
TLS = {"ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"}  # in cluster/test_tls.py
NEEDS = {
    **dict.fromkeys(["allowed_methods", "allowed_headers", "allow_credentials"], ("allowed_origins", "https://a.test")),
    **dict.fromkeys(["min_replicas", "autoscale_queue_time", "autoscale_down_delay"], ("max_replicas", 4)),
    **dict.fromkeys(["num_routers", "detach"], ("ray_address", "auto")),
    "replace": ("detach", True),
}


def configure(**options):
    return ServeOptions.compose({"model": "m"}, options).server_config()


@pytest.mark.parametrize(("name", "value", "place", "expected"), EFFECTS)
def test_an_option_has_its_effect(name, value, place, expected):
    options = {name: value}
    while name in NEEDS:
        name, options[name] = NEEDS[name]
    assert attrgetter(place)(configure(**options)) == expected


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"min_replicas": 2}, "min-replicas needs max-replicas"),
        ({"min_replicas": 3, "max_replicas": 2}, "min-replicas is 3, which is more than max-replicas, 2"),
        ({"dp_size": 3, "max_replicas": 2}, "dp-size is 3"),
        ({"served_model_name": ["a", "b"], "lora_paths": ["b=/x"]}, "'b' is the served model's name"),
        ({"allowed_methods": "GET"}, "need allowed-origins"),
        ({"allow_credentials": True, "allowed_origins": '["*"]'}, "any site act as its visitors"),
        ({"num_routers": 2}, "num-routers needs ray-address"),
        ({"replace": True}, "replace needs detach"),
        ({"detach": True, "ray_address": "local"}, "detach needs a Ray cluster"),
    ],
)
def test_options_that_contradict_each_other_are_refused(options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        configure(**options)


def test_no_option_is_accepted_without_an_effect():
    assert {name for name, *_ in EFFECTS} | TLS == set(ServeOptions.model_fields)


def test_the_defaults_are_the_configurations_own_with_the_file_store():
    config = configure()
    assert config.replica.cache.store.backend == "file"
    replica = msgspec.structs.replace(config.replica, cache=msgspec.structs.replace(config.replica.cache, store=None))
    assert replica == ReplicaConfig(model="m", silence_s=10, watchdog_s=300)
    assert config == ServerConfig(replica=config.replica, served_model_name="m", options=config.options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("page_size", value) for value in (0, 2, 48, 2048)),
        *(("tp_size", value) for value in (0, -1, 1.5, "two", True, [2], 2**64)),
        *(("max_total_tokens", value) for value in ("8.000", "8,000", "1.0001k", "8kB")),
        *(("mem_fraction_static", value) for value in (0, 1.1, "nan", "0,8", True)),
        *(("hicache_ratio", value) for value in (-1, "inf")),
        *((EXTRA, value) for value in ("[1]", "{", 5)),
        *(("limit_mm_per_prompt", value) for value in ("many", "image=-1", "image=513", '{"image": 1.5}', "{", True)),
        ("allowed_media_domains", "https://a.test"),
        ("max_loras_per_batch", 0),
        ("hicache_size", "lots"),
        *(("served_model_name", value) for value in ("", [], ["a", 1.1])),
        *(("allowed_headers", value) for value in ("[]", "a:b")),
        ("port", 65536),
        ("model", " "),
        ("dtype", "fp8"),
        ("kv_cache_dtype", "fp8_e5m2"),
        ("metrics_prefix", "my-app"),
        ("tool_call_parser", "morse"),
        ("reasoning_parser", "morse"),
        ("log_level", "loud"),
        ("disable_radix_cache", "maybe"),
    ],
)
def test_a_bad_value_is_refused_in_one_line_that_names_the_option(name, value):
    with pytest.raises(ConfigError, match=rf"^{dashed(name)}\b.*\Z"):
        configure(**{name: value})


@pytest.mark.parametrize(
    ("typed", "nearest"), [("tp_sise", "tp_size"), ("hicache_rat", "hicache_ratio"), ("PORT", "port")]
)
def test_an_unknown_option_is_refused_with_the_nearest(typed, nearest):
    with pytest.raises(ConfigError, match=f"unknown option {typed}; the nearest is {nearest}$"):
        configure(**{typed: 1})


def test_later_sources_win_under_any_spelling_and_none_is_unset():
    options = ServeOptions.compose({"model_path": "m", "tp": 2, "port": 1}, {"tensor_parallel_size": 3, "port": None})
    assert (options.model, options.tp_size, options.port) == ("m", 3, 1)
    with pytest.raises(ConfigError, match="tp and tp-size are the same option"):
        configure(tp=2, tp_size=3)


def test_an_engine_refuses_a_servers_options():
    with pytest.raises(ConfigError, match="leave out port: it is an option of `spillover serve`"):
        EngineOptions.compose({"model": "m", "port": 1})


def test_the_extra_config_is_json_a_file_or_a_mapping(tmp_path):
    settings = {"path": str(tmp_path), "threads": 3}
    (tmp_path / "store.yaml").write_text(f"path: {tmp_path}\r\nthreads: 3\r\n", encoding="utf-16")
    forms = [json.dumps(settings), f"@{tmp_path}/store.yaml", settings, settings | {"path": tmp_path}]
    stores = [configure(**{EXTRA: form}).replica.cache.store for form in forms]
    assert stores == [stores[0]] * 4
    assert (stores[0].settings["path"], stores[0].tuning.threads) == (str(tmp_path), 3)


def test_the_options_on_show_hold_no_secret():
    config = configure(hicache_storage_backend="valkey", **{EXTRA: {"url": "valkey://:hunter2@127.0.0.1:1"}})
    assert "hunter2" in config.replica.cache.store.settings["url"]
    assert config.options["hicache_storage_backend"] == "valkey"
    assert "hunter2" not in json.dumps(config.options)


def test_the_manual_names_every_option_and_no_other():
    assert set(re.findall(r"`--([a-z0-9-]+)", MANUAL)) == {"config", *map(dashed, ServeOptions.names())}


def test_the_manual_names_all_of_the_engine():
    members = [name for name in vars(Engine) if not name.startswith("_")]
    fields = [field.name for kind in (SamplingParams, Completion, Embedding) for field in dataclasses.fields(kind)]
    own_options = EngineOptions.model_fields.keys() - ServeOptions.model_fields.keys()
    pages = (DOCS / "engine.md").read_text() + (DOCS / "sampling.md").read_text()
    assert [name for name in [*members, *fields, *own_options] if not re.search(rf"`{name}\b", pages)] == []


def test_the_manuals_config_file_loads():
    example = re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1]
    assert ServeOptions.compose(config_file.parse(example, "manual")).replica_config().cache.host_size_bytes == 1 << 30
