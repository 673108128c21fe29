"""The least FLOPs and bytes that a step needs, whatever the kernels. Divided by a step's time, they give its rate."""

from spillover.workers.models.spec import Architecture


def prefill_flops(model: Architecture, batch_size: int, length: int) -> float:
    """Only each prompt's last token goes through the output layer. MLA counts in its cheaper, expanded form."""
    mla = model.latent
    head_dims = mla.nope_dim + mla.rope_dim + mla.value_dim if mla else 2 * model.head_dim
    pairs = sum(span * length - span * (span - 1) // 2 for span in _spans(model, length))
    matrices = length * _layer_parameters(model, num_tokens=1) + model.vocab_size * model.hidden_size
    return 2 * batch_size * (matrices + pairs * model.num_heads * head_dims)


def decode_bytes(model: Architecture, batch_size: int, length: int, weight_itemsize: int, kv_itemsize: int) -> float:
    """Counts each sequence's KV, and the weights once, less the input embedding and the experts that no token uses."""
    weights = _layer_parameters(model, batch_size) + model.vocab_size * model.hidden_size
    kv_per_token = (1 if model.latent else 2) * model.num_kv_heads * model.head_dim
    return weights * weight_itemsize + batch_size * sum(_spans(model, length)) * kv_per_token * kv_itemsize


def _layer_parameters(model: Architecture, num_tokens: int) -> float:
    """The expected number of layer parameters that `num_tokens` tokens use, if each picks its experts uniformly."""
    parameters: float = model.num_parameters - (2 - model.tied_embeddings) * model.vocab_size * model.hidden_size
    if moe := model.mixture:
        idle_experts = moe.num_experts * (1 - moe.num_chosen / moe.num_experts) ** num_tokens
        parameters -= len(moe.layers) * idle_experts * 3 * model.hidden_size * moe.width
    return parameters


def _spans(model: Architecture, length: int) -> list[int]:
    """How many tokens the last one attends to, in each layer."""
    return [min(window or length, length) for window in model.windows or [0] * model.num_layers]
