"""`Misses` says why a prompt did not hit all that it could have. It is pure, with time as an argument.

A prompt is explained at its first token, from three sources: the tenant's earlier prompts, what routing saw on other
replicas, and the replica's `Shortfall`. It is remembered only then too, since its pages have by then been published.
Each cause accounts for one stretch of the tokens after the hit, and the longest stretch is reported.

With windows or a state, a lost page also loses those before it, back to the last checkpoint, and its cause is blamed
for them all. So `no_checkpoint` is the reason only if no page was lacking.

Each tenant has a memory of a fixed size, so no tenant's traffic changes what is remembered of another. The tenants
that a server is configured with always have theirs. Any other is a *guest*, and there are places for only so many.
"""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from heapq import merge
from itertools import islice
from operator import attrgetter, itemgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace

from spillover.cluster.inputs.generation import Generation
from spillover.cluster.inputs.shared_prompt import SharedPrompt
from spillover.cluster.misses.compare import Alignment
from spillover.cluster.misses.history import NUM_RECENT_MISSES, Closest, Edit, History, Prompt
from spillover.hicache.config import CacheConfig
from spillover.hicache.names import TOKEN_BYTES, Span, pack_tokens
from spillover.hicache.status import CacheMiss, MissReason, Shortfall, Unresumed, store_reason
from spillover.workers.messages import Generate

SHARED_BYTES = 64 << 20  # divided equally among the configured tenants
MIN_TENANT_BYTES = 1 << 20  # which is also what a guest has
MAX_GUESTS = 256
GUEST_IDLE_S = 3600.0

# A part of a prompt counts if it is this many tokens, or this share of the prompt. A template's header does not.
_NOTABLE_TOKENS = 64
_NOTABLE_SHARE = 0.25


class Dispatch(NamedTuple):
    """What was known of a request when it went to its replica."""

    command: Generate
    packed: bytes  # its prompt, without images' digests
    admitted_at: float
    held_elsewhere: int | None = 0  # the most leading tokens that another replica had; None if some replica is unknown


class _Comparison(NamedTuple):
    """A prompt, beside those that the tenant had sent before it."""

    prompt: Prompt
    closest: Closest
    edit: Edit | None
    has_history: bool = True  # False if nothing can be remembered of the tenant


class _Cause(NamedTuple):
    reason: MissReason
    num_computed: int  # how far the prompt had been computed
    num_with_answer: int  # how far that and its answer had
    detail: str | None = None


class Misses:
    def __init__(self, cache: CacheConfig, tenants: Collection[str] = ("",)) -> None:
        self._is_enabled = cache.enabled
        self._page_size = cache.page_size
        self._tenants: dict[str, History] = {}
        self._known_weights: set[str] = set()
        self._guests: OrderedDict[str, History] = OrderedDict()  # the longest idle first
        # A prompt's later samples reuse the comparison, since the history by then has the prompt itself.
        self._comparisons: WeakKeyDictionary[SharedPrompt, _Comparison] = WeakKeyDictionary()
        self.set_tenants(tenants)

    def set_tenants(self, tenants: Collection[str]) -> None:
        """A tenant that stays keeps its memory, at the size that it had."""
        self._tenant_bytes = max(MIN_TENANT_BYTES, SHARED_BYTES // len(tenants))
        known = self._tenants
        self._tenants = {each: known[each] if each in known else History(self._tenant_bytes) for each in tenants}

    def use_weights(self, weights: str, page_size: int) -> None:
        """New weights have computed no earlier prompt, which would otherwise seem to have been evicted."""
        if self._known_weights and weights not in self._known_weights:
            for tenant in [*self._tenants, *self._guests]:
                self.erase(tenant)
            self._page_size = page_size
        self._known_weights.add(weights)

    def explain(
        self, generation: Generation, dispatch: Dispatch, shortfall: Shortfall | None, now: float
    ) -> CacheMiss | None:
        """Call it once the generation has taken its first output, which has the `shortfall`."""
        if not self._is_enabled:
            return None
        command, shared = dispatch.command, generation.shared_prompt
        history = self._history(command.namespace.tenant, now)
        comparison = self._comparisons.get(shared) or self._compare(shared, dispatch, history, now)
        shortfall = shortfall or Shortfall(generation.prompt_tokens - 1)
        miss = _Evidence(dispatch, comparison, generation.cached.total, shortfall, self._page_size).diagnose()
        if miss and miss.reason == "changed" and generation.outline:
            miss = replace(miss, message=generation.outline.message_at(miss.at_token))
        if miss and history and not command.no_store and not shared.cache_miss:  # A prompt is listed once.
            history.misses.appendleft((now, miss))
        return miss

    def finish(self, command: Generate, output: Sequence[int]) -> None:
        """Adds the answer to a prompt that is remembered. Its last token was never computed, so it cannot be lost."""
        tenant = command.namespace.tenant
        if len(output) > 1 and (history := self._tenants.get(tenant) or self._guests.get(tenant)):
            history.add_answer(command.request_id, pack_tokens(output[:-1]))

    def erase(self, tenant: str) -> None:
        """The caller must make the tenant's requests in flight `no_store`."""
        if tenant in self._tenants:
            self._tenants[tenant] = History(self._tenant_bytes)
        self._guests.pop(tenant, None)

    def recent(self, tenant: str | None, now: float) -> list[CacheMiss]:
        """The tenant's last misses, or with None everyone's. The newest is first."""
        self._drop_idle_guests(now)
        histories = (self._tenants | self._guests).items()
        timed = merge(
            *(each.misses for name, each in histories if tenant in (None, name)), key=itemgetter(0), reverse=True
        )
        return [miss for _, miss in islice(timed, NUM_RECENT_MISSES)]

    def _compare(self, shared: SharedPrompt, dispatch: Dispatch, history: History | None, now: float) -> _Comparison:
        """Compares a prompt with the earlier ones, and then remembers it, with its first sample's answer to come."""
        command, tenant = dispatch.command, dispatch.command.namespace.tenant
        prompt = Prompt(shared.request_id, command.namespace, _with_images(dispatch.packed, command.images), now)
        if history is None:
            return _Comparison(prompt, Closest(), edit=None, has_history=False)
        closest = history.closest(prompt)
        comparison = _Comparison(prompt, closest, None if closest.is_continued else history.edit(prompt, closest))
        if shared.num_samples > 1:
            self._comparisons[shared] = comparison
        if not command.no_store:
            history.add(prompt, closest)
            history.used_at = now
            if tenant not in self._tenants:
                self._guests[tenant] = history
                self._guests.move_to_end(tenant)
        return comparison

    def _history(self, tenant: str, now: float) -> History | None:
        """A new guest's is not kept until it has a prompt. None if there is no place for one."""
        self._drop_idle_guests(now)
        if history := self._tenants.get(tenant) or self._guests.get(tenant):
            return history
        return History(MIN_TENANT_BYTES) if len(self._guests) < MAX_GUESTS else None

    def _drop_idle_guests(self, now: float) -> None:
        """They go whether or not their places are wanted, or a guest could tell that others had come."""
        while self._guests and next(iter(self._guests.values())).used_at < now - GUEST_IDLE_S:
            self._guests.popitem(last=False)


class _Evidence(Struct):
    """All that is known of one prompt."""

    dispatch: Dispatch
    comparison: _Comparison
    num_cached: int
    shortfall: Shortfall
    page_size: int

    def diagnose(self) -> CacheMiss | None:
        command, shortfall, (_, closest, edit, has_history) = self.dispatch.command, self.shortfall, self.comparison
        num_reusable, is_scored = len(command.prompt) - 1, command.sampling.prompt_logprobs is not None
        if self.num_cached == num_reusable or not (shortfall.max_cached or is_scored):
            return None
        losses = self._lost_stretches()
        reached = losses[-1].at_token + losses[-1].lost_tokens if losses else self.num_cached
        num_known = max(reached, closest.num_shared, self.dispatch.held_elsewhere or 0)
        is_familiar = closest.is_continued or self._is_notable(num_known)

        if edit and self._is_notable(edit.end - num_known):
            is_familiar = True
            if (num_lost := self._usable(min(edit.end, shortfall.max_cached)) - reached) > 0:
                losses.append(_miss("changed", edit.at_token, num_lost))
        if has_history and not is_familiar:
            return _miss("new", self.num_cached, num_reusable - self.num_cached)
        most = self._usable(shortfall.max_cached)
        if is_scored and (num_lost := self._usable(min(num_known, num_reusable)) - most) > 0:
            losses.append(_miss("scoring", most, num_lost))
        return max(losses, key=attrgetter("lost_tokens"), default=None)

    def _lost_stretches(self) -> list[CacheMiss]:
        """The stretches after the hit that had been computed before, in order, each with why it was not to be had.

        Only the lack of a whole page is a miss. A partial one is published when its request ends, stays on its replica
        and is never stored. Nor is an earlier answer by itself a miss, since it may not have ended.
        """
        shortfall, (earlier, num_seen, _), held = self.shortfall, self.comparison.closest, self.dispatch.held_elsewhere
        unresumed = shortfall.unresumed or Unresumed(self.num_cached)
        num_paged, most = unresumed.paged_tokens, self._usable(shortfall.max_cached)
        if not shortfall.unfetched and self._whole(max(num_seen, held or 0, num_paged)) <= self.num_cached:
            return []
        if earlier is None or earlier.seen_at > self.dispatch.admitted_at:  # The two were in flight at once.
            num_seen = num_repeated = 0
        else:
            num_repeated = num_seen + earlier.num_answered(self.comparison.prompt, Alignment(num_seen, num_seen))

        def lacks_page(num_computed: int) -> bool:
            return min(self._whole(num_computed), most) > num_paged

        causes: list[_Cause] = []
        if why := unresumed.unfetched:
            causes.append(_Cause(store_reason(why), unresumed.stored_tokens, unresumed.stored_tokens, why))
        if why := shortfall.unfetched:
            num_stored = shortfall.stored_tokens
            if not shortfall.has_store_answered:
                num_stored = max(num_stored, self._whole(num_seen), held or 0)
            if lacks_page(num_stored):
                causes.append(_Cause(store_reason(why), num_stored, num_stored, why))
        if held is not None:
            causes.append(_Cause("elsewhere", held, held))
            if lacks_page(num_seen):
                causes.append(_Cause("evicted", num_seen, num_repeated))
        causes.append(_Cause("no_checkpoint", num_paged, num_paged))

        losses, start = [], self.num_cached
        for reason, num_computed, num_with_answer, detail in causes:
            if min(self._whole(num_computed), most) > start:
                end = min(self._usable(num_with_answer), most)
                losses.append(_miss(reason, start, end - start, detail))
                start = end
        return losses

    def _usable(self, num_tokens: int) -> int:
        """How many of them could hit. With windows or a state, only whole pages can."""
        return self._whole(num_tokens) if self.shortfall.unresumed else num_tokens

    def _whole(self, num_tokens: int) -> int:
        return num_tokens - num_tokens % self.page_size

    def _is_notable(self, num_tokens: int) -> bool:
        return num_tokens >= min(_NOTABLE_TOKENS, _NOTABLE_SHARE * len(self.dispatch.command.prompt))


def _miss(reason: MissReason, at_token: int, num_lost: int, detail: str | None = None) -> CacheMiss:
    return CacheMiss(reason=reason, at_token=at_token, message=None, lost_tokens=num_lost, detail=detail)


def _with_images(packed: bytes, images: Sequence[Span]) -> bytes:
    """Writes each image's digest over all of its placeholders, so that two images have no token in common."""
    if not images:
        return packed
    marked = bytearray(packed)
    for image in images:
        size = (image.end - image.start) * TOKEN_BYTES
        marked[image.start * TOKEN_BYTES : image.end * TOKEN_BYTES] = (image.digest * -(-size // len(image.digest)))[
            :size
        ]
    return bytes(marked)
