"""Runs llguidance, with a process for each compiled grammar.

A grammar is untrusted input: a few kilobytes can overflow llguidance's stack or keep it busy for minutes. Building
llguidance's tokenizer also holds the GIL. So this process builds the tokenizer once, and forks a child for each socket
that it is handed. The child compiles one grammar and serves its matchers until the socket closes. A child that crashes
or exceeds a limit first writes to a pipe, so that the replica can tell that from a kill from outside.

    python -m spillover.workers.grammar.sidecar SOCKET_FD TOKENIZER_FILES_FD VOCAB_SIZE EOS_TOKEN_ID...
"""

import contextlib
import faulthandler
import json
import os
import resource
import signal
import socket
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from spillover.process.channel import Channel
from spillover.process.tether import end_with_parent
from spillover.workers.grammar.processes import MAX_CPU_S, MAX_MEMORY_BYTES, Compile
from spillover.workers.grammar.tokenizer import count_ids, tokenizer_spec
from spillover.workers.grammar.translate import translate
from spillover.workers.messages import Constraint
from spillover.workers.scheduler.masks import Advance, Close, DraftMasks, Mask, Peek

_MAX_ERROR_LENGTH = 400
_PEEK_CPU_S = 0.02  # A draft's masks are only a saving, and other requests' masks wait behind them.
_SPECIAL_MARK = b"\xff"  # how llguidance begins the bytes of a special token


def build_tokenizer(files: bytes, vocab_size: int, eos_token_ids: list[int]) -> LLTokenizer:
    """Ids that only pad the model's vocabulary have no text, so no mask allows them."""
    if not eos_token_ids:
        raise ValueError("it has no end token")
    spec = tokenizer_spec(files)
    return LLTokenizer(json.dumps(spec), n_vocab=max(vocab_size, count_ids(spec)), eos_token=eos_token_ids)


def compile_constraint(tokenizer: LLTokenizer, constraint: Constraint) -> LLMatcher:
    """Returns the matcher that each request copies. Raises ValueError if the constraint does not compile."""
    matcher = LLMatcher(tokenizer, translate(constraint), log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # llguidance builds its lexer lazily, and the copies inherit what this call builds.
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


def _run_child(channel: Channel[Any], crash_pipe: int, tokenizer: LLTokenizer) -> NoReturn:
    faulthandler.enable(crash_pipe, all_threads=False)
    faulthandler.register(signal.SIGPROF, crash_pipe, all_threads=False, chain=True)
    try:
        _serve_grammar(channel, tokenizer)
    except BaseException as error:  # A panic in llguidance is not an Exception.
        os.write(crash_pipe, b"!")
        if not isinstance(error, MemoryError | RecursionError):
            traceback.print_exc()
    finally:
        os._exit(0)


def _serve_grammar(channel: Channel[Any], tokenizer: LLTokenizer) -> None:
    """Answers a `Compile`, and then each batch of work with its masks."""
    messages = iter(channel)
    if not isinstance(work := next(messages, None), Compile):
        return
    constraint = work.constraint
    _start_timer(work.cpu_s)
    try:
        template = compile_constraint(tokenizer, constraint)
    except ValueError as error:
        channel.send(f"{constraint.kind} cannot be compiled: {_brief(str(error))}")
        return
    _start_timer()
    channel.send(None)

    matchers: dict[int, LLMatcher] = {}
    for batch in messages:
        masks: list[Mask | DraftMasks] = []
        for work in batch:
            _start_timer()
            if isinstance(work, Close):
                matchers.pop(work.matcher_id, None)
                continue
            if work.matcher_id not in matchers:
                matchers[work.matcher_id] = template.deep_copy()
            answer = _peek if isinstance(work, Peek) else _advance
            masks.append(answer(tokenizer, matchers[work.matcher_id], work, constraint))
        channel.send(masks)


def _advance(tokenizer: LLTokenizer, matcher: LLMatcher, work: Advance, constraint: Constraint) -> Mask:
    for token in work.tokens:  # The CPU limit is for each token, so replaying a long output cannot exceed it.
        matcher.consume_token(token)
        _start_timer()
    bits = matcher.compute_bitmask()
    if matcher.is_error():
        return Mask(work.matcher_id, error=f"{constraint.kind} cannot be followed: {_brief(matcher.get_error())}")
    # llguidance tokenizes text that the grammar forces. If that text spells a special token, it allows only that token,
    # and then rejects it. So allow only the text's first byte, after which the rest is plain text.
    forced = matcher.compute_ff_tokens()[:1]
    if forced and tokenizer.is_special_token(forced[0]) and not matcher.validate_tokens(forced):
        first_byte = matcher.compute_ff_bytes()[:1]
        if first_byte not in (b"", _SPECIAL_MARK):  # Otherwise the grammar itself names an end token.
            bits = (1 << tokenizer.tokenize_bytes(first_byte)[0]).to_bytes(len(bits), "little")
    return Mask(work.matcher_id, bits)


def _peek(tokenizer: LLTokenizer, matcher: LLMatcher, work: Peek, constraint: Constraint) -> DraftMasks:
    """Works on a copy, since a token that the grammar rejects spoils a matcher for good."""
    copy, bits, deadline = matcher.deep_copy(), [], time.thread_time() + _PEEK_CPU_S
    for token in work.draft:
        mask = _advance(tokenizer, copy, Advance(work.matcher_id, [token]), constraint)
        if mask.error is not None:
            break
        bits.append(mask.bits)
        if time.thread_time() > deadline:
            break
    return DraftMasks(work.matcher_id, work.step_id, bits)


def _brief(error: str) -> str:
    text = " ".join(error.replace("<non-verbose/>", "").replace("NoExtensionBias", "no token can match it").split())
    return text if len(text) <= _MAX_ERROR_LENGTH else f"{text[:_MAX_ERROR_LENGTH]}..."


def _start_timer(cpu_s: float = MAX_CPU_S) -> None:
    """Restarts the CPU limit, at which SIGPROF ends the process. It is CPU time, so a busy machine fails no grammar."""
    signal.setitimer(signal.ITIMER_PROF, cpu_s)


def _limit_memory() -> None:
    size_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MAX_MEMORY_BYTES
    with contextlib.suppress(ValueError):  # There is a lower limit already.
        resource.setrlimit(resource.RLIMIT_AS, (size_bytes, size_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def main(control: socket.socket, files_fd: int, vocab_size: int, eos_token_ids: list[int]) -> None:
    """Answers each socket with the pid of the child that now serves it, or with why the model cannot be served."""
    tokenizer: LLTokenizer | str
    try:
        with open(files_fd, "rb") as files:
            tokenizer = build_tokenizer(files.read(), vocab_size, eos_token_ids)
    except Exception as error:  # Tokenizer files fail in many ways, and each request is told the cause.
        tokenizer = f"this model cannot give structured output: {_brief(str(error))}"
    _limit_memory()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    own_pid = os.getpid()
    while fds := socket.recv_fds(control, 1, 2)[1]:
        with socket.socket(fileno=fds[0]) as connection:
            channel: Channel[Any] = Channel(connection, Compile | list[Advance | Peek | Close])
            if isinstance(tokenizer, str):
                channel.send(tokenizer)
            elif pid := os.fork():
                channel.send(pid)
            else:
                end_with_parent(own_pid)
                control.close()
                _run_child(channel, fds[1], tokenizer)
        os.close(fds[1])


if __name__ == "__main__":
    control_fd, files_fd, vocab_size, *eos_token_ids = map(int, sys.argv[1:])
    main(socket.socket(fileno=control_fd), files_fd, vocab_size, eos_token_ids)
