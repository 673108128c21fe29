"""Resolves a replica's config into concrete values: the model's files and shape, the device, dtype and limits.

Every rank resolves the same config to the same values, before anything large is loaded.
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from msgspec import structs

from spillover.errors import ConfigError
from spillover.hicache.groups import CacheLayout
from spillover.hicache.memory.kv_memory import KVShape
from spillover.hicache.memory.layout import HeadShare
from spillover.hicache.memory.machine import host_memory
from spillover.hicache.names import chain_root
from spillover.kernels.cuda.card import read_card
from spillover.workers.config import DEFAULT_LIMITS, ReplicaConfig
from spillover.workers.distributed.parallel import split_heads
from spillover.workers.gpus import has_gpu
from spillover.workers.grammar.tokenizer import check_draft_vocabulary, check_vocabulary
from spillover.workers.loading.checkpoint import locate_model, locate_tokenizer, read_json, weight_files
from spillover.workers.loading.weight_files import WeightFiles, changed_while_loading
from spillover.workers.models.load import recall_spec
from spillover.workers.models.placement import CacheMap, map_cache
from spillover.workers.models.sizes import WeightSizer
from spillover.workers.models.spec import ModelSpec
from spillover.workers.quantization.kv_scales import check_kv_scheme
from spillover.workers.quantization.on_load import choose_scheme
from spillover.workers.quantization.published.scheme import read_scheme
from spillover.workers.quantization.scheme import Scheme
from spillover.workers.scheduler.step import SchedulerLimits
from spillover.workers.sizing import PoolSizes, size_pools

_SHARE_GPU = "_SPILLOVER_RANKS_SHARE_GPU"  # lets the tests run TP on one card, over "nccl" or "shared memory"


@dataclass(frozen=True)
class Setup:
    config: ReplicaConfig
    folder: Path
    spec: ModelSpec
    device: torch.device
    dtype: torch.dtype
    context_length: int
    limits: SchedulerLimits
    scheme: Scheme | None = None  # the checkpoint's quantisation, or the one that is applied on load
    draft: "Setup | None" = None  # the draft model's
    is_draft: bool = False

    @classmethod
    def resolve(cls, config: ReplicaConfig, gpu: int) -> "Setup":
        device = _device(config, gpu)
        if config.torch_compile and device.type == "cpu" and config.attention_backend in ("auto", "cpu"):
            raise ConfigError(
                "on a CPU, --enable-torch-compile needs --attention-backend torch: it cannot see into Numba's kernels"
            )
        if config.quantization or config.kv_cache_dtype != "auto":  # What does not suit is refused before the download.
            _scheme(config, locate_model(config, weights=False))
        folder = locate_model(config, weights=config.load_format != "dummy")
        spec = recall_spec(folder, config.model_overrides)
        spec.architecture.check_tp_size(config.tp_size)
        context_length = config.context_length or spec.context_length
        if context_length > spec.context_length:
            raise ConfigError(
                f"--context-length {context_length} is more than the model's {spec.context_length}; "
                "if its makers give a RoPE scaling for longer contexts, pass that in --json-model-override-args"
            )
        default_dtype = spec.dtype if device.type == "cuda" else torch.float32
        dtype = default_dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        step_tokens, running_requests = DEFAULT_LIMITS[device.type]
        limits = SchedulerLimits(
            step_tokens=config.chunked_prefill_size or step_tokens,
            running_requests=config.max_running_requests or running_requests,
            plans_in_flight=config.plans_in_flight,
            adapter_slots=config.max_loras_per_batch,
            draft_tokens=0 if config.speculative_algorithm == "none" else config.speculative_num_draft_tokens,
        )
        setup = cls(config, folder, spec, device, dtype, context_length, limits, _scheme(config, folder))
        if setup.layout.has_state:
            return setup._without_speculation()
        return setup._with_draft_model(gpu) if config.speculative_algorithm == "standalone" else setup

    def _without_speculation(self) -> "Setup":
        if (algorithm := self.config.speculative_algorithm) not in ("auto", "none"):
            raise ConfigError(
                f"speculative decoding (--speculative-algorithm {algorithm}) does not work with a model that has "
                f"recurrent layers, as {self.spec.architecture.family} does: a rejected draft would have advanced "
                "their state; leave out the --speculative options"
            )
        return replace(self, limits=replace(self.limits, draft_tokens=0))

    def _with_draft_model(self, gpu: int) -> "Setup":
        """The draft model is sharded like the model, and has its dtype and limits, but not its overrides or scheme."""
        config = structs.replace(
            self.config,
            model=self.config.speculative_draft_model_path,
            revision="main",
            tokenizer_path=None,
            context_length=None,
            model_overrides={},
            dtype=self.dtype_name,
            quantization=None,
            torch_compile=False,
            speculative_algorithm="none",
        )
        try:
            draft = replace(Setup.resolve(config, gpu), is_draft=True)
            if draft.layout.bounded:
                raise ConfigError(
                    f"a {draft.spec.architecture.family} model cannot draft, because its layers do not all keep pages "
                    "of KV of one shape"
                )
            check_draft_vocabulary(draft.folder, self.tokenizer_folder)
        except ConfigError as error:
            raise ConfigError(f"--speculative-draft-model-path: {error}") from None
        draft = replace(draft, context_length=min(draft.context_length, self.context_length))
        return replace(self, limits=replace(self.limits, draft_model_context=draft.context_length), draft=draft)

    @cached_property
    def tokenizer_folder(self) -> Path:
        folder = locate_tokenizer(self.config, self.folder)
        if self.config.tokenizer_path is not None:
            check_vocabulary(folder, self.spec.architecture.vocab_size)
        return folder

    @property
    def models(self) -> list["Setup"]:
        """The model's setup, and then its draft model's if it has one."""
        return [self] if self.draft is None else [self, self.draft]

    @cached_property
    def cache_map(self) -> CacheMap:
        architecture = self.spec.architecture
        if self.is_draft:  # Its KV follows the page ids of the model's full group, so it frees no windows.
            architecture = replace(architecture, frees_windows=False)
        dtype = torch.float8_e4m3fn if self.config.kv_cache_dtype == "fp8_e4m3" else self.dtype
        return map_cache(architecture, self.spec.context_length, self.config.cache.page_size, dtype)

    @property
    def layout(self) -> CacheLayout:
        return self.cache_map.layout

    @property
    def kv_shape(self) -> KVShape:
        return self.cache_map.kv_shape

    @property
    def uses_nccl(self) -> bool:
        return self.device.type == "cuda" and os.environ.get(_SHARE_GPU, "nccl") == "nccl"

    @property
    def multiplies_fp8(self) -> bool:
        """Whether some layers round their inputs to FP8. That depends on the card, and changes the KV materially."""
        if self.scheme is None or not self.scheme.has_fp8_inputs or self.config.attention_backend == "torch":
            return False
        return read_card(self.device).multiplies_fp8(self.dtype)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def description(self) -> str:
        """The values that every rank must have resolved alike, as text to compare."""
        model = self.spec.architecture, self.spec.image_format, self.scheme and self.scheme.identity()
        return repr((*model, self.context_length, self.device.type, self.dtype, self.multiplies_fp8))

    @property
    def host_page_bytes(self) -> int:
        return self.kv_shape.size_bytes * self.spec.architecture.num_kv_heads

    @property
    def device_page_bytes(self) -> int:
        """A page's size summed over all ranks, so a KV head that several ranks hold counts once for each."""
        return self.kv_shape.size_bytes * sum(len(self.kv_heads(rank)) for rank in range(self.config.tp_size))

    @cached_property
    def weight_bytes(self) -> int:
        stays_narrow = self.spec.dtype.itemsize == 2 and self.config.attention_backend in ("auto", "cpu")
        return sum(WeightSizer(self.scheme, 2 if stays_narrow else self.dtype.itemsize).sizes(self.spec.architecture))

    @property
    def num_threads(self) -> int:
        """This rank's share of the physical cores."""
        if os.environ.get("OMP_NUM_THREADS", "").isdigit():
            return max(1, int(os.environ["OMP_NUM_THREADS"]))
        return max(1, _num_cores() // (self.config.replicas_on_machine * self.config.tp_size))

    def kv_heads(self, rank: int) -> list[HeadShare]:
        architecture = self.spec.architecture
        return split_heads(architecture.num_heads, architecture.num_kv_heads, self.config.tp_size, rank)[1]

    def pool_shape(self, rank: int, num_pages: int) -> tuple[int, ...]:
        """A rank's device pool: [slot, page, K/V, head, token, dim]."""
        layers, planes, tokens, dim = self.kv_shape.dims
        return layers, num_pages, planes, len(self.kv_heads(rank)), tokens, dim

    def pool_sizes(self, gpu_pages: int | None) -> PoolSizes:
        return size_pools(
            self.config,
            device_page_bytes=sum(each.device_page_bytes for each in self.models),
            host_page_bytes=self.host_page_bytes,
            weight_bytes=sum(each.weight_bytes for each in self.models),
            context_length=self.context_length,
            gpu_pages=gpu_pages,
            memory=host_memory(),
            layout=self.layout,
        )

    def open_weights(self) -> WeightFiles:
        files = WeightFiles([] if self.config.load_format == "dummy" else weight_files(self.folder))
        with ExitStack() as on_error:
            on_error.callback(files.close)
            # If the config has changed, it may not describe these weights.
            spec = recall_spec(self.folder, self.config.model_overrides)
            if (spec, _scheme(self.config, self.folder)) != (self.spec, self.scheme):
                raise changed_while_loading(self.folder / "config.json")
            on_error.pop_all()
        return files

    def root(self, weight_digests: list[str], kv_scales: Sequence[tuple[float, float]] = ()) -> bytes:
        """The root of all page names. It hashes what the KV depends on, which excludes the model's path and TP size."""
        if self.config.load_format == "dummy":  # A seed gives other weights on another device or torch version.
            hardware = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"
            weights = [f"seed {self.config.random_seed} on {hardware}, torch {torch.__version__}"]
        else:
            weights = weight_digests
        model: dict[str, object] = {
            "weights": weights,
            "architecture": self.spec.architecture.identity(),
            "dtype": self.dtype_name,
            "kv_dtype": str(self.kv_shape.dtype).removeprefix("torch."),
        }
        if self.scheme is not None:
            model["quantization"] = self.scheme.identity()
        if self.multiplies_fp8:
            model["fp8_matmuls"] = True
        if kv_scales:
            model["kv_scales"] = [[scale.hex() for scale in layer] for layer in kv_scales]
        # Other kernels' pages differ in their last bits, so a hit on one would change a deterministic answer.
        if self.config.deterministic and self.device.type == "cuda":
            model["deterministic"] = True
        return chain_root(model, self.config.cache.page_size, self.layout)


def _scheme(config: ReplicaConfig, folder: Path) -> Scheme | None:
    scheme = choose_scheme(read_scheme(read_json(folder / "config.json"), folder), config.quantization)
    if config.kv_cache_dtype == "fp8_e4m3":
        check_kv_scheme(scheme)
    return scheme


def _device(config: ReplicaConfig, gpu: int) -> torch.device:
    if config.device == "cpu" or (not has_gpu() and config.device == "auto"):
        return torch.device("cpu")
    needed = max(gpu + 1, config.tp_size * config.replicas_on_machine)
    if _SHARE_GPU in os.environ:
        gpu, needed = 0, 1
    if needed > (found := torch.cuda.device_count()):
        gpus = f"{needed} GPU{'s' * (needed > 1)}"
        cause = "" if found or torch.version.cuda else f"; torch {torch.__version__} was built without CUDA"
        raise ConfigError(f"--tp-size and --dp-size ask for {gpus}, but torch sees {found}{cause}")
    return torch.device("cuda", gpu)


def _num_cores() -> int:
    """Counts the physical cores that this process may use. Hyperthreads share a core's arithmetic units."""
    cpus = os.sched_getaffinity(0)
    siblings = [Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in cpus]
    return len({path.read_text() if path.exists() else path for path in siblings})
