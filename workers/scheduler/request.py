"""What the scheduler knows of one request, and what follows from that alone. Pure."""

from dataclasses import dataclass, field

from spillover.hicache.cache import CachedTokens, Lease
from spillover.workers.messages import FinishReason, Generate, Output, PoolingMode
from spillover.workers.phases import Stopwatch
from spillover.workers.plans import LogitsProcessing, RowSetup, Scoring

# Each level of priority counts as having waited this long already, so a request of any priority ages to the front.
SECONDS_PER_PRIORITY = 10.0


@dataclass(eq=False, slots=True)
class Request:
    command: Generate
    eos_token_ids: frozenset[int]
    arrived_at: float
    stopwatch: Stopwatch
    pooling: PoolingMode | None = None  # if it asks for an embedding
    tokens: list[int] = field(init=False)  # the prompt, then the output
    lease: Lease = field(init=False)
    cached: CachedTokens | None = None  # of its first run: a resumed request hits its own pages, which saves nothing
    matched_earlier: CachedTokens = field(default_factory=CachedTokens)  # before it was preempted in mid-match
    queue_time_s: float | None = None
    prompt_logprobs: list[bytes] | None = None  # so far, packed; None if they are not wanted, or have been sent
    stop_token_ids: frozenset[int] = field(init=False)
    needs_processing: bool = field(init=False)
    has_begun: bool = False  # this replica has given it a token
    is_finished: bool = False
    bypasses_cache: bool = False  # it suspects the cached pages, so it computes its own, which replace them
    num_expected_tokens: int = field(init=False)  # its tokens, and those that steps in flight will sample
    max_num_tokens: int = field(init=False)
    num_steps: int = 0  # in flight
    # While it is running:
    row: int = -1
    num_computed_tokens: int | None = None  # tokens whose KV is computed or in flight; None until its first chunk
    num_pages_sent: int = 0
    is_row_set_up: bool = False
    is_spoilt: bool = False  # a step gave it NaN or infinity, so the results of its steps in flight are junk too

    def __post_init__(self) -> None:
        command, sampling = self.command, self.command.sampling
        self.tokens = command.prompt + command.output
        self.num_expected_tokens = len(self.tokens)
        self.max_num_tokens = len(command.prompt) + max(
            1, sampling.max_tokens
        )  # 0 samples once too, and drops the token.
        heeds_eos = not sampling.ignore_eos or command.constraint is not None  # Nothing can follow a grammar's end.
        self.stop_token_ids = frozenset(sampling.stop_token_ids).union(self.eos_token_ids if heeds_eos else ())
        self.needs_processing = bool(
            sampling.is_penalised or sampling.min_tokens or command.logit_bias or command.constraint
        )
        if sampling.prompt_logprobs is not None and not command.output:
            self.prompt_logprobs = []

    @property
    def place(self) -> tuple[bool, float]:
        """In the queue. A preempted request has a client watching it stall, and so has one from another replica."""
        is_new = self.queue_time_s is None and not self.command.output
        return is_new, self.arrived_at - self.command.priority * SECONDS_PER_PRIORITY

    @property
    def max_cached(self) -> int | None:
        """The most tokens that the cache may supply, if the request must compute more than its last."""
        # Any other pooling needs every token's hidden state, which no tier has.
        if self.bypasses_cache or self.pooling not in (None, "lasttoken"):
            return 0
        # A token's log-probability comes from computing the token before it.
        return None if self.prompt_logprobs is None else self._first_unscored - 1

    def reset_row(self) -> None:
        """It has given up its row and its pages, and will start again from its tokens."""
        self.matched_earlier = self.lease.cached.after(self.matched_earlier)
        self.num_expected_tokens, self.num_computed_tokens, self.num_pages_sent = len(self.tokens), None, 0
        self.is_row_set_up = self.is_spoilt = False

    def heal(self) -> None:
        """Marks it to be recomputed without the cache, and to report no cached tokens."""
        self.bypasses_cache, self.cached = True, CachedTokens()

    def scoring(self, start: int, end: int) -> Scoring | None:
        num_top = self.command.sampling.prompt_logprobs
        if num_top is None or self.prompt_logprobs is None:
            return None
        first = max(start + 1, self._first_unscored)  # After a preemption, scored tokens may be computed again.
        targets = self.command.prompt[first : end + 1]
        return Scoring(first - 1 - start, targets, num_top) if targets else None

    def processing(self) -> LogitsProcessing | None:
        """For the chunk that samples the next token. Only the first in a row carries what grows with the request."""
        if not self.needs_processing:
            return None
        command, sampling = self.command, self.command.sampling
        setup = None
        if (sampling.is_penalised or command.logit_bias) and not self.is_row_set_up:
            self.is_row_set_up = True
            prompt = command.prompt if sampling.repetition_penalty != 1 else []
            output = self.tokens[len(command.prompt) :] if sampling.is_penalised else []
            setup = RowSetup(prompt, output, command.logit_bias)
        is_early, is_masked = (
            self.num_expected_tokens - len(command.prompt) < sampling.min_tokens,
            command.constraint is not None,
        )
        avoided = list(sampling.stop_token_ids) if is_early else []
        if is_masked if sampling.ignore_eos else is_early:
            avoided += self.eos_token_ids
        if self.is_row_set_up or avoided or is_masked:
            return LogitsProcessing(setup, bool(command.logit_bias), avoided, is_masked)
        return None

    def accept(self, token: int, logprobs: bytes | None, embedding: bytes | None) -> Output:
        command, sampling = self.command, self.command.sampling
        cached = queue_time_s = scores = phases = None
        if not self.has_begun:
            cached, queue_time_s, phases = self.cached, self.queue_time_s, self.stopwatch.read()
            scores, self.prompt_logprobs, self.has_begun = self.prompt_logprobs, None, True
        if not sampling.max_tokens:
            return Output(command.request_id, None, None, "length", cached, queue_time_s, None, None, scores, phases)
        self.tokens.append(token)
        reason: FinishReason | None = None
        if token in self.stop_token_ids:
            reason = "stop"
        elif len(self.tokens) == self.max_num_tokens:
            reason = "length"
        return Output(
            command.request_id, token, logprobs, reason, cached, queue_time_s, None, embedding, scores, phases
        )

    @property
    def _first_unscored(self) -> int:
        return max(1, self.command.sampling.prompt_logprobs_from) + len(self.prompt_logprobs or ())
