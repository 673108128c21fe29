"""The cost model of a timed replay, and its estimate from a model's config and the hardware's speeds."""

from dataclasses import dataclass

_REQUEST_S = 0.005
_TYPICAL_BATCH = 32  # A larger batch reads more experts. That growth is taken as linear, fitted at this batch size.

# What a replica achieves over all its GPUs. These and the transfer speeds in `Costs` are round figures for a large GPU.
DEFAULT_TFLOPS = 400
DEFAULT_MEMORY_BYTES_PER_S = 2.5e12
# The server's defaults for --chunked-prefill-size and --max-running-requests, by device.
DEFAULT_LIMITS = {"cpu": (512, 64), "cuda": (8192, 256)}


@dataclass(frozen=True, kw_only=True)
class Costs:
    """A step's time is the sum of the five terms from `step_s` to `pair_s`. `--json` prints these field names."""

    request_s: float  # outside the replica, before the first token
    step_s: float
    decode_s: float  # for each request that it decodes
    context_s: float  # for each token that a decode attends to
    prefill_s: float  # for each prompt token
    pair_s: float  # for each token that a prompt token attends to
    kv_bytes: int  # of a token
    host_bytes_per_s: float = 25e9  # of a replica, each way
    store_bytes_per_s: float = 5e9  # likewise
    store_call_s: float = 0.001
    step_tokens: int = DEFAULT_LIMITS["cuda"][0]
    running_requests: int = DEFAULT_LIMITS["cuda"][1]

    def chunk_s(self, start: float, num_tokens: float) -> float:
        """The time that a prefill chunk adds to a step, if it begins at position `start`."""
        return num_tokens * (self.prefill_s + self.pair_s * (start + num_tokens / 2))


@dataclass(frozen=True, kw_only=True)
class ModelWork:
    """The least FLOPs and bytes that a model's steps need. The defaults are Llama 3.1 8B's in 16 bits."""

    token_flops: float = 13.96e9
    pair_flops: float = 524_288
    step_bytes: float = 15.01e9  # read by every step
    decode_bytes: float = 0.0  # of MoE experts, read for each further request in a step
    context_bytes: float = 131_072  # of KV that a decode reads for a token; sliding windows lower it
    kv_bytes: int = 131_072

    def costs(self, flops: float, memory_bytes_per_s: float) -> Costs:
        token_s = self.token_flops / flops
        return Costs(
            request_s=_REQUEST_S,
            step_s=self.step_bytes / memory_bytes_per_s,
            decode_s=token_s + self.decode_bytes / memory_bytes_per_s,
            context_s=self.context_bytes / memory_bytes_per_s,
            prefill_s=token_s,
            pair_s=self.pair_flops / flops,
            kv_bytes=self.kv_bytes,
        )


def read_model_work(model: str, length: int, is_fp8_kv: bool = False) -> ModelWork:
    """Needs only the model's config. Attention is priced as in a prompt of `length` tokens. It imports torch."""
    from spillover.plan.least_work import decode_bytes, prefill_flops
    from spillover.workers.loading.checkpoint import locate
    from spillover.workers.models.load import read_spec

    spec = read_spec(locate(model, weights=False))
    net, itemsize, length = spec.architecture, spec.dtype.itemsize, max(2, length)
    kv_itemsize = 1 if is_fp8_kv else itemsize
    none, one, whole = (prefill_flops(net, 1, num_tokens) for num_tokens in (0, 1, length))
    alone, batched = (decode_bytes(net, batch, 0, itemsize, kv_itemsize) for batch in (1, _TYPICAL_BATCH))
    return ModelWork(
        token_flops=one - none,
        pair_flops=(whole - none - length * (one - none)) / (length * (length - 1) / 2),
        step_bytes=alone,
        decode_bytes=(batched - alone) / (_TYPICAL_BATCH - 1),
        context_bytes=decode_bytes(net, 1, length, 0, kv_itemsize) / length,
        kv_bytes=int(decode_bytes(net, 1, 1, 0, kv_itemsize)),
    )
