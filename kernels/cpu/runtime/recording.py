"""The CPU's counterpart of a CUDA graph: records a forward pass, and replays its kernels without the Python glue.

A small decode step makes some 300 calls, and checking and allocating for them takes a quarter of its time. A recording
keeps each call's packed arguments, and the tensors that they point to.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from spillover.kernels.cpu.runtime.launch import Program, deferring_calls
from spillover.kernels.reference import CannotRecordError

# Torch calls that neither read nor write a tensor's values, so a replay skips them.
_INERT = {"__get__", "__len__", "data_ptr", "is_contiguous", "stride", "empty_like", "new_empty", "split_with_sizes"}
# Torch calls with no side effects and no data-dependent shape, which can be replayed. Any other call is refused.
_PURE = {"contiguous", "flatten", "float", "to", "view", "index_select", "zeros_like"}
_PURE |= {"add", "clamp", "mean", "mul", "rsqrt", "square"}


class _CallRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []
        self.calls = bytearray()  # of the kernels since the last step
        self.kept: list[object] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, keywords = func.__name__, kwargs or {}
        is_known = name in _INERT or name in _PURE or (name == "__getitem__" and _is_slices(args[1]))
        if not is_known or "out" in keywords:
            raise CannotRecordError(name)
        result = func(*args, **keywords)
        self.kept += args, result
        if name not in _INERT and result.untyped_storage().data_ptr() != args[0].untyped_storage().data_ptr():
            self.end_program()
            self.steps.append(lambda: result.copy_(func(*args, **keywords)))
        return result

    def end_program(self) -> None:
        if self.calls:
            self.steps.append(Program(bytes(self.calls)))
            self.calls.clear()

    def play(self) -> None:
        for step in self.steps:
            step()


def _is_slices(index: object) -> bool:
    return all(isinstance(part, slice) for part in (index if isinstance(index, tuple) else [index]))


def record(forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Returns a function that replays `forward` on the same input and output tensors. Recording runs no kernel."""
    with _CallRecorder() as recorder, deferring_calls(recorder.calls.extend):
        output = forward()
    recorder.end_program()
    recorder.kept.append(forward)  # This keeps the weights alive.

    def replay() -> Tensor:
        recorder.play()
        return output

    return replay
