"""Every kernel in plain torch: the definition that the tuned backends are tested against, and their base class.

Layouts, for one rank:

    device pool   [layer, page, K/V, head, token, dim]    contiguous
    host pool     [head, page, layer, K/V, token, dim]    contiguous from `layer` on; a trailer follows each page

Under MLA there is one head, and the K/V axis has one entry: the latent and then the RoPE part. The whole is the key,
and the latent is the value. The pools are in the activations' dtype or in float8_e4m3fn. An FP8 pool holds values
divided by their layer's `KVScales`, if it has any. Finite values round and saturate, and an infinity is written as NaN,
so that it never reads back as finite. A slot is `page * page_size + token`. Slots past a sequence's length may hold
anything, NaN included. The KV write and attention also take a view of some of a layer's heads: see `pool_strides`.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.kernels import moe, recurrent, sampling, sparse
from spillover.kernels.moe import SWIGLU, ExpertBiases, ExpertSpec
from spillover.kernels.quantized import QuantizedWeight, Weight
from spillover.kernels.recurrent import Decay, StateArray, StateBatch
from spillover.kernels.sampling import RowSampling
from spillover.kernels.sparse import BiasedNorm
from spillover.kernels.types import (
    LORA_ALIGNMENT,
    AttentionBatch,
    AttentionSpec,
    Cut,
    Experts,
    HeadMap,
    KVScales,
    Linear,
    Lookup,
    LoraWeights,
    Router,
    RouterSpec,
    RowGroups,
)

# By transformers' names.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_pytorch_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x.mul_((1.702 * x).sigmoid_()),
    "gelu": F.gelu,
    "silu": lambda x: F.silu(x, inplace=True),
    "relu2": lambda x: x.relu_().square_(),
}


class TorchKernels:
    """Activations are in `dtype`. A kernel may overwrite an argument only where its docstring says so.

    A [tokens, heads, dim] argument may have any token stride. Norm weights are float32.
    """

    can_be_graphed = False  # True if a decode step never reads a tensor's value on the host
    can_be_recorded = False  # True if the backend has `record`
    is_batch_invariant = False  # True if a token's results are the same bits in any batch and any chunk
    expands_latents = False  # True if `latent_attention` has a cheaper form than the absorbed one for long prompts
    multiplies_fp8 = False  # True if weights with `fp8_inputs` get FP8 matmuls, which `fp8_inputs.py` defines

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        """Prepares a layer from `weight` [out, in], which may be in the checkpoint's dtype and on the CPU.

        Every backend keeps a quantised weight packed. This one widens the whole matrix for each call.
        """
        bias = None if bias is None else bias.to(self.device, self.dtype)
        if isinstance(weight, QuantizedWeight):
            packed = weight.to(self.device)
            return lambda x: F.linear(x, packed.dequantize().to(self.dtype), bias)
        plain = weight.to(self.device, self.dtype).contiguous()
        return lambda x: F.linear(x, plain, bias)

    def head_map(self, matrices: Tensor) -> HeadMap:
        """Prepares MLA's product of each head by its own matrix, from `matrices` [heads, in, out]."""
        matrices = matrices.to(self.device, self.dtype).contiguous()
        return lambda x: torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)

    def embedding(self, table: Weight) -> Lookup:
        """Prepares `table` [vocabulary, hidden]. A narrower dtype is kept, and only the rows looked up are widened."""
        kept = self._no_wider(table)
        if isinstance(kept, QuantizedWeight):
            return lambda tokens: kept[tokens].dequantize().to(self.dtype)
        return lambda tokens: kept.index_select(0, tokens).to(self.dtype)

    def tied_embedding(self, table: Weight) -> tuple[Lookup, Linear]:
        """`embedding` and `linear` of one table, which a backend may then hold only once."""
        table = self._no_wider(table)
        return self.embedding(table), self.linear(table)

    def _no_wider(self, table: Weight) -> Weight:
        if isinstance(table, QuantizedWeight):
            return table.to(self.device)
        return table.to(self.device, min(self.dtype, table.dtype, key=lambda dtype: dtype.itemsize))

    def router(self, weight: Tensor, bias: Tensor | None, spec: RouterSpec, logit_bias: Tensor | None = None) -> Router:
        """Prepares `weight` [experts, hidden]. The logits are float32, since rounding can flip a near-tie."""
        weight = weight.to(self.device, torch.float32)
        logit_bias = None if logit_bias is None else logit_bias.to(self.device, torch.float32)
        return self._routing_by(lambda x: F.linear(x.float(), weight, logit_bias), bias, spec)

    def _routing_by(self, gate: Linear, bias: Tensor | None, spec: RouterSpec) -> Router:
        bias = None if bias is None else bias.to(self.device, torch.float32)

        def forward(x: Tensor, shift: Tensor | None = None) -> tuple[Tensor, Tensor]:
            logits = gate(x)
            return self.route(logits if shift is None else logits + shift, bias, spec)

        return forward

    def route(self, logits: Tensor, bias: Tensor | None, spec: RouterSpec) -> tuple[Tensor, Tensor]:
        """Each token's experts, best first, and their weights: int32 and float32 [tokens, num chosen].

        With no `bias` the scores are a softmax, and a group is as good as its best expert. With one they are sigmoids,
        the bias counts only for the choice, and a group is as good as its best two. The lower index wins a tie. A NaN
        wins over any number, so that it reaches the weights.
        """
        scores = logits.softmax(-1) if bias is None else logits.sigmoid()
        preference = scores if bias is None else scores + bias
        if spec.num_chosen_groups < spec.num_groups:
            groups = preference.unflatten(1, (spec.num_groups, -1))
            strength = groups.amax(-1) if bias is None else groups.topk(2).values.sum(-1)
            penalty = torch.full_like(strength, -torch.inf).scatter_(1, _best(strength, spec.num_chosen_groups), 0)
            preference = (groups + penalty.unsqueeze(2)).flatten(1)
        chosen = _best(preference, spec.num_chosen)
        weights = scores.gather(1, chosen)
        if spec.normalises:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen.int(), weights if spec.scale == 1 else weights * spec.scale

    def experts(
        self, gate_up: Weight, down: Weight, spec: ExpertSpec = SWIGLU, biases: ExpertBiases | None = None
    ) -> Experts:
        """Prepares what `moe.py` defines, from `gate_up` [experts, 2 * width, hidden], `down` [experts, hidden, width].

        With no gate, the first is [experts, width, hidden]. Either may be quantised, and each in its own way.
        """
        first, second = (
            [self.linear(stack[expert], None if bias is None else bias[expert]) for expert in range(len(down))]
            for stack, bias in zip((gate_up, down), biases or (None, None), strict=True)
        )
        return moe.experts(first, second, spec)

    def empty_weights(self, *shape: int) -> Tensor:
        """Uninitialised memory for weights that are written later."""
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def lora_size(self, rank: int, depth: int, width: int) -> int:
        """The length of what `pack_lora` returns."""
        return -(-rank * (depth + width) // LORA_ALIGNMENT) * LORA_ALIGNMENT

    def pack_lora(self, a: Tensor, b: Tensor) -> Tensor:
        """Flattens A [rank, depth] and B [width, rank], on their own device, to what `add_lora` reads."""
        packed = torch.cat([a.flatten(), b.T.flatten()]).to(self.dtype)
        return F.pad(packed, (0, -len(packed) % LORA_ALIGNMENT))

    def group_rows(self, groups: Tensor, num_groups: int) -> RowGroups:
        """`groups` is int32 [rows], and negative for a row that has no adapter."""
        found, counts = groups.unique(return_counts=True)
        tiles = torch.stack([found, counts.cumsum(0) - counts, counts.cumsum(0)], dim=1)
        return RowGroups(groups.argsort(stable=True).int(), tiles[found >= 0].int())

    def add_lora(self, out: Tensor, x: Tensor, rows: RowGroups, weights: LoraWeights) -> None:
        """Adds `x @ A^T @ B^T` to each part of `out` [rows, outputs], in place, with the pair of each row's group.

        `x` is [inputs, depth], and serves `rows / inputs` adjacent rows with each input. For an embedding it is int32
        [rows], and stands for one-hot rows. A row that has no pair is not touched.
        """
        depth, num_members = weights.depth, weights.index.shape[1]
        for group, start, end in rows.tiles.tolist():
            ours, (slot, member) = rows.order[start:end], divmod(group, num_members)
            inputs = x[ours // (len(out) // len(x))]
            for offset, rank, column, width in weights.index[slot, member].tolist():
                if rank:
                    pair = weights.values[slot, offset : offset + rank * (depth + width)]
                    a, b = pair[: rank * depth].view(rank, depth), pair[rank * depth :].view(rank, width)
                    low = inputs @ a.T if x.is_floating_point() else a.T[inputs]
                    out[ours, column : column + width] += low @ b

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalises the last dimension of [tokens, dim] or [tokens, heads, dim]. The result is contiguous."""
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype).contiguous()

    # These two are `rms_norm` of [tokens, dim] in two steps, for rows whose other values are on other ranks.

    def mean_squares(self, x: Tensor, out: Tensor, count: int) -> None:
        """Writes each token's sum of squares, divided by `count`, to float32 `out` [tokens]."""
        out.copy_(x.float().square().sum(-1) / count)

    def rms_norm_by(self, x: Tensor, mean_squares: Tensor, weight: Tensor, eps: float) -> Tensor:
        return (x.float() * torch.rsqrt(mean_squares.unsqueeze(1) + eps) * weight).to(x.dtype).contiguous()

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` [tokens, hidden] in place, and returns the normalised sum."""
        return self.rms_norm(residual.add_(x), weight, eps)

    def add_layer_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """As `add_rms_norm`, but subtracts each token's mean first. There is no bias."""
        return F.layer_norm(residual.add_(x).float(), weight.shape, weight, eps=eps).to(x.dtype)

    def gated_rms_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, gates_first: bool) -> Tensor:
        """Normalises each group of `x` [tokens, groups, dim], and multiplies by the SiLU of `gate`, before or after.

        `x` is contiguous, and `weight` is [groups, dim].
        """
        wide, gates = x.float(), F.silu(gate.float())
        measured = wide * gates if gates_first else wide
        return (wide * gates * torch.rsqrt(measured.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """Contiguous `x` [tokens, width] times the sigmoid of `gate` [tokens, width or 1], of any token stride."""
        return (x * gate.float().sigmoid()).to(x.dtype)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """[tokens, 2 * width] -> [tokens, width]"""
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        """As `silu_mul`, with GELU's tanh form."""
        gate, up = gate_up.chunk(2, dim=-1)
        return F.gelu(gate, approximate="tanh") * up

    def activation(self, name: str) -> Callable[[Tensor], Tensor]:
        """One of `ACTIVATIONS`, on [tokens, width] and with no gate. It may overwrite its argument."""
        return ACTIVATIONS[name]

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """Float32 [tokens, vocabulary], between -cap and cap."""
        return torch.tanh(logits.float() / cap) * cap

    def sample(self, logits: Tensor, rows: Sequence[RowSampling]) -> Tensor:
        """int32 [rows] from `logits` [rows, vocabulary], in `dtype` or float32. `sampling.py` defines the draw."""
        return sampling.sample(logits, rows)

    def logprobs(self, logits: Tensor, tokens: Tensor, num_top: int) -> Tensor:
        """int32 [rows, 1 + 2 * num_top]: the float32 bits for `tokens` [rows], then each top token's id and bits."""
        return sampling.logprobs(logits, tokens, num_top)

    def rope(self, x: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        """Rotates the last `rope dim` values of each head of `x` [tokens, heads, dim], in place.

        `positions` is int32 [tokens]. `cos_sin` is float32 [positions, rope dim]: cosines, then sines.
        """
        cos, sin = cos_sin[positions].unsqueeze(1).chunk(2, dim=-1)
        half = cos.shape[2]
        # torch 2.11 cannot compile a write to a slice whose size is dynamic, so all of `x` is written.
        kept, first, second = x.split([x.shape[2] - 2 * half, half, half], dim=-1)
        x.copy_(torch.cat([kept, first * cos - second * sin, second * cos + first * sin], dim=-1))

    def mrope(self, positions: Tensor, axes: Tensor, cos_sin: Tensor) -> Tensor:
        """M-RoPE's table for one step, [tokens, rope dim], in which a token's row is its index. All layers share it.

        `positions` is int32 [3, tokens]: time, row and column. `axes` is int32 [rope dim / 2], and says which of the
        three each frequency follows. A text token has one position on all three, so a step of text needs no such table.
        """
        return cos_sin.gather(0, positions[axes.repeat(2)].T.long())

    def write_kv(self, k: Tensor, v: Tensor | None, kv: Tensor, slots: Tensor) -> None:
        """Writes `k` and `v` [tokens, kv heads, dim] into `kv`, one layer of the device pool. MLA has no `v`."""
        page_size, limit = kv.shape[3], torch.finfo(kv.dtype).max
        pages, offsets = slots // page_size, slots % page_size
        for plane, values in enumerate([k] if v is None else [k, v]):
            if values.dtype != kv.dtype:
                values = values.clamp(-limit, limit).where(values.isfinite(), torch.nan).to(kv.dtype)
            _bits(kv)[pages, plane, :, offsets] = _bits(values)

    def rope_and_write_kv(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        positions: Tensor,
        cos_sin: Tensor,
        kv: Tensor,
        slots: Tensor,
        scales: KVScales | None = None,
    ) -> None:
        """Rotates `q` in place, and writes `v` and the rotated `k`. A backend may also rotate `k` in place."""
        self.rope(q, positions, cos_sin)
        self.rope(k, positions, cos_sin)
        if scales is not None:
            k, v = k.float() / scales.k, None if v is None else v.float() / scales.v
        self.write_kv(k, v, kv, slots)

    def record(self, forward: Callable[[Cut], Tensor]) -> Callable[[], Tensor]:
        """The CPU's graph capture: returns a function that replays `forward`, always into the same output tensor."""
        raise NotImplementedError

    def plan_attention(self, batch: AttentionBatch) -> None:
        """Called once a step, before any `attention` on its batch and outside any CUDA graph, captured or replayed."""

    def attention(self, q: Tensor, kv: Tensor, batch: AttentionBatch, spec: AttentionSpec) -> Tensor:
        """Causal attention of `q` [tokens, heads, dim] over one layer of the device pool.

        Returns a contiguous [tokens, heads, dim or value dim]. Consecutive query heads share a KV head.
        """
        _, _, num_kv_heads, page_size, dim = kv.shape
        value_dim = spec.value_dim or dim
        out = q.new_empty(*q.shape[:2], value_dim)
        starts, (k_scale, v_scale) = batch.query_starts.tolist(), spec.kv_scales or (1.0, 1.0)
        for i, (row, seq_len) in enumerate(zip(batch.rows.tolist(), batch.seq_lens.tolist(), strict=True)):
            span = slice(starts[i], starts[i + 1])
            first = max(0, seq_len - (span.stop - span.start) + 1 - (spec.window or seq_len)) // page_size
            pages = _bits(kv)[batch.page_table[row, first : -(-seq_len // page_size)]].view(kv.dtype).float()
            num_keys = seq_len - first * page_size  # The pages wholly behind the window may hold anything.
            planes = pages.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :num_keys]  # [K/V, kv heads, keys, dim]
            query = q[span].float().unflatten(1, (num_kv_heads, -1))  # [tokens, kv heads, group, dim]
            scores = torch.einsum("thgd,hsd->hgts", query, planes[0]) * (spec.scale * k_scale)
            if spec.soft_cap:
                scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
            positions = torch.arange(num_keys, device=q.device)
            distance = positions[num_keys - len(query) :, None] - positions
            scores.masked_fill_((distance < 0) | (distance >= (spec.window or seq_len)), -torch.inf)
            weights = scores.softmax(-1)
            if spec.sinks is not None:  # The keys keep their share of the larger total.
                weights *= (scores.logsumexp(-1, keepdim=True) - spec.sinks.view(num_kv_heads, -1, 1, 1)).sigmoid()
            values = torch.einsum("hgts,hsd->thgd", weights, planes[-1, ..., :value_dim])
            out[span] = values.flatten(1, 2) * v_scale
        return out

    def latent_attention(
        self, q: Tensor, kv: Tensor, batch: AttentionBatch, spec: AttentionSpec, keys: Tensor, values: Tensor
    ) -> Tensor:
        """MLA's attention with its maps: `q` is [tokens, heads, nope + rope dim], and the result [tokens, heads, dim].

        `keys` [heads, nope dim, rank] and `values` [heads, rank, dim] are contiguous, and in `dtype`.
        """
        return attend_absorbed(q, keys, values, lambda absorbed: self.attention(absorbed, kv, batch, spec))

    # `sparse.py` defines these three, and the row of a pool that has an indexer's keys. `q` is [tokens, heads, dim].

    def index_key(self, q: Tensor, k: Tensor, norm: BiasedNorm, positions: Tensor, cos_sin: Tensor) -> Tensor:
        """Rotates `q` in place, and returns `k` [tokens, dim] after a LayerNorm and RoPE."""
        key = F.layer_norm(k.float(), k.shape[1:], *norm).unsqueeze(1)
        self.rope(q, positions, cos_sin)
        self.rope(key, positions, cos_sin)
        return key.squeeze(1).to(k.dtype)

    def choose_tokens(self, q: Tensor, weights: Tensor, kv: Tensor, batch: AttentionBatch, top_k: int) -> Tensor:
        return sparse.choose_tokens(q, weights, kv, batch, top_k)

    def sparse_attention(self, q: Tensor, kv: Tensor, choice: Tensor, spec: AttentionSpec) -> Tensor:
        return sparse.sparse_attention(q, kv, choice, spec)

    # `recurrent.py` defines these three. Their arguments may have any token stride, and their results are contiguous.

    def short_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: StateArray, batch: StateBatch
    ) -> Tensor:
        return recurrent.short_conv(x, weight, bias, state, batch)

    def gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        beta: Tensor,
        decay: Decay,
        state: StateArray,
        batch: StateBatch,
    ) -> Tensor:
        return recurrent.gated_delta_rule(q, k, v, dt, beta, decay, state, batch)

    def mamba2(
        self,
        x: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
        decay: Decay,
        skip: Tensor,
        state: StateArray,
        batch: StateBatch,
    ) -> Tensor:
        return recurrent.mamba2(x, dt, b, c, decay, skip, state, batch)

    # The page copies run beside the forward pass, on other threads and streams. Page ids are int32 [pages] on the
    # device. Both pools may be sliced to the same range of layers.

    def offload_pages(self, device_kv: Tensor, host_kv: Tensor, device_pages: Tensor, host_pages: Tensor) -> None:
        _bits(host_kv)[:, host_pages.cpu()] = _bits(device_kv)[:, device_pages].permute(3, 1, 0, 2, 4, 5).cpu()

    def load_pages(self, device_kv: Tensor, host_kv: Tensor, device_pages: Tensor, host_pages: Tensor) -> None:
        pages = _bits(host_kv)[:, host_pages.cpu()].permute(2, 1, 3, 0, 4, 5)
        _bits(device_kv)[:, device_pages] = pages.to(device_kv.device)

    def clone_pages(self, device_kv: Tensor, source_pages: Tensor, target_pages: Tensor) -> None:
        _bits(device_kv)[:, target_pages] = _bits(device_kv)[:, source_pages]


def attend_absorbed(q: Tensor, keys: Tensor, values: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
    """Maps the queries into the latents' space before `attend`, and its result out of that space."""
    nope, rope = q.tensor_split([keys.shape[1]], dim=2)
    latents = attend(torch.cat([torch.bmm(nope.transpose(0, 1), keys).transpose(0, 1), rope], dim=2))
    return torch.bmm(latents.transpose(0, 1), values).transpose(0, 1)


def _best(values: Tensor, count: int) -> Tensor:
    """The indexes of each row's largest values. Unlike `topk`, a stable sort settles ties."""
    return values.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _bits(x: Tensor) -> Tensor:
    """Views float8 as uint8, since not all of torch's indexing supports float8."""
    return x.view(torch.uint8) if x.element_size() == 1 else x
