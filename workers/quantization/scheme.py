"""What is known of a model's quantisation before any weight is read. It imports no torch."""

from dataclasses import dataclass
from typing import Protocol

from spillover.workers.loading.schemes.config import Element

# The endings of MoE routers and of MLA's maps, which kernels take only unquantised, whatever the scheme. Then those of
# the narrow projections that give a gate or a step for a whole head or expert: rounding them would save little.
NEVER_PACKED = (
    ".gate",
    ".router.proj",
    ".kv_b_proj",
    ".shared_expert_gate",
    ".in_proj_ba",
    ".in_proj_a",
    ".in_proj_b",
    ".weights_proj",
)


@dataclass(frozen=True, slots=True)
class LayerFormat:
    """How one layer is held in memory. The fields mean what `QuantizedWeight`'s do."""

    element: Element
    group_size: int = 0  # 0 is one scale for a whole row
    has_zeros: bool = False
    scale_bytes: int = 2
    fp8_inputs: bool = False

    def size_bytes(self, num_outputs: int, num_inputs: int) -> int:
        num_groups = -(-num_inputs // (self.group_size or num_inputs))
        code_bytes = num_inputs // 2 if self.element in ("int4", "fp4") else num_inputs
        return num_outputs * (code_bytes + num_groups * (self.scale_bytes + self.has_zeros))


class Scheme(Protocol):
    """A checkpoint's quantisation as its config describes it, or one that `--quantization` applies."""

    @property
    def method(self) -> str:
        """Its name, as in a config's `quant_method`."""

    @property
    def has_fp8_inputs(self) -> bool:
        """Whether any layer may have `fp8_inputs`."""

    def format_of(self, layer: str) -> LayerFormat | None:
        """None for a layer that is skipped. `layer` is named as the model reads it: `model.layers.0.mlp.up_proj`."""

    def identity(self) -> dict[str, object]:
        """What page names hash: every setting on which the weights' values depend, as JSON's types."""
