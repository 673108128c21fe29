"""Runs a rank's page copies beside its forward pass: loads on one thread and stream, offloads on another.

Copies never wait for the forward pass, because the scheduler offloads only pages whose steps have finished, and loads
only into pages that no step uses. A step may wait for a load, though, and does so layer by layer.
"""

import math
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
import xxhash

from spillover.hicache.memory.kv_memory import KVMemory
from spillover.hicache.memory.states import StateLayout
from spillover.hicache.transfers import Copy, Digest, Done
from spillover.kernels.reference import TorchKernels
from spillover.kernels.upload import upload

_MAX_RANGE_SHARE = 1 / 8  # of the layers, which a load copies in one launch


class LayerGate:
    """Makes a step wait at each layer until a load has filled that layer of the device pool."""

    def __init__(self, num_layers: int) -> None:
        self._issued = [threading.Event() for _ in range(num_layers)]
        self._copied: list[torch.cuda.Event | None] = [None] * num_layers

    def open(self, layers: range, copied: torch.cuda.Event | None) -> None:
        for layer in layers:
            self._copied[layer] = copied
            self._issued[layer].set()

    def wait(self, layer: int) -> None:
        """On CUDA the thread waits only until the copy is issued; the stream waits for it to finish."""
        self._issued[layer].wait()
        if (copied := self._copied[layer]) is not None:
            copied.wait()


class Copier:
    def __init__(
        self,
        memory: KVMemory,
        kernels: TorchKernels,
        report: Callable[[Done], None],
        start_thread: Callable[[str, Callable[[], None]], None],
        states: StateLayout | None = None,
    ) -> None:
        self._memory = memory
        self._states = states
        self._kernels = kernels
        self._report = report
        self._num_layers = len(memory.device_kv)
        self._gates: dict[int, LayerGate] = {}
        self._loads: queue.SimpleQueue[Copy | Digest | None] = queue.SimpleQueue()
        self._offloads: queue.SimpleQueue[Copy | Digest | None] = queue.SimpleQueue()
        if memory.device_kv.is_cuda:  # The start-up check's last writes must land before the copies' streams start.
            torch.cuda.current_stream().synchronize()
        start_thread("loads", lambda: self._serve(self._loads))
        start_thread("offloads", lambda: self._serve(self._offloads))

    def submit(self, copy: Copy | Digest) -> None:
        if isinstance(copy, Digest) or copy.kind == "offload":  # No step waits for the offload thread.
            self._offloads.put(copy)
        else:
            self._gates[copy.id] = LayerGate(self._num_layers)
            self._loads.put(copy)

    def gate(self, load_id: int) -> LayerGate | None:
        """Returns None if the load has finished. Loads run in order, so a gate covers all earlier loads too."""
        return self._gates.get(load_id)

    def close(self) -> None:
        self._loads.put(None)
        self._offloads.put(None)

    def _serve(self, copies: queue.SimpleQueue[Copy | Digest | None]) -> None:
        device = self._kernels.device
        # The stream has high priority, or a copy's few blocks would queue behind all of a prefill kernel's.
        stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        with torch.cuda.stream(stream) if stream is not None else nullcontext():
            for copy in iter(copies.get, None):
                if isinstance(copy, Digest):
                    self._report(Done(copy.id, digests=[[each] for each in self._digests(copy)]))
                    continue
                if copy.kind == "offload":
                    self._offload(copy)
                else:
                    self._load(copy, stream)
                if stream is not None:
                    stream.record_event(torch.cuda.Event(blocking=True)).synchronize()  # sleeps rather than spins
                self._gates.pop(copy.id, None)
                self._report(Done(copy.id, len(copy.sources)))

    def _page_ids(self, pages: Sequence[int]) -> torch.Tensor:
        return upload(pages, self._kernels.device, torch.int32)

    def _holds(self, state_part: int) -> bool:
        assert self._states is not None
        return self._states.holds(self._memory.layout.heads[0], state_part)

    def _digests(self, digest: Digest) -> list[int]:
        """Another holder's part of a state counts as 0: here it is zeros if computed, but not if it was loaded."""
        others = {index for index, part in digest.state_parts.items() if not self._holds(part)}
        return [0 if index in others else self._digest(page) for index, page in enumerate(digest.pages)]

    def _digest(self, page: int) -> int:
        """Hashes a device page. It reads with plain torch, because the digest is used to check the copy kernels."""
        content = self._memory.device_kv[:, page].view(torch.uint8).contiguous().cpu().numpy()
        return xxhash.xxh3_64_intdigest(content.data, seed=self._memory.layout.heads[0].head)

    def _offload(self, copy: Copy) -> None:
        share, parts = self._memory.layout.heads[0], copy.state_parts
        ours = [
            (source, target)
            for index, (source, target) in enumerate(zip(copy.sources, copy.targets, strict=True))
            if (self._holds(parts[index]) if index in parts else share.offloads(target))
        ]
        if ours:
            sources, targets = map(self._page_ids, zip(*ours, strict=True))
            self._kernels.offload_pages(self._memory.device_kv, self._memory.host_kv, sources, targets)

    def _load(self, copy: Copy, stream: torch.cuda.Stream | None) -> None:
        sources, targets = self._page_ids(copy.sources), self._page_ids(copy.targets)
        # Copy 1, 1, 2, 4... layers at a time, so that the step can start after one layer and launches stay few.
        # The step computes the last range's layers only after the load has ended, so no range may be large.
        start, most = 0, math.ceil(_MAX_RANGE_SHARE * self._num_layers)
        while start < self._num_layers:
            end = min(max(1, 2 * start), start + most, self._num_layers)
            device_kv = self._memory.device_kv[start:end]
            if copy.kind == "clone":
                self._kernels.clone_pages(device_kv, sources, targets)
            else:
                self._kernels.load_pages(device_kv, self._memory.host_kv[:, :, start:end], targets, sources)
            self._gates[copy.id].open(range(start, end), stream.record_event() if stream is not None else None)
            start = end
