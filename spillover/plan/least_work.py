"""The least FLOPs and bytes that a step needs, whatever the kernels. Divided by a step's time, they give its rate."""

from collections.abc import Iterator

from spillover.workers.models.sizes import WeightSizer
from spillover.workers.models.spec import Architecture
from spillover.workers.quantization.scheme import Scheme

_STATE_ITEMSIZE = 4
# A recurrent head updates its state and reads it with the query. The delta rule first reads it with the key too.
_STATE_PRODUCTS = {"gated_delta": 3, "mamba2": 2}


def prefill_flops(model: Architecture, batch_size: int, length: int) -> float:
    """Only each prompt's last token goes through the output layer. MLA counts in its cheaper, expanded form."""
    head = model.vocab_size * model.hidden_size
    matrices = length * (weights_read(model, 1, WeightSizer(None, 1)) - head) + head
    if recurrent := model.recurrent:
        state_size = len(recurrent.layers) * recurrent.value_size * recurrent.key_dim
        matrices += length * _STATE_PRODUCTS[recurrent.kind] * state_size
    attention = sum(_attention_products(each, span, length) for each, span in _attention_layers(model, length))
    return 2 * batch_size * (matrices + attention + _sparse_products(model, length))


def decode_bytes(
    model: Architecture,
    batch_size: int,
    length: int,
    weight_itemsize: int,
    kv_itemsize: int,
    scheme: Scheme | None = None,
) -> float:
    """Counts each sequence's KV and state, and the weights once."""
    weights = weights_read(model, batch_size, WeightSizer(scheme, weight_itemsize))
    return weights + batch_size * (kv_bytes_read(model, length, kv_itemsize) + state_bytes_moved(model))


def kv_bytes_read(model: Architecture, length: int, itemsize: int) -> int:
    """By a decode at this length."""
    if indexer := model.indexer:  # It reads its own keys only once it has to choose.
        latents = model.num_layers * min(indexer.top_k, length) * (model.head_dim - indexer.head_dim)
        return itemsize * (latents + (length > indexer.top_k) * length * len(indexer.layers) * indexer.head_dim)
    num_planes, layers = 1 if model.latent else 2, _attention_layers(model, length)
    return itemsize * sum(span * num_planes * each.num_kv_heads * each.head_dim for each, span in layers)


def state_bytes_moved(model: Architecture) -> int:
    """A step reads a request's recurrent state, and writes it again."""
    if (recurrent := model.recurrent) is None:
        return 0
    size = recurrent.value_size * recurrent.key_dim + (recurrent.conv_taps - 1) * recurrent.num_channels
    return 2 * len(recurrent.layers) * size * _STATE_ITEMSIZE


def weights_read(model: Architecture, num_tokens: int, sizer: WeightSizer) -> float:
    """The expected size of the weights that `num_tokens` tokens use, if each picks its experts uniformly.

    The input embedding is left out, since a token reads only one of its rows.
    """
    sizes, moe = sizer.sizes(model), model.mixture
    idle_share = (1 - moe.num_chosen / moe.num_experts) ** num_tokens if moe else 0.0
    return sizes.layers + sizes.head + (1 - idle_share) * sizes.experts


def _attention_layers(model: Architecture, length: int) -> Iterator[tuple[Architecture, int]]:
    """Each one's shape, and how many tokens the last one attends to in it."""
    others = {*model.mlp_only_layers, *(model.recurrent.layers if model.recurrent else ())}
    for layer, window in enumerate(model.windows or [0] * model.num_layers):
        if layer not in others:
            yield model.of_layer(layer), min(window or length, length)


def _attention_products(layer: Architecture, span: int, length: int) -> int:
    mla = layer.latent
    if layer.indexer:
        span = length = min(length, layer.indexer.top_k)
    head_dims = mla.nope_dim + mla.rope_dim + mla.value_dim if mla else 2 * layer.head_dim
    return _num_pairs(span, length) * layer.num_heads * head_dims


def _sparse_products(model: Architecture, length: int) -> int:
    """For the tokens past the indexer's top k. Each attends to latents of its own, so in MLA's absorbed form."""
    indexer, mla = model.indexer, model.latent
    if indexer is None or mla is None or length <= indexer.top_k:
        return 0
    num_scored = _num_pairs(length, length) - _num_pairs(indexer.top_k, indexer.top_k)
    num_attended = (length - indexer.top_k) * indexer.top_k
    scores = num_scored * len(indexer.layers) * indexer.num_heads * indexer.head_dim
    return scores + num_attended * model.num_layers * model.num_heads * (2 * mla.kv_rank + mla.rope_dim)


def _num_pairs(span: int, length: int) -> int:
    """Of a query and a key, in a prompt in which each token attends to at most `span`."""
    return span * length - span * (span - 1) // 2
