"""The learned eviction policy, beside LRU."""

import pytest

from spillover.hicache.pools import reuse
from tests.hicache.pools.traffic import WORKLOADS, Draw, Replay, hit_rate, scan


@pytest.mark.parametrize(
    ("name", "num_pages", "least_gain"),
    [("agents", 500, 1.05), ("documents", 500, 1.2), ("scan", 1500, 1.2), ("chat", 500, 1), ("shift", 1500, 0.99)],
)
def test_it_beats_lru_where_there_is_something_to_learn_and_matches_it_elsewhere(name, num_pages, least_gain):
    prompts = WORKLOADS[name](3000)
    assert hit_rate(prompts, num_pages, "learned") > least_gain * hit_rate(prompts, num_pages, "lru")


def test_it_learns_from_pages_that_return_after_the_cache_has_filled_many_times():
    assert hit_rate(WORKLOADS["loop"](900), 200, "learned") > 0.025


def test_a_loop_that_does_not_fit_still_hits():
    prompts = WORKLOADS["loop"](1500)
    assert hit_rate(prompts, 2000, "lru") == 0
    assert hit_rate(prompts, 2000, "learned") > 0.4


@pytest.mark.parametrize(("write_policy", "host_pages"), [("write_through", 1500), ("write_back", 1000)])
def test_two_pools_do_as_well_as_one_of_their_size(write_policy, host_pages):
    prompts = scan(3000)
    two = hit_rate(prompts, 500, "learned", host_pages, write_policy=write_policy)
    assert two == pytest.approx(hit_rate(prompts, 1500, "learned"), abs=0.01)


def test_no_page_is_kept_without_the_page_before_it():
    replay = Replay(300)
    for prompt in WORKLOADS["agents"](1500):
        if len(prompt) < 300:
            replay.serve(prompt)
    assert not any(node.is_hole for node in replay.cache._tree.nodes() if node.parent)


def test_a_preempted_request_is_kept_although_its_kind_is_not():
    replay, draw = Replay(1500), Draw()
    draw.pages(10**5)
    for prompt in scan(2700):
        replay.serve(prompt)
    ended, preempted = draw.pages(30), draw.pages(30)
    replay.serve(ended)
    replay.serve(preempted, will_resume=True)
    for _ in range(30):
        replay.serve(draw.pages(30))
    assert (replay.serve(preempted), replay.serve(ended)) == (30, 0)


@pytest.mark.parametrize(("ample_names", "most_names"), [(10**6, 33 * 128), (0, 8 * 128)])
def test_what_it_remembers_is_bounded_by_age_and_by_number(monkeypatch, ample_names, most_names):
    monkeypatch.setattr(reuse, "_AMPLE_NAMES", ample_names)
    replay, draw = Replay(128), Draw()
    for _ in range(700):
        replay.serve(draw.pages(10))
    learned = replay.cache._tiers.reuse
    assert 0.9 * most_names < len(learned._pages) <= most_names
    assert sum(sum(each.waiting) for each in learned._evidence.values()) == pytest.approx(len(learned._pages), abs=20)


def test_a_prompt_that_is_asked_again_and_again_leaves_no_cohorts_behind():
    learned, counts = reuse.Reuse(num_pages=64), []
    for turn in range(1200):
        learned.record([b"repeated"], 0)
        learned.record([b"%d %d" % (turn, page) for page in range(8)], 8)
        counts.append(len(learned._cohorts))
    assert counts[-1] == counts[-100]
