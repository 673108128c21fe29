"""Finds the decoder inside a multimodal model whose towers we lack, so that it is served as text. It imports no torch.

`families.TEXT_ONLY` lists these models. Their decoder is then read like any other of its family.
"""

import re
from collections.abc import Mapping
from typing import Any

# Where both levels of a config give one of these, the wrapper's counts.
_OUTER_KEYS = ("architectures", "model_type", "eos_token_id", "tie_word_embeddings")
_DECODER = re.compile(r"^(?:language_model\.model|model\.language_model)\.")
_HEAD = re.compile(r"^language_model\.(?=lm_head\.)")
_TOWERS = re.compile(
    r"(?:model\.)?(?:(?:vision|audio)_(?:tower|embedder)|embed_(?:vision|audio)|(?:multi_modal|mm)_projector|visual)\."
)

UNUSED_TOWER = "unused_tower."  # begins our name for a tower's tensor


def decoder_config(wrapper: Mapping[str, Any]) -> dict[str, Any]:
    """The wrapper's `text_config`, as the config of a model of its own. What it leaves out has the family's default."""
    if not isinstance(text := wrapper.get("text_config") or wrapper.get("llm_config"), Mapping):
        raise ValueError("it has no text_config")
    outer = {key: wrapper[key] for key in _OUTER_KEYS if wrapper.get(key) is not None}
    if dtype := wrapper.get("dtype") or wrapper.get("torch_dtype"):
        outer["dtype"] = dtype
    return {**text, **outer}


def decoder_name(name: str) -> str:
    """A tensor's name as it would be without the wrapper. A tower's gets a prefix, so that it goes unread."""
    if _TOWERS.match(name):
        return UNUSED_TOWER + name
    return _HEAD.sub("", _DECODER.sub("model.", name))
