"""Sparse attention's Triton kernels on a real GPU: the interpreter's cases, the published sizes, and a graph."""

from dataclasses import replace

import pytest
import torch

from tests.kernels import sparse_cases as cases
from tests.kernels.cuda.triton_cases import make_batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEEPSEEK = replace(cases.DEEPSEEK, decodes=(1, 2049, 9000), drafts=((5000, 3),), prefills=((2000, 101),))
STEPS = {
    "mixed": cases.MIXED,
    "more ties than lanes": cases.STEPS["more ties than lanes"],
    "DeepSeek V3.2": DEEPSEEK,
    "a decode with split keys": replace(cases.DEEPSEEK, decodes=(160_000,)),
    "a prefill in several slices": replace(cases.DEEPSEEK, prefills=((160_000, 450),)),
    "GLM-5 in FP8": replace(DEEPSEEK, index_heads=32, heads=32, kv_scales=cases.FP8.kv_scales),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_choice_and_attention_match_the_reference(name):
    cases.check_step("triton", "cuda", torch.bfloat16, STEPS[name])


def test_the_index_key_is_normalised_and_rotated():
    cases.check_index_key("triton", "cuda", torch.bfloat16, DEEPSEEK)


def test_a_key_that_is_not_finite_spoils_only_the_tokens_that_score_it():
    cases.check_spoilt_key("triton", "cuda", torch.bfloat16)


def test_a_tokens_bits_do_not_depend_on_its_batch():
    cases.check_invariance("triton", "cuda", torch.bfloat16, DEEPSEEK)


def test_a_graph_that_was_captured_on_short_contexts_follows_long_ones():
    step = replace(cases.DEEPSEEK, decodes=(30_000, 7, 2500))
    inputs, kernels = cases.Inputs(step, "cuda", torch.bfloat16), cases.backend("triton", "cuda", torch.bfloat16)
    batch = make_batch([(row, 1, 1) for row in range(3)], inputs.table, "cuda", is_graphed=True)

    def forward():
        choice = kernels.choose_tokens(inputs.index_q, inputs.weights, inputs.kv, batch, step.top_k)
        return choice, kernels.sparse_attention(inputs.q, inputs.kv, choice, step.spec)

    forward()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        choice, out = forward()
    batch.seq_lens.copy_(torch.tensor(step.decodes))
    graph.replay()
    expected_choice, expected = inputs.run(cases.REFERENCE)
    assert torch.equal(choice.cpu(), expected_choice)
    cases.assert_close(out.cpu(), expected, torch.bfloat16)
