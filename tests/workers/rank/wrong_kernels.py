"""Kernels that are wrong on purpose, as wrappers of right ones. The CPU's tests and the GPU's share them."""

from dataclasses import replace
from functools import partial

import torch

from spillover.kernels.reference import TorchKernels
from spillover.workers.rank import rank
from spillover.workers.rank.graphs.decode import DecodeGraphs


def break_kernel(monkeypatch, name, fault):
    """Each rank in this process gets `fault(kernel, *args)` in place of its backend's `kernel(*args)`."""
    select = rank.select_kernels

    def select_broken(*args, **options):
        kernels = select(*args, **options)
        for each in (name, "latent_attention") if name == "attention" and kernels.expands_latents else (name,):
            setattr(kernels, each, partial(fault, getattr(kernels, each)))
        return kernels

    monkeypatch.setattr(rank, "select_kernels", select_broken)


def freeze_replays(monkeypatch):
    """Each graph or recording gives what it computed from the inputs that it was captured with."""
    init = DecodeGraphs.__init__

    def init_frozen(graphs, model, metadata, capture, sizes, has_adapters=False):
        def capture_frozen(forward):
            output = capture(forward)().clone()
            return lambda: output

        init(graphs, model, metadata, capture_frozen, sizes, has_adapters)

    monkeypatch.setattr(DecodeGraphs, "__init__", init_frozen)


def too_large(kernel, *args):
    return kernel(*args) * 1.002


def prepared_too_large(prepare, *args):
    layer = prepare(*args)
    return lambda *args: layer(*args) * 1.002


def prepared_with(**changes):
    return lambda prepare, weight, bias, spec, *others: prepare(weight, bias, replace(spec, **changes), *others)


def next_rows(prepare, table):
    return prepare(table.roll(1, 0))


def with_spec(**changes):
    return lambda attention, q, kv, batch, spec: attention(q, kv, batch, replace(spec, **changes))


def one_head_of_one_decode(attention, q, kv, batch, spec):
    out = attention(q, kv, batch, spec)
    if batch.num_decodes:
        out[0, -1] = out[0, 0]
    return out


def cached_pages_ignored(attention, q, kv, batch, spec):
    """It calls the reference, since a GPU's kernels follow their plan rather than `seq_lens`."""
    new = batch.query_starts.diff()
    cut = replace(batch, seq_lens=torch.where(new > 1, new, batch.seq_lens))
    return TorchKernels(q.device, q.dtype).attention(q, kv, cut, spec)


def unwritten_slots_weighted_by_zero(attention, q, kv, batch, spec):
    return attention(q, kv, batch, spec) + 0 * kv[batch.slots[-1] // kv.shape[3]].float().sum()


def last_index_head_dropped(choose, q, weights, *others):
    return choose(q[:, :-1], weights[:, :-1], *others)


def positions_off_by_one(kernel, q, k, v, positions, *others):
    kernel(q, k, v, (positions - 1).clamp(min=0), *others)


def planes_swapped(kernel, q, k, v, *others):
    kernel(q, v.clone(), k.clone(), *others)


def written_with_scales(**changes):
    return lambda kernel, *args: kernel(*args[:-1], args[-1]._replace(**changes))


def read_with_scales(**changes):
    def fault(attention, q, kv, batch, spec):
        return attention(q, kv, batch, replace(spec, kv_scales=spec.kv_scales._replace(**changes)))

    return fault


def last_bit_flipped(copy, device_kv, host_kv, device_pages, host_pages):
    copy(device_kv, host_kv, device_pages, host_pages)
    device_kv[-1, int(device_pages[-1])].view(torch.uint8).view(-1)[-1] ^= 1


def nothing(*args):
    pass


# A family, its kernel, the fault, and what the refusal must say.
FAULTS = {
    "linear": ("llama", "linear", prepared_too_large, "linear layer"),
    "experts": ("mixtral", "experts", prepared_too_large, "mixture of experts"),
    "routing": ("deepseek_v3", "router", prepared_with(num_groups=1), "choice of experts"),
    "embedding": ("llama", "embedding", next_rows, "embedding"),
    "tied embedding": ("qwen3", "tied_embedding", next_rows, "embedding"),
    "cap of logits": ("gemma2", "soft_cap", too_large, "soft cap of the logits"),
    "product by head": ("deepseek_v3", "head_map", prepared_too_large, "product by head"),
    "norm of heads": ("qwen3", "rms_norm", too_large, "norm, in a prefill,"),
    "epsilon": ("llama", "add_rms_norm", lambda norm, *args: norm(*args[:3], 1e-5), "norm, in a prefill,"),
    "SiLU": ("llama", "silu_mul", too_large, "SiLU"),
    "GELU": ("gemma2", "gelu_mul", too_large, "GELU"),
    "gated norm": ("qwen3_5_text", "gated_rms_norm", lambda norm, *args: norm(*args[:4], True), "gated norm"),
    "sigmoid gate": ("qwen3_5_text", "sigmoid_gate", too_large, "sigmoid gate"),
    "squared ReLU": ("nemotron_h", "activation", prepared_too_large, "activation relu2"),
    "RoPE": ("llama", "rope_and_write_kv", positions_off_by_one, "RoPE"),
    "KV write": ("llama", "rope_and_write_kv", planes_swapped, "KV write"),
    "MLA": ("deepseek_v3", "attention", too_large, "attention, in a prefill,"),
    "index key": ("deepseek_v32", "index_key", too_large, "index key"),
    "indexer": ("glm_moe_dsa", "choose_tokens", last_index_head_dropped, "the indexer chose other tokens"),
    "sparse attention": ("glm_moe_dsa", "sparse_attention", too_large, "sparse attention"),
    "decode": ("llama", "attention", one_head_of_one_decode, "attention, in a decode,"),
    "after a hit": ("llama", "attention", cached_pages_ignored, "attention, in a prefill after cached pages,"),
    "window": ("gemma2", "attention", with_spec(window=0), "attention"),
    "soft cap": ("gemma2", "attention", with_spec(soft_cap=0.0), "attention"),
    "sinks": ("gpt_oss", "attention", with_spec(sinks=None), "attention"),
    "experts' biases": ("gpt_oss", "experts", lambda prepare, *args: prepare(*args[:3]), "mixture of experts"),
    "router's bias": ("gpt_oss", "router", lambda prepare, *args: prepare(*args[:3]), "choice of experts"),
    "recycled page": ("llama", "attention", unwritten_slots_weighted_by_zero, "attention, in .* is not finite"),
    "offload": ("llama", "offload_pages", nothing, "an offload"),
    "load": ("llama", "load_pages", last_bit_flipped, "a load"),
    "clone": ("llama", "clone_pages", nothing, "within the device pool"),
}
# Likewise, for a model with KV scales.
KV_SCALE_FAULTS = {
    "K written": ("rope_and_write_kv", written_with_scales(k=1.0), "KV write"),
    "V written": ("rope_and_write_kv", written_with_scales(v=1.0), "KV write"),
    "K read": ("attention", read_with_scales(k=1.0), "attention"),
    "V read": ("attention", read_with_scales(v=1.0), "attention"),
}
