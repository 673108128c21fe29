"""The least FLOPs and bytes that a step needs, whatever the kernels. Divided by a step's time, they give its rate."""

from spillover.workers.models.sizes import WeightSizer
from spillover.workers.models.spec import Architecture
from spillover.workers.quantization.scheme import Scheme


def prefill_flops(model: Architecture, batch_size: int, length: int) -> float:
    """Only each prompt's last token goes through the output layer. MLA counts in its cheaper, expanded form."""
    mla = model.latent
    head_dims = mla.nope_dim + mla.rope_dim + mla.value_dim if mla else 2 * model.head_dim
    pairs = sum(span * length - span * (span - 1) // 2 for span in _spans(model, length))
    head = model.vocab_size * model.hidden_size
    matrices = length * (_weights_read(model, 1, WeightSizer(None, 1)) - head) + head
    return 2 * batch_size * (matrices + pairs * model.num_heads * head_dims)


def decode_bytes(
    model: Architecture,
    batch_size: int,
    length: int,
    weight_itemsize: int,
    kv_itemsize: int,
    scheme: Scheme | None = None,
) -> float:
    """Counts each sequence's KV, and the weights once, less the input embedding and the experts that no token uses."""
    weights = _weights_read(model, batch_size, WeightSizer(scheme, weight_itemsize))
    kv_per_token = (1 if model.latent else 2) * model.num_kv_heads * model.head_dim
    return weights + batch_size * sum(_spans(model, length)) * kv_per_token * kv_itemsize


def _weights_read(model: Architecture, num_tokens: int, sizer: WeightSizer) -> float:
    """The expected size of the weights that `num_tokens` tokens use, if each picks its experts uniformly."""
    sizes, moe = sizer.sizes(model), model.mixture
    idle_share = (1 - moe.num_chosen / moe.num_experts) ** num_tokens if moe else 0.0
    return sizes.layers + sizes.head + (1 - idle_share) * sizes.experts


def _spans(model: Architecture, length: int) -> list[int]:
    """How many tokens the last one attends to, in each layer."""
    return [min(window or length, length) for window in model.windows or [0] * model.num_layers]
