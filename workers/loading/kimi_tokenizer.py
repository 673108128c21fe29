"""Builds Kimi K2's tokenizer from its tiktoken.model, since it is published with code and no tokenizer.json.

The file has only the ordinary tokens. The pattern and the number of special tokens are in that code, so they are
repeated here. Routers and replicas share this module, so it has no torch.
"""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from spillover.workers.loading.checkpoint import read_json

VOCABULARY_FILE = "tiktoken.model"

_CLASS = "tokenization_kimi.TikTokenTokenizer"
_NUM_SPECIAL_TOKENS = 256  # They follow the ordinary ones. The config names some, and the others are reserved.
_UPPER, _LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# What cuts a text into the pieces that merges stay within. Chinese characters never share one with other letters.
_PIECES = (
    r"[\p{Han}]+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
PATTERN = "|".join(_PIECES)


def is_kimi_tokenizer(folder: Path) -> bool:
    """A tokenizer.json, if someone has added one, is followed as for any other model."""
    config = folder / "tokenizer_config.json"
    if (folder / "tokenizer.json").is_file() or not (config.is_file() and (folder / VOCABULARY_FILE).is_file()):
        return False
    auto_map = read_json(config).get("auto_map")
    classes = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    return isinstance(classes, list) and any(str(each).endswith(_CLASS) for each in classes)


def load_kimi_tokenizer(folder: Path) -> Any:
    """A tokenizer of transformers', with the folder's chat template."""
    from transformers import TokenizersBackend

    config, template = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    backend = _convert(folder / VOCABULARY_FILE, config.get("added_tokens_decoder") or {})
    ends = {"bos_token": config.get("bos_token") or "[BOS]", "eos_token": config.get("eos_token") or "[EOS]"}
    for key, token in ends.items():
        if backend.token_to_id(token) is None:  # transformers would add it, past the end of the model's vocabulary.
            raise ValueError(f"its {key} {token!r} is not in the added_tokens_decoder of its tokenizer_config.json")
    source = template.read_text("utf-8") if template.is_file() else config.get("chat_template")
    return TokenizersBackend(tokenizer_object=backend, chat_template=source, **ends)


def _convert(path: Path, named: Mapping[str, Mapping[str, Any]]) -> tokenizers.Tokenizer:
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = _read_ranks(path)
    converter: Any = TikTokenConverter(str(path), PATTERN)
    converter.load_tiktoken_bpe = lambda _: ranks  # Its own needs tiktoken, which caches a file by its path alone.
    tokenizer: tokenizers.Tokenizer = converter.converted()
    ids = range(len(ranks), len(ranks) + _NUM_SPECIAL_TOKENS)
    special = [named.get(str(each), {"content": f"<|reserved_token_{each}|>", "special": True}) for each in ids]
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(each["content"], special=bool(each.get("special")), normalized=False)
            for each in special
        ]
    )
    if tokenizer.token_to_id(special[-1]["content"]) != ids[-1]:
        raise ValueError("its tokenizer_config.json names a token twice, or one that is also an ordinary token")
    return tokenizer


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Each line is a token's bytes in base64, and its id, which is also the rank of its merges."""
    try:
        lines = map(bytes.split, filter(None, path.read_bytes().splitlines()))
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError:
        raise ValueError(f"its {path.name} is not a tiktoken file") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise ValueError(f"its {path.name} lacks some tokens")
    return ranks
