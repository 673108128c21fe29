"""A model's tokenizer and chat template, as transformers would apply them."""

import copy
import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from jinja2 import TemplateSyntaxError

from spillover.cluster.inputs.reference_tokenizer import decoder_types, load_reference
from spillover.errors import ConfigError, RequestError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_TEMPLATE_INPUTS = ("self", "messages", "conversations")
# Regex substitutions for statements of published templates that fail under transformers. Its Jinja sandbox forbids
# changing a list, and it omits a message's content if that is None.
_TEMPLATE_PATCHES = {
    r"set _ = (\w+\.\w+)\.append\((\w+)\)(?= *-?%\})": r"set \1 = \1 + [\2]",
    r"set (\w+) = (\w+\.\w+)\.pop\(0\)(?= *-?%\})": r"set \1, \2 = \2[0], \2[1:]",
    r"(message\['content'\]) is (not )?none": r"\1 | default(none) is \2none",
    # Nemotron Nano v2's template shadows `enable_thinking` with a variable that only words in messages can set.
    r"namespace\(enable_thinking=true\)": "namespace(enable_thinking=enable_thinking | default(true))",
}


class Tokenizer:
    """Nothing changes it once built, so threads may share it."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        """`chat_template` replaces the model's. It is a template's source, or the name of one in the folder."""
        try:
            self._reference = load_reference(folder)
            self.backend: tokenizers.Tokenizer = self._reference.backend_tokenizer
        except Exception as error:  # Each file format fails in a way of its own.
            raise ConfigError(f"cannot load a tokenizer from {folder}: {_first_line(error)}") from error

        added = self.backend.get_added_tokens_decoder()
        if self.backend.get_vocab_size() <= len(added):  # With no files, transformers builds an empty one.
            raise ConfigError(f"cannot load a tokenizer from {folder}: it has no tokenizer.json")
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.eos_id: int | None = self._reference.eos_token_id
        if chat_template is not None:
            self._reference.chat_template = _resolve_template(chat_template, self._reference.chat_template)
        templates = self._reference.chat_template or ""
        self.chat_template: str = "\n".join(templates.values()) if isinstance(templates, dict) else templates  # source
        self._reference.chat_template = _patched(templates)
        self._added_tokens = {token.content: token_id for token_id, token in added.items()}
        self._decoders = decoder_types(self.backend)
        # transformers would take an argument of one of these names for itself, and would run a `chat_template`.
        self._reserved = {*inspect.signature(self._reference.apply_chat_template).parameters, *_TEMPLATE_INPUTS}
        # transformers switches off any saved truncation and padding on first use, which must not race with a decode.
        self._reference.encode("")

    def added_token(self, text: str) -> int | None:
        """The id of the token that was added to the vocabulary for exactly this text."""
        return self._added_tokens.get(text)

    def showing(self, marks: Iterable[str]) -> "Tokenizer":
        """The same tokenizer, except that these do not count as special tokens, and so are not hidden from text."""
        if not (shown := self.special_ids.intersection(map(self.added_token, marks))):
            return self
        tokenizer = copy.copy(self)
        tokenizer.special_ids = self.special_ids - shown
        return tokenizer

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        check_unicode(text, "prompt")
        # Only the batch calls release the GIL, and this one skips the offsets.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        (text,) = self.backend.decode_batch([list(token_ids)], skip_special_tokens=skip_special_tokens)
        return str(text)

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        arguments: Mapping[str, Any] | None = None,
    ) -> str:
        """The conversation, by default followed by the opening of the assistant's turn."""
        if not self.chat_template:
            raise RequestError("this model has no chat template; send a plain prompt, or serve it with --chat-template")
        if reserved := self._reserved.intersection(arguments or ()) - {"documents"}:
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}")
        check_messages(messages)
        try:
            text = self._reference.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tokenize=False,
                **(arguments or {}),
            )
        except TemplateSyntaxError as error:
            raise RequestError(f"the chat template has an error in line {error.lineno}: {error.message}") from error
        except Exception as error:  # A template is a program, and fails however it likes on what it did not expect.
            raise RequestError(f"the model's chat template refused these messages: {_first_line(error)}") from error
        check_unicode(text, "messages")
        return str(text)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to the text, which may be part of a character. An id in the padding adds nothing."""
        piece = self.backend.id_to_token(token_id)
        if piece is None:
            return b""
        if "ByteLevel" in self._decoders:
            try:
                return bytes(map(_BYTE_LEVEL_ALPHABET.__getitem__, piece))
            except KeyError:  # An added token may be plain text.
                return piece.encode()
        if "ByteFallback" in self._decoders and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()

    def token_text(self, token_id: int) -> str:
        """A token's label. Parts of characters are escaped, so that different tokens keep different labels."""
        return self.token_bytes(token_id).decode(errors="backslashreplace")


def check_messages(messages: object) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message")
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise RequestError(f"messages[{index}] must be an object with a role")


def check_unicode(text: str, name: str) -> None:
    """JSON can spell half of a surrogate pair, which no tokenizer or message format accepts."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{name} is not valid Unicode: it has the lone surrogate U+{ord(text[error.start]):04X}"
        ) from None


def _patched(source: str | dict[str, str]) -> object:
    if isinstance(source, dict):
        return {name: _patched(each) for name, each in source.items()}
    for pattern, replacement in _TEMPLATE_PATCHES.items():
        source = re.sub(pattern, replacement, source)
    return source


def _resolve_template(template: str, own: str | dict[str, str] | None) -> str:
    if "{" in template:
        return template
    named = own if isinstance(own, dict) else {"default": own} if own else {}
    if template not in named:
        names = ", ".join(sorted(named)) or "none"
        raise ConfigError(f"chat-template: {template} is no file, nor a template of the tokenizer, which has {names}")
    return named[template]


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the other bytes, in order, from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + index): byte for index, byte in enumerate(others)}


_BYTE_LEVEL_ALPHABET = _byte_level_alphabet()
