"""The CPU kernels' thread pool. A kernel runs on a *team*: the calling thread, and any helpers that join in time.

Every member runs the same function, and claims numbered `tasks` until none is left. The caller waits only for helpers
that have joined, and every wait yields the core. OpenMP's barrier instead spins until *every* thread has arrived. With
a router and other ranks on the same cores, that costs a time slice on each of a step's 150 or so parallel calls.
Numba's `prange` uses either that barrier, or a pool that aborts when two engines enter it at once.
"""

from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model

from spillover.kernels.cpu.runtime.calls import (
    ALARM,
    BOARD,
    CALL,
    CALLERS,
    FINISHED,
    FUNCTION,
    JOINED,
    NEXT_TASK,
    REJECTED,
    SERIAL,
    SIZE,
    SLEEPERS,
)
from spillover.kernels.cpu.source.jit import Longs, Pointer, emit_call, jit, kernel, primitive

Team: TypeAlias = Any  # a kernel's first parameter, which points to its call

IDLE_YIELDS = 4000  # a millisecond or two, so helpers stay awake through a step and sleep when the engine idles
PATIENT_YIELDS = 400

_WORD, _INT = ir.IntType(64), ir.IntType(32)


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
def finish_task(typing: Any, team: Any) -> Any:
    """Counts a task as done, and returns the new count. The thread that gets the last sees all that the tasks wrote."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        before = builder.atomic_rmw("add", _emit_word(builder, args[0], FINISHED), _WORD(1), "acq_rel")
        return builder.add(before, _WORD(1))

    return types.int64(team), emit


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
def _yield_core(typing: Any) -> Any:
    return types.int32(), lambda context, builder, _, args: emit_call(builder, "sched_yield", _INT)


@primitive
def _nap(typing: Any) -> Any:
    return types.int32(), lambda context, builder, _, args: emit_call(builder, "usleep", _INT, _INT(1))


@primitive
def _sleep(typing: Any, alarm: Any) -> Any:
    return types.int32(alarm), lambda context, builder, _, args: emit_call(builder, "sem_wait", _INT, *args)


@primitive
def _wake_one(typing: Any, alarm: Any) -> Any:
    return types.int32(alarm), lambda context, builder, _, args: emit_call(builder, "sem_post", _INT, *args)


@primitive
def _words(typing: Any, address: Any) -> Any:
    """The words at an address, which is an integer or a pointer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convert = builder.inttoptr if isinstance(address, types.Integer) else builder.bitcast
        return convert(args[0], _WORD.as_pointer())

    return Pointer(types.int64)(address), emit


@primitive
def _address(typing: Any, words: Any) -> Any:
    return types.int64(words), lambda context, builder, _, args: builder.ptrtoint(args[0], _WORD)


@primitive
def _run(typing: Any, call: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.load(_emit_word(builder, args[0], FUNCTION))
        builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [args[0].type]).as_pointer()), args)

    return types.none(call), emit


@kernel
def play(team: Team) -> None:
    """Runs a program. Python calls it with the first of the program's calls in the place of its own."""
    first = call = _words(team)
    while call[FUNCTION]:
        call[NEXT_TASK] = call[FINISHED] = call[REJECTED] = 0
        if call[BOARD]:
            _share(call, _words(call[BOARD]))
        else:
            _run(call)
        if call[REJECTED]:
            first[REJECTED] = call[FUNCTION]
            return
        call = call + call[SIZE]


@jit
def _share(call: Longs, board: Longs) -> None:
    if _atomic_add(board + CALLERS, 1):
        _atomic_add(board + CALLERS, -1)
        _run(call)
        return
    board[CALL] = _address(call)
    _atomic_add(board + SERIAL, 1)
    for _ in range(_atomic_load(board + SLEEPERS)):  # A helper that is just falling asleep is woken by the next call.
        _atomic_add(board + SLEEPERS, -1)
        _wake_one(board + ALARM)
    _run(call)
    _atomic_add(board + SERIAL, 1)
    waits = 0
    while _atomic_load(board + JOINED):
        waits += 1
        if waits < PATIENT_YIELDS:
            _yield_core()
        else:  # The helper may be descheduled, and the OS moves it to this core only if the core is idle.
            _nap()
    _atomic_add(board + CALLERS, -1)


@kernel
def serve(team: Team, board: Longs) -> None:
    """A helper's whole life. It never returns to Python, so it needs no GIL to wake."""
    finished, idle = 0, IDLE_YIELDS
    while True:
        serial = _atomic_load(board + SERIAL)
        if serial % 2 and serial != finished:
            # Join, then check SERIAL again: either the caller sees this helper and waits, or it sees that it is late.
            _atomic_add(board + JOINED, 1)
            if _atomic_load(board + SERIAL) == serial:
                _run(_words(board[CALL]))
            _atomic_add(board + JOINED, -1)
            finished, idle = serial, 0
        elif idle < IDLE_YIELDS:
            idle += 1
            _yield_core()
        else:
            _atomic_add(board + SLEEPERS, 1)
            _sleep(board + ALARM)
            idle = 0
