"""Recurrent layers with random inputs and a scattered state, for any backend on any device."""

from dataclasses import dataclass, replace
from itertools import pairwise
from unittest.mock import Mock

import numpy as np
import torch

from spillover.kernels.recurrent import Decay, StateArray, StateBatch
from spillover.kernels.reference import TorchKernels
from spillover.workers.rank.check.kernels import CheckedKernels

KERNELS = ("short_conv", "gated_delta_rule", "mamba2")
NUM_PARTS = 3
TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}  # as shares of the largest value


@dataclass(frozen=True)
class Shape:
    groups: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int = 4

    @property
    def channels(self):
        return 2 * self.groups * self.key_dim + self.heads * self.value_dim

    def on_rank(self, tp):
        return replace(self, groups=self.groups // tp, heads=self.heads // tp)

    def split(self, x):
        """The queries, keys and values among the channels of `x`."""
        q, k, v = x.split([self.groups * self.key_dim] * 2 + [self.heads * self.value_dim], 1)
        return q.unflatten(1, (self.groups, -1)), k.unflatten(1, (self.groups, -1)), v.unflatten(1, (self.heads, -1))


REAL_LAYERS = {
    "Qwen3-Next": ("gated_delta_rule", Shape(16, 32, 128, 128)),
    "Qwen3.5-27B": ("gated_delta_rule", Shape(16, 48, 128, 128)),
    "Nemotron Nano 2": ("mamba2", Shape(8, 128, 128, 80)),
    "Nemotron-H-56B": ("mamba2", Shape(8, 256, 256, 64)),
}


class Layer:
    """One kernel's arguments for sequences of these lengths. An odd sequence's target is its source."""

    def __init__(self, kernel, shape, lengths, device="cpu", dtype=torch.float32):
        torch.manual_seed(0)
        self.kernel, self.shape, self.device, self.dtype = kernel, shape, torch.device(device), dtype
        self.starts = np.cumsum([0, *lengths], dtype=np.int32)
        self.num_decodes = next((i for i, length in enumerate(lengths) if length != 1), len(lengths))
        # Every input is a slice of one projection, as in a model.
        self.projection = torch.randn(sum(lengths), shape.channels + 2 * shape.heads).to(device, dtype)
        self.weight = torch.randn(shape.channels, shape.taps).to(device)
        self.bias = torch.randn(shape.channels).to(device) if shape.taps % 2 == 0 else None
        self.skip = torch.randn(shape.heads).to(device)
        # The first head remembers hundreds of tokens, and the last forgets at once.
        rates, dt_bias = torch.logspace(-2.5, 1.5, shape.heads).to(device), torch.randn(shape.heads).to(device)
        self.decay = Decay(rates, dt_bias)
        self.state = self._scattered_state(num_pages=2 * len(lengths) * NUM_PARTS + 1)
        self.sources, self.targets = 1 + torch.randperm(2 * len(lengths) * NUM_PARTS).int().view(2, -1, NUM_PARTS)
        self.targets[1::2] = self.sources[1::2]

    def _scattered_state(self, num_pages):
        shape, is_conv = self.shape, self.kernel == "short_conv"
        rows, width = (shape.channels, shape.taps - 1) if is_conv else (shape.heads * shape.value_dim, shape.key_dim)
        rows_per_slot = -(-rows // (2 * NUM_PARTS)) + 1
        page_stride = -(-rows_per_slot * width // 16) * 16
        places = torch.randperm(2 * NUM_PARTS * rows_per_slot)[:rows]
        slots, parts, in_slot = places % 2, places // 2 % NUM_PARTS, places // (2 * NUM_PARTS)
        offsets = slots * num_pages * page_stride + in_slot * width
        tensors = torch.randn(2 * num_pages * page_stride), parts.int(), offsets
        return StateArray(*(each.to(self.device) for each in tensors), width, page_stride)

    def batch(self):
        return self._batch(self.starts, self.sources, self.targets, self.num_decodes)

    def _batch(self, starts, sources, targets, num_decodes):
        tensors = (each.to(self.device, copy=True) for each in (torch.from_numpy(starts), sources, targets))
        return StateBatch(*tensors, num_decodes)

    def fresh_state(self):
        return replace(self.state, pool=self.state.pool.clone())

    def run(self, kernels, state, batch, projection=None):
        shape, projection = self.shape, self.projection if projection is None else projection
        x, dt, beta = projection.split([shape.channels, shape.heads, shape.heads], 1)
        if self.kernel == "short_conv":
            return kernels.short_conv(x, self.weight, self.bias, state, batch)
        q, k, v = shape.split(x)
        if self.kernel == "mamba2":
            return kernels.mamba2(v, dt, k, q, self.decay, self.skip, state, batch)
        return kernels.gated_delta_rule(q, k, v, dt, beta, self.decay, state, batch)

    def run_alone(self, kernels, state, seq, cuts):
        """One sequence, in chunks that begin at these of its tokens."""
        start, end = self.starts[seq : seq + 2].tolist()
        source, target, outs = self.sources[seq : seq + 1], self.targets[seq : seq + 1], []
        for first, last in pairwise([start, *(start + cut for cut in cuts if start + cut < end), end]):
            batch = self._batch(np.array([0, last - first], np.int32), source, target, int(last - first == 1))
            outs.append(self.run(kernels, state, batch, self.projection[first:last]))
            source = target
        return torch.cat(outs)


def check_against_the_reference(kernels, layer):
    """Also checks that only the targets' rows are written."""
    state, expected_state = layer.fresh_state(), layer.fresh_state()
    out = layer.run(kernels, state, layer.batch())
    reference = TorchKernels(layer.device, torch.float32)
    expected = layer.run(reference, expected_state, layer.batch(), layer.projection.float())
    assert out.dtype == layer.dtype
    assert out.is_contiguous()
    written = torch.cat([state.indexes(pages.to(layer.device)).flatten() for pages in layer.targets])
    for found, wanted in (out.float(), expected), (state.pool[written], expected_state.pool[written]):
        torch.testing.assert_close(found, wanted, rtol=0, atol=TOLERANCES[layer.dtype] * wanted.abs().max().item())
    state.pool[written] = layer.state.pool[written]
    assert torch.equal(state.pool, layer.state.pool)


def check_invariance(kernels, layer, cuts=(1, 2, 7)):
    together, apart = layer.fresh_state(), layer.fresh_state()
    expected = layer.run(kernels, together, layer.batch())
    outs = [layer.run_alone(kernels, apart, seq, cuts) for seq in range(len(layer.sources))]
    assert torch.equal(torch.cat(outs), expected)
    assert torch.equal(apart.pool, together.pool)


def check_that_a_nan_stays_in_its_sequence(kernels, layer):
    """A chunk that is not finite is never published, so its result must show the NaN, and no other may."""
    expected = layer.run(kernels, layer.fresh_state(), layer.batch())
    for seq, (start, end) in enumerate(pairwise(layer.starts.tolist())):
        projection, state = layer.projection.clone(), layer.fresh_state()
        is_only_dt = seq == 0 and layer.kernel != "short_conv"  # No limit on a decay may hide it.
        projection[start:end, layer.shape.channels if is_only_dt else 0 :] = torch.nan
        out = layer.run(kernels, state, layer.batch(), projection)
        assert out[end - 1].isnan().any()
        out[start:end] = expected[start:end]
        assert torch.equal(out, expected)


def checked(backend):
    """The backend as the start-up check runs it."""
    kernels = CheckedKernels(backend, Mock(**{"config.torch_compile": False}))
    kernels.case = "a step"
    return kernels
