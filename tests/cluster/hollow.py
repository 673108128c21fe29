"""`spillover serve` with ranks that compute nothing, for faults that a real model cannot be made to have on cue.

    python -m tests.cluster.hollow serve MODEL --hicache-storage-backend none

Everything else is real, the scheduler and the cache's bookkeeping included, and a replica starts in a moment.
HOLLOW_STEP_S and HOLLOW_TOKEN_S give the time of a step, and of each token in it. HOLLOW_VOCAB_SIZE is for a model
other than the tiny one, and HOLLOW_HIDDEN_SIZE is the length of an embedding. While the file that HOLLOW_BROKEN names
exists, replicas fail to start. With HOLLOW_BURST, tokens are sent that many at a time, as when drafts are accepted.

A model's folder may have a file `weights`, whose text is a number that is added to every seed. A replica waits to load
while the folder has a file `hold`, unless it can remove one named `lets-one-by`. With `loads-once`,
only the first loads.

An adapter is a folder with a file `weights`, whose text is a number that is added to the seeds of its requests. A read
waits while the folder has a file `hold`, and leaves a file `reader-PID` there. A replica whose process id names a
file there reads that one instead.
"""

import os
import queue
import runpy
import signal
import sys
import threading
import time
from array import array
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from spillover.errors import ConfigError
from spillover.hicache.transfers import Done
from spillover.process import children
from spillover.workers.messages import Outputs, ReplicaInfo, Stopped
from spillover.workers.plans import NO_ADAPTER, AdapterRead, ReadAdapter, StepDone, StepPlan
from spillover.workers.scheduler.core import Core
from spillover.workers.scheduler.step import SchedulerLimits
from tests.logprobs import packed

RAISES = 250  # A step with this token fails, and the replica says so.
SEGFAULTS = 251  # A step with this one kills the process.
FATAL_SEED = 252_252  # A request with this seed gets a token from each prefill, and kills the process in a decode.
NAN_SEED = 253_253  # A request with this seed gets a value that is not finite.
_VOCAB_SIZE = int(os.getenv("HOLLOW_VOCAB_SIZE", 0))
_NUM_SAMPLED = _VOCAB_SIZE or 94  # The tiny model's first tokens are "!" to "~".
_EMBEDDING = array("f", [0.1] * int(os.getenv("HOLLOW_HIDDEN_SIZE", 4))).tobytes()


def token_at(seed, position):
    return hash((seed, position)) % _NUM_SAMPLED


def text_after(prompt, seed, num_tokens):
    """What any replica answers, with the tiny model's tokenizer."""
    return "".join(chr(ord("!") + token_at(seed, len(prompt) + index)) for index in range(num_tokens))


def _logprobs(num_top):
    return packed(-1 / 3, [(_NUM_SAMPLED - rank, -rank / 7) for rank in range(1, num_top + 1)])


def _done(plan, slots, weights):
    sampling = [chunk for chunk in plan.chunks if chunk.sampling]
    return StepDone(
        plan.id,
        [[token_at(c.sampling.seed + weights + int(slots[c.adapter_slot]), c.start + len(c.tokens))] for c in sampling],
        {c.row: [_logprobs(c.sampling.logprobs)] for c in sampling if c.sampling.logprobs is not None},
        {chunk.row: _EMBEDDING for chunk in sampling if chunk.sampling.embed},
        {c.row: [_logprobs(c.scoring.num_top)] * len(c.scoring.targets) for c in plan.chunks if c.scoring},
        non_finite_rows=[chunk.row for chunk in sampling if NAN_SEED in (chunk.sampling.seed, weights)],
    )


def _in_bursts(emit, size):
    held = []

    def hold(event):
        if not isinstance(event, Outputs):
            return emit(event)
        held.extend(event.outputs)
        if len(held) >= size or held[-1].finish_reason or held[-1].cached is not None:  # A first token goes alone.
            emit(Outputs(held.copy()))
            held.clear()
        return None

    return hold


def _load_weights(folder):
    with suppress(FileNotFoundError):
        (folder / "lets-one-by").unlink()
        return 0
    while (folder / "hold").exists():
        time.sleep(0.01)
    if (folder / "loads-once").exists():
        if (folder / "loaded").exists():
            raise ConfigError("the weights have gone")
        (folder / "loaded").touch()
    return int((folder / "weights").read_text()) if (folder / "weights").exists() else 0


class Replica:
    def __init__(self, config, emit, **_):
        if Path(os.getenv("HOLLOW_BROKEN", "/no such file")).exists():
            raise ConfigError("the weights have gone")
        self._weights = _load_weights(Path(config.model))
        pool = config.max_total_tokens
        self.info = ReplicaInfo(
            root=self._weights.to_bytes(32),
            pids=[os.getpid()],
            device="cpu",
            dtype="float32",
            vocab_size=_VOCAB_SIZE or 259,
            hidden_size=len(_EMBEDDING) // 4,
            context_length=min(pool, config.context_length or pool),
            page_size=config.cache.page_size,
            bytes_per_token=1,
            device_tokens=pool,
            device_bytes=pool,
            host_tokens=2 * pool,
            host_bytes=2 * pool,
            host_is_staging=False,
        )
        limits = SchedulerLimits(
            step_tokens=config.chunked_prefill_size or 2048,
            running_requests=config.max_running_requests or 64,
            plans_in_flight=2,
            adapter_slots=config.max_loras_per_batch,
        )
        self._core = Core(config.cache, self.info, limits, frozenset())
        self._inbox, self._steps = queue.SimpleQueue(), queue.SimpleQueue()
        self.send = self._inbox.put
        if burst := int(os.getenv("HOLLOW_BURST", 0)):
            emit = _in_bursts(emit, burst)
        threading.Thread(target=self._schedule, args=[emit], daemon=True).start()
        threading.Thread(target=self._step, daemon=True).start()

    def _schedule(self, emit):
        is_behind = False
        while True:
            inbox = [self._inbox.get() for _ in range(max(self._inbox.qsize(), 0 if is_behind else 1))]
            if RAISES in inbox:
                return emit(Stopped("a step failed", suspects=self._core.scheduler.suspects()))
            turn = self._core.turn(time.monotonic(), inbox)
            is_behind = turn.alarm <= time.monotonic()
            for work in turn.to_ranks:
                self._steps.put(work) if isinstance(work, StepPlan) else self._inbox.put(Done(work.id))
            for work in turn.adapter_work:
                if isinstance(work, ReadAdapter):
                    threading.Thread(target=self._read_adapter, args=[work], daemon=True).start()
            for event in turn.events:
                emit(event)
                if isinstance(event, Stopped):
                    return None

    def _read_adapter(self, read):
        folder = Path(read.folder)
        try:
            (folder / f"reader-{os.getpid()}").touch()
            while (folder / "hold").exists():
                time.sleep(0.01)
            own = folder / str(os.getpid())
            self._inbox.put(AdapterRead(read.id, str(int((own if own.exists() else folder / "weights").read_text()))))
        except (OSError, ValueError):
            self._inbox.put(AdapterRead(read.id, error=f"{folder} holds no adapter"))

    def _step(self):
        slots = {NO_ADAPTER: "0"}
        step_s, token_s = (float(os.getenv(name, 0)) for name in ("HOLLOW_STEP_S", "HOLLOW_TOKEN_S"))
        while plan := self._steps.get():
            tokens = [token for chunk in plan.chunks for token in chunk.tokens]
            if SEGFAULTS in tokens:
                os.kill(os.getpid(), signal.SIGKILL)
            if FATAL_SEED in [c.sampling.seed for c in plan.chunks if c.sampling and not c.tokens[1:]]:
                time.sleep(0.5)  # for the token before to get out
                os.kill(os.getpid(), signal.SIGKILL)
            if RAISES in tokens:
                return self._inbox.put(RAISES)
            if step_s or token_s:
                time.sleep(step_s + token_s * len(tokens))
            slots |= plan.slot_fills
            self._inbox.put(_done(plan, slots, self._weights))
        return None


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        from spillover.cli import main

        spawn_module = children.spawn_module
        children.spawn_module = lambda *args, **options: spawn_module(__spec__.name, *args, **options)
        sys.exit(main())
    sys.modules["spillover.workers.replica"] = SimpleNamespace(Replica=Replica)
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
