"""Plans the round trips through the cache that a server should manage, runs them, and judges each one.

An attempt is two probes with a new salt and a new prompt. The cold probe computes the pages and leaves them in a tier.
The warm probe should find them there, and leaves nothing. Other traffic may evict the pages in between, so a miss is
retried with a shorter prompt. A mismatch is never retried, because a retry could hide a race.

If the model has windows or a state, the checkpoint at the prefix's end makes the trip too, and counts among its pages.
"""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from msgspec import convert

from spillover.client import Client, Json
from spillover.errors import SpilloverError
from spillover.hicache.groups import CacheLayout

Verdict = Literal["ok", "mismatch", "no_hit", "not_shared"]

TIERS = ("device", "host", "storage")

# A full pool often evicts a probe's pages at once, so pools get many attempts. An attempt on a broken store is slow.
_ATTEMPTS = {"device": 20, "host": 20, "storage": 5}
_SCORED_TOKENS = 32
_MIN_PAGES = 2  # A single page could be loaded into the slot it left, hiding a copy that does nothing.
_NOISE_SAMPLES = 2  # on each replica
_NOISE_MARGIN = 4
# In nats. The measured noise can be zero by luck, so the tolerance is at least about eight rounding errors.
_MIN_TOLERANCE = {"float32": 0.001, "float16": 0.008, "bfloat16": 0.06}
_MAX_TOLERANCE = 0.5  # Cold runs that disagree wildly must not excuse everything.


@dataclass(frozen=True)
class Trip:
    tier: str
    writer: int
    reader: int
    must_hit: bool = True


@dataclass(frozen=True)
class Check:
    tier: str
    writer: int
    reader: int
    verdict: Verdict
    attempts: int
    prefix_tokens: int
    hit_tokens: int  # from this tier
    pages_compared: int
    pages_equal: int
    logprob_difference: float
    cold_s: float
    warm_s: float
    speedup: float | None  # None with no hit

    @property
    def has_failed(self) -> bool:
        return self.verdict in ("mismatch", "no_hit")

    @property
    def has_lost_pages(self) -> bool:
        """Whether this attempt, or an earlier one, missed any page."""
        return self.verdict != "not_shared" and (self.hit_tokens < self.prefix_tokens or self.attempts > 1)


@dataclass(frozen=True)
class Report:
    ok: bool
    model: str
    dtype: str
    noise: float
    tolerance: float
    checks: list[Check]
    notes: list[str]


class Verifier:
    def __init__(self, client: Client, prefix_tokens: int) -> None:
        self._client = client
        self._info = client.server_info()
        self._replicas = [each for each in self._info["replicas"] if each["state"] == "ready"]
        if not self._replicas:
            raise SpilloverError(f"{client.url} has no replica that is ready")
        self._tiers = configured_tiers(self._info)
        self._page_size = self._replicas[0]["page_size"]
        self._layout = convert(self._replicas[0].get("cache_layout", {}), CacheLayout)
        most = min(map(self._max_pages, self._replicas))
        self._num_pages = max(_MIN_PAGES, min(prefix_tokens // self._page_size, most))
        room = min(each["context_length"] for each in self._replicas) - self._num_pages * self._page_size - 1
        if self._layout.bounded:  # A probe that filled another page would let go of its checkpoint before the digest.
            room = min(room, self._page_size - 2)
        self._num_scored = max(1, min(_SCORED_TOKENS, room))

    def run(self) -> Report:
        dtype = self._replicas[0]["dtype"]
        noise = max(self._noise(each["id"]) for each in self._replicas for _ in range(_NOISE_SAMPLES))
        tolerance = min(max(_NOISE_MARGIN * noise, _MIN_TOLERANCE[dtype]), _MAX_TOLERANCE)
        checks = [self._check(trip, tolerance) for trip in trips(self._info, self._replicas)]
        ok = not any(check.has_failed for check in checks)
        return Report(ok, self._info["served_model_name"], dtype, noise, tolerance, checks, list(self._notes(checks)))

    def _max_pages(self, replica: Json) -> int:
        """A probe takes at most a quarter of a pool, so that it fits beside other traffic."""
        size, pools = self._page_size, (replica["pages"] or {}).items()
        limits = [self._layout.max_tokens(pool["total"] // 4, size) for tier, pool in pools if tier in self._tiers]
        return int(min([replica["context_length"] - _SCORED_TOKENS - 1, *limits]) // size)

    def _noise(self, replica_id: int) -> float:
        """Measures rounding noise with no cache: scores the same tokens in a short step and in a long one."""
        seed, extra = secrets.randbits(63), self._num_pages * self._page_size
        short, long = (
            self._probe(replica_id, secrets.token_hex(16), seed, 0, num_scored)["logprobs"]
            for num_scored in (self._num_scored, self._num_scored + extra)
        )
        return _difference(short, long[: len(short)])

    def _check(self, trip: Trip, tolerance: float) -> Check:
        for attempt in range(_ATTEMPTS[trip.tier]):
            num_pages = max(_MIN_PAGES, self._num_pages >> attempt)
            prompt = (secrets.token_hex(16), secrets.randbits(63), num_pages, self._num_scored)
            cold = self._probe(trip.writer, *prompt, leave_in=trip.tier)
            warm = self._probe(trip.reader, *prompt)
            check = judge(trip, cold, warm, num_pages, self._page_size, tolerance, bool(self._layout.bounded))
            if check.verdict != "no_hit":
                break
        return replace(check, attempts=attempt + 1)

    def _probe(self, replica_id: int, salt: str, seed: int, pages: int, scored: int, leave_in: str = "none") -> Json:
        body = {"salt": salt, "seed": seed, "prefix_pages": pages, "scored_tokens": scored, "leave_in": leave_in}
        return self._client.ask("POST", f"/replicas/{replica_id}/probe", body)

    def _notes(self, checks: list[Check]) -> Iterator[str]:
        if off := [tier for tier in TIERS if tier not in self._tiers]:
            yield f"Turned off, so not checked: {', '.join(off)}."
        for replica in self._info["replicas"]:
            if replica not in self._replicas:
                yield f"Replica {replica['id']} is {replica['state']}, and was not checked."
        if any(check.verdict == "ok" and check.has_lost_pages for check in checks):
            yield "Some probes missed pages. That is usual on a busy server; on an idle one, a tier is losing them."
        if "storage" not in self._tiers:
            return
        if (policy := self._info["hicache_storage_prefetch_policy"]) != "wait_complete":
            yield f"Probes wait for the store. Under the {policy} prefetch policy, other requests may recompute."
        if any(check.verdict == "not_shared" for check in checks):
            yield "The file store is not shared between machines, as it would be on a network mount."
        if any(check.tier == "storage" and check.has_lost_pages for check in checks):
            for store in self._client.ask("GET", "/hicache/storage-backend")["replicas"]:
                error = f"its last error was: {store['last_error']}" if store["last_error"] else "has had no error"
                yield f"Replica {store['id']}'s store is {'up' if store['up'] else 'down'}, and {error}."


def configured_tiers(info: Json) -> list[str]:
    if info["disable_radix_cache"]:
        return []
    host = info["hicache_ratio"] if info["hicache_size"] is None else info["hicache_size"]
    return [tier for tier, is_on in zip(TIERS, (True, host, info["hicache_storage_backend"]), strict=True) if is_on]


def trips(info: Json, replicas: list[Json]) -> list[Trip]:
    """One trip for each tier of each replica, then one through the store from each replica to the next, by machine."""
    tiers = configured_tiers(info)
    found = [Trip(tier, each["id"], each["id"]) for each in replicas for tier in tiers]
    if "storage" in tiers and len(replicas) > 1:
        ring = sorted(replicas, key=lambda each: each["node"])
        for writer, reader in zip(ring, ring[1:] + ring[:1], strict=True):
            must_hit = info["hicache_storage_backend"] != "file" or writer["node"] == reader["node"]
            found.append(Trip("storage", writer["id"], reader["id"], must_hit))
    return found


def judge(
    trip: Trip, cold: Json, warm: Json, num_pages: int, page_size: int, tolerance: float, has_checkpoint: bool = False
) -> Check:
    # A page that was computed again need not have the same bits.
    was_preempted = cold["preempted"] or warm["preempted"]
    num_compared = 0 if was_preempted else sum(warm["cached"].values()) // page_size
    num_equal = _num_equal(zip(cold["digests"][:num_compared], warm["digests"], strict=False))
    # A shorter hit computed the checkpoint again. That is no mismatch, but it leaves the checkpoint unproven.
    before, after = cold.get("checkpoint_digests", []), warm.get("checkpoint_digests", [])
    is_proven = not has_checkpoint or (num_compared == num_pages and len(before) == len(after) > 0)
    if is_proven:
        num_compared, num_equal = num_compared + len(before), num_equal + _num_equal(zip(before, after, strict=True))
    difference, hit = _difference(cold["logprobs"], warm["logprobs"]), warm["cached"][trip.tier]

    verdict: Verdict
    if num_equal < num_compared or difference > tolerance:
        verdict = "mismatch"
    elif hit and num_compared and is_proven:
        verdict = "ok"
    else:
        verdict = "no_hit" if trip.must_hit else "not_shared"
    return Check(
        tier=trip.tier,
        writer=trip.writer,
        reader=trip.reader,
        verdict=verdict,
        attempts=1,
        prefix_tokens=num_pages * page_size,
        hit_tokens=hit,
        pages_compared=num_compared,
        pages_equal=num_equal,
        logprob_difference=difference,
        cold_s=cold["seconds"],
        warm_s=warm["seconds"],
        speedup=cold["seconds"] / warm["seconds"] if hit else None,
    )


def _num_equal(digests: Iterable[tuple[list[str], list[str]]]) -> int:
    """Ranks that hold the same head may round it differently, and after a hit they all have one rank's copy."""
    return sum(set(after) <= set(before) for before, after in digests)


def _difference(a: list[float], b: list[float]) -> float:
    """Takes the mean, since in an MoE model one rounding error can change a single token's value a lot."""
    return fmean(abs(x - y) for x, y in zip(a, b, strict=True))
