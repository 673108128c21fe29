"""The workloads. Each is a class that makes a run's conversations. Its fields are its flags, and are saved in records.

The seed decides the lengths and their order. The text also depends on the workload and the load, so that one run leaves
nothing in the server's cache for a different one.
"""

import logging
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from spillover.bench.serving.traffic.datasets import Exchange, read_conversations, read_documents
from spillover.bench.serving.traffic.tokenizer import BenchTokenizer
from spillover.errors import ConfigError
from spillover.plan.trace import Trace, read_trace

MAX_REQUESTS = 1 << 20
MAX_TOKENS = 1 << 28  # of a run's random text

_TAG_TOKENS = 4
_TEMPLATE_TOKENS = 32  # left for what a chat template adds to a turn

logger = logging.getLogger("spillover")


class BenchTurn(NamedTuple):
    parts: tuple[str, ...]  # the question's text, in pieces that other turns may share
    input_len: int
    output_len: int


class BenchConversation(NamedTuple):
    """Each turn waits for the answer to the one before. Most workloads have one turn."""

    turns: list[BenchTurn]
    is_dialogue: bool = False  # whether a turn's prompt holds the earlier turns and their answers
    system: str = ""
    system_len: int = 0
    arrival_s: float | None = None  # in a trace


@dataclass
class Source:
    """What a workload needs to make one run: the tokenizer, the seeded generators and the context length."""

    tokenizer: BenchTokenizer
    seed: int
    run: int  # its place in the sweep
    name: str  # describes the workload and load, and seeds the text
    context_length: int | None = None
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.shapes = np.random.default_rng([self.seed, 1])
        self._texts = np.random.default_rng([self.seed, 2, zlib.crc32(self.name.encode())])

    def text(self, num_tokens: int) -> str:
        return self.tokenizer.random(self._texts, num_tokens)

    def tag(self, is_repeat: bool) -> str:
        """A random prefix for a file's text that the server may have seen, so that the text is not a cache hit."""
        return self.text(_TAG_TOKENS) + "\n" if is_repeat or self.run or self.seed else ""

    def fits(self, num_tokens: int) -> bool:
        return num_tokens <= (self.context_length or math.inf)

    def check(self, num_requests: int, longest: int = 0, total_tokens: int = 0) -> None:
        if num_requests > MAX_REQUESTS:
            raise ConfigError(f"the workload has {num_requests:,} requests; the limit is {MAX_REQUESTS:,}")
        if total_tokens > MAX_TOKENS:
            raise ConfigError(f"the workload has {total_tokens:,} tokens of text; the limit is {MAX_TOKENS:,}")
        if not self.fits(longest):
            raise ConfigError(
                f"the longest prompt and its output make {longest:,} tokens, past the context of "
                f"{self.context_length:,}; shorten them"
            )

    def take(self, candidates: Iterator[BenchConversation], number: int, lap: int) -> list[BenchConversation]:
        """Takes the first `number` candidates that fit the context. `candidates` repeats after `lap` items."""
        taken: list[BenchConversation] = []
        num_long = 0
        while len(taken) < number:
            each = next(candidates)
            lengths = [turn.input_len + turn.output_len + _TEMPLATE_TOKENS for turn in each.turns]
            if self.fits(each.system_len + (sum(lengths) if each.is_dialogue else max(lengths))):
                taken.append(each)
            elif (num_long := num_long + 1) >= lap and not taken:
                raise ConfigError(f"nothing in the file fits the context of {self.context_length:,} with its output")
        if num_long:
            self.notes.append(f"Passed over {num_long:,} that do not fit the context of {self.context_length:,}.")
        return taken

    def turn(self, text: str, output_len: int) -> BenchTurn:
        return BenchTurn((text,), self.tokenizer.count([text])[0], output_len)


@dataclass(frozen=True)
class Random:
    num_prompts: int = 100
    random_input_len: int = 1024
    output_len: int = 128
    random_range_ratio: float = 1.0
    random_prefix_len: int = 0

    def make(self, source: Source) -> list[BenchConversation]:
        def lengths(most: int) -> list[int]:
            least = max(1, round(most * self.random_range_ratio))
            return [int(each) for each in source.shapes.integers(least, most + 1, self.num_prompts)]

        longest = self.random_prefix_len + self.random_input_len + self.output_len
        source.check(self.num_prompts, longest, self.num_prompts * self.random_input_len)
        prefix = source.text(self.random_prefix_len)
        pairs = zip(lengths(self.random_input_len), lengths(self.output_len), strict=True)
        turns = (BenchTurn((prefix, source.text(own)), self.random_prefix_len + own, output) for own, output in pairs)
        return [BenchConversation([turn]) for turn in turns]


@dataclass(frozen=True)
class ShareGPT:
    dataset_path: str
    num_prompts: int = 100
    output_len: int | None = None

    @cached_property
    def _exchanges(self) -> list[Exchange]:
        firsts = [each[0] for each in read_conversations(self.dataset_path)]
        if not (usable := [each for each in firsts if each.answer or self.output_len]):
            raise ConfigError(f"{self.dataset_path} has no answers to take lengths from; give --output-len")
        if num_unanswered := len(firsts) - len(usable):
            logger.warning("%s: passed over %d whose first question has no answer", self.dataset_path, num_unanswered)
        return usable

    def make(self, source: Source) -> list[BenchConversation]:
        def candidates() -> Iterator[BenchConversation]:
            for number, index in enumerate(cycle(source.shapes.permutation(lap))):
                question, answer = self._exchanges[index]
                output_len = self.output_len or max(1, *source.tokenizer.count([answer or ""]))
                yield BenchConversation([source.turn(source.tag(number >= lap) + question, output_len)])

        lap = len(self._exchanges)
        return source.take(candidates(), self.num_prompts, lap)


@dataclass(frozen=True)
class SharedPrefix:
    gsp_num_groups: int = 8
    gsp_prompts_per_group: int = 16
    system_prompt_len: int = 2048
    question_len: int = 128
    output_len: int = 128

    def make(self, source: Source) -> list[BenchConversation]:
        number, length = self.gsp_num_groups * self.gsp_prompts_per_group, self.system_prompt_len + self.question_len
        total_tokens = self.gsp_num_groups * self.system_prompt_len + number * self.question_len
        source.check(number, length + self.output_len, total_tokens)
        prefixes = [source.text(self.system_prompt_len) for _ in range(self.gsp_num_groups)]
        return [
            BenchConversation([BenchTurn((prefixes[group], source.text(self.question_len)), length, self.output_len)])
            for group in source.shapes.permutation(number) % self.gsp_num_groups
        ]


@dataclass(frozen=True)
class MultiTurn:
    dataset_path: str | None = None
    num_conversations: int = 32
    num_turns: int = 4
    system_prompt_len: int = 0
    question_len: int = 128
    output_len: int = 64
    think_time: float = 0.0

    @cached_property
    def _questions(self) -> list[list[str]]:
        return [[each.question for each in exchanges] for exchanges in read_conversations(self.dataset_path or "")]

    def make(self, source: Source) -> list[BenchConversation]:
        number, question_len = self.num_conversations * self.num_turns, 0 if self.dataset_path else self.question_len
        longest = self.system_prompt_len + self.num_turns * (question_len + self.output_len)
        source.check(number, longest, number * question_len)
        empty = BenchConversation([], True, source.text(self.system_prompt_len), self.system_prompt_len)
        if self.dataset_path:
            candidates = (empty._replace(turns=turns) for turns in self._from_file(source))
            return source.take(candidates, self.num_conversations, len(self._questions))
        turns = (BenchTurn((source.text(question_len),), question_len, self.output_len) for _ in range(number))
        return [empty._replace(turns=list(islice(turns, self.num_turns))) for _ in range(self.num_conversations)]

    def _from_file(self, source: Source) -> Iterator[list[BenchTurn]]:
        """Yields conversations of `num_turns` turns. A short one is filled up with the questions of the next."""
        order = enumerate(cycle(source.shapes.permutation(len(self._questions))))
        for number, index in order:
            first, *others = self._questions[index]
            questions = [source.tag(number >= len(self._questions)) + first, *others]
            while len(questions) < self.num_turns:
                questions += self._questions[next(order)[1]]
            yield [source.turn(question, self.output_len) for question in questions[: self.num_turns]]


@dataclass(frozen=True)
class LongDocuments:
    dataset_path: str | None = None
    num_documents: int = 8
    document_len: int = 4096
    num_turns: int = 4
    question_len: int = 32
    output_len: int = 64
    think_time: float = 0.0

    def make(self, source: Source) -> list[BenchConversation]:
        number = self.num_documents * self.num_turns
        total_tokens = self.num_documents * self.document_len + number * self.question_len
        source.check(number, self.document_len + self.question_len + self.output_len, total_tokens)
        conversations = []
        for document in self._documents(source):
            length = source.tokenizer.count([document])[0] + self.question_len
            questions = [source.text(self.question_len) for _ in range(self.num_turns)]
            turns = [BenchTurn((document, each), length, self.output_len) for each in questions]
            conversations.append(BenchConversation(turns))
        return conversations

    def _documents(self, source: Source) -> list[str]:
        if not self.dataset_path:
            return [source.text(self.document_len) for _ in range(self.num_documents)]
        if not (texts := list(islice(read_documents(self.dataset_path), self.num_documents))):
            raise ConfigError(f"{self.dataset_path} has no text; give a text file, or a folder of .txt or .md files")
        tagged = (source.tag(index >= len(texts)) + texts[index % len(texts)] for index in range(self.num_documents))
        return [source.tokenizer.cut(text, self.document_len) for text in tagged]


@dataclass(frozen=True)
class Mooncake:
    dataset_path: str
    num_prompts: int | None = None
    output_len: int | None = None
    mooncake_block_size: int | None = None
    mooncake_length_scale: float = 1.0
    mooncake_slowdown_factor: float = 1.0

    @cached_property
    def _trace(self) -> Trace:
        return read_trace(self.dataset_path, self.mooncake_block_size)

    def make(self, source: Source) -> list[BenchConversation]:
        """Blocks with one id get the same text, so prompts share what they shared in the trace."""
        full_size = self._trace.block_size
        if not (size := round(full_size * self.mooncake_length_scale)):
            raise ConfigError(f"--mooncake-length-scale leaves nothing of a block of {full_size} tokens")
        requests = [
            each._replace(
                input_length=max(1, each.input_length * size // full_size),
                output_length=self.output_len or max(1, each.output_length * size // full_size),
            )
            for each in self._trace.requests[: self.num_prompts]
        ]
        kept = [each for each in requests if source.fits(each.input_length + each.output_length + _TEMPLATE_TOKENS)]
        if num_long := len(requests) - len(kept):
            text = f"{num_long:,} of {len(requests):,} requests do not fit the context of {source.context_length:,}"
            if not kept:
                raise ConfigError(f"{text}; lower --mooncake-length-scale")
            source.notes.append(f"{text}, and were left out; --mooncake-length-scale shortens them.")
        num_blocks = len({block for each in kept for block in each.blocks})
        source.check(len(kept), total_tokens=(num_blocks + len(kept)) * size)

        @cache
        def text_of(_block: int) -> str:
            return source.text(size)

        conversations = []
        for each in kept:
            num_whole, rest = divmod(each.input_length, size)
            parts = [text_of(block) for block in each.blocks[:num_whole]]
            if rest and num_whole < len(each.blocks):
                parts.append(source.tokenizer.cut(text_of(each.blocks[num_whole]), rest))
            elif rest:  # The trace gives the short last block no id.
                parts.append(source.text(rest))
            arrival_s = (each.arrival_s - kept[0].arrival_s) * self.mooncake_slowdown_factor
            turn = BenchTurn(tuple(parts), each.input_length, each.output_length)
            conversations.append(BenchConversation([turn], arrival_s=arrival_s))
        return conversations


Workload = Random | ShareGPT | SharedPrefix | MultiTurn | LongDocuments | Mooncake

WORKLOADS: dict[str, type[Workload]] = {
    "random": Random,
    "sharegpt": ShareGPT,
    "generated-shared-prefix": SharedPrefix,
    "multi-turn": MultiTurn,
    "long-documents": LongDocuments,
    "mooncake": Mooncake,
}
