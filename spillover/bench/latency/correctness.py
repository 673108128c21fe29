"""Compares greedy outputs with transformers' in float32, on the same checkpoint.

transformers is teacher-forced with the engine's tokens. So a near-tie that falls the other way shows only as a small
margin, and every later position is still compared.
"""

from pathlib import Path
from typing import Any

import torch

from spillover.workers.logprobs import unpack_logprobs
from spillover.workers.messages import Output

# The allowed error in a log-probability, by the KV cache's dtype, which is never wider than the model's.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.3, torch.float8_e4m3fn: 1.0}


class TransformersReference:
    def __init__(self, folder: Path, device: torch.device) -> None:
        from transformers import AutoModelForCausalLM

        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}  # Fused ones lack features.
        model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False, **plain)
        self._model = model.to(device).eval()

    def compare(self, prompts: list[list[int]], answers: list[list[Output]]) -> dict[str, float]:
        errors, margins = torch.cat(list(map(self._differences, prompts, answers)), dim=1)
        return {
            "num_tokens": len(errors),
            "num_different_tokens": int(margins.count_nonzero()),
            "max_logprob_error": errors.max().item(),
            "max_token_margin": margins.max().item(),
        }

    @torch.inference_mode()
    def _differences(self, prompt: list[int], answer: list[Output]) -> torch.Tensor:
        """Returns [2, tokens]: each token's log-probability error, and its margin below transformers' best token."""
        tokens = [output.token for output in answer]
        ours = torch.tensor([each.chosen for output in answer if (each := unpack_logprobs(output.logprobs))])
        ids = torch.tensor([[*prompt, *tokens[:-1]]], device=self._model.device)
        logprobs = self._model(ids, logits_to_keep=len(tokens), use_cache=False).logits[0].log_softmax(-1).cpu()
        theirs = logprobs[torch.arange(len(tokens)), torch.tensor(tokens)]
        return torch.stack([(ours - theirs).abs(), logprobs.amax(-1) - theirs])


def save_random_checkpoint(folder: Path) -> None:
    """Saves random weights for the config in `folder`, which both the engine and transformers can load."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
