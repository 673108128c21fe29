"""Applies torch.compile to a backend's plain-torch row-wise kernels. Each compiles once, for any number of tokens.

`freeze` ends compilation after the warm-up. A later call that matches no compiled graph runs eagerly, so no request
waits for the compiler and the number of graphs is bounded.
"""

from collections.abc import Callable
from importlib import import_module
from typing import ParamSpec, TypeVar

import torch

from spillover.errors import ConfigError
from spillover.kernels.reference import TorchKernels

_ROW_KERNELS = ["rms_norm", "add_rms_norm", "add_layer_norm", "silu_mul", "gelu_mul", "rope", "route"]
_ROW_KERNELS += ["gated_rms_norm", "sigmoid_gate"]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class TorchCompiler:
    def __init__(self, is_enabled: bool = False) -> None:
        self._is_enabled = is_enabled
        self._is_frozen = False

    def __call__(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        if not self._is_enabled:
            return function
        shapes = import_module("torch.fx.experimental._config")
        compiling = torch.compile(function, dynamic=True, options={"compile_threads": 1})
        compiled: Callable[Arguments, Result] = torch._dynamo.run(function)

        def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if torch.compiler.is_dynamo_compiling():  # One compiled function is calling another.
                return function(*args, **kwargs)
            # A rank may have none of a quantised MLP, and torch cannot trace a size of 0 as one that may vary.
            if any(isinstance(each, torch.Tensor) and not each.numel() for each in args):
                return function(*args, **kwargs)
            if self._is_frozen:
                return compiled(*args, **kwargs)
            try:
                # Otherwise a size that happens to be 1, or equal to another, in the warm-up would be compiled in.
                with shapes.patch(backed_size_oblivious=True, use_duck_shape=False):
                    return compiling(*args, **kwargs)
            except torch._dynamo.exc.BackendCompilerFailed as error:
                raise ConfigError(f"--enable-torch-compile cannot work here: {str(error).splitlines()[0]}") from error

        return wrapper

    def compile_kernels(self, kernels: TorchKernels) -> None:
        """Compiles the row-wise kernels that the backend leaves to plain torch. Call it before the model is built."""
        for name in _ROW_KERNELS:
            if self._is_enabled and getattr(type(kernels), name) is getattr(TorchKernels, name):
                setattr(kernels, name, self(getattr(kernels, name)))

    def freeze(self) -> None:
        self._is_frozen = True
