"""A checkpoint's `quantization_config`, in one form for every method: the layout of each layer's tensors.

Each library matches its list of skipped layers in its own way, and some lists are incomplete. So the list only
predicts, for sizes and dummy weights. At load a layer's tensors show whether it is quantised, and the config says how.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations
from typing import Literal

from spillover.errors import ConfigError

# As in kernels/quantized.py, which the router must not import.
Element = Literal["int8", "int4", "fp8", "fp4"]

# Patterns for the kinds of layer, by the names that our models read.
EVERY_LAYER = ""
HEAD = r"lm_head$"
EMBEDDINGS = r".*(embed_tokens(_per_layer)?|position_embedding|pos_embed)$"
TOWERS = r"visual\.|model\.(vision_model|connector)\."

# A config names layers as its writer's version of transformers did.
_SPELLINGS = (
    (r"^model\.(?=layers|embed_tokens|per_layer)", "model.language_model."),
    (r"^model\.(?=layers|embed_tokens)", "model.text_model."),
    (r"^(?=model\.(layers|embed_tokens)|lm_head)", "language_model."),
    (r"^visual\.", "model.visual."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"^model\.(layers\.\d+)\.(self_attn|mlp|mixer)\.", r"backbone.\1.mixer."),
    (r"^lm_head$", "transformer.output_layer"),
)

_compile = cache(re.compile)  # A config may have more patterns than `re` keeps.


@dataclass(frozen=True, slots=True)
class Layout:
    """How a checkpoint's tensors hold one layer. `workers/quantization/published/readers.py` reads them."""

    packing: Literal["bytes", "words", "nvfp4", "mxfp4", "gptq", "gptq_v2", "awq"]  # Each has a reader.
    element: Element
    group_size: int = 0  # the columns that share a scale; 0 is all of them
    block_rows: int = 1  # the rows that share it
    has_zeros: bool = False
    is_reordered: bool = False  # A group's columns are not adjacent, and a tensor gives each column's group.
    fp8_inputs: bool = False
    scale_bytes: int = 2


@dataclass(frozen=True)
class LayerSet:
    """A layer is in it if a pattern matches the start of its name, or its name has one of `names` between dots."""

    names: frozenset[str] = frozenset()
    patterns: tuple[str, ...] = ()

    @classmethod
    def matching(cls, *patterns: str) -> "LayerSet":
        for pattern in patterns:
            try:
                _compile(pattern)
            except re.error as error:
                raise ConfigError(f"{pattern!r} is not a regular expression: {error}") from None
        return cls(patterns=patterns)

    @classmethod
    def listed(cls, entries: Iterable[str]) -> "LayerSet":
        """From a list such as `modules_to_not_convert`, which mixes names, parts of names and patterns."""
        names = {entry.removesuffix(".weight").strip(".") for entry in entries if re.fullmatch(r"[\w.]+", entry)}
        patterns = (entry for entry in entries if not re.fullmatch(r"[\w.]*", entry))
        return cls(frozenset(names)) | cls.matching(*(re.sub(r"^\*", ".*", each) for each in patterns))

    def __or__(self, other: "LayerSet") -> "LayerSet":
        return LayerSet(self.names | other.names, self.patterns + other.patterns)

    def has_any(self, names: Iterable[str]) -> bool:
        return any(map(self._has, names))

    def _has(self, name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[start:end]) for start, end in combinations(range(len(parts) + 1), 2))
        is_listed = bool(self.names) and not self.names.isdisjoint(runs)
        return is_listed or any(_compile(pattern).match(name) for pattern in self.patterns)


Rule = tuple[LayerSet, Layout]


@dataclass(frozen=True)
class QuantizationConfig:
    method: str
    rules: tuple[Rule, ...]  # A layer takes the layout of the first rule that includes it.
    skipped: LayerSet = LayerSet()
    kv_strategy: str | None = None  # what each KV scale covers, if the config says that there are any
    source: str = field(default="", compare=False)  # the checkpoint's settings as JSON, which page names hash

    def expected_layout(self, layer: str) -> Layout | None:
        """None for a layer that the config leaves unquantised."""
        names = _spellings(layer)
        return None if self.skipped.has_any(names) else self._first_rule(names)

    def layout_if_quantized(self, layer: str, stored_as: str) -> Layout | None:
        """For a layer whose tensors are quantised, whatever is skipped. None if the config leaves it in doubt."""
        layouts = {layout for _, layout in self.rules}
        return layouts.pop() if len(layouts) == 1 else self._first_rule({stored_as, *_spellings(layer)})

    def _first_rule(self, names: set[str]) -> Layout | None:
        return next((layout for layers, layout in self.rules if layers.has_any(names)), None)


def _spellings(layer: str) -> set[str]:
    return {layer, *(re.sub(ours, theirs, layer) for ours, theirs in _SPELLINGS)}
