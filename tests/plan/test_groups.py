"""Plans for models with windows, a state or sparse attention."""

import json
from dataclasses import replace

import pytest

from spillover.cli import main
from spillover.hicache.groups import CacheLayout, State, Window
from spillover.plan import timed, untimed
from spillover.plan.costs import read_model_work
from tests.plan.test_replay import COSTS, KV_BYTES, deployment, tiers
from tests.plan.traces import conversations, save, trace_of
from tests.workers.models.families.test_gemma import E2B
from tests.workers.models.families.test_hybrid_published import NEXT
from tests.workers.models.families.test_large_moe import GPT_OSS
from tests.workers.models.families.test_sparse import V32

KIB = 1 << 10
CONFIGS = {"gemma-4-e2b": E2B, "gpt-oss": GPT_OSS, "qwen3-next": NEXT, "deepseek-v3.2": V32}

every_kind = pytest.mark.parametrize("group", [Window((), 100, 2), State((), 5)], ids=["window", "state"])


@pytest.fixture(params=["untimed", "timed"])
def replay(request):
    if request.param == "timed":
        return lambda trace, each, group, scale=None: timed.replay(trace, each, replace(COSTS, groups=(group,)), scale)
    return lambda trace, each, group, scale=None: untimed.replay(
        trace, each, KV_BYTES, scale, layout=CacheLayout(bounded=(group,))
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("configs")
    for name, config in CONFIGS.items():
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps({"dtype": "bfloat16"} | config))
    return root


@pytest.fixture
def plan(models, capsys):
    def plan(model, flags, status=0):
        assert main(["plan", "--model", str(models / model), "--json", *flags.split()]) == status
        out, error = capsys.readouterr()
        return error if status else json.loads(out)

    return plan


@pytest.mark.parametrize(("interval", "num_hit"), [(4096, 0), (32, 2)])
def test_a_hit_ends_at_a_checkpoint_and_a_fork_leaves_one(replay, interval, num_hit):
    each = deployment(1600, checkpoint_interval=interval)
    outcome = replay(trace_of("abcdef", "abcx", "abcy", "abcdefg"), each, State((), 5))
    assert tiers(outcome) == {"device": (num_hit + 3 + 6) * 16}


@every_kind
@pytest.mark.parametrize(("tier", "sizes"), [("host", {"host_tokens": 3200}), ("storage", {"store_tokens": 3200})])
def test_a_checkpoint_comes_back_from_a_slower_tier(replay, group, tier, sizes):
    room = 16 * CacheLayout(bounded=(group,)).num_pages(9 * 16, 16)
    outcome = replay(trace_of("abcdefgh", "ABCDEFGH", "12345678", "abcdefgh"), deployment(room, **sizes), group)
    assert tiers(outcome) == {tier: 8 * 16}


@every_kind
def test_a_request_is_refused_unless_its_windows_or_state_fit_too(replay, group):
    room = 16 * CacheLayout(bounded=(group,)).num_pages(9 * 16, 16)
    assert replay(trace_of("abcdefgh", "abcdefghi", output_length=15), deployment(room), group).num_refused == 1


@every_kind
def test_checkpoints_take_room_from_pages_and_a_miniature_agrees(replay, group):
    trace, each = conversations(120), deployment(6400, page_size=64, replicas=2)
    full, small = (replay(trace, each, group, scale).cached.total for scale in (1, 4))
    assert small == pytest.approx(full, rel=0.1)
    assert 0 < full < 0.95 * untimed.replay(trace, each, KV_BYTES).cached.total


def test_gpt_oss_keeps_half_of_its_layers_kv_and_reads_only_the_windows_of_the_rest(models):
    work, layer_bytes = read_model_work(str(models / "gpt-oss"), 12_800), 2 * 8 * 64 * 2
    assert (work.kv_bytes, work.groups) == (12 * layer_bytes, (Window((), 128, 1),))
    assert work.context_bytes == pytest.approx(12 * layer_bytes * 1.01)


def test_gemma_4_keeps_only_unshared_kv_but_reads_it_in_every_layer_at_that_layers_heads(models):
    work = read_model_work(str(models / "gemma-4-e2b"), 5120)
    assert work.kv_bytes == 3 * 2 * 512 * 2
    assert work.context_bytes == pytest.approx((7 * 512 + 28 * 256 / 10) * 2 * 2)


def test_qwen3_next_attends_in_a_quarter_of_its_layers_and_moves_a_state_in_the_rest(models):
    work, state_bytes = read_model_work(str(models / "qwen3-next"), 10_000), 36 * (32 * 128 * 128 + 3 * 8192) * 4
    assert work.kv_bytes == work.context_bytes == 24 * KIB
    assert work.pair_flops == pytest.approx(12 * 4 * 16 * 256)
    assert work.state_bytes == 2 * state_bytes
    for page_size, is_fp8 in (64, False), (64, True), (512, False):
        work = read_model_work(str(models / "qwen3-next"), 10_000, is_fp8, page_size=page_size)
        assert 1 <= work.groups[0].num_parts * page_size * work.kv_bytes / state_bytes < 1.15


def test_sparse_attention_reads_every_key_of_the_indexer_but_only_the_chosen_latents(models):
    short, long = (read_model_work(str(models / "deepseek-v3.2"), length) for length in (2048, 131_072))
    assert short.kv_bytes == long.kv_bytes == 61 * (576 + 128) * 2
    assert (short.context_bytes, long.context_bytes) == (61 * 576 * 2, 61 * (576 / 64 + 128) * 2)
    assert short.pair_flops == pytest.approx(61 * 2 * 128 * 320)
    # A token attends to a thirty-second of the tokens before it, on average.
    assert long.pair_flops == pytest.approx(61 * 2 * (64 * 128 + 128 * 1088 / 32), rel=0.01)
    assert not long.groups


def test_a_state_limits_the_batch_of_short_prompts_and_is_loaded_with_a_hit(plan):
    result = plan("qwen3-next", "--gpu H200 --tp-size 2 --device-tokens 64k --prompt-tokens 128 --host-speed 1GB")
    estimate, state_tokens = result["estimate"], 56 * 64
    assert any(f"takes the room of {state_tokens:,} more" in each for each in result["assumed"])
    assert (result["device_tokens"], estimate["longest_request_tokens"]) == (64_000, 64_000 - 2 * state_tokens)
    assert estimate["full_batch_requests"] == 64_000 // (128 + 2 * state_tokens)
    loaded_bytes = (128 + state_tokens) * 24 * KIB
    assert estimate["first_token_from_host_seconds"] == pytest.approx(0.005 + loaded_bytes / 1e9)


@pytest.mark.parametrize("flags", ["", "--timed", "--timed --gpu H200 --tp-size 2"])
def test_a_trace_is_replayed_with_the_models_checkpoints(plan, tmp_path, flags):
    trace = save(trace_of("abcdef", "abcx", block_size=512), tmp_path / "trace")
    hits = [
        plan("qwen3-next", f"{trace} {flags} {more}")["cached_tokens"] for more in ("", "--checkpoint-interval 1024")
    ]
    assert hits == [0, 1024]


def test_what_cannot_be_planned_is_refused(plan, tmp_path, capsys):
    trace = save(trace_of("ab", block_size=512), tmp_path / "trace")
    assert "at least the trace's block size of 512" in plan("gpt-oss", f"{trace} --page-size 64", status=2)
    for flags in trace, "--gpu H200 --tp-size 2":
        assert "has no room for a request" in plan("qwen3-next", f"{flags} --device-tokens 1k", status=2)
    assert main(["plan", trace, "--checkpoint-interval", "512"]) == 2
    assert "with windows or a state" in capsys.readouterr().err
