"""Embeddings: the pooling that a sentence-transformers folder asks for, and that pooling over a prompt's chunks."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.errors import ConfigError
from spillover.workers.messages import PoolingConfig, PoolingMode
from spillover.workers.plans import Chunk

T = TypeVar("T")

_SUMMED_AT_ONCE = 512  # tokens; a whole step in float64 would take more memory than the step itself
_MODES: tuple[PoolingMode, ...] = get_args(PoolingMode)
# Before version 6, sentence-transformers wrote a flag for each mode, and no `pooling_mode`.
_MODE_OF_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class _Module(msgspec.Struct):
    type: str
    path: str = ""


def read_pooling(folder: Path) -> PoolingConfig:
    """A model whose embeddings cannot be computed can still generate, so only its embeddings are refused."""
    try:
        return PoolingConfig(_read_mode(folder))
    except ConfigError as error:
        return PoolingConfig(refusal=f"this model gives no embeddings: {error}")


def _read_mode(folder: Path) -> PoolingMode:
    if not (folder / "modules.json").exists():
        return "lasttoken"
    modules = _read(folder, "modules.json", list[_Module])
    kinds = [module.type.rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ConfigError(f"modules.json lists {', '.join(kinds)}; only Transformer, Pooling, Normalize is supported")
    name = f"{modules[1].path}/config.json"
    config = _read(folder, name, dict[str, Any])
    modes = config.get("pooling_mode") or [mode for flag, mode in _MODE_OF_FLAG.items() if config.get(flag)] or "mean"
    for mode in _MODES:
        if modes in (mode, [mode]):
            return mode
    raise ConfigError(f"{name} asks for the pooling {modes}; it must be one of {', '.join(_MODES)}")


def _read(folder: Path, name: str, shape: type[T]) -> T:
    try:
        return msgspec.convert(json.loads((folder / name).read_bytes()), shape)
    except OSError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{name} is not valid: {error}") from None


class Pooler:
    """Pools hidden states chunk by chunk. Every embedding is normalised, so a sum serves for a mean."""

    def __init__(self) -> None:
        self._so_far: dict[int, Tensor] = {}  # by row: the pooled states of the prompt's earlier chunks

    def pool(self, chunks: Sequence[Chunk], hidden: Tensor) -> dict[int, Tensor]:
        """The embeddings of the prompts that end in this step, by row and on their way to the host.

        `hidden` is [tokens, hidden].
        """
        embeddings, end = {}, 0
        for chunk in chunks:
            start, end = end, end + len(chunk.tokens)
            if chunk.pooling is not None:
                self._so_far[chunk.row] = pooled = self._extend(chunk, hidden[start:end])
                if chunk.sampling is not None:
                    embeddings[chunk.row] = F.normalize(pooled.float(), dim=0).to("cpu", non_blocking=True)
        return embeddings

    def _extend(self, chunk: Chunk, states: Tensor) -> Tensor:
        so_far = [self._so_far[chunk.row].unsqueeze(0)] if chunk.start and chunk.pooling != "lasttoken" else []
        match chunk.pooling:
            case "lasttoken":
                return states[-1].float()
            case "cls":  # This is a copy, since a graph's next replay overwrites its hidden states.
                return torch.cat([*so_far, states[:1].float()])[0]
            case "max":
                return torch.cat([*so_far, states.float()]).amax(0)
        # A running sum adds token by token, wherever the chunks end. It is float64, as torch's own is inside a call.
        for first in range(0, len(states), _SUMMED_AT_ONCE):
            terms = states[first : first + _SUMMED_AT_ONCE].double()
            if chunk.pooling == "weightedmean":
                terms *= chunk.start + first + 1 + torch.arange(len(terms), device=terms.device).unsqueeze(1)
            so_far = [torch.cat([*so_far, terms]).cumsum_(0)[-1:].clone()]
        return so_far[0][0]
