"""The CPU kernels' thread pool. A kernel runs on a *team*: the calling thread, and any helpers that join in time.

Every member runs the same function, and claims numbered `tasks` until none is left. The caller waits only for helpers
that have joined, and every wait yields the core. OpenMP's barrier instead spins until *every* thread has arrived. With
a router and other ranks on the same cores, that costs a time slice on each of a step's 150 or so parallel calls.
Numba's `prange` uses either that barrier, or a pool that aborts when two engines enter it at once.
"""

import ctypes
import functools
import inspect
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model

from spillover.kernels.cpu.jit import Pointer, compile_c, emit_call, primitive

# A kernel's first parameter. It points to 8-byte words: these two, and then the kernel's other arguments.
Team: TypeAlias = Any
NEXT_TASK, REJECTED = range(2)

# The *board* is four shared words through which the caller offers a call to the helpers. SERIAL is odd while they may
# join, JOINED counts those inside the call, and KERNEL and TEAM are the addresses of the function and its argument.
SERIAL, JOINED, KERNEL, TEAM = range(4)

IDLE_YIELDS = 4000  # a millisecond or two, so helpers stay awake through a step and sleep when the engine idles
PATIENT_YIELDS = 400

_WORD, _INT = ir.IntType(64), ir.IntType(32)
_DEFERRED: ContextVar[list[Callable[[], object]] | None] = ContextVar("deferred", default=None)


class _Tasks(types.SimpleIteratorType):  # type: ignore[misc]
    """Holds the address of NEXT_TASK, and the number of tasks."""


register_model(_Tasks)(
    lambda manager, type_: models.PrimitiveModel(manager, type_, ir.LiteralStructType([_WORD.as_pointer(), _WORD]))
)


def _emit_word(builder: Any, team: Any, index: int) -> Any:
    return builder.gep(builder.bitcast(team, _WORD.as_pointer()), [_WORD(index)])


@lower_builtin("iternext", _Tasks)  # type: ignore[untyped-decorator]
@iternext_impl(RefType.UNTRACKED)  # type: ignore[untyped-decorator]
def _emit_next_task(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    counter, count = cgutils.unpack_tuple(builder, args[0], 2)
    task = builder.atomic_rmw("add", counter, _WORD(1), "monotonic")
    result.set_valid(builder.icmp_signed("<", task, count))
    result.yield_(task)


@primitive
def tasks(typing: Any, team: Any, count: Any) -> Any:
    """Like `range(count)`, but each number goes to only one of the team's threads. A kernel may have one such loop."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.pack_struct(builder, [_emit_word(builder, args[0], NEXT_TASK), args[1]])

    return _Tasks("spillover.tasks", types.int64)(team, types.int64), emit


@primitive
def reject(typing: Any, team: Any) -> Any:
    """Makes the call raise IndexError. Indices held in tensors are checked in the kernel, as Python would be slow."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(_WORD(1), _emit_word(builder, args[0], REJECTED))

    return types.none(team), emit


@primitive
def _atomic_add(typing: Any, word: Any, amount: Any) -> Any:
    return types.int64(word, types.int64), lambda context, builder, _, args: builder.atomic_rmw("add", *args, "seq_cst")


@primitive
def _atomic_load(typing: Any, word: Any) -> Any:
    return types.int64(word), lambda context, builder, _, args: builder.load_atomic(*args, "seq_cst", align=8)


@primitive
def _call(typing: Any, address: Any, argument: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [_WORD]).as_pointer()), args[1:])

    return types.none(types.int64, types.int64), emit


@primitive
def _yield_core(typing: Any) -> Any:
    return types.int32(), lambda context, builder, _, args: emit_call(builder, "sched_yield", _INT)


@primitive
def _nap(typing: Any) -> Any:
    return types.int32(), lambda context, builder, _, args: emit_call(builder, "usleep", _INT, _INT(1))


def _lead(board: Any) -> None:
    _atomic_add(board + SERIAL, 1)
    _call(board[KERNEL], board[TEAM])
    _atomic_add(board + SERIAL, 1)
    waits = 0
    while _atomic_load(board + JOINED):
        waits += 1
        if waits < PATIENT_YIELDS:
            _yield_core()
        else:  # The helper may be descheduled, and the OS moves it to this core only if the core is idle.
            _nap()


def _help(board: Any) -> None:
    finished, idle = 0, 0
    while idle < IDLE_YIELDS:
        serial = _atomic_load(board + SERIAL)
        if serial % 2 == 0 or serial == finished:
            idle += 1
            _yield_core()
            continue
        # Join, then check SERIAL again: either the caller sees this helper and waits, or the helper sees it is late.
        _atomic_add(board + JOINED, 1)
        if _atomic_load(board + SERIAL) == serial:
            _call(board[KERNEL], board[TEAM])
        _atomic_add(board + JOINED, -1)
        finished, idle = serial, 0


class Helpers:
    """Helper threads that last as long as the process. They serve one call at a time; a second caller runs alone."""

    def __init__(self, count: int) -> None:
        self._lead = compile_c("lead", _lead, Pointer(types.int64))
        self._help = compile_c("help", _help, Pointer(types.int64))
        self._board = (ctypes.c_int64 * 4)()
        self._busy = threading.Lock()
        self._alarms: list[threading.Lock] = []  # one for each sleeping helper
        for number in range(count):
            threading.Thread(target=self._serve, args=(number,), name=f"kernels-{number}", daemon=True).start()

    def _serve(self, number: int) -> None:
        if number == 0:
            # After each torch operation, OpenMP's threads spin for milliseconds on the cores that the helpers need.
            # They do not if OpenMP has more threads than cores, so run one parallel fill here, which creates a second,
            # idle set.
            torch.ones(1 << 20, device="cpu")
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            self._alarms.append(alarm)
            alarm.acquire()
            self._help(self._board)

    def try_run(self, kernel_address: int, team: Any) -> bool:
        if not self._busy.acquire(blocking=False):
            return False
        try:
            while self._alarms:
                self._alarms.pop().release()
            self._board[KERNEL], self._board[TEAM] = kernel_address, ctypes.addressof(team)
            self._lead(self._board)
        finally:
            self._busy.release()
        return True


@functools.cache
def helpers_for(num_threads: int) -> Helpers | None:
    """Engines in one process share their helpers, as they share the cores."""
    return Helpers(num_threads - 1) if num_threads > 1 else None


@contextmanager
def deferring_launches(launches: list[Callable[[], object]]) -> Iterator[None]:
    """In this context, this thread's kernel calls are appended to `launches` instead of run, for later replay."""
    token = _DEFERRED.set(launches)
    try:
        yield
    finally:
        _DEFERRED.reset(token)


@functools.cache
def compile_kernel(body: Callable[..., None]) -> Callable[..., None]:
    """Compiles the `@jit` function `body(team, *args)`, or loads it from disk. Returns `run(helpers, *args)`."""
    hints = [parameter.annotation for parameter in inspect.signature(body).parameters.values()][1:]
    scalars = {int: types.int64, float: types.float64}
    fields = [types.int64, types.int64, *(scalars.get(hint) or hint.__metadata__[0] for hint in hints)]
    pack = struct.Struct("16x" + "".join("d" if hint is float else "q" for hint in hints)).pack_into
    new_team = ctypes.c_int64 * len(fields)

    def entry(team: Team) -> None:
        body(team, *team[0][2:])

    run_alone = compile_c(body.__name__, entry, types.CPointer(types.Tuple(fields)))
    address = run_alone.compiled.address

    def launch(helpers: Helpers | None, team: Any) -> None:
        team[NEXT_TASK] = team[REJECTED] = 0
        if not (helpers and helpers.try_run(address, team)):
            run_alone(team)
        if team[REJECTED]:
            raise IndexError(f"{body.__name__}: an index is out of range")

    def run(helpers: Helpers | None, *args: float) -> None:
        team = new_team()
        pack(team, 0, *args)
        if (deferred := _DEFERRED.get()) is None:
            launch(helpers, team)
        else:
            deferred.append(functools.partial(launch, helpers, team))

    return run
