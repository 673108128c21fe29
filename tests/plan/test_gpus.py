"""`spillover plan --gpu`: pools and speeds from a model's config alone."""

import json
import re
import shlex

import pytest
import torch

from spillover.cli import main
from spillover.options.flags import serve_options
from spillover.plan import chart
from spillover.plan.gpu_replica import GpuReplica
from spillover.plan.gpus import GPUS
from spillover.workers.config import ReplicaConfig
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.loading.weights import RandomWeights
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.load import build_model
from tests.checkout import ROOT
from tests.kernels.counting import CountingKernels
from tests.models import FAMILIES, TINY_DECODER
from tests.plan.traces import conversations, save

KIB, GIB = 1 << 10, 1 << 30
[H100] = [gpu for gpu in GPUS if gpu.name == "H100"]

LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}
FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
CONFIGS = {
    "8b": LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70b": LLAMA
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "float32": LLAMA | {"dtype": "float32"},
    "mixtral": {"model_type": "mixtral"},  # transformers' defaults are Mixtral 8x7B and DeepSeek V3.
    "deepseek": {"model_type": "deepseek_v3"},
    "deepseek-fp8": {"model_type": "deepseek_v3", "quantization_config": FP8_BLOCKS},
    **{
        f"tiny-{family}": TINY_DECODER | FAMILIES[family] | {"model_type": family, "vocab_size": 259}
        for family in ("llama", "qwen3_moe", "deepseek_v3")
    },
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder for each model, with its config and nothing else."""
    root = tmp_path_factory.mktemp("configs")
    for name, config in CONFIGS.items():
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps({"dtype": "bfloat16"} | config))
    return root


@pytest.fixture
def plan(models, capsys):
    def plan(model, flags, status=0):
        assert main(["plan", "--model", str(models / model), *flags.split()]) == status
        out, error = capsys.readouterr()
        return error if status else list(map(json.loads, out.splitlines())) if "--json" in flags else out

    return plan


def replica_of(models, name, tp_size=1):
    return GpuReplica.resolve(ReplicaConfig(model=str(models / name), tp_size=tp_size), H100)


def test_llama_70b_on_eight_h100s_is_each_split_that_fits(plan):
    four, eight = plan("70b", "--gpu 8xh100 --json")
    assert [(each["tp_size"], each["replicas"]) for each in (four, eight)] == [(4, 2), (8, 1)]
    assert "The model does not fit at TP 1 or 2." in four["assumed"]
    for each in four, eight:
        estimate, tp_size = each["estimate"], each["tp_size"]
        assert each["kv_bytes_per_token"] == each["device_bytes_per_token"] == 320 * KIB
        assert estimate["weight_bytes_per_gpu"] == pytest.approx(2 * 70.55e9 / tp_size, rel=1e-3)
        used = estimate["weight_bytes_per_gpu"] + estimate["working_bytes_per_gpu"]
        assert 0 <= 0.88 * H100.memory_bytes - used - each["device_tokens"] * 320 * KIB / tp_size < 64 * 320 * KIB
        assert each["host_tokens"] == 2 * each["device_tokens"]
    # One wide replica answers sooner, but spends more of its time in all-reduces.
    assert eight["estimate"]["first_token_seconds"] < four["estimate"]["first_token_seconds"]
    assert eight["estimate"]["prefill_tokens_per_second"] < four["estimate"]["prefill_tokens_per_second"]


def test_the_report_says_what_it_assumed_and_that_it_is_an_estimate(plan):
    out = plan("70b", "--gpu H100 --tp-size 4")
    for words in ("70.6B parameters", "320.0 KiB", "79.2 GiB", "989 TFLOP/s", "are guesses", "--record-trace"):
        assert words in out
    assert re.search(r"Memory, estimated.*\nTP +replicas +weights .*\n +4 +1 +32.9 GiB ", out)
    assert "Speed, estimated" in out


@pytest.mark.parametrize("model", ["tiny-llama", "tiny-qwen3_moe", "tiny-deepseek_v3"])
@pytest.mark.parametrize("tp_size", [1, 2, 5])
def test_a_ranks_weights_are_the_matrices_that_it_would_hold(models, model, tp_size):
    replica, cpu = replica_of(models, model, tp_size), torch.device("cpu")
    for rank in range(tp_size):
        weights, kernels = RandomWeights(0, cpu), CountingKernels(cpu, torch.float32)
        build_model(Shard(replica.setup.spec.architecture, weights, kernels, TPGroup(rank, tp_size)), 64)
        assert replica.weight_bytes(rank) == kernels.size_bytes


@pytest.mark.parametrize(
    ("model", "flags", "host_bytes", "copies"),
    [
        ("70b", "--tp-size 4 --kv-cache-dtype fp8", 160 * KIB, 1),
        ("70b", "--tp-size 16", 320 * KIB, 2),
        ("deepseek", "--tp-size 16", 61 * 576 * 2, 16),
    ],
)
def test_a_replicated_head_counts_once_on_the_host_and_for_each_gpu(plan, model, flags, host_bytes, copies):
    [result] = plan(model, f"--gpu H200 {flags} --device-size 100GB --hicache-size 100GB --json")
    assert (result["kv_bytes_per_token"], result["device_bytes_per_token"]) == (host_bytes, copies * host_bytes)
    assert result["host_tokens"] == 10**11 // (64 * host_bytes) * 64
    assert result["device_tokens"] == 10**11 // (64 * copies * host_bytes) * 64


def test_quantised_weights_leave_more_room_and_are_read_sooner_but_multiply_no_faster(plan):
    assert "does not fit on H100 at --tp-size 1" in plan("70b", "--gpu H100", status=2)
    [alone] = plan("70b", "--gpu H100 --quantization int4 --json")
    assert "quantised by int4" in alone["assumed"][0]
    assert any("No run has checked" in each for each in alone["assumed"])
    [plain], [fp8] = (plan("70b", f"--gpu H100 --tp-size 4 {flag} --json") for flag in ("", "--quantization fp8"))
    saved = plain["estimate"]["weight_bytes_per_gpu"] - fp8["estimate"]["weight_bytes_per_gpu"]
    assert saved == pytest.approx(68.45e9 / 4, rel=2e-3)  # a byte for each weight of the layers
    assert fp8["device_tokens"] - plain["device_tokens"] == pytest.approx(saved / (80 * KIB), abs=64)
    sooner_s = plain["estimate"]["next_token_seconds"] - fp8["estimate"]["next_token_seconds"]
    assert sooner_s == pytest.approx(saved / (0.91 * H100.memory_bytes_per_s))
    assert fp8["estimate"]["first_token_seconds"] == plain["estimate"]["first_token_seconds"]


def test_a_checkpoints_scheme_is_read_from_its_config_alone(plan):
    assert "does not fit" in plan("deepseek", "--gpu H200 --tp-size 8", status=2)
    [result] = plan("deepseek-fp8", "--gpu H200 --tp-size 8 --json")
    # A weight takes a byte, and every 128 a scale of four. All GPUs hold the projections to MLA's latents.
    assert result["estimate"]["weight_bytes_per_gpu"] == pytest.approx(671e9 * 132 / 128 / 8, rel=0.02)
    assert "quantised already (fp8)" in plan("deepseek-fp8", "--gpu H200 --tp-size 8 --quantization int4", status=2)


def test_an_uneven_split_is_bound_by_the_rank_with_most_heads(plan):
    """At TP 6, two ranks hold two of the eight KV heads, as every rank does at TP 4."""
    [six] = plan("70b", "--gpu H100 --tp-size 6 --json")
    used = six["estimate"]["weight_bytes_per_gpu"] + six["estimate"]["working_bytes_per_gpu"]
    assert six["device_tokens"] == pytest.approx((0.88 * H100.memory_bytes - used) / (80 * KIB), abs=64)


def test_a_default_host_pool_shrinks_to_its_share_of_the_machine(plan):
    four, eight = plan("70b", "--gpu 8xH100 --host-memory 600GiB --json")
    assert [each["host_tokens"] * 320 * KIB / GIB for each in (four, eight)] == pytest.approx([200, 400], abs=0.1)


@pytest.mark.parametrize(
    ("flags", "batch_size"),
    [("--device-tokens 41k", 10), ("--max-running-requests 7", 7), ("--chunked-prefill-size 5", 5)],
)
def test_a_full_batch_is_bound_by_the_pool_and_by_each_limit_of_a_step(plan, flags, batch_size):
    assert plan("8b", f"--gpu H100 {flags} --json")[0]["estimate"]["full_batch_requests"] == batch_size


def test_the_estimate_is_near_the_steps_that_were_measured_on_an_h100(models):
    """These are the steps that the shares were taken from, so this guards the fit, and is no evidence for it."""
    costs = replica_of(models, "8b").costs(1024)
    estimated = [
        costs.decodes_s(1, 1024),
        costs.decodes_s(32, 1024),
        costs.prompt_s(1024),
        4 * costs.base_s(8192) + 32 * costs.chunk_s(0, 1024),
        costs.decodes_s(1, 32800),
    ]
    assert estimated == pytest.approx([6.36e-3, 7.85e-3, 23.7e-3, 755.5e-3, 7.69e-3], rel=0.06)


def test_a_batch_reads_more_experts_but_none_twice(models):
    costs = replica_of(models, "mixtral").costs(1)
    alone, crowded = (costs.decodes_s(each, 0) - costs.step_s for each in (1, 128))
    assert crowded / alone == pytest.approx(46.6 / 12.75, rel=0.01)  # billions of parameters, less the embedding


@pytest.mark.parametrize(
    ("new", "cached", "measured_s", "slack"), [(2048, 8192, 519e-6, 1.2), (32, 32768, 226e-6, 3.5)]
)
def test_mla_after_a_hit_pays_for_the_cached_latents(models, new, cached, measured_s, slack):
    """An H100 took these times for one layer's attention, at DeepSeek V3's shape and TP 8."""
    costs = replica_of(models, "deepseek", 8).costs(cached)
    attention_s = (costs.chunk_s(cached, new) - new * costs.prefill_s) / 61
    assert measured_s / slack < attention_s < measured_s * slack


def test_a_replica_with_no_host_pool_has_no_time_for_a_host_hit(plan):
    results = plan("8b", "--gpu H100 --hicache-size 0,100GB --json")
    assert [each["estimate"]["first_token_from_host_seconds"] is None for each in results] == [True, False]
    assert "on a host hit" not in plan("8b", "--gpu H100 --hicache-size 0")


def test_what_a_refusal_suggests_fits(plan):
    error = plan("70b", "--gpu H100 --tp-size 2", status=2)
    assert "does not fit on H100 at --tp-size 2: a GPU needs 65.7 GiB for weights" in error
    suggestions = re.findall(r"(--gpu \S+ --tp-size \d+), which leaves room for (\S+)k tokens", error)
    assert [flags for flags, _ in suggestions] == ["--gpu H100 --tp-size 4", "--gpu H200 --tp-size 2"]
    for flags, thousands in suggestions:
        assert plan("70b", f"{flags} --json")[0]["device_tokens"] == pytest.approx(1000 * float(thousands), rel=1e-3)


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("70b", "--gpu 2xL40S", "does not fit on L40S at --tp-size 2"),
        ("70b", "--gpu H100 --tp-size 1,4", "does not fit on H100 at --tp-size 1"),
        ("deepseek", "--gpu 8xH200", "needs a machine with 16 GPUs"),
        ("70b", "--gpu H100 --tp-size 4 --mem-fraction-static 0.001", "no wider split and no other card"),
        ("70b", "--gpu H100 --tp-size 4 --device-size 200GiB", "serve would refuse this: a device pool of 655,360"),
        ("70b", "--gpu 8xH100 --hicache-size 400 --host-memory 512", "not enough memory: 2 replicas"),
        ("70b", "--gpu H100 --tp-size 128", "more than the model's 64 heads"),
        ("float32", "--gpu H100", "pass --dtype bfloat16"),
        ("8b", "--gpu A100", "is not one of L4, A100-40GB"),
        ("8b", "--gpu 0xH100", "from 1 to 1,024"),
        ("8b", "--gpu 8xH100 --tp-size 3", "does not divide the 8 GPUs"),
        ("8b", "--gpu 8xH100 --replicas 2", "sets the replicas"),
        ("8b", "--gpu H100 --timed", "--timed needs TRACE"),
        ("8b", "--gpu H100 --hicache-size 1MB", "--hicache-size 976.6 KiB is less than a page"),
        ("8b", "--gpu H100 --hicache-size 1 --host-tokens 1M", "takes no --host-tokens"),
        ("8b", "--gpu H100 --store-size lots", "is not a size"),
        ("8b", "--gpu H100 --mem-fraction-static 88", "is more than 1"),
        ("8b", "", "give a TRACE to replay, or --model and --gpu"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_one_line_that_names_it(plan, model, flags, cause):
    [line] = plan(model, flags, status=2).splitlines()
    assert cause in line


def test_a_trace_is_replayed_in_the_pools_and_at_the_speeds_of_each_split(plan, models, tmp_path):
    trace = save(conversations(40), tmp_path / "trace.jsonl")
    results = plan("70b", f"{trace} --gpu 8xH100 --hicache-size 0,100GB --timed --json")
    alone = plan("70b", "--gpu 8xH100 --hicache-size 0,100GB --json")
    assert [each["capacity_tokens"] for each in results] == [each["capacity_tokens"] for each in alone]
    medians = {each["tp_size"]: each["time_to_first_token_seconds"]["median"] for each in results}
    assert medians[4] > medians[8] > replica_of(models, "70b", 8).costs(1).decodes_s(1, 0)
    assert [line.get_label() for line in chart.draw(results).axes[0].lines][:2] == ["TP 4", "TP 8"]


def test_requests_past_the_models_context_are_pointed_out(plan, tmp_path):
    trace = conversations(20, block_size=512)
    num_long = sum(each.input_length + each.output_length > 2048 for each in trace.requests)
    out = plan("tiny-llama", f"{save(trace, tmp_path / 'trace.jsonl')} --gpu L4")
    assert f"context of 2,048 tokens are served too. The trace has {num_long}." in out


def test_the_70b_example_fits_the_machine_that_it_names(plan):
    path = ROOT / "deploy/examples/llama-70b.yaml"
    options = serve_options(["serve", "--config", str(path)])
    _, model, *flags = shlex.split(re.search(r"spillover plan (.*)", path.read_text())[1])
    [result] = plan("70b", f"{' '.join(flags)} --host-memory 1TB --json --tp-size {options.tp_size}")
    assert (model, result["tp_size"], result["replicas"]) == (options.model, 4, options.dp_size)
    assert result["host_tokens"] * result["kv_bytes_per_token"] == pytest.approx(options.hicache_size, rel=1e-3)
