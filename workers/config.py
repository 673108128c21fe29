"""A replica's validated settings, which are sent to each of its ranks. A None is chosen to suit the machine."""

from typing import Any, Literal

from msgspec import Struct

from spillover.hicache.config import CacheConfig

# The first three quantise while loading. The others, and fp8, may name the scheme that a checkpoint has anyway.
Quantization = Literal["fp8", "int8", "int4", "awq", "gptq", "auto-round", "compressed-tensors", "fbgemm_fp8", "mxfp4"]
# The defaults of --chunked-prefill-size and --max-running-requests, by device.
DEFAULT_LIMITS = {"cpu": (512, 64), "cuda": (8192, 256)}


class ReplicaConfig(Struct, frozen=True, kw_only=True):
    model: str  # a hub name or a folder
    revision: str = "main"
    tokenizer_path: str | None = None  # a hub name or a folder, if the tokenizer is not the model's
    load_format: Literal["auto", "dummy"] = "auto"
    random_seed: int = 0  # of dummy weights
    context_length: int | None = None
    model_overrides: dict[str, Any] = {}  # keys that replace those of the model's config.json

    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    quantization: Quantization | None = None
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = "auto"
    attention_backend: Literal["auto", "triton", "flashinfer", "cpu", "torch"] = "auto"
    cuda_graphs: bool = True
    torch_compile: bool = False
    deterministic: bool = False  # A GPU runs batch-invariant kernels, as the cpu backend always does.
    tp_size: int = 1
    replicas_on_machine: int = 1  # the replicas that share this machine's memory and cores

    speculative_algorithm: Literal["auto", "none", "ngram", "standalone"] = "auto"  # auto is ngram, where it can work
    speculative_draft_model_path: str | None = None  # a hub name or a folder, for "standalone"
    speculative_num_draft_tokens: int = 15  # the most for a request in a step

    max_loras_per_batch: int = 8  # the adapters that the device holds at once
    max_lora_rank: int | None = None

    max_total_tokens: int | None = None
    mem_fraction_static: float = 0.88
    chunked_prefill_size: int | None = None
    max_running_requests: int | None = None
    plans_in_flight: int = 2

    silence_s: float | None = None  # the replica stops if a rank sends nothing for this long
    watchdog_s: float | None = None  # the replica stops if a step takes this long

    cache: CacheConfig = CacheConfig()
