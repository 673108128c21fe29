"""The scheduler's side of structured output: it tells each request's matcher the tokens, and collects its masks. Pure.

`Open` and each `Advance` are answered by one `Mask`, for the token that comes next. A matcher knows only the output,
so preemption does not touch it, and another replica can rebuild it.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

from msgspec import Struct

from spillover.workers.messages import Constraint
from spillover.workers.scheduler.request import Request


class Open(Struct, frozen=True):
    matcher_id: int
    tenant: str
    constraint: Constraint
    output: list[int]


class Advance(Struct, frozen=True, tag=True):
    matcher_id: int
    tokens: list[int]


class Close(Struct, frozen=True, tag=True):
    matcher_id: int


class Mask(Struct, frozen=True):
    matcher_id: int
    bits: bytes = b""  # one for each token of the vocabulary, lowest first; set if it is allowed
    error: str | None = None
    is_fault: bool = False  # the error is the replica's, and not the constraint's


MatcherWork = Open | Advance | Close


@dataclass(slots=True)
class _Matcher:
    id: int
    bits: bytes | None = None
    is_compiled: bool = False
    is_late: bool = False  # a step has gone on without the mask that is being computed


class Masks:
    def __init__(self) -> None:
        self._matchers: dict[Request, _Matcher] = {}
        self._requests: dict[int, Request] = {}
        self._ids = count(1)
        self._outbox: list[MatcherWork] = []

    def open_ahead(self, queue: Iterable[Request], per_tenant: int) -> None:
        """Compiles the grammars of each tenant's first requests, so that no tenant's wait behind another's."""
        num_ahead: Counter[str] = Counter()
        for request in queue:
            command = request.command
            if command.constraint is None:
                continue
            num_ahead[command.namespace.tenant] += 1
            if num_ahead[command.namespace.tenant] <= per_tenant and request not in self._matchers:
                matcher = self._matchers[request] = _Matcher(next(self._ids))
                self._requests[matcher.id] = request
                output = request.tokens[len(command.prompt) :]
                self._outbox.append(Open(matcher.id, command.namespace.tenant, command.constraint, output))

    def is_ready(self, request: Request) -> bool:
        """Whether its grammar has been compiled, if it has one."""
        return request.command.constraint is None or (request in self._matchers and self._matchers[request].is_compiled)

    def advance(self, request: Request, token: int) -> None:
        if matcher := self._matchers.get(request):
            self._outbox.append(Advance(matcher.id, [token]))

    def close(self, request: Request) -> None:
        if matcher := self._matchers.pop(request, None):
            del self._requests[matcher.id]
            self._outbox.append(Close(matcher.id))

    def take_work(self) -> list[MatcherWork]:
        work, self._outbox = self._outbox, []
        return work

    def receive(self, mask: Mask) -> Request | None:
        """Whose it is, unless that request has finished."""
        if request := self._requests.get(mask.matcher_id):
            matcher = self._matchers[request]
            matcher.bits, matcher.is_compiled, matcher.is_late = _with_stop_tokens(mask.bits, request), True, False
        return request

    def is_computing(self, request: Request) -> bool:
        return (matcher := self._matchers.get(request)) is not None and matcher.bits is None

    def is_late(self, request: Request) -> bool:
        return (matcher := self._matchers.get(request)) is not None and matcher.is_late

    def use(self, request: Request) -> bytes | None:
        """Hands over the request's mask. If it has not come, it is late from now on."""
        if (matcher := self._matchers.get(request)) is None:
            return None
        bits, matcher.bits = matcher.bits, None
        matcher.is_late = bits is None
        return bits


def _with_stop_tokens(bits: bytes, request: Request) -> bytes:
    """Allows the stop tokens wherever the grammar may end. A matcher knows only the end tokens of the model's configs.

    The token with which a model ends its turn may be named by its tokenizer alone, and then it is a stop token.
    """
    others = request.stop_token_ids - request.eos_token_ids
    if not (bits and others and any(bits[token // 8] >> token % 8 & 1 for token in request.eos_token_ids)):
        return bits
    widened = bytearray(bits)
    for token in others:
        widened[token // 8] |= 1 << token % 8
    return bytes(widened)
