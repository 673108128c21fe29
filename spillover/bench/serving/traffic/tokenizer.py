"""Wraps the model's tokenizer, to count tokens and to make random text of an exact length in tokens."""

import os
import re
import string
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from spillover.errors import ConfigError
from spillover.terminal import printable

_MAX_TOKEN_ID = 32768  # The first ids are the commonest words.
_MIN_WORDS = 100
_BATCH = 256


class BenchTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        # Random ids would change when decoded and encoded again. Whole words do not, as no token spans a space.
        ids = range(min(tokenizer.get_vocab_size(), _MAX_TOKEN_ID))
        texts = (text.strip() for text in tokenizer.decode_batch([[each] for each in ids]))
        words = sorted({f" {text}" for text in texts if re.fullmatch("[a-z]{2,12}", text)})
        first, *lengths = self.count(["a", *(f"a{word}" for word in words)])
        words = [word for word, length in zip(words, lengths, strict=True) if length == first + 1]
        # A character-level tokenizer has no words, so use single letters.
        self._words = np.array(words if len(words) >= _MIN_WORDS else list(string.ascii_letters), dtype=object)

    def random(self, rng: np.random.Generator, num_tokens: int) -> str:
        """Returns random one-token words. When two such texts are joined, their token counts add up."""
        return "".join(self._words[rng.integers(len(self._words), size=num_tokens)].tolist())

    def count(self, texts: Sequence[str]) -> list[int]:
        batches = (list(texts[start : start + _BATCH]) for start in range(0, len(texts), _BATCH))
        encode = self._tokenizer.encode_batch_fast
        return [len(each) for batch in batches for each in encode(batch, add_special_tokens=False)]

    def cut(self, text: str, num_tokens: int) -> str:
        text = text[: 32 * num_tokens]
        offsets = self._tokenizer.encode(text, add_special_tokens=False).offsets
        return text if len(offsets) <= num_tokens else text[: offsets[num_tokens][0]]


def load_tokenizer(places: Sequence[str]) -> BenchTokenizer:
    """Loads the first tokenizer.json among these files, folders and hub names. The hub is tried last."""
    for find in _on_disk, _on_hub:
        for path in filter(None, map(find, places)):
            try:
                tokenizer = Tokenizer.from_file(path)
            except Exception as error:  # The library raises nothing narrower.
                raise ConfigError(printable(f"{path} is not a tokenizer.json: {error}")) from None
            return BenchTokenizer(tokenizer)
    tried = " or ".join(map(repr, places))
    raise ConfigError(f"found no tokenizer.json for {tried}; give --tokenizer the model's folder or hub name")


def _on_disk(place: str) -> str | None:
    path = os.path.expanduser(place)
    path = path if Path(path).suffix == ".json" else os.path.join(path, "tokenizer.json")
    return path if os.path.isfile(path) else None


def _on_hub(place: str) -> str | None:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", place) or os.path.isdir(place):
        return None
    from huggingface_hub import hf_hub_download

    for local_files_only in True, False:
        with suppress(Exception):
            return hf_hub_download(place, "tokenizer.json", local_files_only=local_files_only)
    return None
