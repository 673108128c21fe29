"""Turns a step plan into the tensors that the model reads, with one copy to the device and no wait for it.

The tensors are views of one fixed device buffer. Each plan in flight stages its values in a pinned buffer of its own,
since the device may not yet have read the previous one's.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, cycle, takewhile

import numpy as np
import torch
from torch import Tensor

from spillover.hicache.memory.copier import LayerGate
from spillover.hicache.memory.layout import HeadShare
from spillover.kernels.recurrent import StateBatch
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import AttentionBatch, HostBatch
from spillover.workers.models.layers.basic import StepInput
from spillover.workers.models.placement import CacheMap
from spillover.workers.plans import LAST_SAMPLED, NO_ADAPTER, StepPlan
from spillover.workers.rank.entries import RowEntries
from spillover.workers.scheduler.step import SchedulerLimits

_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
_KEPT_VIEWS = 256

_Values = Mapping[str, list[int] | np.ndarray]


class StepMetadata:
    def __init__(
        self,
        limits: SchedulerLimits,
        context_length: int,
        kernels: TorchKernels,
        kv: Tensor,
        cache_map: CacheMap,
        heads: list[HeadShare],
    ) -> None:
        """`kv` is the device pool, which holds `heads`."""
        device, page_size = kernels.device, kv.shape[4]
        num_rows, row_pages = limits.running_requests, -(-context_length // page_size)
        row_pages *= cache_map.window_heads.num_cuts  # All tables are as wide as the widest.
        num_seqs = max(num_rows, limits.max_samples)  # Each token of a draft is a sequence.
        self.limits = limits
        self.scratch_row = num_rows  # an extra row, which the scheduler does not know, for a graph's padding
        self.scratch_page = kv.shape[1] - 1  # an extra page, likewise
        state_arrays = cache_map.states.arrays(kv, heads) if cache_map.states else {}
        self._layers = cache_map.placements, cache_map.kv_views(kv), state_arrays
        self._num_state_parts = cache_map.states.num_parts if cache_map.states else 0
        self._kernels = kernels
        self._context_length = context_length
        self._page_size = page_size
        self._host_tables = np.zeros((cache_map.num_tables, num_rows + 1, row_pages), np.int32)
        self._host_tables[1:, self.scratch_row] = self.scratch_page
        self._host_page_table, *self._host_window_tables = self._host_tables
        self._tables = torch.tensor(self._host_tables, device=device)
        self._page_table, *window_tables = self._tables
        self._window_tables = {f"slots {number}": table for number, table in enumerate(window_tables, 1)}
        self._entries = RowEntries(cache_map, kv, self._host_tables)
        self.last_sampled = torch.zeros(num_rows, dtype=torch.int32, device=device)

        capacities = {
            **dict.fromkeys(["tokens", "positions", "slots", "adapter_slots"], limits.step_tokens),
            **dict.fromkeys(["query_starts", "seq_lens", "rows", "sampled_tokens", "sampled_rows"], num_seqs + 1),
            **dict.fromkeys(["fed_tokens", "fed_rows"], num_rows),
        }
        self._listed = [*capacities]
        capacities |= dict.fromkeys(self._window_tables, limits.step_tokens)
        capacities |= dict.fromkeys(["state_sources", "state_targets"], num_seqs * self._num_state_parts)
        capacities["page_updates"] = 2 * self._host_tables.size  # last, so that only the part in use is copied
        starts = [0, *accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in capacities.values())]
        self._starts = dict(zip(capacities, starts, strict=False))
        buffer = torch.zeros(starts[-1], dtype=torch.int32, device=device)
        self._view = lru_cache(_KEPT_VIEWS)(lambda start, length: buffer[start : start + length])
        pinned = device.type == "cuda"
        staging = [torch.zeros(starts[-1], dtype=torch.int32, pin_memory=pinned) for _ in range(limits.plans_in_flight)]
        self._staging = cycle([(each, each.numpy()) for each in staging])

    def prepare(
        self, plan: StepPlan, gate: LayerGate | None = None, *, is_graphed: bool = False, padded_tokens: int = 0
    ) -> StepInput:
        """Pads the tokens to `padded_tokens`, with ones that write to the scratch page and are in no sequence."""
        values = self._values(plan)
        padding = padded_tokens - len(values["tokens"])
        for name, filler in ("tokens", 0), ("positions", 0), ("slots", self.scratch_page * self._page_size):
            values[name] += [filler] * padding
        host, views = self._upload(values | self._arrays(plan, len(values["tokens"])))
        if values["page_updates"]:
            indexes, pages = views["page_updates"].chunk(2)
            self._tables.view(-1)[indexes] = pages
        if values["fed_rows"]:
            views["tokens"][views["fed_tokens"]] = self.last_sampled[views["fed_rows"]]
        batch = AttentionBatch(
            query_starts=views["query_starts"],
            seq_lens=views["seq_lens"],
            rows=views["rows"],
            page_table=self._page_table,
            slots=views["slots"],
            num_decodes=len(list(takewhile(lambda chunk: len(chunk.tokens) == 1, plan.chunks))),
            max_query_len=max(len(chunk.tokens) for chunk in plan.chunks),
            # A graph keeps the Python integers that it was captured with, so it needs the largest value.
            max_seq_len=self._context_length if is_graphed else max(values["seq_lens"]),
            host=HostBatch(
                host["query_starts"],
                host["seq_lens"],
                host["rows"],
                self._host_page_table,
                window_tables=self._host_window_tables,
            ),
            is_graphed=is_graphed,
        )
        self._kernels.plan_attention(batch)
        batches, states = [batch], None
        for name, table in self._window_tables.items():
            batches.append(replace(batch, page_table=table, slots=views[name], table=len(batches)))
        if self._num_state_parts:
            sources, targets = (views[name].view(len(plan.chunks), -1) for name in ("state_sources", "state_targets"))
            states = StateBatch(batch.query_starts, sources, targets, batch.num_decodes)
        sampled = views["sampled_tokens"], views["sampled_rows"]
        inputs = views["tokens"], views["positions"], batches, states, *self._layers, gate
        return StepInput(*inputs, *sampled, plan.chunks, views["adapter_slots"] if values["adapter_slots"] else None)

    def _upload(self, values: _Values) -> tuple[dict[str, np.ndarray], dict[str, Tensor]]:
        """Returns each list as it is staged on the host, and as it will be on the device."""
        staging, staged = next(self._staging)
        host, views = {}, {}
        for name, value in values.items():
            start = self._starts[name]
            host[name], views[name] = staged[start : start + len(value)], self._view(start, len(value))
            host[name][:] = value
        in_use = self._starts["page_updates"] + len(values["page_updates"])
        self._view(0, in_use).copy_(staging[:in_use], non_blocking=True)
        return host, views

    def _values(self, plan: StepPlan) -> dict[str, list[int]]:
        """Plain lists, since most steps are so small that one NumPy call would cost as much as all of this."""
        values: dict[str, list[int]] = {name: [] for name in self._listed}
        values["page_updates"] = self._update_page_tables(plan)
        values["query_starts"].append(0)
        tokens, positions, slots = values["tokens"], values["positions"], values["slots"]
        for chunk in plan.chunks:
            end = chunk.start + len(chunk.tokens)
            if chunk.tokens[-1] == LAST_SAMPLED:
                values["fed_tokens"].append(len(tokens) + len(chunk.tokens) - 1)
                values["fed_rows"].append(chunk.row)
            tokens += chunk.tokens
            positions += range(chunk.start - chunk.rope_shift, end - chunk.rope_shift)
            self._add_slots(slots, chunk.row, chunk.start, end)
            values["query_starts"].append(len(tokens))
            values["seq_lens"].append(end)
            values["rows"].append(chunk.row)
            if chunk.sampling is not None:
                values["sampled_tokens"].append(len(tokens) - 1)
                values["sampled_rows"].append(chunk.row)
        if has_adapters(plan):
            values["adapter_slots"] = [chunk.adapter_slot for chunk in plan.chunks for _ in chunk.tokens]
        return values

    def _arrays(self, plan: StepPlan, num_tokens: int) -> dict[str, np.ndarray]:
        """The values for windows and states, of which there are several for each token or chunk."""
        arrays: dict[str, np.ndarray] = {}
        if self._window_tables:
            arrays.update(zip(self._window_tables, self._entries.window_slots(plan.chunks, num_tokens), strict=True))
        if self._num_state_parts:
            arrays["state_sources"], arrays["state_targets"] = map(np.ravel, self._entries.advance_states(plan.chunks))
        return arrays

    def _update_page_tables(self, plan: StepPlan) -> list[int]:
        """Writes the plan's new pages to the host's tables. Returns their flat indexes there, and then the pages."""
        indexes, pages = self._entries.update_windows(plan.chunks) if self._window_tables else ([], [])
        for chunk in plan.chunks:
            if chunk.new_pages:
                first = chunk.row * self._host_page_table.shape[1] + chunk.first_new_page
                indexes += range(first, first + len(chunk.new_pages))
                pages += chunk.new_pages
        if pages:
            self._host_tables.flat[indexes] = pages
        return indexes + pages

    def _add_slots(self, slots: list[int], row: int, position: int, end: int) -> None:
        while position < end:
            page, offset = divmod(position, self._page_size)
            first = self._host_page_table.item(row, page) * self._page_size + offset
            count = min(self._page_size - offset, end - position)
            slots += range(first, first + count)
            position += count


def has_adapters(plan: StepPlan) -> bool:
    return any(chunk.adapter_slot != NO_ADAPTER for chunk in plan.chunks)
