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


@cache
def real_model():
    from spillover.workers.checkpoint import locate

    return locate(REAL_MODEL, weights=True)


def tiny_model(folder, seed=0, max_shard_size="1GB", **config_overrides):
    """Saves a random Llama whose output depends on all of its context, with a tokenizer that has a token a byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>", "<|pad|>"])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)

    config = {
        "vocab_size": 259,
        "hidden_size": 96,
        "intermediate_size": 131,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "max_position_embeddings": 2048,
        "initializer_range": 0.15,
        "bos_token_id": 256,
        "eos_token_id": 257,
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = LlamaForCausalLM(LlamaConfig(**config | config_overrides))
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Biases start at 0 and norms at 1, which would hide their omission.
                parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return Path(folder)


class Reference:
    def __init__(self, folder):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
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

    def assert_same(self, prompt_ids, completion):
        tokens, logprobs = self.greedy(prompt_ids, len(completion.token_ids))
        assert completion.token_ids == tokens
        assert [entry.chosen for entry in completion.logprobs] == pytest.approx(logprobs, abs=1e-3)
