"""Times the CPU's kernels for recurrent layers beside transformers' torch code for the same layers, by turns.

    python -m benchmarks.recurrent

The shapes are one layer of Qwen3-Next, and for Mamba 2 one of Nemotron Nano 2. Each call starts with cold caches, and
transformers is given its inputs already in the form that it wants.
"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

from spillover.bench.kernels.case import Inputs
from spillover.bench.kernels.recurrent import TAPS, paged_state
from spillover.bench.kernels.shapes import SHAPES
from spillover.bench.limits import device_seconds
from spillover.kernels.cpu.backend import CpuKernels
from spillover.kernels.recurrent import Decay, StateArray, StateBatch

ROUNDS = 5
STEPS = (1, 1), (8, 1), (1, 256)  # sequences, and the tokens of each
MAMBA_CHUNK = 32  # The published configs have 128, but transformers' memory grows with it.
INPUTS = Inputs(SHAPES["llama-3-8b"], torch.device("cpu"), torch.float32, torch.float32)

Case = tuple[str, Callable[[], Tensor], Callable[[], Tensor]]  # a name, transformers' call and the kernel's


def gathered(state: StateArray, batch: StateBatch) -> Tensor:
    return torch.stack([state.pool[state.indexes(pages)] for pages in batch.sources])


def short_conv(cpu: CpuKernels, seqs: int, tokens: int) -> Case:
    groups, heads, key_dim, value_dim = INPUTS.shape.delta_rule
    channels = 2 * groups * key_dim + heads * value_dim
    x, weight = torch.randn(seqs, tokens, channels), torch.randn(channels, TAPS)
    state, batch = paged_state(INPUTS, channels, TAPS - 1, seqs, tokens)
    theirs = partial(qwen.causal_conv1d_update, x.mT, gathered(state, batch), weight, None, "silu")
    return (
        "short convolution",
        lambda: theirs().mT,
        partial(cpu.short_conv, x.flatten(0, 1), weight, None, state, batch),
    )


def gated_delta_rule(cpu: CpuKernels, seqs: int, tokens: int) -> Case:
    groups, heads, key_dim, value_dim = INPUTS.shape.delta_rule
    (q, k), v = torch.randn(2, seqs, tokens, groups, key_dim), torch.randn(seqs, tokens, heads, value_dim)
    (dt, beta), decay = torch.randn(2, seqs, tokens, heads), Decay(torch.logspace(-2, 0, heads), torch.zeros(heads))
    state, batch = paged_state(INPUTS, heads * value_dim, key_dim, seqs, tokens)
    theirs = partial(
        qwen.torch_recurrent_gated_delta_rule if tokens == 1 else qwen.torch_chunk_gated_delta_rule,
        *(each.repeat_interleave(heads // groups, 2) for each in (q, k)),
        *(v, -decay.rate * F.softplus(dt), beta.sigmoid()),
        initial_state=gathered(state, batch).unflatten(1, (heads, -1)).mT.contiguous(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    ours = partial(cpu.gated_delta_rule, *(each.flatten(0, 1) for each in (q, k, v, dt, beta)), decay, state, batch)
    return "gated delta rule", lambda: theirs()[0], ours


def mamba2(cpu: CpuKernels, seqs: int, tokens: int) -> Case:
    groups, heads, size, dim = INPUTS.shape.mamba
    (b, c), x = torch.randn(2, seqs, tokens, groups, size), torch.randn(seqs, tokens, heads, dim)
    dt, skip = torch.randn(seqs, tokens, heads), torch.randn(heads)
    decay = Decay(torch.logspace(-2, 0, heads), torch.zeros(heads))
    state, batch = paged_state(INPUTS, heads * dim, size, seqs, tokens)
    memory = gathered(state, batch).unflatten(1, (heads, dim))

    def theirs() -> Tensor:
        if tokens == 1:
            gates = dt[:, 0, :, None], -decay.rate[:, None, None]
            update = nemotron.mamba2_selective_state_update
            return update(memory, x[:, 0], *gates, b[:, 0], c[:, 0], skip[:, None], dt_softplus=True)
        options = {"initial_states": memory, "dt_softplus": True, "return_final_states": True}
        return nemotron.mamba2_chunk_scan(x, dt, -decay.rate, b, c, MAMBA_CHUNK, skip, **options)[0]

    ours = partial(cpu.mamba2, *(each.flatten(0, 1) for each in (x, dt, b, c)), decay, skip, state, batch)
    return "Mamba 2", theirs, ours


def cases(cpu: CpuKernels) -> Iterator[tuple[str, Case]]:
    for make in short_conv, gated_delta_rule, mamba2:
        for seqs, tokens in STEPS:
            yield f"{seqs} x {tokens}", make(cpu, seqs, tokens)


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    print(f"{torch.get_num_threads()} threads; median of {ROUNDS} rounds")
    print(f"{'':18} {'step':>8} {'transformers':>13} {'cpu':>10} {'faster':>7} {'difference':>11}")
    for step, (name, *calls) in cases(CpuKernels(INPUTS.device, INPUTS.dtype)):
        expected, found = (call().flatten() for call in calls)
        difference = (found - expected).abs().max() / expected.abs().max()
        rounds = [[device_seconds(call, INPUTS.device, is_cold=True) for call in calls] for _ in range(ROUNDS)]
        theirs, ours = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"{name:18} {step:>8} {theirs:10.3f} ms {ours:7.3f} ms {theirs / ours:6.1f}x {difference:11.1e}")


if __name__ == "__main__":
    main()
