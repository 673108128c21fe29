"""The models that tests serve, and transformers as the judge of what they should say."""

from functools import cache
from pathlib import Path

import pytest
import torch

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message['role'] }}\n{{ message['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

TINY_DECODER = {
    "hidden_size": 96,
    "intermediate_size": 131,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 2048,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 32.0, "original_max_position_embeddings": 64}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 25}
DEEPSEEK = EXPERTS | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
# There are two groups of recurrent heads for each KV head, so that up to six ranks can share them.
GATED_DELTA = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "linear_num_key_heads": 6,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
GATED_EXPERTS = EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 37}
QWEN3_5_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
# With few heads, many keys would score 0, and transformers settles ties in no defined way.
SPARSE = DEEPSEEK | {"q_lora_rank": 24, "index_n_heads": 18, "index_head_dim": 20, "index_topk": 11}
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 21,
    "final_logit_softcapping": 6.0,
    "tie_word_embeddings": False,
}
W, F = "sliding_attention", "full_attention"
# Each family's own features, set so that a short prompt exercises them.
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 21},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 45},
    "qwen2": {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 2, "rope_parameters": YARN},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": EXPERTS | {"num_experts": 6, "mlp_only_layers": [1], "norm_topk_prob": True},
    "qwen3_next": GATED_DELTA | GATED_EXPERTS | {"mlp_only_layers": [1]},
    "qwen3_5_text": GATED_DELTA | {"rope_parameters": QWEN3_5_ROPE},
    "nemotron_h": EXPERTS
    | {
        "num_hidden_layers": 6,
        "hybrid_override_pattern": "M-*ME*",
        "head_dim": 32,
        "n_groups": 6,
        "mamba_num_heads": 12,
        "mamba_head_dim": 10,
        "ssm_state_size": 8,
        "chunk_size": 16,
        "n_routed_experts": 6,
        "moe_shared_expert_intermediate_size": 37,
        "moe_latent_size": 40,
        "routed_scaling_factor": 2.5,
        "rescale_prenorm_residual": False,
    },
    "gemma2": {
        "head_dim": 24,
        "sliding_window": 21,
        "query_pre_attn_scalar": 10,
        "attn_logit_softcapping": 4.0,
        "final_logit_softcapping": 6.0,
        "tie_word_embeddings": False,  # Tied, a random Gemma only repeats its last token.
    },
    "gemma3_text": {
        "head_dim": 24,
        "sliding_window": 21,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 40,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "tie_word_embeddings": False,
    },
    # As in E2B, two window layers fill a slot, and the last layers share KV. The experts are 26B-A4B's.
    "gemma4_text": GEMMA4
    | {
        "num_hidden_layers": 6,
        "layer_types": [W, W, W, F, W, F],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 259,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 25,
    },
    # As in 12B, the full layers have one KV head, and a window layer needs more than a slot.
    "gemma4_unified_text": GEMMA4
    | {
        "layer_types": [W, W, F],
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
    },
    "deepseek_v2": DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "num_experts_per_tok": 3},
    "deepseek_v3": DEEPSEEK | {"q_lora_rank": 24, "rope_parameters": YARN | {"mscale": 0.8, "mscale_all_dim": 0.6}},
    "deepseek_v32": SPARSE | {"rope_parameters": YARN | {"mscale": 0.8, "mscale_all_dim": 0.6}},
    "glm_moe_dsa": SPARSE | {"n_group": 1, "topk_group": 1, "index_topk_freq": 2, "index_skip_topk_offset": 1},
    "glm": {"head_dim": 32},
    "glm4": {"head_dim": 24, "attention_bias": False},
    "glm4_moe": {
        **EXPERTS,
        "head_dim": 24,
        "n_routed_experts": 8,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "minimax_m2": {
        "head_dim": 24,
        "rotary_dim": 8,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "intermediate_size": 45,
    },
    "gpt_oss": {
        "num_hidden_layers": 4,
        "head_dim": 24,
        "sliding_window": 21,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 45,
        "swiglu_limit": 1.5,
        "rope_parameters": YARN | {"truncate": False},
    },
    "dbrx": {
        "d_model": 96,
        "attn_config": {"kv_n_heads": 3, "clip_qkv": 2.0, "rope_theta": 500.0},
        "ffn_config": {"ffn_hidden_size": 45, "moe_num_experts": 4, "moe_top_k": 2},
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},  # transformers reads only this theta.
    },
}


@cache
def real_model():
    from spillover.workers.loading.checkpoint import locate

    return locate(REAL_MODEL, weights=True)


def tiny_model(folder, family="llama", seed=0, max_shard_size="1GB", **config_overrides):
    """Saves a random model whose output depends on all of its context, with a tokenizer that has a token a byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>", "<|pad|>"])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)

    config = TINY_DECODER | {"vocab_size": 259, "initializer_range": 0.15} | FAMILIES.get(family, {}) | config_overrides
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **config))
        for name, parameter in model.state_dict().items():
            # Biases start at 0 and norms at 1, which would hide their omission.
            if parameter.ndim == 1 or name.endswith("_bias"):
                parameter.data += 0.2 * torch.randn_like(parameter)
        lengthen_memory(model)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return Path(folder)


def lengthen_memory(model):
    """As initialised, a recurrent state fades within a few tokens or barely counts, and a wrong one would not show."""
    for name, parameter in model.state_dict().items():
        if name.endswith(".A_log"):
            parameter.data.uniform_(-6, -3)
        elif name.endswith((".dt_bias", ".conv1d.weight")):
            parameter.data.normal_(std=0.5)


class Reference:
    def __init__(self, folder):
        from transformers import AutoModelForCausalLM

        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}  # The others lack features.
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **plain).eval()
        self.model.generation_config.eos_token_id = None
        self._answers = {}

    @torch.inference_mode()
    def greedy(self, prompt_ids, n):
        """The next `n` tokens, past any end token, and their log-probabilities."""
        key = (tuple(prompt_ids), n)
        if key not in self._answers:
            ids = torch.tensor([prompt_ids])
            output = self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=n,
                do_sample=False,
                output_logits=True,
                return_dict_in_generate=True,
            )
            logprobs, tokens = torch.cat(output.logits).log_softmax(-1).max(-1)
            self._answers[key] = (tokens.tolist(), logprobs.tolist())
        return self._answers[key]

    @torch.inference_mode()
    def embedding(self, prompt_ids):
        """The last token's final hidden state, normalised."""
        hidden = self.model.base_model(torch.tensor([prompt_ids])).last_hidden_state[0, -1]
        return (hidden / hidden.norm()).tolist()

    def assert_same(self, prompt_ids, completion):
        tokens, logprobs = self.greedy(prompt_ids, len(completion.token_ids))
        assert completion.token_ids == tokens
        assert [entry.chosen for entry in completion.logprobs] == pytest.approx(logprobs, abs=1e-3)
