"""What the scheduler knows of one request, and what follows from that alone. Pure."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from spillover.hicache.cache import CachedTokens, Lease, Shortfall
from spillover.workers.messages import FinishReason, Generate, Image, Output, PoolingMode
from spillover.workers.phases import Stopwatch
from spillover.workers.plans import NO_ADAPTER, LogitsProcessing, RowSetup, Scoring, StepDone

# A level of priority counts as this much time already waited, so a request of any priority reaches the front in time.
SECONDS_PER_PRIORITY = 10.0


@dataclass(eq=False, slots=True)
class Request:
    command: Generate
    eos_token_ids: frozenset[int]
    arrived_at: float
    stopwatch: Stopwatch
    pooling: PoolingMode | None = None  # set if the request asks for an embedding
    tokens: list[int] = field(init=False)  # the prompt, then the committed output
    lease: Lease = field(init=False)
    cached: CachedTokens | None = None  # Only the first hit counts, since a preempted request hits its own pages.
    shortfall: Shortfall | None = None  # of that hit
    matched_earlier: CachedTokens = field(default_factory=CachedTokens)  # by matches that a preemption cut short
    queue_time_s: float | None = None
    prompt_logprobs: list[bytes] | None = None  # so far, packed; None if they are not wanted, or have been sent
    stop_token_ids: frozenset[int] = field(init=False)
    needs_processing: bool = field(init=False)  # It has penalties, a bias, `min_tokens` or a grammar.
    is_blocked: bool = field(init=False)  # It is neither admitted nor scheduled. `Masks` sets and clears this.
    has_begun: bool = False  # This replica has given it a token.
    is_finished: bool = False
    bypasses_cache: bool = False  # It got NaN after a hit, so it computes its own pages, which replace the cached ones.
    distrusted_at: int = 0  # where that hit ended
    num_expected_tokens: int = field(init=False)  # its tokens, and those that the steps in flight should commit
    max_num_tokens: int = field(init=False)
    rope_shift: int = field(init=False)  # of the tokens after its last image
    num_steps: int = 0  # in flight
    num_stale_steps: int = 0  # The results of this many of its next steps are ignored.
    # These describe its row, while it is running:
    row: int = -1
    adapter_slot: int = NO_ADAPTER
    num_computed_tokens: int | None = None  # counting the steps in flight; None until its first chunk
    num_pages_sent: int = 0  # to the ranks' page tables
    is_row_set_up: bool = False  # Rank 0 has its bias and its penalty counts.
    uncounted: list[int] = field(default_factory=list)  # accepted tokens that those counts lack

    def __post_init__(self) -> None:
        command, sampling = self.command, self.command.sampling
        self.tokens = command.prompt + command.output
        self.num_expected_tokens = len(self.tokens)
        self.max_num_tokens = len(command.prompt) + max(1, sampling.max_tokens)  # With 0, it samples once too.
        self.rope_shift = self.rope_shift_at(len(command.prompt))
        self.is_blocked = has_grammar = command.constraint is not None
        heeds_eos = not sampling.ignore_eos or has_grammar  # No token can follow the end of a grammar.
        self.stop_token_ids = frozenset(sampling.stop_token_ids).union(self.eos_token_ids if heeds_eos else ())
        self.needs_processing = bool(sampling.is_penalised or sampling.min_tokens or command.logit_bias or has_grammar)
        if sampling.prompt_logprobs is not None and not command.output:
            self.prompt_logprobs = []

    @property
    def tenant(self) -> str:
        return self.command.namespace.tenant

    @property
    def place(self) -> tuple[bool, float]:
        """Sorts its tenant's queue. One that was preempted or is from another replica has stalled, so it goes first."""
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

    @property
    def max_draft_size(self) -> int:
        """A draft ends before the request's last token, and before the token at which `min_tokens` is reached."""
        num_output = len(self.tokens) - len(self.command.prompt)
        if not self.has_begun or num_output < 2:  # Preparing a draft must not delay the first token.
            return 0
        num_left, num_owed = self.max_num_tokens - len(self.tokens), self.command.sampling.min_tokens - num_output
        return (min(num_left, num_owed) if num_owed > 0 else num_left) - 1

    def roll_back(self, num_computed_tokens: int, num_tokens: int) -> None:
        """The step that is finishing leaves the request with `num_tokens`, which its later steps did not assume."""
        self.num_computed_tokens, self.num_expected_tokens = num_computed_tokens, num_tokens
        self.num_stale_steps = self.num_steps - 1

    def reset_row(self) -> None:
        """The request has given up its row and its pages, and will start again from its tokens."""
        self.matched_earlier = self.lease.cached.after(self.matched_earlier)
        self.num_expected_tokens, self.num_computed_tokens, self.num_pages_sent = len(self.tokens), None, 0
        self.is_row_set_up = False

    def images_between(self, start: int, end: int) -> list[Image]:
        return [image for image in self.command.images if image.start < end and start < image.end]

    def rope_shift_at(self, position: int) -> int:
        return sum(image.rope_shift for image in self.command.images if image.end <= position)

    def scoring(self, start: int, end: int) -> Scoring | None:
        """The prompt log-probabilities that the chunk from `start` to `end` must compute."""
        num_top = self.command.sampling.prompt_logprobs
        if num_top is None or self.prompt_logprobs is None:
            return None
        first = max(start + 1, self._first_unscored)  # After a preemption, scored tokens may be computed again.
        targets = self.command.prompt[first : end + 1]
        return Scoring(first - 1 - start, targets, num_top) if targets else None

    def processing(self) -> LogitsProcessing | None:
        """For the chunk that samples the next token. Only a row's first such chunk carries the request's tokens."""
        if not self.needs_processing:
            return None
        command, sampling = self.command, self.command.sampling
        setup, uncounted, self.uncounted = None, self.uncounted, []
        if (sampling.is_penalised or command.logit_bias) and not self.is_row_set_up:
            self.is_row_set_up = True
            prompt = command.prompt if sampling.repetition_penalty != 1 else []
            output = self.tokens[len(command.prompt) :] if sampling.is_penalised else []
            setup, uncounted = RowSetup(prompt, output, command.logit_bias), []
        is_early = self.num_expected_tokens - len(command.prompt) < sampling.min_tokens
        is_masked = command.constraint is not None
        avoided = list(sampling.stop_token_ids) if is_early else []
        # Without a grammar, `ignore_eos` lets an end token through as any other. With one, that token would end it.
        if is_masked if sampling.ignore_eos else is_early:
            avoided += self.eos_token_ids
        if self.is_row_set_up or avoided or is_masked:
            return LogitsProcessing(setup, bool(command.logit_bias), avoided, is_masked, uncounted)
        return None

    def append(self, token: int, index: int, done: StepDone) -> Output:
        """`index` is the token's place among those that the step committed for this request."""
        command = self.command
        if not command.sampling.max_tokens:
            return self._first_output(Output(command.request_id, None, None, "length"))
        self.tokens.append(token)
        logprobs = None if command.sampling.logprobs is None else done.packed_logprobs[self.row][index]
        reason: FinishReason | None = None
        if token in self.stop_token_ids:
            reason = "stop"
        elif len(self.tokens) == self.max_num_tokens:
            reason = "length"
        output = Output(command.request_id, token, logprobs, reason)
        return output if self.has_begun else self._first_output(output, done.embeddings.get(self.row))

    def _first_output(self, output: Output, embedding: bytes | None = None) -> Output:
        """Adds what a replica reports only once for a request."""
        prompt_logprobs, self.prompt_logprobs, self.has_begun = self.prompt_logprobs, None, True
        return replace(
            output,
            cached=self.cached,
            shortfall=self.shortfall,
            queue_time_s=self.queue_time_s,
            embedding=embedding,
            prompt_logprobs=prompt_logprobs,
            phases=self.stopwatch.read(),
        )

    @property
    def _first_unscored(self) -> int:
        return max(1, self.command.sampling.prompt_logprobs_from) + len(self.prompt_logprobs or ())
