"""One rank: a model shard, its pools and its sidecar. It does as the scheduler says, and decides nothing.

Steps, loads, offloads, store calls and the reading of adapters each have a thread, so all are answered while a step
runs. Rank 0 lives in the scheduler's process; the others run as

    python -m spillover.workers.rank.rank CONFIG_FD RANK RENDEZVOUS GPU
"""

import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

import msgspec
import torch

from spillover.errors import ConfigError
from spillover.hicache.memory.copier import Copier
from spillover.hicache.memory.kv_memory import KVMemory
from spillover.hicache.sidecar.supervisor import Supervisor
from spillover.hicache.transfers import Copy, Digest
from spillover.kernels.backends import select_kernels
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import KVScales
from spillover.process import heap, logs
from spillover.workers.config import ReplicaConfig
from spillover.workers.distributed.collectives import LostRankError
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.distributed.rendezvous import connect_to_scheduler
from spillover.workers.loading.weight_files import WeightFiles
from spillover.workers.loading.weights import CheckpointWeights, RandomWeights
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.decoder import Decoder
from spillover.workers.models.layers.torch_compile import TorchCompiler
from spillover.workers.models.load import build_model, renamer
from spillover.workers.plans import (
    HEARTBEAT_S,
    Allocate,
    Allocated,
    Beat,
    DraftPlan,
    DropAdapter,
    Failed,
    FromRank,
    Join,
    Loaded,
    ReadAdapter,
    StepDone,
    StepMasks,
    StepPlan,
    ToRank,
)
from spillover.workers.quantization.kv_scales import read_kv_scales
from spillover.workers.rank.adapters import RankAdapters
from spillover.workers.rank.check.kernels import CheckedKernels
from spillover.workers.rank.check.replays import check_replays
from spillover.workers.rank.check.steps import check_kernels
from spillover.workers.rank.check.transfers import check_collectives, check_copies
from spillover.workers.rank.draft_model import DraftRunner
from spillover.workers.rank.room import measure_room, page_bytes, release_memory, verify_room
from spillover.workers.rank.runner import Runner
from spillover.workers.rank.warmup import start_runner
from spillover.workers.setup import Setup

_CLOSE_S = 2.0

logger = logging.getLogger("spillover")


class Rank:
    def __init__(self, setup: Setup, rank: int, report: Callable[[FromRank], None]) -> None:
        self.weight_files = setup.open_weights()  # The files are closed once the weights have been hashed.
        self._setup = setup
        self._rank = rank
        self._report = report
        self._is_closed = False
        self._group = TPGroup()
        self._compiler = TorchCompiler(setup.config.torch_compile)
        self._memory: KVMemory | None = None
        self._runner: Runner | None = None
        self._drafter: DraftRunner | None = None
        self._adapters: RankAdapters | None = None
        self._copier: Copier | None = None
        self._supervisor: Supervisor | None = None
        self._threads: list[threading.Thread] = []
        self._work: queue.SimpleQueue[StepPlan | Join | Allocate | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Callable[[], StepDone] | None] = queue.SimpleQueue()
        self._reads: queue.SimpleQueue[ReadAdapter | None] = queue.SimpleQueue()
        self._start_thread("adapters", self._read_adapters)
        self._start_thread("steps", self._serve)
        self._start_thread("results", self._report_results)

    def send(self, message: ToRank) -> None:
        """Never blocks."""
        if isinstance(message, StepPlan | Join | Allocate):
            self._work.put(message)
        elif isinstance(message, Copy | Digest):
            assert self._copier is not None
            self._copier.submit(message)
        elif isinstance(message, ReadAdapter):
            self._reads.put(message)
        elif isinstance(message, DropAdapter):
            assert self._adapters is not None
            self._adapters.drop(message.digest)
        else:
            assert self._supervisor is not None
            self._supervisor.submit(message)

    def send_masks(self, masks: StepMasks) -> None:
        if self._runner is not None:
            self._runner.masks.put(masks)

    def close(self) -> None:
        self._is_closed = True
        self.send_masks(StepMasks(0, {}))  # This wakes a step that is waiting for masks.
        self._work.put(None)
        self._results.put(None)
        self._reads.put(None)
        if self._copier is not None:
            self._copier.close()
        if self._supervisor is not None:
            self._supervisor.close()
        deadline = time.monotonic() + _CLOSE_S
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        self.weight_files.close()
        self._runner = self._drafter = None  # NCCL's abort waits until the graphs that use it have gone.
        self._group.abort()
        is_stuck = any(thread.is_alive() for thread in self._threads)  # Freeing memory would wait for its step.
        if self._memory is not None and not is_stuck:
            self._memory.close()
        self._memory = self._adapters = self._copier = self._supervisor = None
        if self._setup.device.type == "cuda" and not is_stuck:
            with suppress(RuntimeError):  # After a CUDA error every call fails, and that error has been reported.
                release_memory(self._setup.device)

    def _serve(self) -> None:
        work = iter(self._work.get, None)
        if not isinstance(join := next(work, None), Join):
            return
        kernels = self._join(join)
        if is_cuda := self._setup.device.type == "cuda":
            # If weights landed in a large block that this process had freed, the rest of it could not be given back.
            release_memory(self._setup.device)
        model, checked, kv_scales = self._load(self._setup, self.weight_files, kernels)
        adapters = self._adapters = RankAdapters(self._setup, model.adapters, checked)
        draft_model = self._load_draft_model()
        if is_cuda and (max_lora_rank := self._setup.config.max_lora_rank):
            adapters.reserve(max_lora_rank)
        models = [model] if draft_model is None else [model, draft_model]
        max_device_pages = measure_room(self._setup, models, self._group) if is_cuda else None
        self._report(Loaded(max_device_pages, self._setup.description, self.weight_files.blocks(), [*kv_scales]))

        if not isinstance(allocate := next(work, None), Allocate):
            return
        self.weight_files.close()
        runner, copier = self._allocate(allocate, model, kernels)
        if draft_model is not None:
            self._drafter = DraftRunner(self._setup, draft_model, allocate.device_pages + 1, self._group)
        if max_device_pages is not None:
            runners = [runner] if self._drafter is None else [runner, self._drafter.runner]
            verify_room(self._setup, runners, self._rank, allocate.device_pages)
            adapters.set_budget((max_device_pages - allocate.device_pages) * page_bytes(self._setup, self._rank))
        self._report(Allocated())

        for plan in work:
            if self._is_closed:
                return
            assert isinstance(plan, StepPlan)
            if plan.slot_fills:
                adapters.fill(plan.slot_fills, runner)
            if isinstance(plan, DraftPlan):
                assert self._drafter is not None
                result = self._drafter.start(plan)
            else:
                result = runner.start(plan, copier.gate(plan.load_id))
            if is_cuda:  # The next step is issued while the device runs this one.
                self._results.put(result)
            else:
                self._report(result())

    def _report_results(self) -> None:
        for result in iter(self._results.get, None):
            self._report(result())

    def _read_adapters(self) -> None:
        for request in iter(self._reads.get, None):
            if (adapters := self._adapters) is not None and not self._is_closed:
                self._report(adapters.read(request))

    def _join(self, join: Join) -> TorchKernels:
        setup, config = self._setup, self._setup.config
        torch.set_num_threads(setup.num_threads)
        kernels = _select_kernels(setup)
        self._group = TPGroup.join(
            join.meeting_point, self._rank, config.tp_size, setup.uses_nccl, config.deterministic
        )
        check_collectives(self._group, setup.device, setup.dtype)
        self._compiler.compile_kernels(kernels)
        return kernels

    def _load(
        self, setup: Setup, files: WeightFiles, kernels: TorchKernels
    ) -> tuple[Decoder, CheckedKernels, list[KVScales]]:
        architecture = setup.spec.architecture
        stored = CheckpointWeights(files, renamer(architecture.family))
        is_dummy = setup.config.load_format == "dummy"
        weights = RandomWeights(setup.config.random_seed, setup.device) if is_dummy else stored
        checked = CheckedKernels(kernels, setup)
        kv_scales = [] if is_dummy else _read_kv_scales(setup, stored)
        shard = Shard(architecture, weights, checked, self._group, setup.scheme, kv_scales)
        model = build_model(shard, setup.context_length, setup.spec.image_format)
        if self._rank == 0:
            stored.refuse_unread(architecture.num_layers)
        check_kernels(setup, model, checked, self._rank)
        return model, checked, kv_scales

    def _load_draft_model(self) -> Decoder | None:
        if (draft := self._setup.draft) is None:
            return None
        with closing(draft.open_weights()) as files:
            return self._load(draft, files, _select_kernels(draft))[0]

    def _allocate(self, allocate: Allocate, model: Decoder, kernels: TorchKernels) -> tuple[Runner, Copier]:
        setup, heads = self._setup, self._setup.kv_heads(self._rank)
        sizes = (allocate.device_pages + 1, allocate.host_pages)  # The extra page is the graphs' scratch page.
        shared_pool = allocate.shared_pools.get(heads[0].head)
        memory = KVMemory(setup.kv_shape, heads, allocate.root, setup.device, *sizes, shared_pool)
        self._memory = memory
        runner = self._runner = start_runner(setup, model, memory.device_kv, self._group)
        self._compiler.freeze()
        if runner.graphs is not None:
            check_replays(setup, model, runner.graphs, memory.device_kv)
        check_copies(memory, kernels)
        self._copier = Copier(memory, kernels, self._report, self._start_thread, setup.cache_map.states)
        memory.wait_until_resident()  # The sidecar maps the host pool ahead only if all of it is resident.
        self._supervisor = Supervisor(memory.layout, memory.host_fd, self._report)
        return runner, self._copier

    def _start_thread(self, name: str, target: Callable[[], None]) -> None:
        def run() -> None:
            try:
                if self._setup.device.type == "cuda":
                    torch.cuda.set_device(self._setup.device)
                with torch.inference_mode():
                    target()
            except Exception as error:
                if not self._is_closed:
                    self._report(failure(self._rank, error))

        thread = threading.Thread(target=run, name=f"rank-{name}", daemon=True)
        self._threads.append(thread)
        thread.start()


def _read_kv_scales(setup: Setup, weights: CheckpointWeights) -> list[KVScales]:
    model, is_fp8 = setup.spec.architecture, setup.kv_shape.dtype == torch.float8_e4m3fn
    with_kv = set(setup.layout.full.layers).union(*(window.layers for window in setup.cache_map.windows))
    scales = read_kv_scales(
        weights,
        setup.scheme,
        model.num_layers,
        is_latent=bool(model.latent),
        is_cache_fp8=is_fp8,
        without_kv=set(range(model.num_layers)) - with_kv,
    )
    return [scales[model.kv_source(layer)] for layer in range(len(scales))]


def _select_kernels(setup: Setup) -> TorchKernels:
    config = setup.config
    return select_kernels(
        config.attention_backend, setup.device, setup.dtype, setup.kv_shape.dtype, config.deterministic
    )


def failure(rank: int, error: Exception) -> Failed:
    if isinstance(error, ConfigError):
        return Failed(str(error), is_config_error=True)
    if isinstance(error, torch.OutOfMemoryError):
        remedy = "raise --tp-size, or lower --chunked-prefill-size or --mem-fraction-static"
        return Failed(f"rank {rank} ran out of GPU memory; {remedy}", is_config_error=True, is_raised=True)
    if isinstance(error, LostRankError):
        return Failed(f"rank {rank} lost touch with another rank: {error}", is_lost_rank=True)
    logger.error("rank %d failed", rank, exc_info=error)
    return Failed(f"rank {rank} failed: {type(error).__name__}: {error}", is_raised=True)


def run_rank(config: ReplicaConfig, rank: int, rendezvous: str, gpu: int) -> None:
    """Serves as rank 1 or above until the scheduler closes or dies."""
    channel = connect_to_scheduler(rendezvous, rank)
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(HEARTBEAT_S):
            channel.send(Beat())

    threading.Thread(target=beat, name="beat", daemon=True).start()
    try:
        worker = Rank(Setup.resolve(config, gpu), rank, channel.send)
    except Exception as error:
        channel.send(failure(rank, error))
    else:
        for message in channel:
            worker.send(message)
        worker.close()
    ended.set()
    channel.close()


if __name__ == "__main__":
    heap.settle()
    logs.configure_child()
    with open(int(sys.argv[1]), "rb") as config_file:
        replica_config = msgspec.msgpack.decode(config_file.read(), type=ReplicaConfig)
    run_rank(replica_config, int(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
    os._exit(0)  # A step may still be stuck in a collective.
