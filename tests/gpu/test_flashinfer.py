"""FlashInfer on a real GPU. It compiles a module for each dtype, head size and feature, so the cases share four."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from spillover.kernels.backends import select_kernels
from tests.engines import PAGE, greedy, prompt, start
from tests.kernels.cuda.triton_cases import REFERENCE, SCALED, TOLERANCE, Step, attend, build_inputs
from tests.models import tiny_model

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.skipif(importlib.util.find_spec("flashinfer") is None, reason="needs FlashInfer"),
]

DTYPE = torch.bfloat16
GQA = Step(decodes=(1, 64, 700, 4097), prefills=((0, 300), (1000, 1), (1001, 129)), kv_heads=8, dim=128, page_size=64)
STEPS = {
    "Llama-3-8B": GQA,
    "window, soft cap and FP8": replace(GQA, kv_heads=2, group=7, window=100, soft_cap=2.0, fp8=True),
    "KV scales": replace(GQA, kv_heads=2, group=7, window=100, soft_cap=2.0, **SCALED),
    "sinks": replace(GQA, kv_heads=2, group=2, dim=64, window=128, sinks=(6.0, -2.0, 4.0, 1.5)),
    "MLA": replace(GQA, kv_heads=1, group=16, dim=576, value_dim=512),
}


def backend(name):
    return select_kernels(name, torch.device("cuda", 0), DTYPE)


def arguments(step):
    inputs = build_inputs(step, DTYPE)
    (_, k, v), on_host = inputs.split("cpu", DTYPE), inputs.batch("cpu")
    REFERENCE.write_kv(k, v, inputs.kv, on_host.slots)
    return inputs.split("cuda", DTYPE)[0], inputs.kv.cuda(), inputs.batch("cuda"), step.spec_on("cuda")


def assert_close(actual, expected):
    torch.testing.assert_close(actual.float(), expected.float(), atol=TOLERANCE[DTYPE], rtol=2**-7)


@pytest.fixture(scope="module", autouse=True)
def compiled_side_by_side():
    steps = [replace(GQA, prefills=()), replace(GQA, decodes=()), STEPS["KV scales"], STEPS["MLA"]]
    calls = [(backend("flashinfer"), *arguments(step)) for step in steps]
    with ThreadPoolExecutor(len(calls)) as threads:
        list(threads.map(lambda call: attend(*call), calls))


@pytest.mark.parametrize("name", STEPS)
def test_a_mixed_step_matches_triton_and_the_reference_without_waiting_for_the_device(name):
    kernels, (q, *rest) = backend("flashinfer"), arguments(STEPS[name])
    attend(kernels, q, *rest)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = attend(kernels, q, *rest)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(out, attend(backend("torch"), q.float(), *rest))
    assert_close(out, attend(backend("triton"), q, *rest))


@pytest.mark.parametrize("name", STEPS)
def test_a_graph_follows_plans_made_while_the_device_lags(name):
    kernels = backend("flashinfer")
    q, kv, batch, spec = arguments(replace(STEPS[name], prefills=()))
    attend(kernels, q, kv, batch, spec)

    def cut_to(length):
        host = replace(batch.host, seq_lens=batch.host.seq_lens.clip(max=length))
        return replace(batch, seq_lens=batch.seq_lens.clamp(max=length), host=host, is_graphed=True)

    attend(kernels, q, kv, cut_to(1), spec)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernels.attention(q, kv, batch, spec)

    batches, outs = [cut_to(length) for length in (4097, 65, 2000)], []
    torch.cuda._sleep(200_000_000)  # Cycles. The host would stage every plan before the device read the first.
    for each in batches:
        kernels.plan_attention(each)
        graph.replay()
        outs.append(out.clone())
    for each, replayed in zip(batches, outs, strict=True):
        assert_close(replayed, attend(backend("torch"), q.float(), kv, each, spec))


@pytest.mark.parametrize("is_graphed", [False, True], ids=["eager", "graphed"])
@pytest.mark.parametrize("name", STEPS)
def test_drafts_may_repeat_a_row_more_often_than_the_table_has_rows(name, is_graphed):
    q, kv, batch, spec = arguments(replace(STEPS[name], decodes=(), drafts=((4090, 9), (60, 6)), prefills=()))
    out = attend(backend("flashinfer"), q, kv, replace(batch, is_graphed=is_graphed), spec)
    assert_close(out, attend(backend("torch"), q.float(), kv, batch, spec))


def test_the_largest_graph_bucket_can_be_planned():
    q, kv, batch, spec = arguments(replace(GQA, decodes=(70,) * 512, prefills=()))
    out = attend(backend("flashinfer"), q, kv, replace(batch, is_graphed=True), spec)
    assert_close(out, attend(backend("triton"), q, kv, batch, spec))


def test_the_engine_says_what_it_says_with_triton(tmp_path):
    model = tiny_model(tmp_path, head_dim=128, initializer_range=0.05)
    prompts = [prompt(length, length) for length in (1, PAGE, 5 * PAGE + 3)]
    options = {"device": "cuda", "dtype": "bfloat16", "chunked_prefill_size": 50}
    with start(model, attention_backend="flashinfer", **options) as engine:
        completions = engine.generate_batch(prompts, greedy(PAGE + 2))
    # Each token is scored from FlashInfer's own prefix, so that a near-tie cannot make the texts part ways.
    with start(model, attention_backend="triton", **options) as engine:
        for tokens, completion in zip(prompts, completions, strict=True):
            prefixes = [tokens + completion.token_ids[:index] for index in range(PAGE + 2)]
            expected = [each.logprobs[0].chosen for each in engine.generate_batch(prefixes, greedy(1))]
            assert [entry.chosen for entry in completion.logprobs] == pytest.approx(expected, abs=0.05)
