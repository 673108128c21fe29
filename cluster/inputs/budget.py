"""The text that one call has tokenized or decoded, within limits, and off the event loop when it is long.

A tokenizer cannot be interrupted, and its time and memory grow with its input. So sizes are checked before it runs.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import json

from spillover.cluster.api.service import Service
from spillover.cluster.inputs import limits
from spillover.cluster.inputs.chat.model import Conversation
from spillover.cluster.inputs.tokenizer import Tokenizer
from spillover.cluster.inputs.validation import check_token_ids, past_context
from spillover.errors import RequestError

MAX_BYTES_PER_TOKEN = 32  # averaged over a full context; prose has about 4

_BYTES_PER_TOKEN = 4
_ROOMY_BYTES_PER_TOKEN = 6  # always allowed, so that prose that fills the context is never refused by its size
_ALWAYS_TOKENIZED_BYTES = 8192
_MAX_UNCOUNTED_TOKENS = 1 << 19  # A text that might have more is counted in slices before it is tokenized whole.
_SLICE_TOKENS = 1 << 15
_SLICE_CHARACTERS = 1 << 15
_TOKENS_PER_CUT = 16  # more than cutting a text in two can add


class CallText:
    def __init__(self, service: Service, prompts: Sequence[object] = (), *, must_fit: bool = True) -> None:
        """`prompts` are all that `encode` will be given. Without `must_fit`, one may be longer than the context."""
        self._service = service
        self._must_fit = must_fit
        self._totals = limits.Totals()
        self._context_length = service.loaded()[1].context_length
        self._max_tokens = max(limits.MAX_TEXT_TOKENS, self._context_length)
        roomy_bytes = _ROOMY_BYTES_PER_TOKEN * self._context_length
        self._possible_bytes = max(MAX_BYTES_PER_TOKEN * self._context_length, _ALWAYS_TOKENIZED_BYTES)
        self._max_prompt_bytes = min(self._possible_bytes, max(limits.MAX_PROMPT_BYTES, roomy_bytes))
        self._max_bytes = max(limits.MAX_TEXT_BYTES, roomy_bytes)
        sizes = [len(prompt.encode()) for prompt in prompts if isinstance(prompt, str)]
        self._check_size(max(sizes, default=0))
        self._totals.add("bytes of text", sum(sizes), self._max_bytes)

    async def encode(self, prompt: str | list[int], *, add_special_tokens: bool = True) -> list[int]:
        """Token ids stay as they are."""
        if not isinstance(prompt, str):
            return prompt
        return await self._run(partial(self._tokenize, prompt, add_special_tokens), len(prompt))

    async def encode_chat(self, conversation: Conversation) -> list[int]:
        chat = self._service.chat()
        size = len(json.encode([conversation.messages, conversation.tools, conversation.template_arguments]))
        if size > (most := min(self._possible_bytes, self._max_bytes)):  # The template may leave some of it out.
            raise self._too_long(f"over {most} bytes")
        self._totals.add("bytes of text", size, self._max_bytes)
        return await self._run(lambda: self._tokenize(chat.render(conversation), add_special_tokens=False), size)

    async def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool, copies: int = 1) -> str:
        """`copies` is how many times the reply will hold the text."""
        tokenizer, (_, info) = self._service.tokenizer(), self._service.loaded()

        def decode() -> str:
            checked = check_token_ids(token_ids, "tokens", info.vocab_size)
            self._send_back(_spelt_length(tokenizer, checked), copies)
            return tokenizer.decode(checked, skip_special_tokens=skip_special_tokens)

        await asyncio.sleep(0)  # A batch may take a second, in which the streams must go on.
        return await self._service.over_tokens(decode, len(token_ids))

    async def echo(self, prompt: str | list[int], copies: int) -> str:
        """Without a tokenizer, token ids have no text."""
        if isinstance(prompt, str):
            self._send_back(len(prompt), copies)
            return prompt
        tokenizer, _ = self._service.loaded()
        return await self.decode(prompt, skip_special_tokens=False, copies=copies) if tokenizer else ""

    def _send_back(self, num_characters: int, copies: int) -> None:
        self._totals.add("characters to send back", num_characters * copies, limits.MAX_DECODED_CHARACTERS)

    async def _run(self, tokenize: Callable[[], list[int]], size: int) -> list[int]:
        token_ids = await self._service.over_tokens(tokenize, size // _BYTES_PER_TOKEN)
        self._totals.add("tokens of text", len(token_ids), self._max_tokens)
        return token_ids

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        tokenizer, size = self._service.tokenizer(), len(text.encode())
        self._check_size(size)
        if not self._must_fit and _is_far_too_long(tokenizer, text, size, self._max_tokens):
            raise limits.too_many("tokens of text", self._max_tokens)
        if self._must_fit and _is_far_too_long(tokenizer, text, size, self._context_length):
            raise self._too_long("more tokens than that")
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._max_prompt_bytes:
            raise self._too_long(f"over {self._max_prompt_bytes} bytes")

    def _too_long(self, amount: str) -> RequestError:
        return past_context(self._context_length, f"the prompt has {amount}; shorten it")


def _is_far_too_long(tokenizer: Tokenizer, text: str, size_bytes: int, most: int) -> bool:
    """Counts a slice at a time, until the text is sure to have over `most` tokens or is safe to tokenize whole."""
    counted, uncounted_bytes = 0, size_bytes
    for start in range(0, len(text), _SLICE_CHARACTERS):
        if counted + uncounted_bytes <= _MAX_UNCOUNTED_TOKENS:  # A byte makes at most a token.
            break
        piece = text[start : start + _SLICE_CHARACTERS]
        counted += len(tokenizer.encode(piece, add_special_tokens=False)) - _TOKENS_PER_CUT
        uncounted_bytes -= len(piece.encode())
        if counted > most:
            return True
    return False


def _spelt_length(tokenizer: Tokenizer, token_ids: list[int]) -> int:
    """In the vocabulary's own spelling, which is at least as long as the text. One token can be a whole line."""
    counts: Counter[int] = Counter()
    for start in range(0, len(token_ids), _SLICE_TOKENS):  # Counting holds the GIL.
        counts.update(token_ids[start : start + _SLICE_TOKENS])
    return sum(count * len(tokenizer.backend.id_to_token(token) or "") for token, count in counts.items())
