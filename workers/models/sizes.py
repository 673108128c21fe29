"""The bytes that a model's matrices take in memory, packed or not, from its config alone.

Like `Architecture.num_parameters`, it leaves out norms, biases and MoE routers. A scheme knows layers by name, so the
names here must be those that the families' blocks read.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from spillover.kernels.quantized import split_unit
from spillover.workers.distributed.parallel import split, split_heads
from spillover.workers.models.spec import Architecture
from spillover.workers.quantization.scheme import Scheme

_Matrix = tuple[str, int, int]  # a name, and its outputs and inputs

_MLP = ("gate_proj", "up_proj", "down_proj")
_FUSED_MLP = dict.fromkeys(["glm", "glm4", "chatglm"], ("gate_up_proj", "gate_up_proj", "down_proj"))
# A layer's experts must all be quantised alike, so the first stands for them all.
_FIRST_EXPERT = {
    **dict.fromkeys(["mixtral", "minimax_m2"], ("block_sparse_moe.experts.0", ("w1", "w3", "w2"))),
    "gpt_oss": ("mlp.experts", ("gate_up_proj", "gate_up_proj", "down_proj")),
    "gemma4_text": ("experts", ("gate_up_proj", "gate_up_proj", "down_proj")),
    "dbrx": ("mlp.experts", ("w1", "v1", "w2")),
}
_TOWER_LAYER = dict.fromkeys(["idefics3", "smolvlm"], "model.vision_model.encoder.layers.0.self_attn.out_proj")


class WeightBytes(NamedTuple):
    layers: int  # without their routed experts
    experts: int
    head: int
    embedding: int  # of the tables that are only looked up, so 0 if the only one is tied to the head
    vision: int


class WeightSizer:
    """Sizes one scheme's models. `itemsize` is that of the weights that are not quantised."""

    def __init__(self, scheme: Scheme | None, itemsize: int) -> None:
        self._format_of = cache(scheme.format_of) if scheme else lambda layer: None  # A scheme's patterns may be many.
        self._itemsize = itemsize

    def sizes(self, model: Architecture) -> WeightBytes:
        layers = [each for layer in range(model.num_layers) for each in (*_mixer(model, layer), *_mlp(model, layer))]
        experts = 0
        if moe := model.mixture:
            experts = moe.num_experts * self._bytes(*(each for layer in moe.layers for each in _expert(model, layer)))
        table = model.vocab_size, model.hidden_size
        embedding = 0 if model.tied_embeddings else self._bytes(("model.embed_tokens", *table))
        embedding += self._bytes(("model.embed_tokens_per_layer", table[0], model.num_layers * model.layer_input_size))
        layers += _layer_inputs(model)
        head = self._bytes(("lm_head", *table))
        return WeightBytes(self._bytes(*layers) + self._maps(model), experts, head, embedding, self._vision(model))

    def shard(self, model: Architecture, num_ranks: int, rank: int) -> Architecture:
        """A rank's part of the decoder, as a narrower model. A quantised MLP is split into whole groups."""
        heads, kv_heads = split_heads(model.num_heads, model.num_kv_heads, num_ranks, rank)

        def part(width: int, matrices: list[_Matrix]) -> int:
            down = self._format_of(matrices[-1][0]) if width and matrices else None
            unit = 1 if down is None else split_unit(down.group_size, width)
            units = split(-(-width // unit), num_ranks, rank)
            return len(range(width)[units.start * unit : units.stop * unit])

        moe = model.mixture
        dense = [_mlp(model, layer) for layer in range(model.num_layers) if not (moe and layer in moe.layers)]
        if recurrent := model.recurrent:
            groups = len(split_heads(recurrent.num_groups, model.num_kv_heads, num_ranks, rank)[0])
            per_group = recurrent.num_heads // recurrent.num_groups
            recurrent = replace(recurrent, num_groups=groups, num_heads=groups * per_group)
        if moe and moe.layers:
            width = part(moe.width, _expert(model, moe.layers[-1]))
            moe = replace(moe, width=width, shared_width=part(moe.shared_width, _mlp(model, moe.layers[-1])))
        return replace(
            model,
            num_heads=len(heads),
            num_kv_heads=len(kv_heads),
            window_kv_heads=model.window_kv_heads * len(kv_heads) // model.num_kv_heads,
            mlp_sizes=tuple(part(size, _mlp(model, layer)) for layer, size in enumerate(model.mlp_sizes)),
            mlp_size=part(model.mlp_size, next(filter(None, reversed(dense)), [])),
            vocab_size=len(split(model.vocab_size, num_ranks, rank)),
            mixture=moe,
            recurrent=recurrent,
        )

    def _bytes(self, *matrices: _Matrix) -> int:
        total = 0
        for name, num_outputs, num_inputs in matrices:
            packed = self._format_of(name) if num_outputs and num_inputs else None
            total += packed.size_bytes(num_outputs, num_inputs) if packed else num_outputs * num_inputs * self._itemsize
        return total

    def _maps(self, model: Architecture) -> int:
        """MLA's `kv_b_proj` is held dequantised, however it is stored."""
        if (mla := model.latent) is None:
            return 0
        return model.num_layers * model.num_heads * (mla.nope_dim + mla.value_dim) * mla.kv_rank * self._itemsize

    def _vision(self, model: Architecture) -> int:
        """Few checkpoints quantise their tower, so it is sized roughly: as if all of it were like one of its layers."""
        if (vision := model.vision) is None:
            return 0
        size, layer = vision.hidden_size, _TOWER_LAYER.get(model.family, "visual.blocks.0.attn.proj")
        return vision.num_parameters * self._bytes((layer, 1, size)) // size


def _mixer(model: Architecture, layer: int) -> Iterable[_Matrix]:
    """A layer's attention, or its recurrent part."""
    if (recurrent := model.recurrent) is None or layer not in recurrent.layers:
        return [] if layer in model.mlp_only_layers else _attention(model.of_layer(layer), layer)
    values, channels, heads = recurrent.value_size, recurrent.num_channels, recurrent.num_heads
    name, inputs = "linear_attn", {"_z": values, "_qkv": channels, "_a": heads, "_b": heads}
    if recurrent.kind == "mamba2":
        name, inputs = "mixer", {"": recurrent.projection_size}
    elif model.family == "qwen3_next":
        inputs = {"_qkvz": channels + values, "_ba": 2 * heads}
    name, hidden = f"model.layers.{layer}.{name}", model.hidden_size
    projections = [(f"{name}.in_proj{part}", size, hidden) for part, size in inputs.items()]
    return [*projections, (f"{name}.out_proj", hidden, values)]


def _attention(model: Architecture, layer: int) -> Iterator[_Matrix]:
    name, hidden, heads = f"model.layers.{layer}.self_attn", model.hidden_size, model.num_heads
    if mla := model.latent:
        yield f"{name}.q_a_proj", mla.q_rank, hidden
        queries = f"{name}.q_b_proj" if mla.q_rank else f"{name}.q_proj"
        yield queries, heads * (mla.nope_dim + mla.rope_dim), mla.q_rank or hidden
        yield f"{name}.kv_a_proj_with_mqa", mla.kv_rank + mla.rope_dim, hidden
        if (indexer := model.indexer) and layer in indexer.layers:
            yield f"{name}.indexer.wq_b", indexer.num_heads * indexer.head_dim, mla.q_rank
            yield f"{name}.indexer.wk", indexer.head_dim, hidden
            yield f"{name}.indexer.weights_proj", indexer.num_heads, hidden
    else:
        num_queries = heads * (1 + model.has_attention_gate)
        num_keys = model.num_kv_heads * (model.kv_source(layer) == layer)
        for each, count in zip(
            "qkk" if model.values_from_keys else "qkv", [num_queries, num_keys, num_keys], strict=True
        ):
            yield f"{name}.{each if model.qkv_layout == 'apart' else 'qkv'}_proj", count * model.head_dim, hidden
    yield f"{name}.o_proj", hidden, heads * (mla.value_dim if mla else model.head_dim)


def _mlp(model: Architecture, layer: int) -> list[_Matrix]:
    """The matrices that every token uses: in an MoE layer, the shared experts'. The last is the projection down."""
    name, hidden, latent = f"model.layers.{layer}.mlp", model.hidden_size, model.moe_latent_size
    if model.mlp_only_layers and layer not in model.mlp_only_layers:
        return []
    if model.mlp_sizes:
        return _matrices(model, name, _MLP, model.mlp_sizes[layer], hidden)
    if (moe := model.mixture) is None or layer not in moe.layers:
        return _matrices(model, name, _FUSED_MLP.get(model.family, _MLP), model.mlp_size, hidden)
    others = [(f"{name}.fc1_latent_proj", latent, hidden), (f"{name}.fc2_latent_proj", hidden, latent)]
    others.append((f"{name}.shared_expert_gate", int(model.has_shared_expert_gate), hidden))
    shared = "shared_expert" if model.has_shared_expert_gate else "shared_experts"
    return [*others, *_matrices(model, f"{name}.{shared}", _MLP, moe.shared_width, hidden)]


def _layer_inputs(model: Architecture) -> Iterator[_Matrix]:
    size, hidden = model.layer_input_size, model.hidden_size
    yield "model.per_layer_model_projection", model.num_layers * size, hidden
    for layer in range(model.num_layers):
        yield f"model.layers.{layer}.per_layer_input_gate", size, hidden
        yield f"model.layers.{layer}.per_layer_projection", hidden, size


def _expert(model: Architecture, layer: int) -> list[_Matrix]:
    assert model.mixture is not None
    name, matrices = _FIRST_EXPERT.get(model.family, ("mlp.experts.0", _MLP))
    size = model.moe_latent_size or model.hidden_size
    return _matrices(model, f"model.layers.{layer}.{name}", matrices, model.mixture.width, size)


def _matrices(model: Architecture, name: str, matrices: tuple[str, ...], width: int, size: int) -> list[_Matrix]:
    gate, up, down = (f"{name}.{each}" for each in matrices)
    return [(gate, width * model.is_mlp_gated, size), (up, width, size), (down, size, width)]
