"""The families that go through every kind of hit, and how an answer of theirs is judged."""

import json
from dataclasses import dataclass, field
from functools import cache, cached_property

import torch

from spillover.workers.models.load import read_spec
from spillover.workers.models.placement import map_cache
from tests.engines import PAGE, prompt
from tests.models import DEEPSEEK, Reference, tiny_model
from tests.vision_models import VISION_FAMILIES, VisionReference, tiny_vision_model

TOLERANCE = 1e-3
NUM_PAGES = 5  # whole ones, in TOKENS
TOKENS = prompt("families", NUM_PAGES * PAGE + 9)


@dataclass(frozen=True)
class Family:
    model_type: str  # of its tiny checkpoint
    keeps: str  # "KV" alone, or beside it a "window", a "state" or an "index key"
    config: dict = field(default_factory=dict)
    published_type: str | None = None


FAMILIES = {
    "GLM-4.5": Family("glm4_moe", "KV"),
    "GLM-4.7-Flash": Family("glm4_moe_lite", "KV", DEEPSEEK | {"q_lora_rank": 24}),
    "MiniMax-M2": Family("minimax_m2", "KV"),
    "Kimi-K2": Family("deepseek_v3", "KV", {"n_group": 1, "topk_group": 1}, published_type="kimi_k2"),
    "gpt-oss": Family("gpt_oss", "window"),
    "Gemma-3": Family("gemma3_text", "window"),
    "Gemma-4-shared-KV": Family("gemma4_text", "window"),
    "Gemma-4-unequal-heads": Family("gemma4_unified_text", "window"),
    "Qwen3-Next": Family("qwen3_next", "state"),
    "Qwen3.5": Family("qwen3_5", "state"),
    "Qwen3.5-MoE": Family("qwen3_5_moe", "state"),
    "Nemotron-H": Family("nemotron_h", "state"),
    "DeepSeek-V3.2": Family("deepseek_v32", "index key"),
    "GLM-5": Family("glm_moe_dsa", "index key"),
}


class Model:
    """A family's tiny checkpoint, saved in `folder`."""

    def __init__(self, name, folder):
        family = FAMILIES[name]
        self.keeps = family.keeps
        if family.model_type in VISION_FAMILIES:
            self.folder = tiny_vision_model(folder, family.model_type)
            self.reference = VisionReference(folder)
        else:
            self.folder = tiny_model(folder, family.model_type, max_shard_size="300KB", **family.config)
            self.reference = Reference(folder)
        if family.published_type:
            config = json.loads((folder / "config.json").read_text())
            (folder / "config.json").write_text(json.dumps(config | {"model_type": family.published_type}))
        self.architecture = read_spec(folder).architecture
        self._logprobs = cache(self._logprobs)
        assert (bool(self.layout.bounded), self.layout.has_state) == (self.is_grouped, self.keeps == "state")

    @property
    def is_grouped(self):
        return self.keeps in ("window", "state")

    @cached_property
    def layout(self):
        return map_cache(self.architecture, 2048, PAGE, torch.float32).layout

    def error(self, prompt_ids, token_ids, logprobs):
        """The most by which a greedy answer's log-probability is off, or its token is less likely than the best."""
        expected = self._logprobs((*prompt_ids, *token_ids[:-1]))[len(prompt_ids) - 1 :]
        chosen = expected[range(len(token_ids)), token_ids]
        return max((chosen - torch.tensor(logprobs)).abs().max(), (expected.amax(-1) - chosen).max()).item()

    @torch.inference_mode()
    def _logprobs(self, token_ids):
        return self.reference.model(torch.tensor([token_ids]), use_cache=False).logits[0].log_softmax(-1)
