"""The tokenizer that masks are computed with. A replica reads its files once, and every sidecar gets those bytes."""

import json
import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

from msgspec import msgpack

from spillover.errors import ConfigError
from spillover.workers.loading.kimi_tokenizer import VOCABULARY_FILE, is_kimi_tokenizer, load_kimi_tokenizer
from spillover.workers.loading.tokenizer_files import refuse_remote_code

_FILES = ["tokenizer.json", "tokenizer_config.json"]
# Without a tokenizer.json, transformers builds the equivalent from these.
_OLDER_FILES = ["tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"]
_MAX_PADDING = 0.1  # of a model's vocabulary; models pad theirs to a round size

logger = logging.getLogger("spillover")


def read_tokenizer_files(folder: Path) -> bytes:
    names = (
        _FILES if (folder / "tokenizer.json").is_file() else [*_FILES, *_OLDER_FILES, VOCABULARY_FILE, "config.json"]
    )
    return msgpack.encode({name: (folder / name).read_bytes() for name in names if (folder / name).is_file()})


def tokenizer_spec(packed_files: bytes) -> dict[str, Any]:
    """The content of a tokenizer.json, with all of the model's added tokens."""
    files = msgpack.decode(packed_files, type=dict[str, bytes])
    spec: dict[str, Any] = json.loads(files.get("tokenizer.json") or _convert(files))
    added = {token["id"]: token for token in spec.get("added_tokens") or []}
    config = json.loads(files.get("tokenizer_config.json", "{}"))  # Some models declare added tokens only here.
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    for key, token in config.get("added_tokens_decoder", {}).items():
        added[int(key)] = plain | token | {"id": int(key)}
    return spec | {"padding": None, "truncation": None, "added_tokens": [added[token_id] for token_id in sorted(added)]}


def count_ids(spec: dict[str, Any]) -> int:
    return max([len(spec["model"]["vocab"]), *(token["id"] + 1 for token in spec["added_tokens"])])


def check_vocabulary(folder: Path, vocab_size: int) -> None:
    """Checks that a tokenizer from another folder can be this model's."""
    try:
        num_ids = count_ids(tokenizer_spec(read_tokenizer_files(folder)))
    except Exception as error:  # Each file format fails in a way of its own.
        raise ConfigError(f"cannot load --tokenizer-path {folder}: {error}") from None
    sizes = f"--tokenizer-path has {num_ids:,} tokens, but the model's vocabulary has {vocab_size:,}"
    if num_ids > vocab_size:
        raise ConfigError(f"{sizes}, so it is another model's tokenizer")
    if num_ids < (1 - _MAX_PADDING) * vocab_size:
        logger.warning("%s, so it may be another model's tokenizer", sizes)


def check_draft_vocabulary(draft_folder: Path, folder: Path) -> None:
    """Checks that the ids of a draft model's ordinary tokens mean what the model's do. Either may have no tokenizer."""
    files = [read_tokenizer_files(each) for each in (draft_folder, folder)]
    if files[0] == files[1] or not all((each / "tokenizer.json").is_file() for each in (draft_folder, folder)):
        return
    try:
        drafted, served = (_pieces(tokenizer_spec(each)["model"]["vocab"]) for each in files)
    except Exception as error:  # Each file format fails in a way of its own.
        raise ConfigError(f"cannot compare its tokenizer with the model's: {error}") from None
    if len(drafted & served) < (1 - _MAX_PADDING) * len(served):
        raise ConfigError("its tokenizer is not the model's, so none of its drafts would be accepted")


def _pieces(vocab: dict[str, int] | list[tuple[str, float]]) -> set[tuple[str, int]]:
    """Each token's text and id. A unigram model lists its tokens in order, with their scores."""
    return set(vocab.items()) if isinstance(vocab, dict) else {(text, index) for index, (text, _) in enumerate(vocab)}


def _convert(files: dict[str, bytes]) -> str:
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # transformers would import it, and not use it.
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        if is_kimi_tokenizer(Path(folder)):
            return str(load_kimi_tokenizer(Path(folder)).backend_tokenizer.to_str())
        refuse_remote_code(Path(folder))
        if not files.keys() & {"tokenizer.model", "vocab.json"}:
            raise ValueError("it has no tokenizer.json, tokenizer.model or vocab.json")
        text: str = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer.to_str()
    return text
