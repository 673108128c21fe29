"""The sizes at which `spillover bench kernels` times each kernel."""

from dataclasses import dataclass

from spillover.kernels.types import RouterSpec

PAGE_SIZE = 64


@dataclass(frozen=True, kw_only=True)
class KernelShapes:
    num_layers: int
    hidden_size: int
    mlp_width: int
    vocab_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    num_mla_heads: int
    experts: tuple[int, int, int, int]  # number of experts, top k, hidden size, expert width
    routers: tuple[tuple[int, int, RouterSpec], ...]  # number of experts, hidden size, and how they are chosen
    delta_rule: tuple[int, int, int, int]  # groups, heads, key dim, value dim
    mamba: tuple[int, int, int, int]
    recurrent_steps: tuple[tuple[int, int], ...]  # sequences, and the new tokens of each
    decodes: tuple[tuple[int, int], ...]  # sequences, and their length
    prefills: tuple[tuple[int, int], ...]  # new tokens, and cached ones before them
    mla_prefills: tuple[tuple[int, int], ...]
    sparse_steps: tuple[tuple[int, int, int], ...]  # sequences, and each one's new and cached tokens
    top_k: int  # of the tokens that sparse attention chooses
    long_context: int  # in the cases that set one long sequence among short ones, or draft on it
    short_contexts: tuple[int, int]  # how many, and their length
    draft_lens: tuple[int, ...]
    sample_counts: tuple[int, ...]
    token_counts: tuple[int, ...]
    page_counts: tuple[int, ...]


SHAPES = {
    # Llama has no MLA or MoE, so those sizes come from DeepSeek V3 at TP 8 and from Qwen3-30B-A3B.
    "llama-3-8b": KernelShapes(
        num_layers=32,
        hidden_size=4096,
        mlp_width=14336,
        vocab_size=128256,
        num_heads=32,
        num_kv_heads=8,
        head_dim=128,
        num_mla_heads=16,
        experts=(128, 8, 2048, 768),
        routers=((128, 2048, RouterSpec(8)), (256, 7168, RouterSpec(8, 8, 4, scale=2.5))),
        delta_rule=(16, 32, 128, 128),  # Qwen3-Next
        mamba=(8, 128, 128, 80),  # Nemotron Nano 2
        recurrent_steps=((1, 1), (64, 1), (1, 512), (1, 8192), (16, 512)),
        decodes=((1, 1024), (1, 32768), (16, 4096), (64, 4096), (256, 1024)),
        prefills=((512, 0), (2048, 0), (8192, 0), (512, 8192), (8, 32768), (32, 32768), (544, 32768)),
        mla_prefills=((2048, 0), (2048, 8192), (32, 32768)),
        sparse_steps=((1, 1, 131072), (64, 1, 8192), (1, 32, 32768), (1, 2048, 32768)),
        top_k=2048,
        long_context=32768,
        short_contexts=(63, 256),
        draft_lens=(4, 8),
        sample_counts=(1, 256),
        token_counts=(1, 64, 1024, 8192),
        page_counts=(1, 8, 64),
    ),
    "small": KernelShapes(
        num_layers=8,
        hidden_size=576,
        mlp_width=1536,
        vocab_size=4096,
        num_heads=9,
        num_kv_heads=3,
        head_dim=64,
        num_mla_heads=4,
        experts=(8, 2, 256, 256),
        routers=((16, 256, RouterSpec(2, 4, 2)),),
        delta_rule=(2, 4, 128, 128),
        mamba=(1, 8, 128, 80),
        recurrent_steps=((4, 1), (1, 64)),
        decodes=((1, 1024), (8, 1024)),
        prefills=((256, 0), (64, 960)),
        mla_prefills=((64, 0), (8, 504)),
        sparse_steps=((1, 1, 8192), (1, 32, 992)),
        top_k=512,
        long_context=1024,
        short_contexts=(7, 64),
        draft_lens=(4,),
        sample_counts=(4,),
        token_counts=(1, 256),
        page_counts=(1, 16),
    ),
}
