"""Seeds of replicas whose models have windows or a state, and the faults in the cache that those seeds must notice."""

import pytest

from spillover.hicache.cache import Cache
from spillover.hicache.checkpoints.entries import Entries
from spillover.hicache.checkpoints.finder import Finder
from spillover.hicache.groups import Window
from spillover.hicache.lease import MatchStatus, ResumingMatcher
from spillover.hicache.pools import tiers
from tests.simulation.groups import LAYOUTS
from tests.simulation.model import WrongKVError
from tests.simulation.replica_seeds import simulate

pytestmark = pytest.mark.quick

SEEDS = range(80)


def test_a_quick_set_of_seeds_passes_and_reaches_every_path():
    results = [simulate(seed, has_groups=True) for seed in SEEDS]
    assert any(status.num_healed for _, status in results)
    for layout in LAYOUTS:
        ours = [(replica, status) for replica, status in results if replica.info.layout == layout]
        hits = [reply.cached for replica, _ in ours for reply in replica.replies.values() if reply.cached]
        assert all(any(getattr(hit, tier) for hit in hits) for tier in ("device", "host", "storage"))
        assert any(status.num_preemptions for _, status in ours)
        assert any(status.cache.counters.unresumed_tokens for _, status in ours)
        assert any(replica.machine.num_late_masks for replica, _ in ours)
        assert layout.has_state or any(status.num_accepted_tokens for _, status in ours)


def assert_wrong_kv_is_noticed(kind):
    for seed in SEEDS:
        try:
            simulate(seed, has_groups=True)
        except WrongKVError as error:
            if kind in str(error):
                return
        except (AssertionError, KeyError):  # Broken books can fail a seed first.
            continue
    pytest.fail(f"no seed read a wrong {kind}")


@pytest.mark.parametrize("kind", ["Window", "State"])
def test_a_hit_without_its_checkpoint_is_noticed(monkeypatch, kind):
    def resume_from_new_pages(matcher, lease, checkpoints):
        """The hit ends where its pages do, and each entry is whatever the pool gives."""
        checkpoints.num_paged, entries = len(lease.pages), checkpoints.entries
        parts = list(entries._parts.entries_of(len(lease.pages)))
        if (pages := matcher._tiers.allocate(sum(entries._groups[group].num_parts for group, _ in parts))) is None:
            return MatchStatus.NO_ROOM
        for group, index in sorted(parts):
            entries._pages[group][index] = [pages.pop() for _ in range(entries._groups[group].num_parts)]
        entries._boundary = entries._num_grown = entries._last_kept = len(lease.pages)
        checkpoints.is_resumed = True
        return MatchStatus.DONE

    monkeypatch.setattr(ResumingMatcher, "_match_checkpoint", resume_from_new_pages)
    monkeypatch.setattr(Finder, "expect", lambda finder, end: None)
    assert_wrong_kv_is_noticed(kind)


def test_a_window_that_is_freed_a_page_too_soon_is_noticed(monkeypatch):
    reach = Window.reach
    monkeypatch.setattr(Window, "reach", lambda window, page_size: reach(window, page_size) - 1)
    assert_wrong_kv_is_noticed("Window")


def test_a_state_from_the_middle_of_a_page_that_is_kept_as_a_checkpoint_is_noticed(monkeypatch):
    monkeypatch.setattr(Entries, "chunk_end", lambda entries, start, end, publishes: min(end, start + 3))
    assert_wrong_kv_is_noticed("State")


def test_a_state_that_is_not_rewound_after_a_late_mask_is_noticed(monkeypatch):
    monkeypatch.setattr(Cache, "rewind", lambda cache, num_tokens: num_tokens)
    assert_wrong_kv_is_noticed("State")


def test_a_part_that_another_holder_offloads_is_noticed(monkeypatch):
    monkeypatch.setattr(tiers, "_state_parts", lambda nodes: {})
    assert_wrong_kv_is_noticed("State")
