"""Whether the Triton backend gives a token the same bits in any batch, for the interpreter and the GPU.

The interpreter multiplies tiles with BLAS, whose result for a row can depend on the row's place in the tile. A tensor
core's does not, so there the product is replaced by one that treats all rows alike. That shows that the kernels add
the same terms in the same order; only a GPU shows the rest.
"""

from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import torch

from spillover import SamplingParams
from spillover.kernels.cuda import lora as lora_kernels
from spillover.kernels.cuda import routing
from spillover.kernels.types import RouterSpec
from spillover.workers.rank.check.lora import lora_weights
from tests.engines import PAGE, prompt, start, tiers
from tests.kernels.cuda.layer_cases import backend, random

WIDTH = 40


def matrix(kernels, *shape):
    return random(kernels.device, kernels.dtype, *shape, seed=sum(shape)) * shape[-1] ** -0.5


def linear(kernels, hidden):
    return kernels.linear(matrix(kernels, WIDTH, hidden), matrix(kernels, WIDTH))


def head_map(kernels, hidden):
    layer = kernels.head_map(matrix(kernels, 2, hidden // 2, WIDTH))
    return lambda x: layer(x.unflatten(1, (2, -1)))


def norm(kernels, hidden):
    weight = matrix(kernels, hidden).float()
    return lambda x: kernels.add_rms_norm(x, x.clone(), weight, 1e-6)


def router(kernels, hidden):
    layer = kernels.router(matrix(kernels, 8, hidden), None, RouterSpec(3))
    return lambda x: layer(x)[1]


def experts(kernels, hidden, has_adapters=False):
    layer = kernels.experts(matrix(kernels, 4, 2 * WIDTH, hidden), matrix(kernels, 4, hidden, WIDTH))

    def forward(x):
        weights, chosen = x[:, :4].float().sort(stable=True)
        # In a batch, some other token has an adapter, which adds nothing to this one's products.
        updates = [lambda *_: None] * 2 if has_adapters and len(x) > 1 else []
        return layer(x, chosen[:, :3].int(), weights[:, :3], updates)

    return forward


def lora(kernels, hidden):
    slots = lora_weights(kernels, [[(matrix(kernels, r, hidden), matrix(kernels, WIDTH, r))] for r in (8, 20)], 1)

    def forward(x):
        out = x[:, :WIDTH].clone()
        kernels.add_lora(out, x, kernels.group_rows((x[:, 0] > 0).int(), 2), slots)
        return out

    return forward


LAYERS = {  # and enough tokens to cross a tile's edge, and to change the tiling if it may change
    "linear": (linear, 140),
    "head map": (head_map, 70),
    "norm": (norm, 20),
    "router": (router, 20),
    "experts": (experts, 24),
    "experts beside adapters": (lambda kernels, hidden: experts(kernels, hidden, has_adapters=True), 20),
    "LoRA": (lora, 70),
}


def is_invariant(device, dtype, name, is_batch_invariant, hidden=264, num_tokens=None):
    build, enough = LAYERS[name]
    layer = build(backend(device, dtype, is_batch_invariant), hidden)
    x = random(device, dtype, num_tokens or enough, hidden)
    with like_a_small_gpu() if device == "cpu" else nullcontext():
        whole = layer(x)
        parts = (slice(-1, None), slice(5, 8), slice(1, 19), *[slice(100, 400)] * (device != "cpu"))
        return all(torch.equal(layer(x[part].clone()), whole[part]) for part in parts)


def answers_of_an_engine(device, folder):
    """The tiers that one request hits, and its answer: alone, in other chunks beside another, and from the host."""
    tokens, params = prompt("invariant", PAGE + 3), SamplingParams(max_tokens=2, seed=1, top_p=0.8, logprobs=2)
    options = {"attention_backend": "triton", "skip_tokenizer_init": True, "enable_deterministic_inference": True}
    with like_a_small_gpu(), start(folder, device=device, chunked_prefill_size=PAGE + 4, **options) as engine:
        replies = [engine.generate(tokens, params)]
        engine.flush_cache("all")
        replies.append(engine.generate_batch([prompt("beside", 7), tokens], params)[1])
        engine.flush_cache("device")
        replies.append(engine.generate(tokens, params))
    return [(list(tiers(each)), (each.token_ids, each.logprobs)) for each in replies]


@contextmanager
def like_a_small_gpu():
    """Multiplies all rows alike, and lets 19 tokens count as a large batch."""
    with (
        mock.patch("numpy.matmul", lambda a, b, dtype: np.einsum("ik,kj->ij", a.astype(dtype), b.astype(dtype))),
        mock.patch.object(routing, "MAX_SMALL_BATCH", 18),
        mock.patch.object(lora_kernels, "MAX_SMALL_BATCH", 18),
    ):
        yield
