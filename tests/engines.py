"""Starts engines for tests, and holds the checks that recur."""

import random
import time

from spillover import Engine, SamplingParams
from spillover.workers.scheduler.masks import Mask
from spillover.workers.scheduler.speculation.acceptance import Acceptance
from spillover.workers.scheduler.speculation.costs import DraftCosts
from spillover.workers.scheduler.speculation.draft_pool import DraftPool

PAGE = 16


def greedy(max_tokens=6):
    return SamplingParams(max_tokens=max_tokens, temperature=0, logprobs=0, ignore_eos=True)


def prompt(name, length, vocab_size=256):
    """Prompts with different names differ from their first token on, as far as the vocabulary allows."""
    rng = random.Random(str(name))
    return [rng.randrange(vocab_size) for _ in range(length)]


def start(model, folder=None, *, server=None, store=None, **options):
    """An engine over a file store in `folder`, or over `server`, or over no store. `store` adds to its config."""
    defaults = {
        "device": "cpu",
        "page_size": PAGE,
        "max_total_tokens": 32 * PAGE,
        "hicache_storage_backend": "none",
        # A tiny model computes a page sooner than any store returns it, so `auto` would rightly skip the store.
        "hicache_storage_prefetch_policy": "wait_complete",
    }
    if folder or server:
        backend, settings = (server.backend, server.settings) if server else ("file", {"path": str(folder)})
        defaults["hicache_storage_backend"] = backend
        defaults["hicache_storage_backend_extra_config"] = settings | (store or {})
    return Engine(model, **defaults | options)


def always_draft(patch):
    """Draft sizes follow measured time and acceptance. This pins both, so that every run drafts a few tokens."""
    patch.setattr(DraftCosts, "cost", lambda costs, load: 0.05)
    patch.setattr(DraftCosts, "budget", lambda costs, load, room: room)
    patch.setattr(Acceptance, "rate", 0.7)
    patch.setattr(DraftPool, "is_worth_catching_up", lambda pool, request, share_saved: True)


def delay_masks(engine, patch):
    """A mask is delivered only once a step has gone on without it, or when its request is alone.

    Returns a list that gains, for each step with a mask, whether it went without.
    """
    core, held, drops = engine._replica._core, [], []
    turn = core.turn

    def holding_masks(now, inbox):
        held.extend(message for message in inbox if isinstance(message, Mask))
        result = turn(now, [message for message in inbox if not isinstance(message, Mask)])
        drops.extend(not masks.bits for masks in result.masks)
        requests = core.scheduler.requests.values()
        if held and (any(request.is_blocked for request in requests) or len(requests) == 1):
            second = turn(now, [held.pop()])
            for name in ("to_ranks", "events", "masks", "to_matchers"):
                getattr(result, name).extend(getattr(second, name))
            result.alarm = second.alarm
        return result

    patch.setattr(core, "turn", holding_masks)
    return drops


def ask(engine, reference, tokens, max_tokens=6, **fields):
    """Checks the answer against transformers, and returns the tokens cached by tier, leaving out tiers with none."""
    completion = engine.generate(tokens, greedy(max_tokens), **fields)
    reference.assert_same(tokens, completion)
    return tiers(completion)


def tiers(completion):
    counts = {tier: getattr(completion.cached, tier) for tier in ("device", "host", "storage")}
    return {tier: count for tier, count in counts.items() if count}


def assert_every_tier_is_same(engine, reference, tokens, max_tokens=6, **fields):
    """Cold, then from each tier in turn. The last token is always computed, and the store has only whole pages."""
    page_size, reusable = engine.info.page_size, len(tokens) - 1
    if engine.info.layout.bounded:  # A checkpoint is at the end of a page.
        reusable -= reusable % page_size
    stored = min(reusable, len(tokens) // page_size * page_size)
    for flush, tier, count in [
        (None, None, 0),
        (None, "device", reusable),
        ("device", "host", reusable),
        ("all", "storage", stored),
    ]:
        if flush:
            engine.flush_cache(flush)
        assert ask(engine, reference, tokens, max_tokens, **fields) == ({tier: count} if count else {})
    assert_clean(engine)


def wait_for(engine, condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not condition(status := engine.status()):
        assert time.monotonic() < deadline, status
        time.sleep(0.02)
    return status


def assert_clean(engine):
    status = wait_for(engine, lambda status: not (status.running or status.waiting or status.cache.pending_transfers))
    for pool in (status.cache.device, status.cache.host):
        assert pool.in_use == 0
        assert pool.free + pool.cached == pool.total
    return status
