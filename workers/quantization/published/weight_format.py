"""Reads the matrices of a quantised checkpoint. A layer's tensors show whether it is quantised, and the config how."""

from spillover.kernels.quantized import Weight
from spillover.workers.loading.schemes.config import QuantizationConfig
from spillover.workers.loading.weights import ALL, PLAIN_DTYPES, CheckpointWeights
from spillover.workers.quantization.published.readers import READERS
from spillover.workers.quantization.published.tensors import MatrixTensors
from spillover.workers.quantization.weight_format import WeightFormat

_CODES = ("qweight", "weight_packed", "weight_blocks", "weight")
# Activations stay unrounded on a CPU and are scaled as they come on a card, so their stored scales go unused.
_UNUSED = (
    "activation_scale",
    "input_global_scale",
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "output_scale",
    "output_zero_point",
    "weight_activation_scale",  # a stack's
    "weight_shape",
)
# Some writers save these as zeros for a layer that has none. With any other value they must be read, or are refused.
_UNUSED_IF_ZERO = ("bias", "weight_zero_point")


class PublishedFormat(WeightFormat):
    def __init__(self, weights: CheckpointWeights, config: QuantizationConfig) -> None:
        super().__init__(weights)
        self._checkpoint = weights
        self._config = config

    def has(self, name: str) -> bool:
        layer = name.removesuffix(".weight")
        names = name, f"{name}_blocks", *(f"{layer}.{part}" for part in _CODES)
        return any(map(self._checkpoint.has, names))

    def read(self, layer: str, shape: tuple[int, int], rows: slice = ALL) -> Weight:
        matrix = MatrixTensors(self._checkpoint, layer, shape, slice(*rows.indices(shape[0])[:2]))
        weight = self._read_quantized(matrix)
        return super().read(layer, shape, rows) if weight is None else weight

    def read_expert(self, name: str, shape: tuple[int, int, int], expert: int) -> Weight:
        matrix = MatrixTensors(self._checkpoint, name, shape[1:], slice(0, shape[1]), (expert, shape[0]))
        weight = self._read_quantized(matrix)
        return super().read_expert(name, shape, expert) if weight is None else weight

    def _read_quantized(self, matrix: MatrixTensors) -> Weight | None:
        """None if the layer is stored in 16 or 32 bits. A scale beside it then stays unread, and so is refused."""
        self._checkpoint.allow_unread(map(matrix.name, _UNUSED))
        codes = next((part for part in _CODES if matrix.has(part)), None)
        if codes is None or (codes == "weight" and matrix.dtype_of(codes) in PLAIN_DTYPES):
            return None
        stored_as = self._checkpoint.stored_name(matrix.name(codes)).removesuffix(f".{codes}")
        if (layout := self._config.layout_if_quantized(matrix.layer, stored_as)) is None:
            raise matrix.refusal(codes, "is quantised, but no group of the model's quantization_config targets it")
        for part in _UNUSED_IF_ZERO:
            self._checkpoint.allow_unread_if_zero(matrix.name(part))
        return READERS[layout.packing](matrix, layout)
