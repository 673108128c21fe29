"""Checks of the recurrent Triton kernels that the interpreter and a GPU share."""

from dataclasses import replace

import torch

from spillover.kernels.cuda.backend import TritonKernels
from tests.kernels.recurrent import cases
from tests.kernels.recurrent.cases import Layer, Shape


def backend(layer, is_batch_invariant=False):
    return TritonKernels(layer.device, layer.dtype, is_batch_invariant)


def check_step(device, dtype, kernel, shape, lengths):
    layer = Layer(kernel, shape, lengths, device, dtype)
    cases.check_against_the_reference(backend(layer), layer)


def check_repeated_token(device, dtype, kernel, shape, length):
    """Equal keys, fully written and never forgotten, are the hardest case for the delta rule's inverse."""
    layer = Layer(kernel, shape, [length], device, dtype)
    keys = slice(shape.groups * shape.key_dim, 2 * shape.groups * shape.key_dim)
    layer.projection[1:, keys] = layer.projection[0, keys]
    layer.projection[:, -shape.heads :] += 4
    layer.decay.rate.fill_(1e-4)
    cases.check_against_the_reference(backend(layer), layer)


def check_small_steps(device, kernel):
    layer = Layer(kernel, Shape(1, 2, 8, 8), [3], device)
    for each in layer.state.pool, layer.skip:
        each.zero_()
    layer.decay.dt_bias.fill_(-12)
    cases.check_against_the_reference(backend(layer), layer)


def check_invariance(device, dtype, kernel, shape, lengths):
    layer = Layer(kernel, shape, lengths, device, dtype)
    cases.check_invariance(backend(layer, is_batch_invariant=True), layer)


def check_nan(device, dtype, kernel, shape):
    layer = Layer(kernel, shape, [2, 1, 3], device, dtype)
    cases.check_that_a_nan_stays_in_its_sequence(backend(layer), layer)


def check_far_pages(device, dtype, kernel):
    """The pool seems to begin 2**31 values earlier, so that every page's offset needs 64 bits."""
    layer = Layer(kernel, Shape(1, 2, 16, 16), [1, 3], device, dtype)
    expected_state, state, batch = layer.fresh_state(), layer.fresh_state(), layer.batch()
    expected = layer.run(backend(layer), expected_state, batch)
    num_pages = 2**31 // state.page_stride + 1
    state = replace(state, offsets=state.offsets - num_pages * state.page_stride)
    batch = replace(batch, sources=batch.sources + num_pages, targets=batch.targets + num_pages)
    assert torch.equal(layer.run(backend(layer), state, batch), expected)
    assert torch.equal(state.pool, expected_state.pool)


def check_start(device, dtype, kernel, shape, lengths):
    layer = Layer(kernel, shape, lengths, device, dtype)
    assert layer.run(cases.checked(backend(layer)), layer.state, layer.batch()).isfinite().all()
