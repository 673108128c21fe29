"""A checkpoint's own quantisation as a `Scheme`. It imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spillover.workers.loading.checkpoint import read_quantization_config
from spillover.workers.loading.schemes.config import QuantizationConfig
from spillover.workers.quantization.scheme import NEVER_PACKED, LayerFormat


@dataclass(frozen=True)
class PublishedScheme:
    config: QuantizationConfig

    @property
    def method(self) -> str:
        return self.config.method

    @property
    def has_fp8_inputs(self) -> bool:
        return any(layout.fp8_inputs for _, layout in self.config.rules)

    def format_of(self, layer: str) -> LayerFormat | None:
        if layer.endswith(NEVER_PACKED) or (layout := self.config.expected_layout(layer)) is None:
            return None
        return LayerFormat(layout.element, layout.group_size, layout.has_zeros, layout.scale_bytes, layout.fp8_inputs)

    def identity(self) -> dict[str, object]:
        """The checkpoint's own words, and not our reading of them, so that a change to the readers renames no pages."""
        return {"published": self.config.source}


def read_scheme(config: Mapping[str, Any], folder: Path) -> PublishedScheme | None:
    """From the content of the config.json in `folder`. None if the checkpoint is not quantised."""
    quantization = read_quantization_config(config, folder)
    return None if quantization is None else PublishedScheme(quantization)
