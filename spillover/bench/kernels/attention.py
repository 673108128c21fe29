"""The cases of attention: decodes, even and uneven, drafts, prefills, mixed steps, and MLA."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, takewhile
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from spillover.bench.kernels.case import Inputs, KernelCase, Run, Work
from spillover.bench.kernels.shapes import PAGE_SIZE
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import AttentionBatch, AttentionSpec, HostBatch

_LATENT_DIM, _ROPE_DIM, _MLA_HEAD_DIM = 512, 64, 128
_SHORT_PROMPT = 32
_OTHER_BACKENDS = ("flashinfer", "deterministic")


class Span(NamedTuple):
    row: int
    num_new: int
    length: int

    @property
    def num_pairs(self) -> int:
        """Of a query and a key that it attends to."""
        return self.num_new * self.length - self.num_new * (self.num_new - 1) // 2


def decode(inputs: Inputs, is_mla: bool = False) -> Iterator[KernelCase]:
    for count, length in inputs.shape.decodes:
        yield _case(inputs, f"{count} x {length} cached", _decodes(count, length), is_mla)


def uneven_decode(inputs: Inputs) -> Iterator[KernelCase]:
    (count, short), long = inputs.shape.short_contexts, inputs.shape.long_context
    yield _case(inputs, f"1 x {long} among {count} x {short}", [*_decodes(count, short), Span(count, 1, long)])


def draft(inputs: Inputs) -> Iterator[KernelCase]:
    long = inputs.shape.long_context
    for count in inputs.shape.draft_lens:
        yield _case(inputs, f"{count} tokens, {long} cached", [Span(0, 1, long + 1 + i) for i in range(count)])


def prefill(inputs: Inputs) -> Iterator[KernelCase]:
    for new, cached in inputs.shape.prefills:
        yield _case(inputs, f"{new} new, {cached} cached", [Span(0, new, new + cached)])


def mixed(inputs: Inputs) -> Iterator[KernelCase]:
    (count, short), long = inputs.shape.short_contexts, inputs.shape.long_context
    sequences = [*_decodes(count, short), Span(count, _SHORT_PROMPT, _SHORT_PROMPT + long)]
    yield _case(inputs, f"{count} x {short}; {_SHORT_PROMPT} new, {long} cached", sequences)


def mla_prefill(inputs: Inputs) -> Iterator[KernelCase]:
    """Includes the maps to and from the latents. The least work is that of the absorbed or the expanded form."""
    heads, dim = inputs.shape.num_mla_heads, _MLA_HEAD_DIM + _ROPE_DIM
    keys = inputs.random(heads, _MLA_HEAD_DIM, _LATENT_DIM) * _LATENT_DIM**-0.5
    values = inputs.random(heads, _LATENT_DIM, _MLA_HEAD_DIM) * _LATENT_DIM**-0.5
    spec, map_size = AttentionSpec(dim**-0.5, value_dim=_LATENT_DIM), 2 * _LATENT_DIM * _MLA_HEAD_DIM
    for new, cached in inputs.shape.mla_prefills:
        sequence = Span(0, new, new + cached)
        kv, batch, kv_bytes = paged(inputs, [sequence], 1, 1, _LATENT_DIM + _ROPE_DIM)
        call = _Call(inputs.random(new, heads, dim), kv, batch, spec, (keys, values))
        absorbed = sequence.num_pairs * (2 * _LATENT_DIM + _ROPE_DIM) + new * map_size
        expanded = sequence.num_pairs * (dim + _MLA_HEAD_DIM) + sequence.length * map_size
        moved = kv_bytes + keys.nbytes + values.nbytes + call.q.nbytes * (dim + _MLA_HEAD_DIM) // dim
        work = Work(moved, 2 * heads * min(absorbed, expanded))
        yield KernelCase(f"{new} new, {cached} cached", work, call.bind, _OTHER_BACKENDS)


@dataclass(frozen=True)
class _Call:
    q: Tensor
    kv: Tensor
    batch: AttentionBatch
    spec: AttentionSpec
    maps: tuple[Tensor, Tensor] | None = None  # for `latent_attention`

    def bind(self, kernels: TorchKernels) -> Run:
        """Plans beforehand, since a real step plans once for all its layers. Decodes are planned as for a graph."""

        def planned(batch: AttentionBatch) -> Run:
            kernels.plan_attention(batch)
            if self.maps:
                return partial(kernels.latent_attention, self.q, self.kv, batch, self.spec, *self.maps)
            return partial(kernels.attention, self.q, self.kv, batch, self.spec)

        planned(self.batch)()  # A backend learns of a kind of layer in an eager step.
        is_graphed = self.q.is_cuda and kernels.can_be_graphed and self.batch.max_query_len == 1
        return planned(replace(self.batch, is_graphed=is_graphed))

    def bind_sdpa(self) -> Run:
        """For sequences of one length. SDPA cannot follow pages or read FP8, so it gets a contiguous copy."""
        num_seqs, num_kv_heads = len(self.batch.seq_lens), self.kv.shape[2]
        pages = self.kv.to(self.q.dtype)[self.batch.page_table]  # [seqs, pages, K/V, kv heads, token, dim]
        planes = pages.permute(2, 0, 3, 1, 4, 5).flatten(3, 4)[:, :, :, : self.batch.max_seq_len].contiguous()
        k, v = planes[0], planes[-1, ..., : self.spec.value_dim or None]
        attend = partial(F.scaled_dot_product_attention, scale=self.spec.scale)
        if self.batch.num_decodes:  # Pass a GQA group's heads as query tokens, so that each key is read once.
            grouped = self.q.unflatten(1, (num_kv_heads, -1))
            return lambda: attend(grouped, k, v).flatten(1, 2)
        q = self.q.unflatten(0, (num_seqs, -1)).transpose(1, 2)
        mask = causal_lower_right(self.batch.max_query_len, self.batch.max_seq_len)
        return lambda: attend(q, k, v, mask, enable_gqa=True).transpose(1, 2).flatten(0, 1)


def _decodes(count: int, length: int) -> list[Span]:
    return [Span(row, 1, length) for row in range(count)]


def _case(inputs: Inputs, size: str, sequences: Sequence[Span], is_mla: bool = False) -> KernelCase:
    shape = inputs.shape
    heads, planes, kv_heads, dim = shape.num_heads, 2, shape.num_kv_heads, shape.head_dim
    if is_mla:
        heads, planes, kv_heads, dim = shape.num_mla_heads, 1, 1, _LATENT_DIM + _ROPE_DIM
    kv, batch, kv_bytes = paged(inputs, sequences, planes, kv_heads, dim)
    q = inputs.random(sum(each.num_new for each in sequences), heads, dim)
    call = _Call(q, kv, batch, AttentionSpec(dim**-0.5, value_dim=_LATENT_DIM if is_mla else 0))
    dims = dim + (call.spec.value_dim or dim)
    work = Work(kv_bytes + q.nbytes * dims // dim, 2 * heads * dims * sum(each.num_pairs for each in sequences))
    is_even = len({(each.num_new, each.length) for each in sequences}) == 1
    return KernelCase(size, work, call.bind, _OTHER_BACKENDS, {"sdpa": call.bind_sdpa} if is_even else {})


def paged(
    inputs: Inputs, sequences: Sequence[Span], planes: int, kv_heads: int, dim: int
) -> tuple[Tensor, AttentionBatch, int]:
    """A pool, a batch on it, and the bytes of KV that the batch must read, which are each row's once."""
    row_lengths = list({each.row: each.length for each in sequences}.values())
    page_counts = [-(-length // PAGE_SIZE) for length in row_lengths]
    kv = inputs.random(sum(page_counts), planes, kv_heads, PAGE_SIZE, dim).to(inputs.kv_dtype)
    table = torch.nn.utils.rnn.pad_sequence(list(inputs.shuffled(len(kv)).cpu().split(page_counts)), batch_first=True)
    rows, query_lens, lengths = zip(*sequences, strict=True)
    on_host = [torch.tensor(each, dtype=torch.int32) for each in ([0, *accumulate(query_lens)], lengths, rows)]
    query_starts, seq_lens, seq_rows = (each.to(inputs.device) for each in on_host)
    batch = AttentionBatch(
        query_starts,
        seq_lens,
        seq_rows,
        table.to(inputs.device),
        slots=seq_rows[:0],
        num_decodes=len(list(takewhile(lambda count: count == 1, query_lens))),
        max_query_len=max(query_lens),
        max_seq_len=max(lengths),
        host=HostBatch(*(each.numpy() for each in (*on_host, table))),
    )
    return kv, batch, sum(row_lengths) * kv[0].nbytes // PAGE_SIZE
