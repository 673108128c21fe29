"""Turns a step plan into the tensors that the model reads, with one copy to the device and no wait for it.

The tensors are views of one fixed device buffer. Each plan in flight stages its values in a pinned buffer of its own,
since the device may not yet have read the previous one's.
"""

from itertools import accumulate, chain, cycle, takewhile

import numpy as np
import torch
from torch import Tensor

from spillover.hicache.memory.copier import LayerGate
from spillover.kernels.reference import AttentionBatch, HostBatch, TorchKernels
from spillover.workers.models.layers.basic import StepInput
from spillover.workers.plans import LAST_SAMPLED, NO_ADAPTER, StepPlan
from spillover.workers.scheduler.scheduler import SchedulerLimits

_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.


class StepMetadata:
    def __init__(self, limits: SchedulerLimits, context_length: int, kernels: TorchKernels, kv: Tensor) -> None:
        """`kv` is the device pool."""
        device, page_size = kernels.device, kv.shape[4]
        num_rows, row_pages = limits.running_requests, -(-context_length // page_size)
        num_seqs = max(num_rows, limits.max_samples)  # Each token of a draft is a sequence.
        self.limits = limits
        self.scratch_row = num_rows  # an extra row, which the scheduler does not know, for a graph's padding
        self.scratch_page = kv.shape[1] - 1  # an extra page, likewise
        self._kv = kv.unbind()
        self._kernels = kernels
        self._context_length = context_length
        self._page_size = page_size
        self._page_table = torch.zeros(num_rows + 1, row_pages, dtype=torch.int32, device=device)
        self._host_page_table = np.zeros((num_rows + 1, row_pages), np.int32)
        self.last_sampled = torch.zeros(num_rows, dtype=torch.int32, device=device)

        capacities = {
            **dict.fromkeys(["tokens", "positions", "slots", "adapter_slots"], limits.step_tokens),
            **dict.fromkeys(["query_starts", "seq_lens", "rows", "sampled_tokens", "sampled_rows"], num_seqs + 1),
            **dict.fromkeys(["fed_tokens", "fed_rows"], num_rows),
            "page_updates": 2 * num_rows * row_pages,  # last, so that only the part in use is copied
        }
        starts = [0, *accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in capacities.values())]
        self._starts = dict(zip(capacities, starts, strict=False))
        self._buffer = torch.zeros(starts[-1], dtype=torch.int32, device=device)
        pinned = device.type == "cuda"
        staging = [torch.zeros(starts[-1], dtype=torch.int32, pin_memory=pinned) for _ in range(limits.plans_in_flight)]
        self._staging = cycle(staging)

    def prepare(self, plan: StepPlan, gate: LayerGate | None = None, *, is_graphed: bool = False) -> StepInput:
        values = self._values(plan)
        staging = next(self._staging)
        staged, views = staging.numpy(), {}
        for name, value in values.items():
            span = slice(self._starts[name], self._starts[name] + len(value))
            staged[span] = value
            views[name] = self._buffer[span]
        in_use = self._starts["page_updates"] + len(values["page_updates"])
        self._buffer[:in_use].copy_(staging[:in_use], non_blocking=True)

        if len(values["page_updates"]):
            entries, pages = views["page_updates"].chunk(2)
            self._page_table.view(-1)[entries] = pages
        if len(values["fed_rows"]):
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
            max_seq_len=self._context_length if is_graphed else int(values["seq_lens"].max()),
            host=HostBatch(values["query_starts"], values["seq_lens"], values["rows"], self._host_page_table),
            is_graphed=is_graphed,
        )
        self._kernels.plan_attention(batch)
        sampled = views["sampled_tokens"], views["sampled_rows"]
        inputs = views["tokens"], views["positions"], batch, self._kv, gate
        return StepInput(*inputs, *sampled, plan.chunks, views.get("adapter_slots"))

    def _values(self, plan: StepPlan) -> dict[str, np.ndarray]:
        chunks, table = plan.chunks, self._host_page_table
        entries: list[int] = []
        for chunk in chunks:
            first = chunk.row * table.shape[1] + chunk.first_new_page
            entries += range(first, first + len(chunk.new_pages))
        pages = list(chain.from_iterable(chunk.new_pages for chunk in chunks))
        table.flat[entries] = pages

        numbers = [(chunk.row, chunk.start, len(chunk.tokens), chunk.rope_shift) for chunk in chunks]
        rows, starts, lengths, rope_shifts = np.array(numbers).T
        tokens = np.fromiter(chain.from_iterable(chunk.tokens for chunk in chunks), np.int32)
        ends = lengths.cumsum()
        token_rows = rows.repeat(lengths)
        positions = np.arange(len(tokens)) + (starts - ends + lengths).repeat(lengths)
        samples = np.array([chunk.sampling is not None for chunk in chunks])
        fed = np.flatnonzero(tokens == LAST_SAMPLED)
        values = {
            "tokens": tokens,
            "positions": positions - rope_shifts.repeat(lengths),
            "slots": table[token_rows, positions // self._page_size] * self._page_size + positions % self._page_size,
            "query_starts": np.concatenate([[0], ends]),
            "seq_lens": starts + lengths,
            "rows": rows,
            "sampled_tokens": ends[samples] - 1,
            "sampled_rows": rows[samples],
            "fed_tokens": fed,
            "fed_rows": token_rows[fed],
            "page_updates": np.array(entries + pages, np.int32),
        }
        if has_adapters(plan):
            values["adapter_slots"] = np.repeat([chunk.adapter_slot for chunk in chunks], lengths)
        return values


def has_adapters(plan: StepPlan) -> bool:
    return any(chunk.adapter_slot != NO_ADAPTER for chunk in plan.chunks)
