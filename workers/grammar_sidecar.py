"""Runs llguidance, with a process for each compiled grammar.

A grammar is a program from a user. A few kilobytes can overflow llguidance's stack or keep it busy for minutes, and
building its tokenizer holds the GIL. So this parent builds the tokenizer once, and forks a child for each socket that
it is handed. The child compiles one grammar and serves its matchers until the socket closes, or until the kernel ends
it for passing a limit.

    python -m spillover.workers.grammar_sidecar SOCKET_FD MODEL_FOLDER VOCAB_SIZE EOS_TOKEN_ID...
"""

import contextlib
import json
import os
import resource
import signal
import socket
import sys
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from spillover.hicache.channel import Channel
from spillover.workers.grammars import MAX_CPU_S, MAX_MEMORY_BYTES
from spillover.workers.masks import Advance, Close, Mask
from spillover.workers.messages import Constraint

_JSON_DEFAULTS: Any = {
    "whitespace_pattern": r"[ \t\r\n]{1,32}",  # between two JSON tokens; left unbounded, a model can pad for ever
    "coerce_one_of": True,  # read as anyOf; otherwise it is refused unless llguidance can prove its parts disjoint
}
_MAX_ERROR_LENGTH = 400
_SPECIAL_MARK = b"\xff"  # how llguidance begins the bytes of a special token


def build_tokenizer(folder: Path, vocab_size: int, eos_token_ids: list[int]) -> LLTokenizer:
    """Ids that only pad the model's vocabulary have no text, so no mask allows them."""
    if not eos_token_ids:
        raise ValueError("it has no end token")
    if not (folder / "tokenizer.json").is_file():
        raise ValueError("it has no tokenizer.json")
    spec = json.loads((folder / "tokenizer.json").read_bytes()) | {"padding": None, "truncation": None}
    added = {token["id"]: token for token in spec.get("added_tokens") or []}
    with contextlib.suppress(FileNotFoundError):  # Some models declare added tokens only here.
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
        for key, token in config.get("added_tokens_decoder", {}).items():
            added[int(key)] = plain | token | {"id": int(key)}
    spec["added_tokens"] = [added[token_id] for token_id in sorted(added)]
    size = max(vocab_size, len(spec["model"]["vocab"]), max(added, default=0) + 1)
    return LLTokenizer(json.dumps(spec), n_vocab=size, eos_token=eos_token_ids)


def compile_constraint(tokenizer: LLTokenizer, constraint: Constraint) -> LLMatcher:
    """A matcher to copy from. Raises ValueError."""
    if constraint.kind == "json_schema":
        grammar = LLMatcher.grammar_from_json_schema(constraint.text, defaults=_JSON_DEFAULTS)
    else:
        grammar = grammar_from(constraint.kind, constraint.text)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # The lexer is built as it is used, and the copies inherit this much.
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


def _serve_grammar(channel: Channel[Any], tokenizer: LLTokenizer | str) -> None:
    """Says why it has no tokenizer, or None; answers a constraint likewise; then each batch of work with its masks."""
    channel.send(tokenizer if isinstance(tokenizer, str) else None)
    messages = iter(channel)
    if isinstance(tokenizer, str) or not isinstance(constraint := next(messages, None), Constraint):
        return
    _start_timer()
    try:
        template = compile_constraint(tokenizer, constraint)
    except ValueError as error:
        channel.send(f"{constraint.kind} cannot be compiled: {_brief(str(error))}")
        return
    channel.send(None)

    matchers: dict[int, LLMatcher] = {}
    for batch in messages:
        masks = []
        for work in batch:
            _start_timer()
            if isinstance(work, Close):
                matchers.pop(work.matcher_id, None)
                continue
            if work.matcher_id not in matchers:
                matchers[work.matcher_id] = template.deep_copy()
            masks.append(_advance(tokenizer, matchers[work.matcher_id], work, constraint))
        channel.send(masks)


def _advance(tokenizer: LLTokenizer, matcher: LLMatcher, work: Advance, constraint: Constraint) -> Mask:
    matcher.consume_tokens(work.tokens)
    bits = matcher.compute_bitmask()
    if matcher.is_error():
        return Mask(work.matcher_id, error=f"{constraint.kind} cannot be followed: {_brief(matcher.get_error())}")
    # llguidance tokenizes text that must come next. Where that spells a special token, it allows only that token, and
    # would then reject it. Once the first byte is out, the rest is plain text.
    forced = matcher.compute_ff_tokens()[:1]
    if forced and tokenizer.is_special_token(forced[0]) and not matcher.validate_tokens(forced):
        first_byte = matcher.compute_ff_bytes()[:1]
        if first_byte not in (b"", _SPECIAL_MARK):  # Otherwise the grammar itself names an end token.
            bits = (1 << tokenizer.tokenize_bytes(first_byte)[0]).to_bytes(len(bits), "little")
    return Mask(work.matcher_id, bits)


def _brief(error: str) -> str:
    text = " ".join(error.replace("<non-verbose/>", "").replace("NoExtensionBias", "no token can match it").split())
    return text if len(text) <= _MAX_ERROR_LENGTH else f"{text[:_MAX_ERROR_LENGTH]}..."


def _start_timer() -> None:
    """SIGPROF ends the process. It counts CPU time, so a busy machine fails no grammar."""
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)


def _limit_memory() -> None:
    size_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MAX_MEMORY_BYTES
    with contextlib.suppress(ValueError):  # There is a lower limit already.
        resource.setrlimit(resource.RLIMIT_AS, (size_bytes, size_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def main(control: socket.socket, folder: Path, vocab_size: int, eos_token_ids: list[int]) -> None:
    tokenizer: LLTokenizer | str
    try:
        tokenizer = build_tokenizer(folder, vocab_size, eos_token_ids)
    except Exception as error:  # A tokenizer's file can be wrong in any way, and each request should hear how.
        tokenizer = f"this model cannot give structured output: {_brief(str(error))}"
    _limit_memory()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps them.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    while fds := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=fds[0]) as connection:
            if os.fork() == 0:
                control.close()
                _serve_grammar(Channel(connection, Constraint | list[Advance | Close]), tokenizer)
                os._exit(0)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2]), int(sys.argv[3]), list(map(int, sys.argv[4:])))
