"""The cases of sparse attention, at DeepSeek V3.2's sizes: the indexer's choice, and attention over what it chose."""

from collections.abc import Iterator

from torch import Tensor

from spillover.bench.kernels.attention import Span, paged
from spillover.bench.kernels.case import Inputs, KernelCase, Work, method
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import AttentionBatch, AttentionSpec

_INDEX_HEADS, _INDEX_DIM, _LATENT_DIM, _KEY_DIM = 64, 128, 512, 576
_OTHER_BACKENDS = ("torch", "deterministic")


def indexer(inputs: Inputs) -> Iterator[KernelCase]:
    """The others are not compared, since a near-tie may fall either way."""
    for size, spans, kv, batch in _steps(inputs):
        q, weights = _index_queries(inputs, spans)
        moved = q.nbytes + sum(each.length for each in spans) * _INDEX_DIM * kv.element_size()
        work = Work(moved, 2 * _INDEX_HEADS * _INDEX_DIM * sum(each.num_pairs for each in spans))
        bind = method("choose_tokens", q, weights, kv, batch, inputs.shape.top_k)
        yield KernelCase(size, work, bind, _OTHER_BACKENDS, is_comparable=False)


def attention(inputs: Inputs) -> Iterator[KernelCase]:
    heads, spec = inputs.shape.num_mla_heads, AttentionSpec(_KEY_DIM**-0.5, value_dim=_LATENT_DIM)
    reference = TorchKernels(inputs.device, inputs.dtype)
    for size, spans, kv, batch in _steps(inputs):
        choice = reference.choose_tokens(*_index_queries(inputs, spans), kv, batch, inputs.shape.top_k)
        q, chosen = inputs.random(len(choice), heads, _KEY_DIM), choice[choice >= 0]
        moved = 2 * q.nbytes + len(chosen.unique()) * _KEY_DIM * kv.element_size()
        work = Work(moved, 2 * heads * (_KEY_DIM + _LATENT_DIM) * len(chosen))
        yield KernelCase(size, work, method("sparse_attention", q, kv, choice, spec), _OTHER_BACKENDS)


def _steps(inputs: Inputs) -> Iterator[tuple[str, list[Span], Tensor, AttentionBatch]]:
    for count, new, cached in inputs.shape.sparse_steps:
        spans = [Span(row, new, new + cached) for row in range(count)]
        kv, batch, _ = paged(inputs, spans, 1, 1, _INDEX_DIM + _KEY_DIM)
        yield f"{count} x {new} new, {cached} cached", spans, kv, batch


def _index_queries(inputs: Inputs, spans: list[Span]) -> tuple[Tensor, Tensor]:
    num_tokens = sum(each.num_new for each in spans)
    return inputs.random(num_tokens, _INDEX_HEADS, _INDEX_DIM), inputs.random(num_tokens, _INDEX_HEADS)
