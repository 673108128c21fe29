"""The life of adapters in the real core, with the ranks' answers given by hand. The simulator adds random faults."""

from collections import deque

import pytest

from spillover.hicache.config import CacheConfig
from spillover.hicache.names import Namespace
from spillover.hicache.transfers import Done
from spillover.workers.messages import (
    Abort,
    Drain,
    Flush,
    Generate,
    LoadAdapter,
    Outputs,
    Reply,
    Sampling,
    UnloadAdapter,
)
from spillover.workers.plans import NO_ADAPTER, AdapterRead, DropAdapter, ReadAdapter, StepDone, StepPlan
from spillover.workers.scheduler.core import Core
from spillover.workers.scheduler.step import SchedulerLimits
from tests.simulation.replica import SimulatedReplica

pytestmark = pytest.mark.quick

STEP_S = 0.1


class Driver:
    """Two ranks. A request's tokens record the adapter that its slot held: 0 for the base model, 1 for `a`, ..."""

    def __init__(self, adapters="", num_slots=2, device_pages=64):
        info = SimulatedReplica(tp_size=2, device_pages=device_pages).info
        limits = SchedulerLimits(64, 8, plans_in_flight=2, adapter_slots=num_slots)
        self.core = Core(CacheConfig(page_size=4), info, limits, frozenset())
        self.now, self.plans, self.transfers = 0.0, deque(), []
        self.slots, self.loads, self.drops, self.reads = {NO_ADAPTER: ""}, [], [], {}
        self.tokens, self.ends, self.replies = {}, {}, {}
        for digest in adapters:
            assert self.load(digest).adapter == digest

    def send(self, *messages):
        turn = self.core.turn(self.now, messages)
        for work in *turn.to_ranks, *turn.adapter_work:
            if isinstance(work, StepPlan):
                self.plans.append(work)
            elif isinstance(work, ReadAdapter):
                self.reads[work.folder] = work.id
            elif isinstance(work, DropAdapter):
                assert work.digest not in self.adapters_in_flight()
                self.drops.append(work.digest)
            else:
                self.transfers += [Done(work.id)] * 2
        for event in turn.events:
            if isinstance(event, Reply):
                self.replies[event.call_id] = event
            for output in event.outputs if isinstance(event, Outputs) else ():
                self.tokens.setdefault(output.request_id, []).append(output.token)
                if output.finish_reason:
                    self.ends[output.request_id] = output

    def adapters_in_flight(self):
        slots = dict(self.slots)
        for plan in self.plans:
            slots |= plan.slot_fills
            yield from (slots[chunk.adapter_slot] for chunk in plan.chunks)

    def answer(self, folder, *digests):
        """An empty digest stands for a rank that fails."""
        self.send(*(AdapterRead(self.reads[folder], each, None if each else "it is damaged") for each in digests))
        return self.replies.pop(folder, None)

    def load(self, folder, *digests):
        self.send(LoadAdapter(folder, folder))
        return self.answer(folder, *digests or [folder] * 2)

    def unload(self, digest):
        self.send(UnloadAdapter("unload", digest))
        return self.replies.pop("unload").error

    def submit(self, name, adapter, max_tokens=2):
        sampling = Sampling(max_tokens=max_tokens, seed=0)
        self.send(Generate(request_id=name, prompt=[1] * 6, sampling=sampling, namespace=Namespace(adapter=adapter)))

    def step(self):
        self.now += STEP_S
        answers, self.transfers = self.transfers, []
        if self.plans:
            plan = self.plans.popleft()
            self.slots |= plan.slot_fills
            self.loads += plan.slot_fills.values()
            tokens = [[token_of(self.slots[chunk.adapter_slot])] for chunk in plan.chunks if chunk.sampling]
            answers += [StepDone(plan.id, tokens), StepDone(plan.id)]
        self.send(*answers)

    def settle(self):
        for _ in range(1000):
            if not (self.core.scheduler.requests or self.plans):
                return
            self.step()
        raise AssertionError("a request is stuck")

    def generate(self, adapter):
        self.submit(name := f"at {self.now}", adapter)
        self.settle()
        return self.tokens.pop(name)


def token_of(adapter):
    return ["", *"abcd"].index(adapter)


@pytest.mark.parametrize(
    ("digests", "error", "drops"), [(("a", ""), "damaged", ["a"]), (("a", "b"), "changed", ["a", "b"])]
)
def test_a_read_on_which_the_ranks_disagree_is_dropped_everywhere(digests, error, drops):
    driver = Driver()
    reply = driver.load("folder", *digests)
    assert (error in reply.error, reply.adapter, driver.drops) == (True, "", drops)
    assert driver.generate("a") == [None]
    assert driver.core.status().num_adapters == 0


def test_a_load_is_answered_only_when_every_rank_has_read_it():
    driver = Driver()
    assert driver.load("a", "a") is None
    assert driver.generate("a") == [None]
    assert driver.answer("a", "a").adapter == "a"
    assert driver.generate("a") == [1, 1]


def test_a_failed_read_leaves_the_same_content_loaded():
    driver = Driver("a")
    assert driver.load("copy", "a", "").error
    assert (driver.generate("a"), driver.drops) == ([1, 1], [])


def test_content_that_was_loaded_twice_stays_until_it_is_unloaded_twice():
    driver = Driver("aa")
    assert (driver.unload("a"), driver.generate("a"), driver.drops) == (None, [1, 1], [])
    assert (driver.unload("a"), driver.generate("a"), driver.drops) == (None, [None], ["a"])
    assert "not loaded" in driver.unload("a")


def test_running_and_queued_requests_finish_after_an_unload_and_new_ones_are_refused():
    driver = Driver("ab", num_slots=1)
    driver.submit("running", "a", 5)
    driver.submit("queued", "b", 5)
    for digest in "ab":
        driver.unload(digest)
    driver.submit("late", "a")
    assert (driver.ends["late"].error, driver.drops) == ("the request's adapter is no longer loaded", [])
    driver.settle()
    assert (driver.tokens["running"], driver.tokens["queued"], driver.drops) == ([1] * 5, [2] * 5, ["a", "b"])


def test_an_aborted_requests_adapter_outlasts_its_steps_in_flight():
    driver = Driver("ab", num_slots=1)
    driver.submit("aborted", "a", 5)
    driver.send(Abort("aborted"))
    driver.unload("a")
    driver.submit("next", "b")
    assert (driver.drops, [plan.slot_fills for plan in driver.plans]) == ([], [{0: "a"}, {}])
    driver.settle()
    assert (driver.drops, driver.tokens["next"]) == (["a"], [2, 2])


def test_an_unload_during_a_read_of_the_same_content_drops_nothing():
    driver = Driver("a")
    driver.load("copy", "a")
    driver.unload("a")
    assert driver.answer("copy", "a").adapter == "a"
    assert (driver.generate("a"), driver.drops) == ([1, 1], [])


def test_a_load_and_a_flush_or_drain_do_not_wait_for_each_other():
    driver = Driver()
    driver.send(LoadAdapter("slow", "slow"), Flush("flush"))
    assert driver.replies.keys() == {"flush"}
    driver.submit("leaving", "", 5)
    driver.send(Abort("leaving"), Flush("stuck"), Drain(30.0))  # The request's step never ends.
    assert (driver.load("a").adapter, "stuck" in driver.replies) == ("a", False)


def test_the_least_recently_used_slot_is_paged_out():
    driver = Driver("abc")
    for adapter in "abacab":
        assert driver.generate(adapter) == [token_of(adapter)] * 2
    assert (driver.loads, driver.core.status().num_slot_fills) == ([*"abcb"], 4)


def test_more_adapters_than_slots_all_finish_under_preemption():
    driver, adapters = Driver("abcd", device_pages=12), ["", *"abcd"] * 3
    for index, adapter in enumerate(adapters):
        driver.submit(str(index), adapter, 20)
    driver.settle()
    assert driver.core.status().num_preemptions
    assert driver.tokens == {str(index): [token_of(adapter)] * 20 for index, adapter in enumerate(adapters)}


def test_a_request_that_waits_for_a_slot_holds_up_neither_the_base_model_nor_every_slot():
    driver = Driver("abc")
    for adapter in "abc":
        driver.submit(adapter, adapter, 100)
    for _ in range(20):
        driver.step()
    for adapter in "", "a", "b":
        driver.submit(f"later {adapter}", adapter)
    for _ in range(10):
        driver.step()
    assert driver.ends.keys() == {"later ", "later b"}


def test_a_request_gets_a_slot_though_others_never_stop_arriving():
    driver = Driver("abc")
    for index in range(30):
        for adapter in "ab":
            driver.submit(f"{adapter}{index}", adapter, 3)
        if index == 3:
            driver.submit("rare", "c")
        driver.step()
    assert driver.tokens["rare"] == [3, 3]
    driver.settle()
