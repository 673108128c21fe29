"""Text in and out: prompts to token ids, and generated tokens to text that is safe to show as it arrives."""

import copy
import inspect
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.decoders import DecodeStream

from spillover.cluster.inputs.reference_tokenizer import decoder_types, load_reference
from spillover.errors import ConfigError, RequestError

_REPLACEMENT = "\ufffd"
_HIDDEN = "\ud800"  # half a surrogate pair, so no decoded text has it
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_TEMPLATE_INPUTS = ("self", "messages", "conversations")
_CONTEXT_TOKENS = 8  # enough to hold a whole character, even one spelt as four byte tokens


class Tokenizer:
    """A model's tokenizer and chat template. Nothing changes it once built, so threads may share it."""

    def __init__(self, folder: Path) -> None:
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
        templates = self._reference.chat_template or ""
        self.chat_template: str = "\n".join(templates.values()) if isinstance(templates, dict) else templates  # source
        self._added_tokens = {token.content: token_id for token_id, token in added.items()}
        self._decoders = decoder_types(self.backend)
        # A template's argument of one of these names would steer transformers instead: `chat_template` is a program.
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

    def encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        return self.encode(self.render_chat(messages), add_special_tokens=False)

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
            raise RequestError("this model has no chat template; send it a plain prompt instead")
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


class TextStream:
    """Turns one request's tokens into text, holding back half a character and whatever may become a stop string.

    Nothing past a stop string is ever returned. One that ends within the first `min_tokens` tokens is plain text.
    A hidden token that a stop string names is matched as if it were shown. With no `prompt_ids` the text is a new one,
    from which a sentencepiece decoder drops the leading space.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        *,
        skip_special_tokens: bool = True,
        include_stop_text: bool = False,
        min_tokens: int = 0,
    ) -> None:
        self.matched: str | None = None  # the stop string that ended the text
        self._tokenizer = tokenizer
        self._stop = sorted(stop)
        self._hidden_ids = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._include_stop_text = include_stop_text
        self._min_tokens = min_tokens
        self._num_tokens = 0
        self._decoder = self._decoder_after(prompt_ids) if prompt_ids else DecodeStream(skip_special_tokens=False)
        self._undecoded: list[int] = []
        self._held = ""
        self._held_shown = ""  # the same, with _HIDDEN for each character of a hidden token

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def hides(self, token: int) -> bool:
        return token in self._hidden_ids

    def push(self, token: int) -> str:
        self._num_tokens += 1
        if self.stopped:
            return ""
        if self.hides(token):
            label = self._tokenizer.token_text(token)
            return self._release(label, is_hidden=True) if any(label in stop for stop in self._stop) else ""
        self._undecoded.append(token)
        try:
            text = self._decoder.step(self._tokenizer.backend, token)
        except Exception:
            # A stray byte makes a byte-fallback decoder rewrite text that it already gave out, and it raises a bare
            # Exception. Take the bytes as they are and start afresh.
            self._decoder = self._decoder_after(self._undecoded)
            text = self._take_undecoded()
        if text is None:
            return ""
        self._undecoded.clear()
        return self._release(text)

    def finish(self) -> str:
        """The text that was held back. A character that was cut short ends it as U+FFFD."""
        if self.stopped:
            return ""
        text = self._release(self._take_undecoded())
        text += self._held_shown.replace(_HIDDEN, "")
        self._held = self._held_shown = ""
        return text

    def _decoder_after(self, token_ids: Sequence[int]) -> DecodeStream:
        """A decoder that knows it is in mid-text, and so keeps a leading space.

        Its context must be whole characters, or it would repeat that context as output. Failing that, any word will do.
        """
        backend = self._tokenizer.backend
        for length in range(1, _CONTEXT_TOKENS + 1):
            context = list(token_ids[-length:])
            text = backend.decode(context, skip_special_tokens=False)
            if text and _REPLACEMENT not in text:
                break
        else:
            context = backend.encode("a", add_special_tokens=False).ids
        return DecodeStream(ids=context, skip_special_tokens=False)

    def _take_undecoded(self) -> str:
        tokens, self._undecoded = self._undecoded, []
        return b"".join(map(self._tokenizer.token_bytes, tokens)).decode(errors="replace")

    def _release(self, new_text: str, *, is_hidden: bool = False) -> str:
        if not self._stop:
            return new_text
        text = self._held + new_text
        shown = self._held_shown + (_HIDDEN * len(new_text) if is_hidden else new_text)
        matches = [(start, stop) for stop in self._stop if (start := text.find(stop)) >= 0]
        if matches and self._num_tokens > self._min_tokens:
            start, self.matched = min(matches)
            cut = start + (len(self.matched) if self._include_stop_text else 0)
            self._held = self._held_shown = ""
        else:
            cut = len(text) - overhang(text, self._stop)
            self._held, self._held_shown = text[cut:], shown[cut:]
        return shown[:cut].replace(_HIDDEN, "")


def overhang(text: str, marks: Sequence[str]) -> int:
    """How many characters at the end of the text are the beginning, but not the whole, of one of the sorted marks."""
    for start in range(max(len(text) - max(map(len, marks)), 0), len(text)):
        tail = text[start:]
        index = bisect_right(marks, tail)  # What begins with the tail sorts right after it.
        if index < len(marks) and marks[index].startswith(tail):
            return len(tail)
    return 0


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


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the other bytes, in order, from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + index): byte for index, byte in enumerate(others)}


_BYTE_LEVEL_ALPHABET = _byte_level_alphabet()
