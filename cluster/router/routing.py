"""The routing policies, which pick a replica for each request. They are pure: no I/O, threads or clock.

`cache_aware` picks the replica where the request adds the least total waiting, for itself and for the other requests
there. Costs are in tokens of prefill; loads and fetches are converted at the speeds that the replicas measure. A
request's load and pages are *booked* on its replica as soon as it is sent, so the next request of a burst sees both.

The other policies ignore the index when they choose. They still look the prompt up, to say why it missed.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from xxhash import xxh3_64_intdigest

from spillover.cluster.config import RouterPolicy
from spillover.cluster.router.checkpoints import CheckpointMatcher
from spillover.cluster.router.index import Keys, PageIndex, PrefixMatch
from spillover.cluster.router.load import Load
from spillover.hicache.journal import PageEvents, Profile
from spillover.hicache.names import chain_seed, pack_tokens, split_pages
from spillover.hicache.routing_keys import first_key, next_key, page_keys
from spillover.hicache.status import CachedTokens
from spillover.workers.messages import Generate, ReplicaInfo

# A token of prefill costs 1 for each request on the replica, plus this weight. The weight stands for the request's own
# delay, the delay of later requests, and the cached page that is evicted. With a weight of 1, a conversation would
# leave the replica that has its pages just to skip a short queue.
_PREFILL_WEIGHT = 4
_TYPICAL_OUTPUT_TOKENS = 128  # The cost counts at most this many, since few requests reach their `max_tokens`.
_UNMEASURED_LOAD_COST = 0.05
_UNMEASURED_FETCH_COST = 0.3

# Each time this many requests have branched from a prefix, it is popular, and may be copied to one more replica.
_BRANCHES_PER_COPY = 8
_MAX_BRANCH_POINTS = 4096
_MAX_SEEN_PROMPTS = 4096
# The replica that a `prompt_cache_key` prefers is priced without this many of its requests, and without as many queued
# tokens as the prompt has. They may well be the key's own, sent by another router.
_KEYED_REQUESTS = 4
_RECENT_HALF_LIFE_S = 60.0
_TICK_S = 1.0


@dataclass(eq=False, slots=True)
class Booking:
    """One request's share of a replica's load."""

    replica_id: int
    load: Load
    num_tokens: int
    predicted: CachedTokens = field(default_factory=CachedTokens)
    keys: Keys = ()  # of the pages and entries that it will bring to the device
    is_queued: bool = True
    tenant: str = ""
    # These are for explaining a miss:
    packed: bytes = b""  # its tokens
    held_elsewhere: int | None = 0  # the most leading tokens that another replica had, if that was known


@dataclass(eq=False, slots=True)
class _Replica:
    info: ReplicaInfo
    load: Load
    available_tokens: int
    checkpoints: CheckpointMatcher | None  # set if the model has windows or a state
    profile: Profile = field(default_factory=Profile)
    recent_requests: float = 0.0  # sent by this router, with exponential decay


@dataclass(slots=True)
class _Demand:
    """What a request would ask of a replica, given the part of it that the replica has cached."""

    prefill_tokens: int
    output_tokens: int
    pool_tokens: int  # those that it adds to the device pool
    bounded_tokens: int  # the room that its windows and states take there, as do those of each queued request
    transfer_cost: float


class Routing:
    def __init__(self, policy: RouterPolicy) -> None:
        self.loads: dict[int, Load] = {}  # of the replicas that have joined
        self.index = PageIndex()
        self.policy = policy
        self._replicas: dict[int, _Replica] = {}
        self._last_chosen = -1
        self._branches: OrderedDict[int, int] = OrderedDict()  # how many requests' cached prefix ended at each key
        self._seen: OrderedDict[int, _Replica] = OrderedDict()  # each recent prompt's replica, by the prompt's key
        self._load_cost = _UNMEASURED_LOAD_COST
        self._fetch_cost = _UNMEASURED_FETCH_COST
        self._ticked_at: float | None = None

    @property
    def wants_pages(self) -> bool:
        """Whether the policy's choices depend on the replicas' page events."""
        return self.policy == "cache_aware"

    def join(self, replica_id: int, info: ReplicaInfo, node: str) -> None:
        load = self.loads[replica_id] = Load()
        checkpoints = CheckpointMatcher(info.layout, info.page_size) if info.layout.bounded else None
        self._replicas[replica_id] = _Replica(info, load, info.device_tokens, checkpoints)
        self.index.join(replica_id, node)

    def leave(self, replica_id: int) -> None:
        """The caller must still `finish` each booking on the replica."""
        del self.loads[replica_id], self._replicas[replica_id]
        self.index.leave(replica_id)

    def apply(self, replica_id: int, events: PageEvents) -> bool:
        """Returns False after a gap in the events. The caller must then send `WatchPages`, to get a snapshot."""
        replica, load, work = self._replicas[replica_id], self.loads[replica_id], events.work
        replica.profile = events.profile or replica.profile
        replica.available_tokens = work.available_tokens
        load.other_requests = max(0, work.requests - load.requests)
        load.other_prefill_tokens = max(0, work.prefill_tokens - load.prefill_tokens)
        return self.index.apply(replica_id, events)

    def book(self, command: Generate, candidates: Sequence[int], now: float) -> Booking:
        """Picks one of `candidates`, which must not be empty, and adds the request to its load."""
        # A replica that joined later may have a smaller pool, and so a shorter context than requests are checked for.
        length = len(command.prompt) + command.sampling.max_tokens - command.sampling.embed
        candidates = [each for each in candidates if self._replicas[each].info.context_length >= length] or candidates
        first = self._replicas[candidates[0]]  # The candidates have one set of weights, and name pages alike.
        info, tokens = first.info, command.prompt + command.output if command.output else command.prompt
        packed = pack_tokens(tokens)
        if self.policy == "cache_aware":
            self._tick(now)
            keys, prompt_key = _keys_of(tokens, packed, command, info)
            matches = self._match(command, keys, first)
            booking = self._cache_aware(command, {each: matches[each] for each in candidates}, keys, prompt_key)
        else:
            is_alone = len(self._replicas) == 1
            matches = {} if is_alone else self._match(command, _keys_of(tokens, packed, command, info)[0], first)
            chosen = self._round_robin(candidates) if self.policy == "round_robin" else self._least_loaded(candidates)
            booking = Booking(chosen, self.loads[chosen], len(tokens))
        num_pages = self.index.most_pooled(matches, besides=booking.replica_id)
        booking.packed, booking.held_elsewhere = packed, num_pages and num_pages * info.page_size
        booking.load.requests += 1
        booking.tenant, num_to_prefill = command.namespace.tenant, booking.num_tokens - booking.predicted.total
        booking.load.enqueue(booking.tenant, command.allowance.weight, booking.num_tokens, num_to_prefill)
        self.index.feeds[booking.replica_id].booked.add(booking.keys)
        return booking

    def begin(self, booking: Booking) -> None:
        """Takes a request off the queue at its first token. By then the replica's events have reported its pages."""
        booking.is_queued = False
        booking.load.dequeue(booking.tenant, booking.num_tokens, booking.num_tokens - booking.predicted.total)
        if self.loads.get(booking.replica_id) is booking.load:  # Otherwise the replica has left since the booking.
            self.index.feeds[booking.replica_id].booked.release(booking.keys)
        booking.keys = ()

    def finish(self, booking: Booking) -> None:
        if booking.is_queued:
            self.begin(booking)
        booking.load.requests -= 1

    def _match(self, command: Generate, keys: Keys, replica: _Replica) -> dict[int, PrefixMatch]:
        if replica.checkpoints is None:
            return self.index.match(keys)
        return replica.checkpoints.match(self.index, keys[: _num_reusable(command) // replica.info.page_size])

    def _round_robin(self, candidates: Sequence[int]) -> int:
        self._last_chosen = min((each for each in candidates if each > self._last_chosen), default=min(candidates))
        return self._last_chosen

    def _least_loaded(self, candidates: Sequence[int]) -> int:
        return min(candidates, key=lambda each: (self.loads[each].requests, self.loads[each].queued_tokens, each))

    def _cache_aware(
        self, command: Generate, candidates: dict[int, PrefixMatch], keys: Keys, prompt_key: int
    ) -> Booking:
        replicas, matches = [self._replicas[each] for each in candidates], candidates.values()
        info, num_tokens = replicas[0].info, len(command.prompt) + len(command.output)
        preferred = _preferred(command, candidates)
        # The index has only whole pages, but a replica also caches a prompt's partial last page. So a repeated prompt
        # breaks a tie in favour of the replica that it last went to.
        seen_by = self._seen.get(prompt_key)

        # A popular prefix would keep all its traffic on the replicas that have it, because no single request gains by
        # computing it elsewhere. So it is priced as cached on a replica that has had under half their recent requests.
        num_popular = 0 if command.no_store else self._num_popular_pages(keys)
        holders = [each for each, match in zip(replicas, matches, strict=True) if match.pooled >= num_popular > 0]
        underused_below = min((each.recent_requests for each in holders), default=0.0) / 2

        num_reusable = _num_reusable(command)
        num_output = min(command.sampling.max_tokens - len(command.output), _TYPICAL_OUTPUT_TOKENS)

        def by_tier(match: PrefixMatch) -> CachedTokens:
            device, pooled, anywhere = (min(num_pages * info.page_size, num_reusable) for num_pages in match)
            return CachedTokens(device, pooled - device, anywhere - pooled)

        demands: dict[PrefixMatch, _Demand] = {}  # Most replicas have the same match.
        offers = []
        for replica_id, replica, match in zip(candidates, replicas, matches, strict=True):
            priced = match
            if match.pooled < num_popular and replica.recent_requests < underused_below:
                priced = PrefixMatch(num_popular, num_popular, max(num_popular, match.anywhere))
            if (demand := demands.get(priced)) is None:
                demand = demands[priced] = self._demand(by_tier(priced), num_tokens, num_output, info)
            has_seen = replica is seen_by and match.pooled == len(keys)
            cost = (
                _cost(replica, command, demand, _KEYED_REQUESTS, num_tokens)
                if replica_id == preferred
                else _cost(replica, command, demand)
            )
            offers.append((cost, replica_id != preferred, not has_seen, replica.recent_requests, replica_id, match))
        *_, chosen, match = min(offers)

        replica = self._replicas[chosen]
        replica.recent_requests += 1
        if command.no_store or not replica.profile.keeps_pages:
            return Booking(chosen, replica.load, num_tokens, by_tier(match))
        self._note_seen(prompt_key, replica)
        if match.pooled < num_popular:
            del self._branches[keys[num_popular - 1]]
        elif num_known := max(each.anywhere for each in set(matches)):
            self._count_branch(keys[num_known - 1])
        if replica.checkpoints:
            keys = [*keys, *replica.checkpoints.keys_from(match.anywhere, keys)]
        return Booking(chosen, replica.load, num_tokens, by_tier(match), keys)

    def _demand(self, cached: CachedTokens, num_tokens: int, num_output: int, info: ReplicaInfo) -> _Demand:
        loaded, fetched, bounded = cached.host + cached.storage, cached.storage, 0
        if info.layout.bounded:
            bounded = info.page_size * info.layout.num_bounded_pages(num_tokens + num_output, info.page_size)
            checkpoint = info.page_size * info.layout.num_checkpoint_pages(cached.total, info.page_size)
            # The checkpoint is taken to come from the slowest tier of the hit.
            loaded, fetched = loaded and loaded + checkpoint, fetched and fetched + checkpoint
        transfers = self._load_cost * loaded + self._fetch_cost * fetched
        pool_tokens = num_tokens - cached.device + num_output
        return _Demand(num_tokens - cached.total, num_output, pool_tokens, bounded, transfers)

    def _num_popular_pages(self, keys: Keys) -> int:
        popular = [key for key in self._branches.keys() & keys if self._branches[key] >= _BRANCHES_PER_COPY]
        return max((keys.index(key) + 1 for key in popular), default=0)

    def _count_branch(self, key: int) -> None:
        self._branches[key] = self._branches.pop(key, 0) + 1
        if len(self._branches) > _MAX_BRANCH_POINTS:
            self._branches.popitem(last=False)

    def _note_seen(self, prompt_key: int, replica: _Replica) -> None:
        self._seen[prompt_key] = replica
        self._seen.move_to_end(prompt_key)
        if len(self._seen) > _MAX_SEEN_PROMPTS:
            self._seen.popitem(last=False)

    def _tick(self, now: float) -> None:
        if self._ticked_at is not None and now - self._ticked_at < _TICK_S:
            return
        kept = 1.0 if self._ticked_at is None else 0.5 ** ((now - self._ticked_at) / _RECENT_HALF_LIFE_S)
        self._ticked_at = now
        for replica in self._replicas.values():
            replica.recent_requests *= kept
        # All replicas are priced at the median speed. One with many hits runs small steps, so its own figure would make
        # it seem slow. A replica that really is slow is avoided because its queue grows.
        speeds = [replica.profile.speeds for replica in self._replicas.values()]
        if prefill_s := _median([each.prefill_s for each in speeds]):
            load_s, fetch_s = _median([each.load_s for each in speeds]), _median([each.fetch_s for each in speeds])
            # A short load's time includes the step that it overlaps, so the cost is capped at that of computing.
            self._load_cost = min(1.0, load_s / prefill_s) if load_s else _UNMEASURED_LOAD_COST
            self._fetch_cost = fetch_s / prefill_s if fetch_s else _UNMEASURED_FETCH_COST


def _keys_of(tokens: list[int], packed: bytes, command: Generate, info: ReplicaInfo) -> tuple[Keys, int]:
    """The key of each whole page, and one of all the tokens."""
    seed = chain_seed(info.root, command.namespace)
    keys = page_keys(seed, split_pages(packed, command.images, info.page_size))
    start = len(keys) * info.page_size
    return keys, next_key(keys[-1] if keys else first_key(seed), pack_tokens(tokens[start:], command.images, start))


def _preferred(command: Generate, candidates: Iterable[int]) -> int | None:
    """The replica of the request's `prompt_cache_key`, by rendezvous hashing.

    Every router names the same one, and a replica that comes or goes moves only its own share of the keys.
    """
    if not command.prompt_cache_key:
        return None
    key = xxh3_64_intdigest(f"{command.namespace.tenant}\0{command.prompt_cache_key}".encode())
    return max(candidates, key=lambda replica_id: xxh3_64_intdigest(b"%d %d" % (key, replica_id)))


def _num_reusable(command: Generate) -> int:
    """How many tokens a cache may supply. The last token is computed, as is any whose logits give a prompt logprob."""
    if command.sampling.prompt_logprobs is None or command.output:
        return len(command.prompt) + len(command.output) - 1
    return max(0, min(len(command.prompt), command.sampling.prompt_logprobs_from) - 1)


def _cost(
    replica: _Replica, command: Generate, demand: _Demand, ignored_requests: int = 0, ignored_tokens: int = 0
) -> float:
    tenant, weight = command.namespace.tenant, command.allowance.weight
    num_requests, queued = replica.load.ahead_of(tenant, weight, demand.prefill_tokens)
    num_requests = max(0, num_requests - ignored_requests)
    # Tokens that do not fit the device pool must wait or preempt. Either costs about as much as computing them.
    overflow = queued + demand.pool_tokens - replica.available_tokens
    if demand.bounded_tokens:
        overflow += demand.bounded_tokens * (1 + replica.load.queued_requests)
    prefill = (_PREFILL_WEIGHT + num_requests) * (demand.prefill_tokens + max(0, overflow))
    decodes = 2 * num_requests * demand.output_tokens  # Each of two requests in a batch slows the other.
    return max(0, queued - ignored_tokens) + prefill + demand.transfer_cost + decodes


def _median(values: list[float | None]) -> float | None:
    measured = sorted(filter(None, values))
    return measured[len(measured) // 2] if measured else None
