"""The schemes that `--quantization` applies to a checkpoint of 16 or 32 bits. It imports no torch."""

from dataclasses import asdict, dataclass

from spillover.errors import ConfigError
from spillover.workers.quantization.scheme import NEVER_PACKED, LayerFormat, Scheme

# Raise this whenever `rounding.py` gives other codes, or a scheme takes other layers, so that old pages do not hit.
_VERSION = 1
_INT8 = LayerFormat("int8", group_size=64)
# The format of the decoder's layers, and of the LM head. SGLang and vLLM leave the head out of FP8 too.
_FORMATS = {
    "fp8": (LayerFormat("fp8", scale_bytes=4, fp8_inputs=True), None),
    "int8": (_INT8, _INT8),
    "int4": (LayerFormat("int4", group_size=32, has_zeros=True), _INT8),
}


@dataclass(frozen=True)
class OnLoadScheme:
    method: str

    @property
    def has_fp8_inputs(self) -> bool:
        return _FORMATS[self.method][0].fp8_inputs

    def format_of(self, layer: str) -> LayerFormat | None:
        decoder, head = _FORMATS[self.method]
        if layer == "lm_head":
            return head
        return decoder if layer.startswith("model.layers.") and not layer.endswith(NEVER_PACKED) else None

    def identity(self) -> dict[str, object]:
        formats = [each and asdict(each) for each in _FORMATS[self.method]]
        return {"on_load": self.method, "formats": formats, "version": _VERSION}


def choose_scheme(published: Scheme | None, option: str | None) -> Scheme | None:
    """`option` is `--quantization`. As in other servers, it may name the scheme that the checkpoint has anyway."""
    if option is None or (published is not None and published.method == option):
        return published
    if published is not None:
        raise ConfigError(f"--quantization {option}: the model is quantised already ({published.method}); leave it out")
    if option not in _FORMATS:
        raise ConfigError(
            f"--quantization {option}: the model is not quantised; serve a checkpoint that was published in {option}, "
            f"or quantise this one while it loads with one of {', '.join(_FORMATS)}"
        )
    return OnLoadScheme(option)
