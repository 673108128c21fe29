"""A model's architecture, in a form that does not depend on transformers' config classes.

The field names of `Architecture`, `MoEConfig` and `MLAConfig`, like their values, are hashed into stored page names.
Renaming one, or adding one to the last two, makes the pages that users have stored unreachable.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

import torch

from spillover.errors import ConfigError
from spillover.workers.images.formats import ImageFormat
from spillover.workers.models.rope import MROPE_KEYS, NO_ROPE, Rope, read_mrope_axes, read_rope, read_rope_dim
from spillover.workers.models.vision_spec import VisionConfig

# Config keys of related families and other engines that no family here applies, each with the value at which it has no
# effect. A model that was converted to a supported family may still depend on one, and is then refused.
_NEUTRAL: dict[str, object] = {
    **dict.fromkeys(["logit_scale", "logits_scaling", "embedding_multiplier", "residual_multiplier", "scale_emb"], 1),
    **dict.fromkeys(["rotary_pct", "rope_pct", "rope_ratio"], 1),
    **dict.fromkeys(["rope_interleaved", "alibi", "use_bidirectional_attention"], False),
    **dict.fromkeys(["attention_multiplier", "scale_depth", "clip_qkv", "llama_4_scaling"]),
    **dict.fromkeys(["interleaved_sliding_window", "attention_chunk_size", "no_rope_layers", "rope_local_base_freq"]),
    "per_layer_config": {},
}
# Their `sliding_window` counts only with `use_sliding_window`.
_OPT_IN_WINDOWS = ("qwen2", "qwen3", "qwen3_moe", "qwen2_vl", "qwen2_5_vl")


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """Which layers are MoE, and how their router picks experts. Its field names are hashed into page names."""

    layers: tuple[int, ...]
    num_experts: int
    num_chosen: int
    width: int
    shared_width: int = 0  # of the shared experts together, which every token uses
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # sigmoid adds a learnt bias when it picks the top k
    num_groups: int = 1  # experts are chosen only from the best groups
    num_chosen_groups: int = 1
    normalises: bool = True  # whether the top-k weights are normalised to sum to 1
    scale: float = 1.0  # multiplies the weights, after any normalising


@dataclass(frozen=True, kw_only=True)
class MLAConfig:
    """The dimensions of multi-head latent attention. Its field names are hashed into page names."""

    q_rank: int  # 0 if queries are not compressed
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    is_interleaved: bool  # the checkpoint's RoPE pairs neighbours rather than halves


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """How sparse attention chooses the tokens that it attends to. Its field names are hashed into page names."""

    layers: tuple[int, ...]  # Any other layer uses the choice of the last of these before it.
    num_heads: int
    head_dim: int
    top_k: int
    is_interleaved: bool  # as in `MLAConfig`, from which it may differ


@dataclass(frozen=True, kw_only=True)
class RecurrentConfig:
    """The layers that keep a state and no KV. Its field names are hashed into page names.

    Each has a short convolution over its queries, keys and values, and a [value dim, key dim] state for each head. In
    Mamba's words, those are C, B and x, and the key dim is the state size.
    """

    layers: tuple[int, ...]
    num_groups: int  # head groups, whose heads share a query and a key; ranks split the layer by these
    num_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    kind: Literal["gated_delta", "mamba2"] = "gated_delta"

    def __post_init__(self) -> None:
        if self.num_heads % self.num_groups:
            raise ConfigError(
                f"the model's {self.num_heads} recurrent heads do not make {self.num_groups} equal groups"
            )
        if self.conv_taps < 2:
            raise ConfigError(f"the model's convolution must be at least 2 wide, not {self.conv_taps}")

    @property
    def value_size(self) -> int:
        return self.num_heads * self.value_dim

    @property
    def num_channels(self) -> int:
        """Of the convolution."""
        return 2 * self.num_groups * self.key_dim + self.value_size

    @property
    def projection_size(self) -> int:
        """The input projection gives the gate, the channels, each head's step, and in Gated DeltaNet its beta."""
        return self.value_size + self.num_channels + self.num_heads * (2 if self.kind == "gated_delta" else 1)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """All of the config that the forward pass depends on. Its field names are hashed into page names."""

    family: str
    num_layers: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int  # as the cache holds them, so 1 under MLA
    head_dim: int  # under MLA, the latent plus its RoPE part, and any indexer's key
    vocab_size: int
    norm_eps: float
    rope: Rope
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool

    attention_scale: float | None = None  # None is 1 / sqrt(head_dim)
    windows: tuple[int, ...] = ()  # each layer's sliding window; 0 is full attention
    attention_soft_cap: float = 0.0
    logit_soft_cap: float = 0.0
    embedding_scale: float = 1.0
    norm_offset: float = 0.0  # added to every norm's weight
    mixture: MoEConfig | None = None
    latent: MLAConfig | None = None
    norm: Literal["rms", "layer"] = "rms"  # A LayerNorm has no bias.
    qkv_layout: Literal["apart", "fused", "fused_by_head"] = "apart"  # The last has q, k and v of each head in turn.
    qkv_bias: bool = False  # `attention_bias` gives the output one as well
    qkv_clip: float = 0.0  # bounds the size of queries, keys and values; 0 is off
    interleaved_rope_dim: int = 0  # If set, RoPE pairs neighbours, and only in this many leading values of a head.
    partial_rope_dim: int = 0  # If set, RoPE pairs halves as usual, but only in this many leading values of a head.
    mrope_axes: tuple[int, ...] = ()  # under M-RoPE, the position that each frequency follows: time, row or column
    vision: VisionConfig | None = None
    frees_windows: bool = False  # If set, window layers are a group of the cache. Otherwise they keep all their KV.
    window_rope: Rope | None = None  # of the window layers, if they have one of their own
    window_kv_heads: int = 0  # This and the next are set if window layers have other heads than full ones.
    window_head_dim: int = 0
    values_from_keys: bool = False  # A full layer has one projection for its keys and its values.
    kv_sources: tuple[int, ...] = ()  # For each of the last layers, which keep no KV, the layer whose KV it reads.
    mlp_sizes: tuple[int, ...] = ()  # each layer's, if `mlp_size` is 0; any experts then stand beside that MLP
    layer_input_size: int = 0  # of the input that each layer gets from a second embedding
    recurrent: RecurrentConfig | None = None
    mlp_only_layers: tuple[int, ...] = ()  # They cache nothing. If there are any, no other layer has an MLP.
    has_attention_gate: bool = False  # Each head's query is followed by a gate for its output.
    has_shared_expert_gate: bool = False
    is_mlp_gated: bool = True  # It applies to the experts too.
    moe_latent_size: int = 0  # If set, the routed experts' input and output have this size.
    qk_norm: Literal["by_head", "across_heads"] | None = None  # A family may also ask `Attention` for them.
    has_sinks: bool = False  # Each head's softmax has one more score, which is learnt and has no value.
    swiglu_limit: float = 0.0  # If set, the experts' gate and up are clamped to it.
    indexer: IndexerConfig | None = None

    def identity(self) -> dict[str, Any]:
        """What page names hash. Fields at their defaults are left out, so that a new field renames no stored pages."""
        values = asdict(self)
        return {each.name: values[each.name] for each in fields(self) if getattr(self, each.name) != each.default}

    def of_layer(self, layer: int) -> "Architecture":
        """The model as it would be if all layers had this one's heads and RoPE."""
        if not (self.window_head_dim and self.window_rope and self.windows[layer]):
            return self
        return replace(
            self,
            num_kv_heads=self.window_kv_heads,
            head_dim=self.window_head_dim,
            rope=self.window_rope,
            partial_rope_dim=0,
            values_from_keys=False,
        )

    def kv_source(self, layer: int) -> int:
        """The layer to whose KV this one attends, which is usually itself."""
        index = layer - (self.num_layers - len(self.kv_sources))
        return layer if index < 0 else self.kv_sources[index]

    @property
    def max_tp_size(self) -> int:
        return min(self.num_heads, self.recurrent.num_groups) if self.recurrent else self.num_heads

    def check_tp_size(self, tp_size: int) -> None:
        if tp_size > (limit := self.max_tp_size):
            parts = "heads" if limit == self.num_heads else "groups of recurrent heads"
            raise ConfigError(f"--tp-size {tp_size} is more than the model's {limit} {parts}")

    @property
    def rope_dim(self) -> int:
        if self.rope == NO_ROPE:
            return 0
        if self.latent:
            return self.latent.rope_dim
        return self.interleaved_rope_dim or self.partial_rope_dim or self.head_dim

    @property
    def num_parameters(self) -> int:
        """Counts the decoder's weight matrices only, not norms, biases, MoE routers or a vision tower."""
        hidden, heads = self.hidden_size, self.num_heads
        attention = hidden * ((2 + self.has_attention_gate) * heads + 2 * self.num_kv_heads) * self.head_dim
        if mla := self.latent:
            queries = hidden * mla.q_rank + (mla.q_rank or hidden) * heads * (mla.nope_dim + mla.rope_dim)
            maps = mla.kv_rank * heads * (mla.nope_dim + mla.value_dim)
            attention = queries + hidden * (mla.kv_rank + mla.rope_dim) + maps + heads * mla.value_dim * hidden
        mixers = (self.num_layers - len(self.mlp_only_layers)) * attention
        if recurrent := self.recurrent:
            mixers += len(recurrent.layers) * (hidden * (recurrent.projection_size + recurrent.value_size) - attention)
        if mla and (indexer := self.indexer):
            queries, key_and_weights = indexer.num_heads * indexer.head_dim, indexer.head_dim + indexer.num_heads
            mixers += len(indexer.layers) * (mla.q_rank * queries + hidden * key_and_weights)
        if self.window_head_dim:
            mixers = sum(self.of_layer(layer)._num_attention_parameters(layer) for layer in range(self.num_layers))
        embeddings = (1 if self.tied_embeddings else 2) * self.vocab_size * hidden
        layer_inputs = self.num_layers * self.layer_input_size * (self.vocab_size + 3 * hidden)
        return mixers + self._num_mlp_parameters + embeddings + layer_inputs

    def _num_attention_parameters(self, layer: int) -> int:
        num_kv_matrices = 2 if self.kv_source(layer) == layer else 0  # One that gives keys and values is held twice.
        return self.hidden_size * (2 * self.num_heads + num_kv_matrices * self.num_kv_heads) * self.head_dim

    @property
    def _num_mlp_parameters(self) -> int:
        hidden, latent, num_matrices = self.hidden_size, self.moe_latent_size, 2 + self.is_mlp_gated
        dense = num_matrices * hidden * self.mlp_size
        total = (len(self.mlp_only_layers) or self.num_layers) * dense
        if moe := self.mixture:
            routed = num_matrices * (latent or hidden) * moe.num_experts * moe.width + 2 * hidden * latent
            shared = hidden * (num_matrices * moe.shared_width + self.has_shared_expert_gate)
            total += len(moe.layers) * (routed + shared - dense)
        return total + num_matrices * hidden * sum(self.mlp_sizes)


@dataclass(frozen=True)
class ModelSpec:
    architecture: Architecture
    context_length: int
    dtype: torch.dtype
    eos_token_ids: frozenset[int]
    image_format: ImageFormat | None = None
    suppressed_token_ids: tuple[int, ...] = ()  # They are never drawn.


def describe_decoder(
    config: Any,
    *,
    mrope: Literal["sectioned", "interleaved"] | None = None,
    is_rope_interleaved: bool = False,
    is_rope_partial: bool = False,
    **particulars: Any,
) -> Architecture:
    """Reads the fields that all of transformers' configs share. `particulars` adds or overrides a family's own."""
    require(config, "is_causal", True)
    if config.num_attention_heads % config.num_key_value_heads:
        raise ConfigError("the model's num_attention_heads is not a multiple of its num_key_value_heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters
    rope_dim = head_dim
    if is_rope_interleaved or is_rope_partial:
        rope_dim = read_rope_dim(rope, head_dim)
        particulars["interleaved_rope_dim" if is_rope_interleaved else "partial_rope_dim"] = rope_dim
        rope = rope | {"partial_rotary_factor": None}
    if mrope:
        particulars["mrope_axes"] = read_mrope_axes(rope, rope_dim, is_interleaved=mrope == "interleaved")
        rope = rope | dict.fromkeys(MROPE_KEYS)
    common = {
        "family": config.model_type,
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "mlp_size": getattr(config, "intermediate_size", 0),
        "num_heads": config.num_attention_heads,
        "num_kv_heads": config.num_key_value_heads,
        "head_dim": head_dim,
        "vocab_size": config.vocab_size,
        "norm_eps": config.rms_norm_eps,
        "rope": read_rope(rope, config.max_position_embeddings),
        "attention_bias": False,
        "mlp_bias": False,
        "tied_embeddings": config.tie_word_embeddings,
    }
    return Architecture(**common | particulars)


def read_windows(config: Any) -> tuple[int, ...]:
    """Each layer's sliding window. If the config has a window but no `layer_types`, every layer uses it."""
    if not config.sliding_window:
        return ()
    if config.sliding_window < 0:
        raise ConfigError(f"the model's sliding_window is {config.sliding_window}; for no window, make it null")
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return tuple(config.sliding_window if kind == "sliding_attention" else 0 for kind in kinds)


def layers_of_kind(layer_types: Sequence[str], *kinds: str) -> list[tuple[int, ...]]:
    """The layers of each of these kinds. A layer of any other is refused."""
    if others := [each for each in layer_types if each not in kinds]:
        raise ConfigError(f"the model's layers of type {others[0]!r} are not supported; supported: {', '.join(kinds)}")
    return [tuple(layer for layer, each in enumerate(layer_types) if each == kind) for kind in kinds]


def refuse_unapplied(raw: Mapping[str, Any], model: Architecture, context_length: int) -> None:
    """Refuses a key of config.json that changes the forward pass in other models, but that this family ignores."""
    applied = {
        "attn_logit_softcapping": model.attention_soft_cap,
        "final_logit_softcapping": model.logit_soft_cap,
        "rope_interleave": bool(model.interleaved_rope_dim or (model.latent and model.latent.is_interleaved)),
        "use_qk_norm": model.qk_norm is not None,
        "swiglu_limit": model.swiglu_limit or None,
        "rotary_dim": model.interleaved_rope_dim or model.partial_rope_dim or model.head_dim,
    }
    if model.family in ("qwen3", "qwen3_moe"):  # They always have these norms, which only Qwen3-Coder's config says.
        del applied["use_qk_norm"]
    if model.window_head_dim:  # The family has read it.
        applied["per_layer_config"] = raw.get("per_layer_config")
    dropped = [key for key, value in (_NEUTRAL | applied).items() if raw.get(key) not in (None, value)]
    if not model.recurrent and set(raw.get("layer_types") or []) - {"full_attention", "sliding_attention"}:
        dropped.append("layer_types")
    window = raw.get("sliding_window") if raw.get("use_sliding_window", model.family not in _OPT_IN_WINDOWS) else None
    if window and window < context_length and not model.windows:
        dropped.append("sliding_window")
    if dropped:
        raise ConfigError(
            f"the model's {dropped[0]} {raw[dropped[0]]!r} is not supported in the {model.family} family; "
            "if the model was not trained with it, remove it from config.json"
        )


def translate_keys(raw: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """`keys` maps each key that a published config must have to transformers' name for it."""
    if missing := [key for key in keys if raw.get(key) is None]:
        raise ValueError(f"it has no {missing[0]}")
    return {theirs: raw[key] for key, theirs in keys.items()}


def require(config: Any, key: str, *supported: object) -> None:
    """Refuses a config whose `key` has an unsupported value. A missing key counts as the first supported one."""
    if (value := getattr(config, key, supported[0])) not in supported:
        raise ConfigError(f"the model's {key} {value!r} is not supported; supported: {', '.join(map(str, supported))}")
