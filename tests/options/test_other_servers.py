"""Other servers' options: each works, or says on a line of its own what to do."""

import re
import shlex

import pytest

from spillover.errors import ConfigError
from spillover.options.entry_kinds import Accepted, Alias, Refused, Synonym, is_switch
from spillover.options.flags import serve_options
from spillover.options.other_servers import NAMES, VALUES
from spillover.options.table import EngineOptions, ServeOptions
from spillover.options.translation import as_key, find_entry
from tests.checkout import ROOT

pytestmark = pytest.mark.quick

HICACHE = "--model-path m --tp 8 --page-size 64 --enable-hierarchical-cache --hicache-ratio 2"
SERVER = "--host 0.0.0.0 --port 10000 --enable-metrics --enable-cache-report --mem-fraction-static 0.85"
POLICIES = "--hicache-size 0 --hicache-write-policy write_through --hicache-storage-prefetch-policy wait_complete"
EXTRA = "--hicache-storage-backend-extra-config"
DISAGGREGATION = "--disaggregation-ib-device mlx5_0 --disaggregation-transfer-backend mooncake"
GUIDE = (ROOT / "docs" / "guides" / "switch.md").read_text()


def configure(line):
    return serve_options(["serve", *shlex.split(line)]).server_config()


@pytest.mark.parametrize("layout", ["page_first", "page_first_direct"])
def test_the_mooncake_line_works_with_its_variables(monkeypatch, layout):
    monkeypatch.setenv("MOONCAKE_TE_META_DATA_SERVER", "http://127.0.0.1:8080/metadata")
    monkeypatch.setenv("MOONCAKE_GLOBAL_SEGMENT_SIZE", "816043786240")
    monkeypatch.setenv("MOONCAKE_PROTOCOL", "rdma")
    monkeypatch.setenv("MOONCAKE_DEVICE", "mlx5_0,mlx5_1")
    monkeypatch.setenv("MOONCAKE_MASTER", "127.0.0.1:50051")
    replica = configure(
        f"{HICACHE} --hicache-mem-layout {layout} --hicache-io-backend kernel --hicache-storage-backend mooncake "
        "--hicache-write-policy write_through --hicache-storage-prefetch-policy timeout"
    ).replica
    assert (replica.tp_size, replica.cache.prefetch_policy) == (8, "timeout")
    settings = replica.cache.store.settings
    assert (settings["protocol"], settings["global_segment_size"]) == ("rdma", 816043786240)


def test_the_prefetch_settings_work_as_json_and_as_toml(tmp_path):
    (tmp_path / "store.toml").write_text("prefetch_threshold = 512\r\nprefetch_timeout_base = 0.5\r\n", "utf-8-sig")
    for extra in '\'{"prefetch_threshold":512, "prefetch_timeout_base": 0.5}\'', f"@{tmp_path}/store.toml":
        cache = configure(f"{HICACHE} --hicache-size 100 {EXTRA} {extra}").replica.cache
        assert (cache.store.tuning.prefetch_threshold, cache.store.tuning.prefetch_timeout_base) == (512, 0.5)
        assert cache.host_size_bytes == 100 * 10**9


# What works in a line, then each part that does not: as written, what the message says, and the part once mended.
LINES = {
    "3FS": (
        f"{HICACHE} {SERVER} {POLICIES} --log-level info --hicache-mem-layout page_first",
        ("--hicache-storage-backend hf3fs", "hf3fs: change it to file", "--hicache-storage-backend file"),
    ),
    "prefill node": (
        f"{HICACHE} {SERVER} {POLICIES} --hicache-io-backend direct",
        ("--hicache-storage-backend hf3fs", "hf3fs: change it to file", ""),
        ("--disaggregation-mode prefill", "leave out --disaggregation-mode", ""),
        (DISAGGREGATION, "leave out --disaggregation-transfer-backend", ""),
    ),
    "decode node": (
        f"{HICACHE} {SERVER} {POLICIES}",
        ("--disaggregation-decode-enable-offload-kvcache", "leave out --disaggregation-decode-enable", ""),
        ("--hicache-mem-layout page_unified", "the host pool has one layout", "--hicache-mem-layout layer_first"),
    ),
    "own backend": (
        "--model-path m --enable-hierarchical-cache",
        (f'--hicache-storage-backend dynamic {EXTRA} \'{{"module_path": "x"}}\'', "spillover.storage_backends", ""),
    ),
    "NIXL": (
        f"{HICACHE} --skip-tokenizer-init",
        ("--hicache-storage-backend nixl", "nixl: change it to s3, or to file", ""),
    ),
    "mixed TP sizes": (HICACHE, (f"{EXTRA} '{{\"tp_lcm_size\": 8}}'", "leave tp_lcm_size out", "")),
    "LMCache": ("m", ("--enable-lmcache", "--hicache-storage-backend chooses the store", "")),
    "two machines": (
        "--model-path m",
        ("--nnodes 2 --node-rank=0", "leave out --nnodes: --ray-address", "--nnodes 1 --trust-remote-code"),
        ("--chunked-prefill-size -1", "change it to the context length", "--chunked-prefill-size 8192"),
    ),
    "SGLang's adapters": (
        "--model-path m --enable-lora --lora-paths a=owner/a b=owner/b --max-loras-per-batch 2 --max-lora-rank 256",
        ("--lora-target-modules q_proj v_proj", "may change any linear layer", "--lora-target-modules all"),
        ("--lora-backend csgmv --max-loaded-loras 4", "leave out --max-loaded-loras: adapters wait in host", ""),
    ),
    "SGLang's images": (
        """--model-path m --enable-multimodal --limit-mm-data-per-request '{"image": 2}' --tokenizer-path t""",
        ("--mm-attention-backend fa3 --keep-mm-feature-on-device", "--keep-mm-feature-on-device: images need no", ""),
    ),
    "vLLM's adapters and images": (
        "m --enable-lora --lora-modules a=/a --max-loras 4 --allowed-media-domains a.test b.test --tokenizer t",
        ("--limit-mm-per-prompt.video 1", "leave video out", "--limit-mm-per-prompt.video 0"),
        ("""--mm-processor-kwargs '{"max_pixels": 1}'""", "preprocessor_config.json sets an image's size", ""),
        ("--allowed-local-media-path /", "send a data URL", ""),
    ),
    "video": ("m", ("--limit-mm-per-prompt image=2,video=1", "leave video out", "--limit-mm-per-prompt image=2")),
    "vLLM": (
        "m --tensor-parallel-size 2",
        ("--no-enable-chunked-prefill", "it is always on", "--enable-chunked-prefill"),
        ("-pp 2 -ep -O3", "leave out --enable-expert-parallel", "-pp 1"),
        ("--max-model-len 0", "context-length should be greater", "--max-model-len auto"),
        ("-sc.method eagle", "change its method eagle to ngram", "-sc.method ngram"),
        ("--scheduling-policy priority", "a higher priority goes first", ""),
        ("--task score", "this server generates", "--task generate"),
    ),
}


@pytest.mark.parametrize("name", LINES)
def test_one_message_names_every_change_and_the_line_then_works(name):
    fine, *parts = LINES[name]
    written, said, mended = zip(*parts, strict=True)
    with pytest.raises(ConfigError) as raised:
        configure(" ".join([fine, *written]))
    assert [each for each in said if each not in str(raised.value)] == []
    assert configure(" ".join([fine, *mended])).replica.model == "m"


def refusal(line):
    with pytest.raises(ConfigError) as raised:
        configure(line)
    return str(raised.value)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-model-len 8K --dtype half", "--context-length 8192 --dtype float16"),
        ("--kv-cache-dtype fp8 --dtype float", "--kv-cache-dtype fp8_e4m3 --dtype float32"),
        ("--max_model_len=-1 --load-format safetensors --no-enforce-eager --enable-prefix-caching", ""),
        ("--gpu-memory-utilization 0.5 --block-size 16", "--mem-fraction-static 0.5 --page-size 16"),
        ("--max-num-seqs 4 --max-num-batched-tokens 99", "--max-running-requests 4 --chunked-prefill-size 99"),
        ("--enforce-eager --no-async-scheduling", "--disable-cuda-graph --disable-overlap-schedule"),
        ("--no-enable-prefix-caching --no-enable-log-requests", "--disable-radix-cache --disable-log-requests"),
        ("-tp 2 -dp=3 --load-balance-method round_robin", "--tp-size 2 --dp-size 3 --router-policy round_robin"),
        ("--runner pooling --convert embed", "--is-embedding"),
        ("--enable-trace --otlp-traces-endpoint otel:4317", "--otlp-traces-endpoint otel:4317"),
        ("--runner auto --convert embed", "--is-embedding"),
        ("--kv-offloading-size 1.5", "--hicache-size 1536MiB"),
        ("-q awq_marlin -tp 2", "--quantization awq --tp-size 2"),
        ("--generation-config vllm --language-model-only", "--sampling-defaults openai --limit-mm-per-prompt 0"),
        ("--attention-backend TRITON_ATTN --log-level DEBUG", "--attention-backend triton --log-level debug"),
        ("--limit-mm-per-prompt.image 2 --limit-mm-per-prompt.video=0", "--limit-mm-per-prompt 2"),
        (
            "--hf-overrides.rope_scaling.type linear --hf_overrides.rope_scaling.factor 2",
            """--json-model-override-args '{"rope_scaling": {"type": "linear", "factor": 2}}'""",
        ),
        (
            """--speculative-config '{"method": "draft_model", "model": "d", "num_speculative_tokens": 5}'""",
            "--speculative-algorithm standalone --speculative-draft-model-path d --speculative-num-draft-tokens 5",
        ),
        ("""--speculative-config '{"model": "[ngram]"}'""", "--speculative-algorithm ngram"),
        ("--speculative-config.method ngram --speculative-config.model ngram", "--speculative-algorithm ngram"),
    ],
)
def test_a_synonym_gives_the_same_configuration(theirs, ours):
    assert configure(f"m {theirs}") == configure(f"m {ours}")


def test_what_is_accepted_changes_nothing():
    plain = serve_options(["serve", "m"])
    for entry in filter(lambda each: isinstance(each, Accepted) and not each.beside, NAMES):
        for name in entry.names.split():
            value = entry.values.split()[0]
            if name.startswith("-"):
                assert serve_options(["serve", name, *[value] * (not is_switch(entry)), "m"]) == plain
            else:
                assert ServeOptions.compose({"model": "m", name: value}) == plain


def test_each_mistake_has_a_line_as_the_manual_shows():
    line, shown = re.search(r"\$ spillover serve (.*?)\nspillover: (.*?)\n```", GUIDE, re.DOTALL).groups()
    assert refusal(line) == shown
    assert len(refusal("m --swap-space 4 --seed 1 --port x --tp 0 --page-size 1 --frobnicate").splitlines()) == 1 + 6


@pytest.mark.parametrize(
    "flag", ["--cuda-graph-max-bs", "--sp-size", "--enable-radix-cache", "--max-lora-ranks-x", "--post", "--max-"]
)
def test_a_merely_similar_name_is_never_suggested(flag):
    assert not re.search("nearest|--disable", refusal(f"m {flag} 1"))


def test_an_unknown_flag_with_digits_is_not_taken_for_a_key():
    assert "unknown option --enable-fp32-lm-head;" in refusal("m --enable-fp32-lm-head")


@pytest.mark.parametrize("flag", ["--hf-token", "--store-secret", "--ssl-keyfile-password", "--kv-transfer-config.key"])
def test_a_refusal_does_not_quote_the_value(flag):
    assert "hunter2" not in refusal(f"{flag} hunter2 m") + refusal(f"m {flag}=hunter2")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--disable-radix-cache --enable-prefix-caching", "are the same option"),
        ("--spec-tokens 3 -sc.num_speculative_tokens 4", "are the same option"),
        ("--hf-overrides {} --hf-overrides.a 1", "both whole and by its keys"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 1", "both a value and keys"),
        ("--hf-overrides.a --tp 2", "needs a value"),
        ("--enable-trace", "--otlp-traces-endpoint turns tracing on"),
        ("-sc [1]", "should be a JSON object"),
    ],
)
def test_a_line_with_two_meanings_or_none_is_refused(line, message):
    assert message in refusal(f"m {line}")


def test_a_config_file_and_an_engine_take_the_same_names(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "max-model-len: 8192\nenable-prefix-caching: false\nenforce_eager: yes\npage-size: 1"
    )
    ours = configure("m --context-length 8192 --disable-radix-cache --disable-cuda-graph --page-size 16")
    assert configure(f"m --config {tmp_path}/c.yaml --block-size 16") == ours
    keywords = {"max_model_len": 8192, "enable_prefix_caching": False, "enforce_eager": True, "block_size": 16}
    engine = EngineOptions.compose({"model": "m", "quantization": None, "trust_remote_code": False}, keywords)
    assert engine.model_dump().items() <= ours.options.items()


def test_an_lmcache_file_gets_advice_in_its_own_spelling(tmp_path):
    keys = (
        "chunk_size: 256\nlocal_cpu: True\nmax_local_cpu_size: 5.0\nremote_url: redis://:hunter2@h\nremote_serde: naive"
    )
    (tmp_path / "c.yaml").write_text(keys)
    _, *lines = refusal(f"m --config {tmp_path}/c.yaml").splitlines()
    assert [line.split()[2] for line in lines] == ["chunk_size:", "max_local_cpu_size:", "remote_url:"]
    assert "of page_size tokens" in lines[0]
    assert "hunter2" not in lines[2]


def test_vllms_key_in_the_environment_does_not_leave_the_server_open(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    assert "SPILLOVER_API_KEY" in refusal("m")
    assert list(configure("m --api-key k").access.tenants) == ["k"]


def test_the_table_names_each_option_once_and_points_only_at_ours():
    ours = ServeOptions.model_fields.keys()
    names = [name for entry in NAMES for name in entry.names.split()]
    assert len(names) == len(set(names))
    assert set(map(as_key, names)) & ours == {"store_secret"}  # It is refused only as a flag.
    assert {entry.option for entry in [*NAMES, *VALUES] if hasattr(entry, "option")} <= ours
    advice = [each.otherwise for each in NAMES if isinstance(each, Synonym)]
    advice += [each.advice if isinstance(each, Refused) else getattr(each, "reason", "") for each in NAMES]
    assert set(map(as_key, re.findall(r"--[a-z-]+", " ".join(advice)))) <= ours
    assert isinstance(find_entry("data_parallel_size"), Alias)  # A name wins over a pattern.
