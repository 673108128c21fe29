"""Reads the files that `spillover bench serving` is given: conversations, documents and plain text."""

import json
import logging
import os
import re
import reprlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from spillover.errors import ConfigError
from spillover.plan.trace import BLANK, open_text

MAX_FILE_CHARACTERS = 1 << 30

_NOT_SPACE = re.compile(rf"[^\s{BLANK}]")
_ASKERS = ("human", "user")
_ANSWERERS = ("gpt", "chatgpt", "assistant", "bard", "bing", "model")
_DOCUMENT_SUFFIXES = (".txt", ".md", ".rst")

logger = logging.getLogger("spillover")


class Exchange(NamedTuple):
    question: str
    answer: str | None


def read_text(path: str) -> str:
    pieces, size = [], 0
    try:
        with open_text(path) as file:
            while piece := file.read(1 << 22):  # A read reserves all the memory that it asks for.
                pieces.append(piece)
                if "\0" in piece:
                    raise ConfigError(f"{path} has NUL bytes, so it is not text")
                if (size := size + len(piece)) > MAX_FILE_CHARACTERS:
                    raise ConfigError(f"{path} has over {MAX_FILE_CHARACTERS:,} characters; give a part of it")
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    return "".join(pieces)


def read_conversations(path: str) -> list[list[Exchange]]:
    """Reads ShareGPT's, OpenAI's or MT-bench's format. A conversation with no user message is skipped."""
    conversations = []
    for number, entry in enumerate(_entries(path), 1):
        try:
            exchanges = _exchanges(entry)
        except ValueError as error:
            raise ConfigError(f"{path}, conversation {number}: {error}") from None
        if exchanges:
            conversations.append(exchanges)
    if not conversations:
        raise ConfigError(f"{path} has no conversation with a question from {' or '.join(_ASKERS)}")
    if number > len(conversations):
        logger.warning("%s: passed over %d with no question from human or user", path, number - len(conversations))
    return conversations


def read_documents(path: str) -> Iterator[str]:
    """Reads a text file, or all the text files under a folder in order of name. Empty and hidden ones are skipped."""
    files = [Path(path)]
    if os.path.isdir(path):
        found = (each for each in Path(path).rglob("*") if each.suffix.lower() in _DOCUMENT_SUFFIXES)
        shown = (each for each in found if not any(part.startswith(".") for part in each.relative_to(path).parts))
        files = sorted(filter(Path.is_file, shown))
    return filter(None, (read_text(str(file)).strip() for file in files))


def _entries(path: str) -> Iterator[Any]:
    """The items of JSON arrays, or JSON values one after another, as in JSONL."""
    text, decoder, position = read_text(path), json.JSONDecoder(), 0
    while start := _NOT_SPACE.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            found = text[error.pos : error.pos + 40]
            raise ConfigError(f"{path} is not valid JSON at {repr(found) if found else 'its end'}: {error}") from None
        except (RecursionError, ValueError):
            raise ConfigError(f"{path} is nested too deeply, or has a number that is too long") from None
        yield from value if isinstance(value, list) else [value]


def _exchanges(entry: Any) -> list[Exchange]:
    keys = ("conversations", "conversation", "messages", "turns")
    messages = next((entry[key] for key in keys if entry.get(key) is not None), None) if type(entry) is dict else None
    if not isinstance(messages, list):
        raise ValueError(f"expected an object with a list in conversations, messages or turns: {reprlib.repr(entry)}")
    exchanges: list[Exchange] = []
    for role, text in map(_message, messages):
        if role in _ASKERS and text.strip():
            exchanges.append(Exchange(text, None))
        elif role in _ANSWERERS and text.strip() and exchanges and exchanges[-1].answer is None:
            exchanges[-1] = exchanges[-1]._replace(answer=text)
    return exchanges


def _message(message: Any) -> tuple[str, str]:
    fields = message if isinstance(message, dict) else {"role": "user", "content": message}
    role, text = fields.get("from") or fields.get("role"), fields.get("value") or fields.get("content") or ""
    if isinstance(text, list) and all(isinstance(part, dict) for part in text):
        text = "\n".join(part["text"] for part in text if isinstance(part.get("text"), str))
    if not isinstance(role, str) or not isinstance(text, str):
        raise ValueError(f"a message has from and value, or role and content: {reprlib.repr(message)}")
    # JSON can hold half of a surrogate pair, which no tokenizer accepts.
    return role.strip().lower(), text if text.isascii() else text.encode(errors="replace").decode()
