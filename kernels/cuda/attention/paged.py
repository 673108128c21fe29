"""Runs attention's plans: uploads their tables, owns the scratch memory for parts, and launches the kernels.

The first call for a kind of layer compiles all its kernels and takes all its scratch, whatever the batch. So a warm-up
needs no special step, and the memory that the rehearsal measures already counts the longest contexts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from spillover.kernels.cuda.attention.plan import ITEM_SIZE, MERGE_SIZE, WAVES, Planner, Runs, find_runs
from spillover.kernels.cuda.attention.tiles import MIN_DOT_SIZE, attend_tiles, merge_parts
from spillover.kernels.cuda.attention.tilings import LayerKind, Tiling, choose_tilings
from spillover.kernels.cuda.card import Card
from spillover.kernels.cuda.fp8 import as_bits
from spillover.kernels.types import AttentionBatch, AttentionSpec, KVScales, pool_strides
from spillover.kernels.upload import staged, upload

INVARIANT_SCRATCH_BYTES = 256 << 20  # Fixed splits give every token parts, so a large step fills this several times.
_MERGE_BLOCK_DIM = 128
# Decodes have few tokens with many splits each. Prefills have thousands with a few, which one warp each merges faster.
_MERGE_OF_SMALL_TILES, _MERGE_OF_LARGE_TILES = {"BLOCK_SPLITS": 32, "num_warps": 4}, {"BLOCK_SPLITS": 8, "num_warps": 1}


class Launch(NamedTuple):
    """`attend_tiles`, and then `merge_parts` unless `num_merges` is None."""

    options: dict[str, Any]
    num_programs: int
    num_merges: int | None
    items: Tensor
    merges: Tensor
    parts: Tensor
    lse: Tensor


class Scratch:
    """Memory that launches on one stream use in turn. If it grows, a graph keeps the smaller one that it captured."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._memory = torch.empty(0, dtype=dtype, device=device)

    def take(self, size: int) -> Tensor:
        if len(self._memory) < size:
            self._memory = self._memory.new_empty(size)
        return self._memory[:size]


class Launcher:
    """Plans and launches one kind of layer, with one tiling or with one for decodes and one for prefills."""

    def __init__(
        self,
        kind: LayerKind,
        tilings: Sequence[Tiling],
        card: Card,
        scratch: Scratch,
        *,
        is_batch_invariant: bool = False,
        can_be_graphed: bool = False,
    ) -> None:
        group, window = kind.num_heads // kind.num_kv_heads, kind.spec.window
        self.planners = [
            Planner(each, card.num_sms, kind.num_kv_heads, group, window, is_batch_invariant) for each in tilings
        ]
        self._kind = kind
        self._scratch = scratch
        self._is_batch_invariant = is_batch_invariant
        self._can_be_graphed = can_be_graphed
        self._graphs: dict[tuple[int, int], tuple[Tensor, Launch]] = {}

    def compile(
        self,
        q: Tensor,
        kv: Tensor,
        out: Tensor,
        page_table: Tensor,
        scales: KVScales | None,
        sinks: Tensor | None = None,
    ) -> None:
        """Launches every kernel with no programs."""
        table, scratch = page_table.new_empty(1), self._take_scratch(0, 0)
        launches = [Launch(self._options(planner), 0, 0, table, table, *scratch) for planner in self.planners]
        self.run(launches, q, kv, out, page_table, scales, sinks)

    def plan(self, runs: Runs) -> list[Launch]:
        decode, prefill = self.planners[0], self.planners[-1]
        # A draft, or a prefill of a few tokens, counts as a decode.
        is_decode = (runs.lengths <= 2 * decode.tile_tokens) | (decode is prefill)
        scratch = self._take_scratch(prefill.tile_tokens, int((runs.positions + runs.lengths).max()))
        works = [
            (planner, work)
            for planner, which in [(decode, is_decode), (prefill, ~is_decode)]
            if which.any()
            for work in planner.plan(runs.pick(which), len(scratch[0]))
        ]
        tables = [_counted(table) for _, work in works for table in work]
        uploaded = upload(np.concatenate(tables), scratch[0].device, torch.int32).split(list(map(len, tables)))
        launches = []
        for (planner, work), items, merges in zip(works, uploaded[::2], uploaded[1::2], strict=True):
            sizes = len(work.items) * planner.programs_per_item, len(work.merges) or None
            launches.append(Launch(self._options(planner), *sizes, items, merges, *scratch))
        return launches

    def plan_graph(self, runs: Runs, num_tokens: int, max_seq_len: int) -> list[Launch]:
        """Refills the tables of the one launch that all graphs of this size make."""
        planner, first_item = self.planners[0], 1 + num_tokens * MERGE_SIZE
        if (key := (num_tokens, max_seq_len)) not in self._graphs:
            scratch = self._take_scratch(num_tokens, max_seq_len)
            size = first_item + 1 + planner.most_items(num_tokens, max_seq_len) * ITEM_SIZE
            tables = scratch[0].new_empty(size, dtype=torch.int32)
            num_programs = triton.cdiv(num_tokens * planner.programs_per_item, planner.wave) * planner.wave
            launch = Launch(self._options(planner), num_programs, num_tokens, tables[first_item:], tables, *scratch)
            self._graphs[key] = tables, launch
        tables, launch = self._graphs[key]
        [work] = planner.plan(runs, len(launch.parts))
        unused = np.zeros((num_tokens - len(work.merges)) * MERGE_SIZE, np.int32)
        values = np.concatenate([_counted(work.merges), unused, _counted(work.items)])
        tables[: len(values)].copy_(staged(values, tables.device, torch.int32), non_blocking=True)
        return [launch]

    def run(
        self,
        launches: Sequence[Launch],
        q: Tensor,
        kv: Tensor,
        out: Tensor,
        page_table: Tensor,
        scales: KVScales | None,
        sinks: Tensor | None = None,
    ) -> None:
        kind, dim = self._kind, self._kind.value_dim
        factors = (kind.spec.scale, None) if scales is None else (kind.spec.scale * scales.k, scales.v)
        numbers = q.stride(0), out.stride(0), page_table.stride(0), kind.num_kv_heads, *factors
        plane_stride, head_stride = pool_strides(kv)
        strides = {"HEAD_STRIDE": head_stride, "PLANE_GAP": plane_stride - kind.num_kv_heads * head_stride}
        for options, num_programs, num_merges, items, merges, parts, lse in launches:
            attend_tiles[num_programs,](
                q, kv, out, parts, lse, items, page_table, *numbers, sinks, **options, **strides
            )
            if num_merges is not None:
                merge = _MERGE_OF_SMALL_TILES if options["BLOCK_ROWS"] <= MIN_DOT_SIZE else _MERGE_OF_LARGE_TILES
                merge_parts[num_merges, kind.num_heads, -(-dim // _MERGE_BLOCK_DIM)](
                    parts, lse, out, merges, out.stride(0), dim, BLOCK_DIM=_MERGE_BLOCK_DIM, **merge
                )

    def _take_scratch(self, num_tokens: int, max_seq_len: int) -> tuple[Tensor, Tensor]:
        """Room for parts and their `lse`. With fixed splits, it holds at least all those of `num_tokens`."""
        num_heads, dim = self._kind.num_heads, self._kind.value_dim
        if self._is_batch_invariant:
            needed = self.planners[0].most_items(num_tokens, max_seq_len) * num_heads * (dim + 1)
            size = max(INVARIANT_SCRATCH_BYTES // torch.float32.itemsize, needed)
        else:
            size = max(WAVES[-1] * each.wave * each.tiling.rows for each in self.planners) * (dim + 1)
        memory, num_parts = self._scratch.take(size), size // (num_heads * (dim + 1))
        parts = memory[: num_parts * num_heads * dim].view(num_parts, num_heads, dim)
        return parts, memory[parts.numel() :]

    def _options(self, planner: Planner) -> dict[str, Any]:
        kind, tiling = self._kind, planner.tiling
        return {
            "NUM_PLANES": kind.num_planes,
            "GROUP": planner.group,
            "PAGE_SIZE": kind.page_size,
            "DIM": kind.dim,
            "VALUE_DIM": kind.value_dim,
            "WINDOW": kind.spec.window,
            "SOFT_CAP": float(kind.spec.soft_cap),
            "TILE_HEADS": planner.tile_heads,
            "BLOCK_ROWS": tiling.rows,
            "BLOCK_KEYS": tiling.keys,
            "SKIPS_MASKS": tiling.skips_masks,
            "SHARES_TASKS": self._can_be_graphed and planner is self.planners[0],
            "num_warps": tiling.num_warps,
            "num_stages": tiling.num_stages,
        }


class TritonAttention:
    """Attention for all of a model's layers. Call it from one stream at a time, since they share the scratch."""

    runs: Runs  # of the step that was planned last

    def __init__(self, device: torch.device, dtype: torch.dtype, card: Card, is_batch_invariant: bool) -> None:
        self.card = card
        self.scratch = Scratch(device, torch.float32)
        self._dtype = dtype
        self._is_batch_invariant = is_batch_invariant
        self._launchers: dict[LayerKind, Launcher] = {}
        self._plans: dict[LayerKind, tuple[Runs, list[Launch]]] = {}

    def plan(self, batch: AttentionBatch) -> None:
        """A replay calls nothing else, so it is planned here, for each kind of layer that an eager step has shown."""
        assert batch.host is not None
        self.runs = find_runs(batch.host)
        if batch.is_graphed:
            for kind in self._launchers:
                self._launches(kind, batch, self.runs)

    def attend(self, q: Tensor, kv: Tensor, batch: AttentionBatch, spec: AttentionSpec, runs: Runs) -> Tensor:
        """Only the tokens of `runs` are written in the result."""
        kind = LayerKind.of(q, kv, spec)
        out = q.new_empty(len(q), kind.num_heads, kind.value_dim)
        arguments = q, self.readable(kv), out, batch.page_table, spec.kv_scales, spec.sinks
        if kind not in self._launchers:
            self._launchers[kind] = self._new_launcher(kind)
            self._launchers[kind].compile(*arguments)
        self._launchers[kind].run(self._launches(kind, batch, runs), *arguments)
        return out

    def readable(self, kv: Tensor) -> Tensor:
        """An FP8 pool is passed as bits, unless a real card can convert it."""
        return kv if self.card.converts_fp8 and not kv.is_cpu else as_bits(kv)

    def _new_launcher(self, kind: LayerKind) -> Launcher:
        decode, prefill, invariant = choose_tilings(self.card, self._dtype, kind)
        fits_decode = kind.num_heads // kind.num_kv_heads <= decode.rows
        tilings = [invariant] if self._is_batch_invariant else [decode, prefill] if fits_decode else [prefill]
        return Launcher(
            kind, tilings, self.card, self.scratch, is_batch_invariant=self._is_batch_invariant, can_be_graphed=True
        )

    def _launches(self, kind: LayerKind, batch: AttentionBatch, runs: Runs) -> list[Launch]:
        if kind not in self._plans or self._plans[kind][0] is not runs:
            launcher, sizes = self._launchers[kind], (len(batch.seq_lens), batch.max_seq_len)
            self._plans[kind] = runs, launcher.plan_graph(runs, *sizes) if batch.is_graphed else launcher.plan(runs)
        return self._plans[kind][1]


def _counted(table: np.ndarray) -> np.ndarray:
    return np.concatenate([[len(table)], table.ravel()])
