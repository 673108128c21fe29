"""The messages between the scheduler and its ranks: step plans with their results, and the start-up handshake."""

from msgspec import Struct

from spillover.hicache.groups import Entry
from spillover.hicache.transfers import Clear, Connect, Copy, Digest, Done, Fetch, Keep, Lookup, Put
from spillover.workers.messages import Image, PoolingMode, Sampling

# Stands for the token that this row's previous step sampled, which may not have reached the scheduler yet.
LAST_SAMPLED = -1
NO_ADAPTER = -1
HEARTBEAT_S = 0.5


class RowSetup(Struct, array_like=True):
    """The state that rank 0 keeps while the request has its row. A list is empty if no penalty reads it."""

    prompt: list[int]
    output: list[int]
    logit_bias: dict[int, float]


class LogitsProcessing(Struct, array_like=True):
    """How a chunk's logits are changed before its token is drawn."""

    setup: RowSetup | None = None
    is_biased: bool = False
    avoided: list[int] = []  # tokens to draw only if a mask allows no other
    is_masked: bool = False
    uncounted: list[int] = []  # the tokens after the first that the row's last step committed, for the penalties
    after: list[int] = []  # set by the rank as it splits a draft: the drafted tokens that these logits follow


class Scoring(Struct, array_like=True):
    """Asks for the log-probabilities of prompt tokens."""

    offset: int  # the index in the chunk of the token before the first target
    targets: list[int]
    num_top: int


class Chunk(Struct, array_like=True):
    """One request's part of a step. Its size does not grow with the request's context: ranks keep the page table."""

    row: int  # of the page table
    start: int  # the position of the first token
    tokens: list[int]
    first_new_page: int
    new_pages: list[int]  # written into the row from `first_new_page` on
    sampling: Sampling | None  # None if the chunk ends before the request's last token
    processing: LogitsProcessing | None = None
    scoring: Scoring | None = None
    pooling: PoolingMode | None = None  # set on every chunk of a prompt that is being embedded
    images: list[Image] = []  # those whose spans overlap the chunk
    rope_shift: int = 0  # the sum over the images that end before the chunk; RoPE's positions lag by this much
    adapter_slot: int = NO_ADAPTER
    draft: list[int] = []  # proposed to follow `tokens`, in a step of decodes
    entries: tuple[Entry, ...] = ()  # of windows that the row lacks, and of states but the one that it last wrote

    @property
    def is_masked(self) -> bool:
        return self.processing is not None and self.processing.is_masked


class StepPlan(Struct, tag=True):
    id: int
    chunks: list[Chunk]
    load_id: int = 0  # Each layer waits for its part of this load; 0 is none.
    slot_fills: dict[int, str] = {}  # by slot, the digest of an adapter to put there before the step runs

    @property
    def num_tokens(self) -> int:
        """Drafts are not counted."""
        return sum(len(chunk.tokens) for chunk in self.chunks)


class DraftPlan(StepPlan, tag=True):
    """A step of the draft model. A chunk commits no token if it drew one that is no use as a draft."""


class StepMasks(Struct):
    """Sent to rank 0 after each plan that has masked chunks. A masked chunk commits at most a token for each mask."""

    id: int
    bits: dict[int, list[bytes]]  # by row: for its next token, and for the one after each token of its draft


class StepDone(Struct, tag=True):
    """Every rank sends one for each plan, and only rank 0's has more than the id.

    A chunk that samples commits the tokens of its draft that were accepted, and then one more. It commits none if its
    grammar's mask was late.
    """

    id: int
    committed: list[list[int]] = []  # for each chunk that samples, in order
    packed_logprobs: dict[int, list[bytes]] = {}  # by row, for the chunks that ask: one for each committed token
    embeddings: dict[int, bytes] = {}  # by row, for the chunks that ask
    prompt_logprobs: dict[int, list[bytes]] = {}  # by row, for the chunks that ask; packed
    non_finite_rows: list[int] = []  # of the chunks that computed NaN or infinity, whose other results are meaningless


class ReadAdapter(Struct, tag=True):
    """Each rank reads its shard of a peft folder into host memory, beside its steps, and answers `AdapterRead`."""

    id: int
    folder: str


class AdapterRead(Struct, tag=True):
    """Without an error, the rank keeps the adapter until `DropAdapter`. Reading one that it has changes nothing."""

    id: int
    digest: str = ""  # of the bytes that this rank read, and of the settings that scale them
    error: str | None = None


class DropAdapter(Struct, tag=True):
    """Frees an adapter's host memory, if the rank has it. No plan in flight uses it, and no read is under way."""

    digest: str


class Hello(Struct, tag=True):
    rank: int
    pid: int


class Join(Struct, tag=True):
    meeting_point: str  # the file through which torch.distributed connects the ranks


class Loaded(Struct, tag=True):
    max_device_pages: int | None  # the most that fit the rank's GPU; None on a CPU
    model: str  # `Setup.description`, which must be equal on all ranks
    blocks: list[dict[int, bytes]]  # for each weight file, by offset, the digest of each block that it read
    kv_scales: list[tuple[float, float]]  # of each layer's K and V, if an FP8 cache is scaled


class Allocate(Struct, tag=True):
    root: bytes
    device_pages: int
    host_pages: int
    shared_pools: dict[int, str]  # for each KV head that several ranks hold, the path of its one host pool


class Allocated(Struct, tag=True):
    pass


class Beat(Struct, tag=True):
    """A heartbeat, by which the scheduler tells a busy rank from a frozen one."""


class Failed(Struct, tag=True):
    reason: str
    is_config_error: bool = False
    is_raised: bool = False  # The rank's own code raised, so a request may be the cause.
    is_lost_rank: bool = False  # A collective broke off, so another rank is the cause.


_Transfer = Copy | Digest | Connect | Lookup | Fetch | Put | Keep | Clear
ToRank = StepPlan | DraftPlan | _Transfer | ReadAdapter | DropAdapter | Join | Allocate
FromRank = StepDone | Done | AdapterRead | Hello | Loaded | Allocated | Beat | Failed
