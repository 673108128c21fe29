"""Gemma 4's per-layer inputs: a short vector for each token and layer, from a second embedding and from the first.

The table is sharded over the vocabulary. The matrices are narrow, so every rank holds them whole.
"""

from torch import Tensor

from spillover.kernels.types import Linear
from spillover.workers.adapters.layers import Target
from spillover.workers.models.layers.basic import Shard, StepInput
from spillover.workers.models.layers.embedding import look_up_sharded
from spillover.workers.models.layers.norm import RMSNorm


class LayerInputs:
    def __init__(self, shard: Shard) -> None:
        model = shard.architecture
        self._size, self._group, self._part = model.layer_input_size, shard.group, shard.group.part(model.vocab_size)
        width = model.num_layers * self._size
        table = shard.matrices.read("model.embed_tokens_per_layer", (model.vocab_size, width), self._part)
        self._table = shard.kernels.embedding(table)
        self._project = _whole(shard, "model.per_layer_model_projection", width, model.hidden_size)
        # The model divides the projection by the root of the hidden size, which a norm sees only in its epsilon.
        eps = model.norm_eps * model.hidden_size
        self._norm = RMSNorm(shard, "model.per_layer_projection_norm", size=self._size, eps=eps)

    def __call__(self, tokens: Tensor, embeddings: Tensor) -> Tensor:
        """[tokens, layers, size]"""
        rows = look_up_sharded(self._table, tokens, self._part, self._group).view(len(tokens), -1, self._size)
        inputs = self._norm(self._project(embeddings).view(rows.shape))
        return inputs.add_(rows, alpha=self._size**0.5).mul_(0.5**0.5)


class LayerInputGate:
    """The sublayer in which the residual stream gates a layer's own input."""

    def __init__(self, shard: Shard, layer: int) -> None:
        model, name = shard.architecture, f"model.layers.{layer}"
        self._layer = layer
        self._gate = _whole(shard, f"{name}.per_layer_input_gate", model.layer_input_size, model.hidden_size)
        self._activate = shard.kernels.activation("gelu_pytorch_tanh")
        self._out = _whole(shard, f"{name}.per_layer_projection", model.hidden_size, model.layer_input_size)
        self._norm = RMSNorm(shard, f"{name}.post_per_layer_input_norm")

    def __call__(self, x: Tensor, step: StepInput) -> Tensor:
        assert step.layer_inputs is not None
        return self._norm(self._out(self._activate(self._gate(x)).mul_(step.layer_inputs[:, self._layer])))


def _whole(shard: Shard, name: str, num_outputs: int, num_inputs: int) -> Linear:
    shape = (num_outputs, num_inputs)
    return shard.linear(Target(name, shape), shard.matrices.read(name, shape))
