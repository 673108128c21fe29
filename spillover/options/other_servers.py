"""The one table of SGLang's, vLLM's and LMCache's options: what each means here, or what to do in its place.

translation.py applies it to flags, config files and `Engine`, and `make docs` writes it into docs/guides/switch.md.
An option is a synonym only if it means the same. It is accepted only if a user can rely on what it asks for.
"""

from spillover.errors import ConfigError
from spillover.options.entry_kinds import (
    OPPOSITE,
    SAME,
    Accepted,
    Alias,
    Converted,
    NameEntry,
    Refused,
    RefusedValue,
    SameValue,
    Synonym,
    ValueEntry,
)
from spillover.options.value_types import json_object
from spillover.storage_backends.registry import ENTRY_POINT_GROUP

_DRAFTS = "a draft is one chain, is sized by what it is measured to save, and never changes an answer"
_DRAFT_METHODS = {"ngram": "ngram", "draft_model": "standalone"}
_EXTRA = "--hicache-storage-backend-extra-config"
_MOUNTED = 'file, with {"path": FOLDER} on the mounted file system as its extra config'
_NO_DRAFT_HEADS = "ngram, or to standalone with a small whole model as the draft model"
_ONE_MACHINE = "--ray-address spreads replicas over machines"
_OTHER_TASKS = "this server generates, or with --is-embedding it embeds"


def _speculative_config(value: object) -> dict[str, object]:
    keys = {
        "method": "speculative_algorithm",
        "model": "speculative_draft_model_path",
        "num_speculative_tokens": "speculative_num_draft_tokens",
    }
    config = json_object(value)
    if config.get("model") in ("ngram", "[ngram]"):  # vLLM reads these as the method, and not as a name on the hub.
        config = {"method": "ngram"} | config | {"model": None}
    if (method := str(config.get("method", "ngram"))) not in _DRAFT_METHODS:
        raise ConfigError(f"change its method {method} to ngram, or to draft_model with a small whole model")
    if others := [key for key in config if key not in keys]:
        raise ConfigError(f"leave out its {' and '.join(others)}; {_DRAFTS}")
    return {keys[key]: _DRAFT_METHODS[method] if key == "method" else each for key, each in config.items()}


NAMES: list[NameEntry] = [
    # The model
    Alias("--model-path", "model"),
    Alias("-q", "quantization"),
    Alias("--tokenizer", "tokenizer_path"),
    Alias("--max-model-len", "context_length"),
    Alias("--hf-overrides", "json_model_override_args"),
    Synonym("--task --convert", "is_embedding", {"embed": True, "generate": False, "auto": None}, _OTHER_TASKS),
    Synonym("--runner", "is_embedding", {"pooling": True, "generate": False, "auto": None}, _OTHER_TASKS),
    Accepted(
        "--trust-remote-code",
        "a model's own code is never run, so a model or a tokenizer that needs it is refused",
        "true false",
    ),
    Accepted("--tokenizer-mode --config-format", "Hugging Face's files are read, with its fast tokenizer", "auto hf"),
    Accepted("--model-impl", "each model family has one implementation", "auto"),
    Refused("--rope-scaling --rope-theta", "give it in --json-model-override-args"),
    Refused("--tokenizer-revision --code-revision", "--tokenizer-path chooses the tokenizer"),
    Refused("--download-dir", "set HF_HUB_CACHE"),
    Refused("--hf-token", "set HF_TOKEN"),
    Refused("--model-loader-extra-config --weight-loader-* --safetensors-*", "the loader has no settings"),
    Refused(
        "--quantization-* --torchao-config --modelopt-*",
        "serve a quantised checkpoint as it is, or give --quantization fp8, int8 or int4",
    ),
    Refused("--calculate-kv-scales", "an FP8 cache takes its scales only from the checkpoint"),
    Refused("--cpu-offload-gb --offload-*", "weights stay on the device; raise --tp-size if they do not fit"),
    Refused("--enable-sleep-mode --enable-memory-saver", "a replica keeps its memory until it is drained"),
    # Parallelism
    Alias("--tensor-parallel-size --tp -tp", "tp_size"),
    Alias("--data-parallel-size --dp -dp", "dp_size"),
    Synonym(
        "--load-balance-method",
        "router_policy",
        {"round_robin": "round_robin", "auto": None},
        "--router-policy is cache_aware by default, and can be least_loaded",
    ),
    Accepted("--pipeline-parallel-size --pp-size --pp -pp", "a model is split only by --tp-size", "1"),
    Accepted("--expert-parallel-size --ep-size --ep", "experts are split by --tp-size", "1"),
    Accepted("--nnodes", _ONE_MACHINE, "1"),
    Accepted("--node-rank", _ONE_MACHINE, "0"),
    Accepted("--distributed-executor-backend", f"a replica's ranks are processes; {_ONE_MACHINE}", "mp"),
    Refused("--dist-init-addr --nccl-init-addr --master-* --data-parallel-* --headless --use-ray", _ONE_MACHINE),
    Refused(
        "--enable-expert-parallel -ep --moe-* --deepep-* --enable-deepep-moe --enable-ep-moe --*eplb* --all2all-*",
        "experts are split by --tp-size, and run on the attention backend's kernels",
    ),
    Refused(
        "--enable-dp-attention --enable-dp-lm-head --attn-*-size --dcp-size --*-context-parallel-size",
        "attention is split only by heads, with --tp-size",
    ),
    Refused(
        "--disaggregation-* enable_pd pd_*", "every replica both prefills and decodes, and replicas share the store"
    ),
    Refused("--base-gpu-id --gpu-id-step --device-ids", "set CUDA_VISIBLE_DEVICES"),
    Refused(
        "--disable-custom-all-reduce --enable-p2p-check --enable-*nccl* --*-symm-mem --nccl-port --dist-timeout",
        "the ranks choose their own ports and their all-reduce",
    ),
    Refused(
        "--tokenizer-worker-num --api-server-count --enable-tokenizer-batch-encode",
        "a router tokenizes on several threads; on Ray, --num-routers adds routers",
    ),
    # Memory and scheduling
    Alias("--gpu-memory-utilization --mem-fraction", "mem_fraction_static"),
    Alias("--block-size", "page_size"),
    Alias("--max-num-batched-tokens", "chunked_prefill_size"),
    Alias("--max-num-seqs", "max_running_requests"),
    Synonym("--enforce-eager", "disable_cuda_graph", SAME),
    Synonym("--async-scheduling", "disable_overlap_schedule", OPPOSITE),
    Accepted("--enable-chunked-prefill --enable-mixed-chunk --enable-priority-scheduling"),
    Accepted("--stream-interval", "a token is sent as soon as it is known", "1"),
    Accepted("--sleep-on-idle", "an idle replica always waits without polling"),
    Refused("--kv-cache-memory-bytes --num-gpu-blocks-override", "--max-total-tokens sizes the device pool"),
    Refused(
        "--max-prefill-tokens --long-prefill-token-threshold --max-*-partial-prefills",
        "--chunked-prefill-size is a step's one limit on tokens",
    ),
    Refused("--max-num-queued-*", "--max-queued-requests and --max-queued-tokens bound each replica's queue"),
    Refused(
        "--scheduling-policy --schedule-policy --schedule-low-priority-values-first",
        "there is one policy, in which a higher priority goes first, unlike in vLLM",
    ),
    Refused("--schedule-conservativeness --num-continuous-decode-steps --num-scheduler-steps", "steps need no tuning"),
    Refused(
        "--cuda-graph-* --*cudagraph* --*-cuda-graph* --max-seq-len-to-capture",
        "the batch sizes that have CUDA graphs are fixed, and bounded by --max-running-requests",
    ),
    Refused(
        "--compilation-config -cc -O* --optimization-level --torch-compile-max-bs",
        "--enable-torch-compile has no settings",
    ),
    Refused(
        "--prefill-attention-backend --decode-attention-backend --sampling-backend --attention-config",
        "--attention-backend chooses all the kernels",
    ),
    Refused("--skip-server-warmup --warmups", "a replica always warms up before it is ready"),
    # The cache
    Synonym("--enable-prefix-caching", "disable_radix_cache", OPPOSITE),
    Converted("--kv-offloading-size", lambda size: {"hicache_size": f"{size}GiB"}, "--hicache-size, with the unit GiB"),
    Synonym("cache_policy", "radix_eviction_policy", {"lru": "lru"}, "--radix-eviction-policy is learned or lru"),
    Accepted("--enable-hierarchical-cache --enable-hicache local_cpu save_decode_cache"),
    Accepted("--enable-cache-report --enable-prompt-tokens-details", "cached tokens are always reported"),
    Accepted("--hicache-io-backend", "pages are copied in one way, whichever is named", "kernel direct"),
    Accepted(
        "--hicache-mem-layout",
        "the host pool has one layout, whichever is named",
        "page_first page_first_direct page_head layer_first",
    ),
    Accepted("--kv-offloading-backend", "the host pool is built in", "native"),
    Accepted("remote_serde", "pages are stored exactly, and never compressed", "naive"),
    Refused(
        "--enable-lmcache --lmcache-config-file --kv-transfer-config",
        "the host pool is built in, and --hicache-storage-backend chooses the store",
    ),
    Refused("--swap-space max_local_cpu_size", "--hicache-size sizes the host pool, for all of a replica's ranks"),
    Refused("chunk_size save_unfull_chunk", "the store holds whole pages, of --page-size tokens"),
    Refused("local_disk gds_path --file-storage-path", f"give the file store a path in {_EXTRA}"),
    Refused("max_local_disk_size", f"give the file store a max_size in {_EXTRA}"),
    Refused("remote_url", f"set --hicache-storage-backend to valkey, s3 or mooncake, with its address in {_EXTRA}"),
    Refused("min_retrieve_tokens", f"set prefetch_threshold in {_EXTRA}"),
    Refused("blocking_timeout_secs", f"set timeout_s in {_EXTRA}"),
    Refused("extra_config", f"the store's settings go in {_EXTRA}"),
    Refused("use_layerwise enable_async_loading numa_mode", "transfers need no tuning"),
    Refused("enable_blending blend_*", "only a prefix is reused, since blending changes answers"),
    Refused(
        "enable_p2p p2p_* enable_controller controller_* lmcache_* --kv-events-config",
        "the router knows what each replica holds, and replicas share the store",
    ),
    Refused("--prefix-caching-hash-algo pre_caching_hash_algorithm", "pages are always named by a cryptographic hash"),
    Refused(
        "--swa-full-tokens-ratio --mamba-full-memory-ratio --max-mamba-cache-size --disable-hybrid-*",
        "windows, states and full layers share one pool, as the traffic needs",
    ),
    Refused(
        "--mamba-track-interval --mamba-block-size --mamba-cache-mode --mamba-*-strategy",
        "states are always cached, and --checkpoint-interval bounds the gap between them",
    ),
    Accepted(
        "--mamba-ssm-dtype --mamba-ssm-cache-dtype --mamba-cache-dtype", "a state is always float32", "auto float32"
    ),
    Refused("--store-secret", "anyone can read a command line, so set SPILLOVER_STORE_SECRET or use the config file"),
    # Speculation
    Alias("--speculative-algo", "speculative_algorithm"),
    Alias("--speculative-draft-model --spec-model", "speculative_draft_model_path"),
    Alias("--num-speculative-tokens --spec-tokens", "speculative_num_draft_tokens"),
    Synonym("--spec-method", "speculative_algorithm", _DRAFT_METHODS, "the methods are ngram and draft_model"),
    Converted(
        "--speculative-config -sc",
        _speculative_config,
        "its method (ngram or draft_model), model and num_speculative_tokens set the three options of speculation",
    ),
    Refused(
        "--speculative-num-steps --speculative-eagle-* --speculative-ngram-* --speculative-accept-* --ngram-*", _DRAFTS
    ),
    # Adapters
    Alias("--lora-modules", "lora_paths"),
    Alias("--max-loras --max-device-loras", "max_loras_per_batch"),
    Accepted("--enable-lora"),
    Accepted("--lora-target-modules", "an adapter may change any linear layer", "all"),
    Refused("--enable-tower-connector-lora --target-modules", "an adapter may change any linear layer"),
    Refused(
        "--max-loaded-loras --max-cpu-loras --max-host-loras --*lora-eviction-policy --enable-lora-overlap-loading",
        "adapters wait in host memory, and the device keeps the --max-loras-per-batch that were used last",
    ),
    Refused(
        "--lora-backend --lora-dtype --fully-sharded-loras --max-lora-chunk-size",
        "adapters use the model's backend and dtype",
    ),
    Refused("--lora-extra-vocab-size", "an adapter cannot add tokens"),
    Refused("--default-mm-loras", "each request names its adapter"),
    # Images
    Alias("--limit-mm-data-per-request", "limit_mm_per_prompt"),
    Synonym("--language-model-only --disable-multimodal", "limit_mm_per_prompt", {"true": 0, "false": None}),
    Accepted("--enable-multimodal"),
    Refused("--language-only --encoder-*", "every replica encodes its own images"),
    Refused("--allowed-local-media-path*", "the server reads no image from its own disk, so send a data URL"),
    Refused(
        "--mm-processor-kwargs --mm-process-config --media-io-kwargs",
        "the model's preprocessor_config.json sets an image's size",
    ),
    Refused("--video-*", "the one kind of media is images"),
    Refused(
        "--mm-* --enable-mm-* --enable-*-mm-* --disable-mm-* --keep-mm-* --skip-mm-* --disable-fast-image-processor",
        "images need no tuning",
    ),
    # Chat and sampling
    Alias("--hf-chat-template-name", "chat_template"),
    Synonym(
        "--generation-config",
        "sampling_defaults",
        {"auto": "model", "vllm": "openai"},
        "give the folder's values in --override-generation-config",
    ),
    Accepted("--enable-auto-tool-choice --enable-reasoning"),
    Accepted("--chat-template-content-format", "the template shows which form it takes", "auto"),
    Accepted(
        "--grammar-backend --guided-decoding-backend", "llguidance applies every grammar", "llguidance guidance auto"
    ),
    Accepted("--max-logprobs", "a request may ask for up to 20", "20"),
    Refused("--structured-outputs-config --constrained-json-*", "llguidance applies every grammar, with no settings"),
    Refused("--seed", "a request's own seed makes its answer repeatable, and --random-seed seeds dummy weights"),
    Refused("--preferred-sampling-params", "--override-generation-config sets the defaults"),
    Refused("--allow-auto-truncate", "a prompt that is longer than the context is refused"),
    Refused(
        "--enable-force-include-usage --stream-response-default-include-usage",
        "a request asks for usage in its stream_options",
    ),
    Refused(
        "--*-parser-plugin --logits-processor* --enable-custom-logit-processor --middleware --tool-server",
        "the server runs no plug-ins but stores",
    ),
    # The server
    Alias("--api-keys", "api_key"),
    Synonym("--log-requests --enable-log-requests", "disable_log_requests", OPPOSITE),
    Accepted("--enable-metrics --enable-request-id-headers"),
    Accepted("--disable-log-stats --disable-uvicorn-access-log", "the request log takes the place of both"),
    Accepted("--disable-fastapi-docs", "there is no such page, though the schema is served"),
    Accepted("--uvicorn-log-level --log-level-http", "there is one log, which --log-level sets", "info"),
    Accepted("--enable-trace", "--otlp-traces-endpoint turns tracing on", beside="otlp_traces_endpoint"),
    Refused("--collect-detailed-traces --trace-modules", "a trace always has all of its spans"),
    Refused("--log-requests-* --max-log-len --enable-log-outputs", "each request is logged, and never its text"),
    Refused("--decode-log-interval --enable-metrics-* --collect-tokens-histogram", "every metric is always on"),
    Refused("--root-path --fastapi-root-path", "have the proxy strip its prefix"),
    Refused("--uds", "the server listens on --host and --port"),
    Refused("--grpc-mode --grpc", "--grpc-port serves this server's own gRPC protocol beside HTTP"),
    Refused("--shutdown-timeout", "--drain-timeout bounds the wait for running requests"),
    Refused("--ssl-keyfile-password", "write the key in the clear with `openssl pkey`"),
    Refused("--enable-ssl-refresh", "a certificate's files are not watched for changes"),
]

VALUES: list[ValueEntry] = [
    SameValue("dtype", "half", "float16"),
    SameValue("dtype", "float", "float32"),
    SameValue("quantization", "awq_marlin", "awq"),
    SameValue("quantization", "gptq_marlin", "gptq"),
    SameValue("kv_cache_dtype", "fp8", "fp8_e4m3"),
    SameValue("load_format", "safetensors hf", "auto"),
    SameValue("context_length", "auto -1", None),
    SameValue("attention_backend", "FLASHINFER", "flashinfer"),
    SameValue("attention_backend", "TRITON_ATTN", "triton"),
    SameValue("attention_backend", "torch_native", "torch"),
    SameValue("log_level", "warn WARNING", "warning"),
    *(SameValue("log_level", name.upper(), name) for name in ("debug", "info", "error")),
    RefusedValue("quantization", "w8a8_fp8 w8a8_int8 moe_wna16", "compressed-tensors, awq or gptq, or leave it out"),
    RefusedValue("quantization", "bitsandbytes gguf torchao", "fp8, int8 or int4, with an unquantised checkpoint"),
    RefusedValue("kv_cache_dtype", "fp8_e5m2 fp4_e2m1", "fp8_e4m3"),
    RefusedValue("kv_cache_dtype", "bf16 bfloat16 float16", "auto, which follows --dtype"),
    RefusedValue("attention_backend", "fa3 fa4 FLASH_ATTN flashmla cutlass_mla trtllm_mla trtllm_mha", "auto"),
    RefusedValue("chunked_prefill_size", "-1", "the context length, or leave it out"),
    RefusedValue("page_size", "1", "64; within a replica, reuse of full layers is still exact to the token"),
    RefusedValue("radix_eviction_policy", "lfu", "learned or lru"),
    RefusedValue("speculative_algorithm", "EAGLE EAGLE3 NEXTN", _NO_DRAFT_HEADS),
    RefusedValue("hicache_storage_backend", "hf3fs", _MOUNTED),
    RefusedValue("hicache_storage_backend", "nixl", f"s3, or to {_MOUNTED}"),
    RefusedValue("hicache_storage_backend", "dynamic", f"the name of a plug-in in the group {ENTRY_POINT_GROUP}"),
]
