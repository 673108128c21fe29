"""MLA's attention, in whichever of its two forms takes fewer FLOPs for each request.

The *absorbed* form maps each query into the latents' space and attends to the pool as it is. The *expanded* form maps
each latent to every head's key and value. That is dear, but then a query meets a key in 320 products rather than 1,088
(at DeepSeek's sizes). So a long prompt is expanded, while a decode or a short prompt after a long hit is not.

Keys and values are expanded into a pool of a fixed size, for as many heads at a time as it holds. The maps are linear,
so those of a scaled latent are scaled alike, and attention undoes that in either form.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.attention.paged import Launch, Launcher, TritonAttention
from spillover.kernels.cuda.attention.plan import Runs, spread
from spillover.kernels.cuda.attention.tilings import MAX_HEAD_DIM, LayerKind, choose_tilings
from spillover.kernels.cuda.fp8 import load_widened
from spillover.kernels.reference import attend_absorbed
from spillover.kernels.types import AttentionBatch, AttentionSpec, KVScales
from spillover.kernels.upload import upload

EXPANDED_BYTES = 256 << 20  # holds one of DeepSeek's heads for 349k tokens, or sixteen for 21k
_PAGE_SIZE = 128  # of the expanded pool; one program fills a page of one head
_MAX_TAIL = 64  # The tilings leave room for keys this much longer than values.


class LatentShape(NamedTuple):
    num_heads: int
    rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int

    @classmethod
    def of(cls, q: Tensor, values: Tensor, kv: Tensor) -> "LatentShape":
        num_heads, rank, value_dim = values.shape
        rope_dim = kv.shape[4] - rank
        return cls(num_heads, rank, q.shape[2] - rope_dim, rope_dim, value_dim)

    @property
    def dim(self) -> int:
        return self.nope_dim + self.rope_dim

    @property
    def can_expand(self) -> bool:
        return self.value_dim <= self.dim <= min(self.value_dim + _MAX_TAIL, MAX_HEAD_DIM)

    def flops(self, runs: Runs, tile_tokens: int) -> tuple[np.ndarray, np.ndarray]:
        """For one head of each run: absorbed, and expanded. An expanded tile holds one head, so few tokens waste it."""
        new, cached = runs.lengths, runs.positions
        maps, seen = 2 * self.rank * (self.nope_dim + self.value_dim), cached + (new + 1) / 2
        absorbed = new * (maps + seen * 2 * (2 * self.rank + self.rope_dim))
        padded = -(-new // tile_tokens) * tile_tokens
        return absorbed, (cached + padded) * maps + padded * seen * 2 * (self.dim + self.value_dim)


class Expansion(NamedTuple):
    """The plan of a step's expanded runs."""

    sources: Tensor  # [pages, 3] for each page of `pool`: a row of the page table, its first key and the run's end
    pool: Tensor  # [pages, K/V, some heads, token, dim]
    launcher: Launcher
    launches: list[Launch]


class LatentAttention:
    """Serves all layers of one shape. Its first call, which is eager, compiles the expanded form and takes its pool."""

    def __init__(self, attention: TritonAttention, shape: LatentShape, spec: AttentionSpec, q: Tensor) -> None:
        self._attention = attention
        self._shape = shape
        self._kind = LayerKind(1, 2, 1, _PAGE_SIZE, shape.dim, q.dtype, replace(spec, value_dim=shape.value_dim))
        self._tiling = choose_tilings(attention.card, q.dtype, self._kind).prefill
        # A run's pages are adjacent, so a table whose row `i` counts up from `i` serves every step.
        num_pages = EXPANDED_BYTES // (2 * _PAGE_SIZE * shape.dim * q.element_size())
        self._page_table = torch.arange(num_pages, dtype=torch.int32, device=q.device).unsqueeze(1)
        self._memory = q.new_empty(num_pages, 2, _PAGE_SIZE, shape.dim)
        self._plan: tuple[Runs, Runs, Expansion | None] | None = None  # a step's runs, its absorbed ones, the rest

    def __call__(
        self, q: Tensor, kv: Tensor, batch: AttentionBatch, spec: AttentionSpec, keys: Tensor, values: Tensor
    ) -> Tensor:
        runs = self._attention.runs
        if self._plan is None:
            self._compile(q, kv, batch, keys, values, spec.kv_scales)
        if self._plan is None or self._plan[0] is not runs:
            self._plan = (runs, runs, None) if batch.is_graphed else (runs, *self.divide(runs))
        _, absorbed, expansion = self._plan
        attend = partial(self._attention.attend, kv=kv, batch=batch, spec=spec, runs=absorbed)
        if expansion is None:
            return attend_absorbed(q, keys, values, attend)
        out = q.new_empty(*q.shape[:2], self._shape.value_dim)
        if len(absorbed.tokens):  # Expanded tokens that lie among these hold anything, until they are overwritten.
            end = int(absorbed.tokens[-1] + absorbed.lengths[-1])
            out[:end] = attend_absorbed(q[:end], keys, values, attend)
        sources, pool, launcher, launches = expansion
        for first in range(0, self._shape.num_heads, pool.shape[2]):
            heads = slice(first, first + pool.shape[2])
            self._expand(kv, batch, keys[heads], values[heads], sources, pool)
            launcher.run(launches, q[:, heads], pool, out[:, heads], self._page_table, spec.kv_scales)
        return out

    def divide(self, runs: Runs) -> tuple[Runs, Expansion | None]:
        """Expands the runs for which that is cheaper, as long as the pool holds one head of them all."""
        absorbed_flops, expanded_flops = self._shape.flops(runs, self._tiling.rows)
        ends = runs.positions + runs.lengths
        counts = -(-ends // _PAGE_SIZE)
        is_expanded = (expanded_flops < absorbed_flops) & (counts <= len(self._memory))
        is_expanded &= (counts * is_expanded).cumsum() <= len(self._memory)
        if not is_expanded.any():
            return runs, None
        expanded, counts, ends = runs.pick(is_expanded), counts[is_expanded], ends[is_expanded]
        run, index = spread(counts)
        table = np.array([expanded.rows[run], index * _PAGE_SIZE, ends[run]]).T.copy()
        sources = upload(table, self._memory.device, torch.int32)
        # Every turn takes as many heads, so that one plan serves them all.
        most = min(self._shape.num_heads, len(self._memory) // len(run))
        num_heads = next(count for count in range(most, 0, -1) if self._shape.num_heads % count == 0)
        pool, launcher = self._pool(len(run), num_heads)
        launches = launcher.plan(expanded._replace(rows=counts.cumsum() - counts))
        return runs.pick(~is_expanded), Expansion(sources, pool, launcher, launches)

    def _pool(self, num_pages: int, num_heads: int) -> tuple[Tensor, Launcher]:
        pool = self._memory[: num_pages * num_heads].view(num_pages, 2, num_heads, _PAGE_SIZE, self._shape.dim)
        kind = self._kind._replace(num_heads=num_heads, num_kv_heads=num_heads)
        return pool, Launcher(kind, [self._tiling], self._attention.card, self._attention.scratch)

    def _compile(
        self, q: Tensor, kv: Tensor, batch: AttentionBatch, keys: Tensor, values: Tensor, scales: KVScales | None
    ) -> None:
        pool, launcher = self._pool(1, 1)
        self._expand(kv, batch, keys, values, self._page_table[:0], pool)
        launcher.compile(q, pool, q.new_empty(1, q.shape[1], self._shape.value_dim), self._page_table, scales)

    def _expand(
        self, kv: Tensor, batch: AttentionBatch, keys: Tensor, values: Tensor, sources: Tensor, pool: Tensor
    ) -> None:
        shape, table = self._shape, batch.page_table
        _expand[len(sources) * pool.shape[2],](
            self._attention.readable(kv), table, sources, keys, values, pool, table.stride(0), pool.shape[2],
            kv.shape[3], shape.rank, shape.nope_dim, shape.rope_dim, shape.value_dim, _PAGE_SIZE,
            BLOCK_DEPTH=16 if pool.dtype == torch.float32 else 64, num_warps=8, num_stages=3,
        )  # fmt: skip


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["table_stride", "num_heads"], do_not_specialize_on_alignment=["page_table", "sources"]
)
def _expand(
    kv: tl.tensor,
    page_table: tl.tensor,
    sources: tl.tensor,
    key_maps: tl.tensor,  # [heads, nope dim, rank]
    value_maps: tl.tensor,  # [heads, rank, value dim]
    pool: tl.tensor,
    table_stride: tl.tensor,
    num_heads: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """Fills one head of one page of `pool`. A page's heads start together, so that they find its latents in L2."""
    DIM: tl.constexpr = NOPE_DIM + ROPE_DIM
    page, head = tl.program_id(0) // num_heads, tl.program_id(0) % num_heads
    source, lanes = sources + page * 3, tl.arange(0, BLOCK_KEYS)[:, None]
    page_ids = page_table + tl.load(source).to(tl.int64) * table_stride
    positions = tl.load(source + 1) + lanes
    real = positions < tl.load(source + 2)
    pages = tl.load(page_ids + positions // PAGE_SIZE, mask=real, other=0).to(tl.int64)
    latents = kv + (pages * PAGE_SIZE + positions % PAGE_SIZE) * (RANK + ROPE_DIM)

    keys = pool + ((page * 2 * num_heads + head) * BLOCK_KEYS + lanes) * DIM
    _multiply(latents, real, key_maps + head * (NOPE_DIM * RANK), keys, RANK, NOPE_DIM, 1, RANK, BLOCK_DEPTH)
    values = keys + num_heads * (BLOCK_KEYS * DIM)
    _multiply(latents, real, value_maps + head * (RANK * VALUE_DIM), values, RANK, VALUE_DIM, VALUE_DIM, 1, BLOCK_DEPTH)
    dims = tl.arange(0, triton.next_power_of_2(ROPE_DIM))[None, :]
    rope = load_widened(latents + RANK + dims, real & (dims < ROPE_DIM), pool.dtype.element_ty)
    tl.store(keys + NOPE_DIM + dims, rope, mask=dims < ROPE_DIM)


@triton.jit  # type: ignore[untyped-decorator]
def _multiply(
    latents: tl.tensor,  # [keys, 1] pointers
    real: tl.tensor,
    matrix: tl.tensor,
    target: tl.tensor,  # [keys, 1] pointers
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    WIDTH_STRIDE: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    BLOCK_WIDTH: tl.constexpr = 128 if WIDTH > 64 and BLOCK_DEPTH > 16 else 64
    for first_column in tl.static_range(0, WIDTH, BLOCK_WIDTH):
        outputs = first_column + tl.arange(0, BLOCK_WIDTH)[None, :]
        product = tl.full([latents.shape[0], BLOCK_WIDTH], 0, tl.float32)
        for first in range(0, DEPTH, BLOCK_DEPTH):
            depths = first + tl.arange(0, BLOCK_DEPTH)
            x = load_widened(latents + depths[None, :], real & (depths[None, :] < DEPTH), matrix.dtype.element_ty)
            block = matrix + depths[:, None] * DEPTH_STRIDE + outputs * WIDTH_STRIDE
            weights = tl.load(block, mask=(depths[:, None] < DEPTH) & (outputs < WIDTH), other=0.0)
            product = tl.dot(x, weights, product, input_precision="ieee")
        tl.store(target + outputs, product.to(matrix.dtype.element_ty), mask=outputs < WIDTH)
