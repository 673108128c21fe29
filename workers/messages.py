"""The commands that a replica takes and the events that it sends. They hold token ids: text is the caller's job."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from spillover.hicache.config import Allowance, Ending, Hold, StoreConfig
from spillover.hicache.groups import CacheLayout
from spillover.hicache.journal import PageEvents
from spillover.hicache.names import Namespace, Span
from spillover.hicache.status import CachedTokens, CacheStatus, Shortfall
from spillover.workers.images.formats import ImageFormat
from spillover.workers.phases import Phases

MAX_PRIORITY = 100  # either way
_IMAGE_BYTES_PER_TOKEN = 64  # Sending this many bytes takes about as long as checking and hashing a token.

FinishReason = Literal["stop", "length", "abort"]
Tier = Literal["device", "host", "storage"]
PoolingMode = Literal["lasttoken", "mean", "mean_sqrt_len_tokens", "weightedmean", "max", "cls"]


class Sampling(Struct, frozen=True, kw_only=True):
    max_tokens: int  # 0 only computes the prompt
    seed: int  # 0 <= seed < 2**64; the sampling noise is a function of the seed and the position
    temperature: float = 1.0
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: tuple[int, ...] = ()
    logprobs: int | None = None  # Report the log-probabilities of the chosen token and of this many top tokens.
    prompt_logprobs: int | None = None  # the same, for the prompt's tokens
    prompt_logprobs_from: int = 0  # the first position to report
    embed: bool = False  # report the prompt's hidden states, pooled and normalised

    @property
    def is_penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Constraint(Struct, frozen=True):
    """What the output must match."""

    kind: Literal["json_schema", "regex", "choice", "grammar"]
    text: str  # for `choice`, a JSON list of strings


class Image(Span, frozen=True):
    """An image in a prompt. Its span runs from its first placeholder token to its last.

    A *tile* is a part of the image that the vision tower encodes on its own, and whose features replace one run of
    placeholders. There may be text between the runs.
    """

    file: bytes  # as the client sent it; a rank decodes it only if it must compute some of these tokens
    tile_starts: list[int]  # positions in the prompt
    tile_grid: tuple[int, int]  # each tile's rows and columns of tokens
    rope_shift: int = 0  # Under M-RoPE, the image takes this many fewer positions than it has tokens.


class Generate(Struct, frozen=True, kw_only=True, tag=True):
    """Answered by outputs, the last of which has a finish reason."""

    request_id: str  # unique among unfinished requests
    prompt: list[int]
    images: list[Image] = []  # in order
    sampling: Sampling  # This is sent with every step, so the fields that may be large are kept outside it.
    logit_bias: dict[int, float] = {}
    constraint: Constraint | None = None
    namespace: Namespace = Namespace()
    no_store: bool = False  # The request may read the cache, but leaves nothing in any tier.
    holds: list[Hold] = []
    prompt_cache_key: str = ""  # Requests with the same key are likely to share a prefix.
    priority: int = 0  # higher goes first, among its tenant's requests
    allowance: Allowance = Allowance()
    is_check: bool = False  # The server sent it to test the replica, so no client is likely to send more.
    output: list[int] = []  # what another replica has already generated; this one continues from there

    @property
    def image_bytes(self) -> int:
        return sum(len(image.file) for image in self.images)

    @property
    def cost_tokens(self) -> int:
        """The work of sending it or taking it in, as a number of tokens."""
        return len(self.prompt) + len(self.output) + len(self.logit_bias) + self.image_bytes // _IMAGE_BYTES_PER_TOKEN

    def with_adapter(self, digest: str) -> "Generate":
        return replace(self, namespace=replace(self.namespace, adapter=digest))


class Abort(Struct, frozen=True, tag=True):
    """Ignored if the request has finished."""

    request_id: str


class TurnEnded(Struct, frozen=True, tag=True):
    """Follows a request's last output, or its `Abort` at a stop string, to help the cache guess when it will return."""

    request_id: str
    ending: Ending


class Call(Struct, frozen=True, tag=True):
    """A command that is answered by one `Reply`."""

    call_id: str


class Inspect(Call, frozen=True):
    """Asks only for the status."""


class Flush(Call, frozen=True):
    """Once pending writes have landed, evicts every page that no request is using."""

    device_only: bool = False


class SetStore(Call, frozen=True):
    """Replaces the attached store, or detaches it with None. A store that fails its self-test is not attached."""

    store: StoreConfig | None


class ClearStore(Call, frozen=True):
    """Removes this model's pages from the store. With a tenant, only that tenant's, and from the pools as well."""

    tenant: str | None = None
    every_model: bool = False


class LoadAdapter(Call, frozen=True):
    """Has every rank read a LoRA adapter. The reply's `adapter` is its digest, by which requests name it.

    A replica counts the loads of each digest, so two names for the same content can be unloaded one at a time.
    """

    path: str  # a peft folder, or a hub name


class UnloadAdapter(Call, frozen=True):
    """Undoes one load. After the last, new requests for the adapter are refused, and those that have it finish."""

    digest: str


class Probe(Call, frozen=True):
    """The replica's part in `spillover verify`. Scores a prompt, waiting for the store whatever the policy. Then
    leaves the pages under its salt in one tier, or in none.
    """

    command: Generate  # with the call's id, `max_tokens=0` and `prompt_logprobs`
    leave_in: Tier | None


class Drain(Struct, frozen=True, tag=True):
    """Puts every page in the store while requests go on, for up to `timeout_s`. Answered by `Stopped`."""

    timeout_s: float


class WatchPages(Struct, frozen=True, tag=True):
    """Answered by a snapshot of what the pools hold, and from then on by their changes."""


AnyCall = Inspect | Flush | SetStore | ClearStore | LoadAdapter | UnloadAdapter | Probe
Command = Generate | Abort | TurnEnded | AnyCall | Drain | WatchPages


class Output(Struct, frozen=True, array_like=True):
    request_id: str
    token: int | None  # None with `abort` or `max_tokens=0`; with `stop` it is the token that stopped the request
    logprobs: bytes | None = None  # packed
    finish_reason: FinishReason | None = None
    cached: CachedTokens | None = None  # with the first token that this replica gives
    queue_time_s: float | None = None  # with the first token that this replica gives
    error: str | None = None  # with `abort`, if the replica refused the request
    embedding: bytes | None = None  # little-endian float32
    prompt_logprobs: list[bytes] | None = None  # packed, with the first token of all; position 0 has none
    phases: Phases | None = None  # with the first token that this replica gives
    is_fault: bool = False  # The replica caused `error`, and not the request.
    is_non_finite: bool = False  # The model computed NaN or infinity on these tokens, so any replica would.
    shortfall: Shortfall | None = None  # with `cached`, if the request was kept from some of what is cached


class Outputs(Struct, frozen=True, tag=True):
    outputs: list[Output]


class ReplicaStatus(Struct, frozen=True, kw_only=True):
    running: int
    waiting: int
    num_preemptions: int
    num_non_finite: int = 0  # requests that failed because the model computed NaN or infinity
    num_healed: int = 0  # requests that met such a value after a hit, and were recomputed without the cache
    num_adapters: int = 0  # in host memory, counting unloaded ones that requests still use
    num_slot_fills: int = 0  # from host memory into a slot on the device
    num_drafted_tokens: int = 0  # that the model has verified
    num_accepted_tokens: int = 0  # of those
    step_age_s: float  # how long the ranks have been at the current step; 0 when idle
    stall_s: float = 0.0  # `step_age_s`, scaled down for a step that encodes images; hangs are judged by this
    queue_age_s: float  # how long the oldest request that has not begun has waited
    utilization: float  # the share of its rows or of its device pool that is in use, whichever is greater
    cache: CacheStatus


class Probed(Struct, frozen=True):
    cached: CachedTokens
    logprobs: list[float]
    digests: list[list[int]]  # for each page that the cache could have supplied, one from each rank, in any order
    checkpoint_digests: list[list[int]]  # likewise, for each part of the checkpoint after those pages
    seconds: float
    was_preempted: bool  # If so, the pages that it hit may have been computed again.


UNASKED = ""  # the call id of a `Reply` that nobody asked for, which is sent when the status counts a new fault


class Reply(Struct, frozen=True, tag=True):
    call_id: str
    status: ReplicaStatus
    error: str | None = None
    probed: Probed | None = None
    note: str = ""  # what the caller should know of a call that succeeded
    num_erased: int = 0  # pages of a tenant that `ClearStore` took out of the pools
    adapter: str = ""  # the digest of what `LoadAdapter` read


class Stopped(Struct, frozen=True, tag=True):
    """The replica's last event. Unfinished requests and calls get no other answer."""

    reason: str
    is_config_error: bool = False
    is_drained: bool = False
    suspects: list[str] = []  # the requests that may have made a step fail


Event = Outputs | Reply | PageEvents | Stopped


class PoolingConfig(Struct, frozen=True):
    """How hidden states become an embedding, according to the model's folder."""

    mode: PoolingMode = "lasttoken"
    refusal: str | None = None  # why the model gives no embeddings, if it gives none


class ReplicaInfo(Struct, frozen=True, kw_only=True):
    """The facts about a replica that are known only once it has loaded."""

    root: bytes  # the root of its page names
    pids: list[int]  # one per rank
    device: str
    dtype: str
    quantization: str | None = None  # the method, whether the checkpoint's or that of `--quantization`
    vocab_size: int
    hidden_size: int = 0
    context_length: int  # prompt and output together: the model's limit, or the device pool's if that is less
    page_size: int
    bytes_per_token: int  # of KV, in the store
    device_tokens: int
    device_bytes: int
    host_tokens: int
    host_bytes: int
    host_is_staging: bool  # The host pool is used only for transfers to and from the store.
    layout: CacheLayout = CacheLayout()  # The sizes in tokens above are those of its full group.
    pooling: PoolingConfig = PoolingConfig()
    image_format: ImageFormat | None = None  # None if the model takes no images
