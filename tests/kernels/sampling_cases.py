"""Checks of a backend's sampler and log-probabilities against the reference, on any device."""

from unittest import mock

import torch

from spillover.kernels import sampling
from spillover.kernels.backends import select_kernels
from spillover.kernels.sampling import RowSampling

KINDS = {  # Each makes logits from normal noise.
    "peaked": lambda noise: 4 * noise,
    "flat and negative, with many ties": lambda noise: (noise * 4).round() / 16 - 3,
    "all equal": torch.zeros_like,
    "masked": lambda noise: noise.where((noise > 2.4) | (noise == noise.amax(1, keepdim=True)), -torch.inf),
}
PARAMS = [
    {"temperature": 0},
    {},
    {"temperature": 1e-50, "top_p": 0.9},
    {"temperature": 100, "top_k": 1},
    {"temperature": 5, "top_k": 5},
    {"top_k": 2**40, "top_p": 0.31},
    {"top_p": 1e-50},
    {"temperature": 3, "min_p": 0.8},
    {"min_p": 1},
    {"temperature": 4, "top_k": 41, "top_p": 0.33},
    {"temperature": 2, "top_k": 700, "top_p": 0.613, "min_p": 0.02},
]
RELEASED = [
    ({}, [3269, 3588, 228]),
    ({"top_p": 0.5}, [3269, 3457, 228]),
    ({"temperature": 2, "top_k": 300, "top_p": 0.7}, [3269, 1938, 228]),
]


def build(device, backend, dtype, kind, num_rows, vocab_size):
    noise = torch.randn(num_rows, vocab_size, generator=torch.Generator().manual_seed(0))
    return select_kernels(backend, torch.device(device), dtype), KINDS[kind](noise).to(device, dtype)


def draws(params):
    return [RowSampling(index * 0x9E3779B97F4A7C15 % 2**64, 7 * index, **each) for index, each in enumerate(params)]


def check_draws(device, backend, dtype, kind, vocab_size, repeats):
    rows = draws(PARAMS * repeats)
    kernels, logits = build(device, backend, dtype, kind, len(rows), vocab_size)
    tokens = kernels.sample(logits, rows)
    assert tokens.dtype == torch.int32
    assert tokens.tolist() == sampling.sample(logits, rows).tolist()


def check_released_draws(device, backend):
    """A stream may move to a replica of another version, and people keep seeds."""
    kernels = select_kernels(backend, torch.device(device), torch.float32)
    logits = (torch.arange(5000, device=device) * 2654435761 % 4999 / 500).expand(3, -1)
    for fields, expected in RELEASED:
        rows = [RowSampling(*each, **fields) for each in [(0, 0), (12345, 7), (2**64 - 1, 100_000)]]
        assert kernels.sample(logits, rows).tolist() == expected


def check_logprobs(device, backend, dtype, kind, vocab_size):
    kernels, logits = build(device, backend, dtype, kind, 2, vocab_size)
    tokens = torch.tensor([vocab_size - 1, 0], device=device)
    for num_top in (0, min(20, vocab_size)):
        found, expected = kernels.logprobs(logits, tokens, num_top), sampling.logprobs(logits, tokens, num_top)
        assert torch.equal(found[:, 1::2], expected[:, 1::2])
        values = (each[:, ::2].view(torch.float32) for each in (found, expected))
        torch.testing.assert_close(*values, atol=5e-5, rtol=0)


def check_spoilt_rows(device, backend, dtype, vocab_size):
    """The next step embeds the token before anyone knows that its row was not finite."""
    params = [PARAMS[0], PARAMS[1], PARAMS[-2]]
    kernels, logits = build(device, backend, dtype, "peaked", 4 * len(params), vocab_size)
    logits[0::4], logits[1::4], logits[2::4, -1], logits[3::4, ::3] = torch.nan, -torch.inf, torch.nan, torch.inf
    tokens = kernels.sample(logits, draws([each for each in params for _ in range(4)]))
    scores = kernels.logprobs(logits[:4], tokens[:4], 2)
    assert scores[:, ::2].view(torch.float32).isnan().all()
    named = torch.cat([tokens, scores[:, 1::2].flatten()])
    assert ((named >= 0) & (named < vocab_size)).all()


def check_rows_stay_apart(device, backend, dtype, vocab_size):
    rows = draws([PARAMS[0], PARAMS[1], PARAMS[5], PARAMS[-2]])
    kernels, logits = build(device, backend, dtype, "flat and negative, with many ties", len(rows), vocab_size)
    tokens = kernels.sample(logits, rows)
    scores = kernels.logprobs(logits, tokens, 2)
    for index in range(len(rows)):
        alone = logits[index : index + 1].clone()
        assert kernels.sample(alone.float(), [rows[index]]) == tokens[index]
        assert torch.equal(kernels.logprobs(alone, tokens[index : index + 1], 1)[0], scores[index, :3])


def count_passes(device, vocab_size):
    """In the interpreter: the bytes that a draw loads and stores, over those of its float32 logits."""
    from triton.runtime.interpreter import InterpreterBuilder

    moved = []

    def counting(name, mask_index):
        method = getattr(InterpreterBuilder, name)

        def counted(builder, *args):
            moved.append(int(args[mask_index].data.sum()) * args[0].get_element_ty().primitive_bitwidth // 8)
            return method(builder, *args)

        return mock.patch.object(InterpreterBuilder, name, counted)

    kernels, logits = build(device, "triton", torch.float32, "peaked", 1, vocab_size)
    passes = []
    for row in draws([{"temperature": 0}, {"top_p": 0.9}, {"top_k": 20, "top_p": 0.8}]):
        moved.clear()
        with counting("create_masked_load", 1), counting("create_masked_store", 2):
            kernels.sample(logits, [row])
        assert sum(moved) > logits.nbytes
        passes.append(sum(moved) / logits.nbytes)
    return passes
