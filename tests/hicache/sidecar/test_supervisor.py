"""Fetches that queue in a real sidecar, and their deadlines."""

import queue
from contextlib import closing

import pytest

from spillover.bench.store.rank import random_pool
from spillover.hicache.memory.layout import HeadShare, HostLayout
from spillover.hicache.sidecar.supervisor import Supervisor
from spillover.hicache.store.attach import store_config
from spillover.hicache.transfers import Connect, Fetch, Lookup, Put
from tests.faulty_store import FaultyStore
from tests.hicache.ranks import NUM_PAGES, PAGES, names

pytestmark = pytest.mark.waits

LAYOUT = HostLayout(root=bytes(32), heads=[HeadShare(0)], num_pages=NUM_PAGES, payload_bytes=512)
NAMES = names("a prompt")
FETCHES = [Fetch([name], [page], id=page) for name, page in zip(NAMES, PAGES, strict=True)]


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    return FaultyStore(tmp_path, monkeypatch)


@pytest.fixture
def answers(faulty):
    """Submits calls at once to a sidecar with one thread, and gives their answers as they came."""

    def run(*calls):
        for call in calls:
            supervisor.submit(call)
        return [reports.get(timeout=60) for _ in calls]

    reports = queue.SimpleQueue()
    with random_pool(LAYOUT.size_bytes) as (fd, _), closing(Supervisor(LAYOUT, fd, reports.put)) as supervisor:
        run(Connect(store_config(faulty.backend, faulty.settings | {"threads": 1, "timeout_s": 2})))
        assert run(Put(NAMES, PAGES, overwrite=False))[0].num_pages == NUM_PAGES
        yield run


def test_fetches_take_turns_and_their_wait_counts_against_no_deadline_and_holds_up_no_lookup(faulty, answers):
    faulty.set(delay_s=0.5)
    lookup, *fetches = answers(*FETCHES, Lookup(NAMES, id=99))
    assert (lookup.id, lookup.num_pages) == (99, NUM_PAGES)
    assert [(done.id, done.num_pages, done.failure) for done in fetches] == [(page, 1, None) for page in PAGES]


def test_a_fetch_that_hangs_after_it_queued_times_out_with_all_that_are_behind_it(faulty, answers):
    needs_no_read = Fetch([], [], id=99)
    faulty.set(delay_s=600, heads=[0])
    failures = {done.id: done.failure for done in answers(needs_no_read, *FETCHES)}
    assert failures == {99: None} | dict.fromkeys(PAGES, "timeout")


def test_a_failure_while_a_call_is_read_is_a_crash_and_not_a_timeout(faulty, answers):
    faulty.set(no_order=True)
    put = Put(NAMES[:1], [0], overwrite=False, parents=[b""], tenants=[""], page_bytes=512)
    assert answers(put)[0].failure == "crashed"
