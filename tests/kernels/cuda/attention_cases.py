"""Checks of what Triton's attention promises beyond its reference, shared by the interpreter's tests and the GPU's."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from spillover.kernels.cuda.attention import latent, paged, plan
from tests.kernels.cuda.triton_cases import (
    REFERENCE,
    TOLERANCE,
    Step,
    assert_same_bits,
    attend,
    build_inputs,
    make_batch,
    triton_kernels,
)

# The two long prompts are expanded, and lie among absorbed ones.
LATENT = Step(decodes=(40,), prefills=((0, 130), (0, 3), (150, 120), (260, 9)), kv_heads=1, dim=144, value_dim=128)
INVARIANT = {
    "plain": Step(kv_heads=1, dim=16, group=3, page_size=64),
    "window, soft cap and FP8": Step(kv_heads=1, dim=16, page_size=64, window=1020, soft_cap=1.5, fp8=True),
    "MLA": Step(kv_heads=1, dim=48, value_dim=32, page_size=64),
    "sinks": Step(kv_heads=1, dim=16, group=2, page_size=64, sinks=(7.0, 2.0)),
}


def written(step, dtype, device):
    """A step's inputs, its queries, and the pool with its K and V in it."""
    inputs = build_inputs(step, dtype)
    _, k, v = inputs.split("cpu", dtype)
    REFERENCE.write_kv(k, v, inputs.kv, torch.tensor(inputs.slots))
    return inputs, inputs.split(device, dtype)[0], inputs.kv.to(device)


def assert_close(out, expected):
    torch.testing.assert_close(out.cpu().double(), expected, atol=TOLERANCE[out.dtype], rtol=0)


def check_latent_attention(device, dtype, step, dims, heads_at_once):
    """`dims` are a head's nope and value dims. The expanded pool has room for `heads_at_once`."""
    kernels, (inputs, _, kv) = triton_kernels(device, dtype), written(step, dtype, device)
    (nope_dim, value_dim), rank = dims, step.value_dim
    q = torch.randn(len(inputs.slots), step.group, nope_dim + step.dim - rank).to(dtype)
    keys, values = (torch.randn(step.group, *shape) / rank**0.5 for shape in [(nope_dim, rank), (rank, value_dim)])
    keys, values, spec = keys.to(dtype), values.to(dtype), replace(step.spec, scale=q.shape[2] ** -0.5)
    batch, expand, heads_expanded = inputs.batch(device), latent.LatentAttention._expand, []

    def spy(self, kv, batch, keys, values, sources, pool):
        heads_expanded.extend([len(keys)] if len(sources) else [])
        pool.fill_(torch.nan)
        expand(self, kv, batch, keys, values, sources, pool)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(latent.LatentAttention, "_expand", spy)
        patch.setattr(latent, "EXPANDED_BYTES", heads_at_once * 5 * 2 * 128 * q[0, 0].nbytes)  # They take five pages.
        kernels.plan_attention(batch)
        out = kernels.latent_attention(q.to(device), kv, batch, spec, keys.to(device), values.to(device))
    assert heads_expanded == [heads_at_once] * (step.group // heads_at_once)
    wide = [each.double() for each in (q, inputs.kv, keys, values)]
    assert_close(out, REFERENCE.latent_attention(*wide[:2], inputs.batch("cpu"), spec, *wide[2:]))


def check_nan_reaches_no_earlier_token(device, dtype, step, poison):
    """A draft's tokens share a tile, as a prompt's do. Only the third's value is spoilt, in one place."""
    step = replace(step, decodes=(), drafts=((300, 4),), prefills=((62, 12),), num_sms=4)
    kernels, (inputs, q, kv) = triton_kernels(device, dtype, step), written(step, dtype, device)
    expected = attend(kernels, q, kv, inputs.batch(device), step.spec).cpu()
    _, k, v = inputs.split("cpu", dtype)
    (k if v is None else v)[[2, 6], :, 5] = poison
    REFERENCE.write_kv(k, v, inputs.kv, torch.tensor(inputs.slots))
    out = attend(kernels, q, inputs.kv.to(device), inputs.batch(device), step.spec).cpu()
    assert_same_bits(out[[0, 1, 4, 5]], expected[[0, 1, 4, 5]])
    assert not out[[2, 3, *range(6, 16)]].isfinite().all(-1).any()


def check_replays_follow_their_plans(device, dtype, step, is_batch_invariant):
    """A launch is captured for padding, and must then serve any decodes and drafts.

    The interpreter has no graphs, so there the captured launches are made again with the same arguments.
    """
    step = replace(step, decodes=(), prefills=((1100, 4), (200, 4)), num_sms=2)
    kernels, (inputs, q, kv) = triton_kernels(device, dtype, step, is_batch_invariant), written(step, dtype, device)
    q, (long, short), table = q[:4], inputs.rows, inputs.page_table
    attend(kernels, q[:1], kv, make_batch([(long, 1, 1)], table, device), step.spec)
    padding = make_batch([(short, 1, 1)] * 4, table, device, is_graphed=True)
    kernels.plan_attention(padding)
    out, replay = _capture(lambda: kernels.attention(q, kv, padding, step.spec), device)
    for seqs in [[(short, 3), (long, 1104), (short, 204), (short, 1)], [(long, 1023 + i) for i in range(4)]]:
        seqs = [(*seq, 1) for seq in seqs]
        attend(kernels, q, kv, make_batch([(short, 204, 4)], table, device), step.spec)
        kernels.plan_attention(make_batch(seqs, table, device, is_graphed=True))
        replay()
        batch = make_batch(seqs, table, "cpu")
        assert_close(out, REFERENCE.attention(q.cpu().double(), inputs.kv.double(), batch, step.spec))


def _capture(forward, device):
    if device != "cpu":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = forward()
        return out, graph.replay
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paged.Launcher, "run", lambda *args: calls.append(args))
        out = forward()
    return out, lambda: [paged.Launcher.run(*args) for args in calls]


def tokens_that_depend_on_their_batch(device, dtype, step, is_batch_invariant):
    """Computes the tokens around the edge of a fixed split in several ways. Returns how many ever change a bit."""
    starts = plan.FIXED_STARTS // (4 if device == "cpu" else 1)  # The interpreter is slow.
    first, count = int(starts[2 if step.window else 1]) - 14, 28
    if step.window:  # Then their windows also begin in different splits.
        step = replace(step, window=int(starts[1]) - 4)
    step = replace(step, prefills=((first, count), (90, 9)), num_sms=8)
    kernels, (inputs, q, kv) = triton_kernels(device, dtype, step, is_batch_invariant), written(step, dtype, device)
    ours, other = inputs.rows

    def run(spans, before=0, is_graphed=False):
        """`spans` are of our tokens. They follow a chunk of `before` tokens of another request."""
        seqs = [(other, 90 + before, before)] * (before > 0) + [
            (ours, first + end, end - start) for start, end in spans
        ]
        tokens = [token for span in spans for token in range(*span)]
        batch = make_batch(seqs, inputs.page_table, device, is_graphed=is_graphed)
        queries = q[[*range(count, count + before), *tokens]]
        return tokens, attend(kernels, queries, kv, batch, step.spec_on(device))[before:].cpu()

    with _ordered_products(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "FIXED_STARTS", starts)
        _, whole = run([(0, count)])
        results = [
            run([(13, 14)]),  # a decode with one split, or with the last that it has
            run([(0, 1), (14, 15), (27, 28)], is_graphed=True),
            run([(token, token + 1) for token in range(11, 16)], before=1),  # a draft
            run([(3, 13)], before=9),
        ]
        patch.setattr(paged, "INVARIANT_SCRATCH_BYTES", 0)  # Each launch then has room for one tile's parts.
        results.append(run([(5, count)], before=2))
    expected = REFERENCE.attention(q.cpu().double(), inputs.kv.double(), inputs.batch("cpu"), step.spec)
    assert_close(whole, expected[:count])
    return len(
        {
            token
            for tokens, out in results
            for token, row in zip(tokens, out, strict=True)
            if not torch.equal(row.view(torch.uint8), whole[token].view(torch.uint8))
        }
    )


@contextmanager
def _ordered_products():
    """Has the interpreter sum every row of a product in one order, as a GPU does. BLAS may go by the row's place.

    So the interpreter shows that the plan and the kernels' logic are invariant. Only a GPU shows that its products are.
    """

    def dot(builder, a, b, total, *options):
        terms = np.multiply(a.data.T[:, :, None], b.data[:, None], dtype=np.float32, order="C")
        return interpreter.TensorHandle(terms.sum(0) + total.data, total.dtype.scalar)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
        yield
