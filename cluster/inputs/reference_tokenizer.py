"""Loads the tokenizer that transformers' AutoTokenizer would, without the torch that AutoTokenizer imports.

torch would cost a router seconds and hundreds of megabytes. The tokenizer classes themselves do not need it, so a child
process that cannot see torch asks AutoTokenizer for the class, and this process loads that class. A memo spares later
starts the child.

AutoTokenizer is corrected where it departs from the model's own files: where it picks a sentencepiece class for a
byte-level vocabulary or the reverse, where it splits words by another pattern, and where it ranks sentencepiece's
merges by id.
"""

import hashlib
import importlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from spillover.process.children import spawn_module
from spillover.workers.loading.kimi_tokenizer import is_kimi_tokenizer, load_kimi_tokenizer
from spillover.workers.loading.memo import Memo
from spillover.workers.loading.tokenizer_files import needs_remote_code, refuse_remote_code


class _Saved(msgspec.Struct):
    """What is needed of a tokenizer.json."""

    decoder: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None


class _ProcessorTemplate(msgspec.Struct):
    chat_template: str


def load_reference(folder: Path) -> Any:
    tokenizer = _load(folder)
    # A vision model is prompted through its processor, whose template may be the only one that knows of images.
    if (path := folder / "chat_template.json").is_file():
        try:
            tokenizer.chat_template = msgspec.json.decode(path.read_bytes(), type=_ProcessorTemplate).chat_template
        except msgspec.DecodeError as error:
            raise ValueError(f"its {path.name} is not valid: {error}") from None
    return tokenizer


def _load(folder: Path) -> Any:
    if is_kimi_tokenizer(folder):
        return load_kimi_tokenizer(folder)
    refuse_remote_code(folder)
    if (folder / "tokenizer.json").is_file() or not (folder / "tokenizer.model").is_file():
        return _load_without_torch(folder)
    if not (folder / "tokenizer_config.json").is_file():
        raise ValueError("tokenizer.model does not say how a text begins; add tokenizer_config.json or tokenizer.json")
    tokenizer = _load_without_torch(folder)
    _rank_merges_by_score(tokenizer.backend_tokenizer, folder / "tokenizer.model")
    return tokenizer


def decoder_types(backend: tokenizers.Tokenizer) -> frozenset[str]:
    """The names of the decoder's steps, which only its serialized form lists."""
    return _step_types(backend.decoder and json.loads(backend.decoder.__getstate__()))


def _step_types(decoder: dict[str, Any] | None) -> frozenset[str]:
    return frozenset(step["type"] for step in decoder.get("decoders", [decoder])) if decoder else frozenset()


def _word_patterns(pre_tokenizer: dict[str, Any] | None) -> list[str]:
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer]) if pre_tokenizer else []
    return [step["pattern"]["Regex"] for step in steps if "Regex" in step.get("pattern", {})]


def _departs_from(saved: _Saved, backend: tokenizers.Tokenizer) -> bool:
    if (steps := _step_types(saved.decoder)) and "ByteLevel" in steps ^ decoder_types(backend):
        return True
    ours = backend.pre_tokenizer and json.loads(backend.pre_tokenizer.__getstate__())
    return _word_patterns(saved.pre_tokenizer) not in ([], _word_patterns(ours))


def _rank_merges_by_score(backend: tokenizers.Tokenizer, model_file: Path) -> None:
    """transformers ranks a sentencepiece model's merges by id. Llama 2's runs of spaces then split differently."""
    from sentencepiece import SentencePieceProcessor  # Most models never need it.

    saved = json.loads(backend.to_str())
    if "merges" not in saved["model"] or "ByteLevel" in decoder_types(backend):  # A tiktoken file has the same name.
        return
    model = SentencePieceProcessor(str(model_file))
    saved["model"]["merges"].sort(key=lambda pair: -model.get_score(model.piece_to_id("".join(pair))))
    backend.model = tokenizers.Tokenizer.from_str(json.dumps(saved)).model


def _load_without_torch(folder: Path) -> Any:
    if "torch" not in sys.modules:
        # Whatever goes wrong here, AutoTokenizer below either does better or gives the reason.
        with suppress(Exception):
            memo = Memo("tokenizer", folder, [Path(__file__)])
            answer = (saved := memo.read()) or _ask_child(folder)
            module, name, digest = answer.decode().split()
            tokenizer = getattr(importlib.import_module(module), name).from_pretrained(folder)
            if _digest(tokenizer) == digest:
                if not saved:
                    memo.write(answer)
                return tokenizer
    return _load_auto(folder)


def _ask_child(folder: Path) -> bytes:
    reading, writing = os.pipe()
    with open(reading, "rb") as answer:
        try:
            child = spawn_module(__name__, str(folder), str(writing), pass_fds=[writing])
        finally:
            os.close(writing)
        text = answer.read()
    child.wait()
    return text


def _load_auto(folder: Path) -> Any:
    """A tokenizer's class builds its own pipeline around the saved vocabulary, and checkpoints name the wrong class.

    A byte-level vocabulary in a sentencepiece pipeline, or the reverse, loses every space, and an older model's pattern
    cuts words in other places. The file is then the truth.
    """
    from transformers import AutoTokenizer, TokenizersBackend

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except ValueError as error:
        if "trust_remote_code" in str(error):  # It advises an argument that we do not have.
            raise needs_remote_code(folder) from None
        raise
    if (path := folder / "tokenizer.json").is_file():
        saved = msgspec.json.decode(path.read_bytes(), type=_Saved)
        if _departs_from(saved, tokenizer.backend_tokenizer):
            return TokenizersBackend.from_pretrained(folder)
    return tokenizer


def _digest(tokenizer: Any) -> str:
    parts = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _answer_parent(folder: str, answer_fd: str) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # transformers would warn that it has no torch.
    sys.modules["torch"] = None  # type: ignore[assignment]
    tokenizer = _load_auto(Path(folder))
    with open(int(answer_fd), "w") as answer:
        print(type(tokenizer).__module__, type(tokenizer).__name__, _digest(tokenizer), file=answer)


if __name__ == "__main__":
    _answer_parent(*sys.argv[1:])
