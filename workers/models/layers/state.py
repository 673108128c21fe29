"""What recurrent layers share: which heads a rank has, and how a step reaches their state in the device pool."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from spillover.kernels.recurrent import StateArray, StateBatch
from spillover.workers.distributed.parallel import split_heads
from spillover.workers.models.layers.basic import Shard, StepInput


class LayerState(NamedTuple):
    conv: StateArray  # a row for each channel: the rank's queries, then its keys, then its values
    heads: StateArray
    batch: StateBatch


class PagedState:
    """Runs the part of a recurrent layer that depends on the step's sequences, as `PagedAttention` does for KV."""

    def __init__(self, shard: Shard, layer: int, recur: Callable[[Tensor, LayerState], Tensor]) -> None:
        """`recur` maps [tokens, ...] to [tokens, ...]. It must run no adapter and no collective."""
        self._layer = layer
        self._recur = recur

    def __call__(self, x: Tensor, step: StepInput) -> Tensor:
        """`x` holds all that `recur` needs of each token, because a piecewise graph hands it nothing else."""
        step.wait_for_load(self._layer)
        if step.defer_attention is not None:
            return step.defer_attention(self._run, self._layer, x)
        return self._run(x, step)

    def _run(self, x: Tensor, step: StepInput) -> Tensor:
        assert step.state_batch is not None
        return self._recur(x, LayerState(*step.state_arrays[self._layer], step.state_batch))


def head_groups(shard: Shard) -> range:
    """This rank's groups of recurrent heads. They follow the KV heads, under which their state is stored."""
    architecture, group = shard.architecture, shard.group
    assert architecture.recurrent is not None
    return split_heads(architecture.recurrent.num_groups, architecture.num_kv_heads, group.size, group.rank)[0]
