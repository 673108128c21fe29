"""Turns one request's tokens into text that is safe to show as it arrives."""

from bisect import bisect_right
from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from spillover.cluster.inputs.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_HIDDEN = "\ud800"  # half a surrogate pair, so no decoded text has it
_CONTEXT_TOKENS = 8  # enough to hold a whole character, even one spelt as four byte tokens


class Detokenizer:
    """Holds back half a character, and whatever may become a stop string.

    Nothing past a stop string is ever returned. One that ends within the first `min_tokens` tokens is plain text.
    A hidden token that a stop string names is matched as if it were shown. With no `prompt_ids` the output is a new
    text, from which a sentencepiece decoder drops the leading space.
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
        self.include_stop_text = include_stop_text
        self._min_tokens = min_tokens
        self._num_tokens = 0
        self._decoder = self._decoder_after(prompt_ids) if prompt_ids else DecodeStream(skip_special_tokens=False)
        self._undecoded: list[int] = []
        self._held = ""
        self._held_shown = ""  # the same, with _HIDDEN for each character of a hidden token

    def hides(self, token: int) -> bool:
        return token in self._hidden_ids

    def push(self, token: int) -> str:
        self._num_tokens += 1
        if self.matched:
            return ""
        if token in self._hidden_ids:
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
        if self.matched:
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
            cut = start + (len(self.matched) if self.include_stop_text else 0)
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
