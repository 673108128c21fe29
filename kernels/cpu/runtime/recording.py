"""The CPU's counterpart of a CUDA graph: records a forward pass, and replays its kernels without the Python glue.

A small step makes some 300 calls, and checking and allocating for them takes a quarter of its time. A recording keeps
the calls, packed as one program. It returns to Python only for a torch operation, or where its caller cuts it.

Recordings share a pool of memory, in which a block is reused as soon as its tensor has gone. So they take about as much
as one layer of the largest, which stays in the cache, and a replay overwrites the output of any other.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from spillover.kernels.cpu.runtime.launch import Program, deferring_calls
from spillover.kernels.types import CannotRecordError, Cut

Step = Callable[[], object]

# Torch calls that neither read nor write a tensor's values, so a replay skips them.
_INERT = {"__get__", "__len__", "data_ptr", "dim", "element_size", "is_contiguous", "is_floating_point", "numel"}
_INERT |= {"size", "stride"}
_INERT |= {"chunk", "expand", "split", "split_with_sizes", "transpose", "unflatten", "unsqueeze", "view"}
# Torch calls with no side effects and no data-dependent shape, which a replay repeats unless they return a view.
_PURE = {"contiguous", "flatten", "float", "reshape", "to", "arange", "new_zeros", "zeros_like", "cat", "index_select"}
_PURE |= {"add", "clamp", "mean", "mul", "rsqrt", "square"}
_IN_PLACE = {"add_", "copy_", "mul_"}


class Pool:
    """Memory for the tensors that recordings make. Only one thread may record or replay at a time."""

    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}  # by address
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)  # by size, which is a power of two

    @property
    def size_bytes(self) -> int:
        return sum(block.nbytes for block in self._blocks.values())

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A tensor whose block is free again once it and all its views have gone."""
        count = math.prod(shape)
        size_bytes = 1 << (max(1, count) * dtype.itemsize - 1).bit_length()
        free = self._free[size_bytes]
        block = free.pop() if free else torch.empty(size_bytes, dtype=torch.uint8, device="cpu")
        self._blocks[block.data_ptr()] = block
        view = block.numpy()
        weakref.finalize(view, free.append, block)
        return torch.frombuffer(view, dtype=dtype).resize_(tuple(shape))

    def alias(self, value: Any) -> Any:
        """A torch call's argument, with any tensor of the pool replaced by a view that leaves its block free."""
        if isinstance(value, list | tuple):
            return [self.alias(each) for each in value]
        if not isinstance(value, Tensor) or (block := self._blocks.get(value.untyped_storage().data_ptr())) is None:
            return value
        return block.view(value.dtype).as_strided(value.shape, value.stride(), value.storage_offset())


class _Recorder(TorchFunctionMode):
    """Sees every torch call, and refuses any that it does not know how to replay."""

    def __init__(self, pool: Pool) -> None:
        self.calls = bytearray()  # of the kernels since the last step
        self._steps: list[Step] = []
        self._pool = pool

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, keywords = func.__name__, kwargs or {}
        if name in _INERT or (name == "__getitem__" and _is_view(args[1])):
            return func(*args, **keywords)
        if name in ("empty", "empty_like", "new_empty"):
            unpooled = func(*args, **keywords)
            return self._pool.empty(unpooled.shape, unpooled.dtype)
        if name in _IN_PLACE:
            self.cut(self._bind(func, args, keywords))
            return args[0]
        if name not in _PURE or "out" in keywords:
            raise CannotRecordError(name)
        # No kernel has run, so its indexes may hold anything yet.
        result = func(*args[:2], torch.zeros_like(args[2])) if name == "index_select" else func(*args, **keywords)
        if _shares_memory(result, args[0]):
            return result
        result = self._pool.empty(result.shape, result.dtype)
        target, compute = self._pool.alias(result), self._bind(func, args, keywords)
        self.cut(lambda: target.copy_(compute()))
        return result

    def cut(self, step: Step) -> None:
        """Has each replay call `step` at this point."""
        self.end_program()
        self._steps.append(step)

    def end_program(self) -> None:
        if self.calls:
            self._steps.append(Program(bytes(self.calls)))
            self.calls.clear()

    def play(self) -> None:
        for step in self._steps:
            step()

    def _bind(self, func: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Callable[[], Any]:
        args, keywords = self._pool.alias(args), {key: self._pool.alias(value) for key, value in keywords.items()}
        return lambda: func(*args, **keywords)


def _shares_memory(result: Tensor, source: object) -> bool:
    if result is source or not isinstance(source, Tensor):
        return result is source
    return result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()


def _is_view(index: object) -> bool:
    parts = index if isinstance(index, tuple) else [index]
    return all(part is None or part is ... or type(part) in (slice, int) for part in parts)


@dataclass(frozen=True, slots=True)
class _Recording:
    recorder: _Recorder
    output: Tensor
    forward: object  # It keeps the weights and the inputs alive.

    def __call__(self) -> Tensor:
        self.recorder.play()
        return self.output


def record(forward: Callable[[Cut], Tensor], pool: Pool) -> Callable[[], Tensor]:
    """Returns a function that replays `forward` on the same input and output tensors. Recording runs no kernel.

    Like a CUDA graph it holds bare addresses, so it must be dropped if a tensor that `forward` reads is replaced.
    """
    with _Recorder(pool) as recorder, deferring_calls(recorder.calls.extend):
        output = forward(recorder.cut)
    recorder.end_program()
    return _Recording(recorder, pool.alias(output), forward)
