"""A step's result commits none, one or several tokens. These results are invented, and the scheduler is real."""

from collections import deque

import pytest

from spillover.hicache.names import Namespace
from spillover.workers.messages import Generate, Outputs, Sampling
from spillover.workers.plans import LAST_SAMPLED, StepDone, StepPlan
from spillover.workers.scheduler.scheduler import Scheduler
from tests.logprobs import packed
from tests.simulation.machine import EOS
from tests.simulation.replica import SimulatedReplica

pytestmark = pytest.mark.quick

PROMPT = [1, 2, 3]
STALE = [4]


class Run:
    """One request, with two plans in flight. `chunks` has the start and the tokens of every chunk planned so far."""

    def __init__(self, max_tokens=20, **sampling):
        self.core = SimulatedReplica(store=None, host_pages=0, page_size=16).core
        self.plans, self.chunks, self.outputs = deque(), [], []
        self._turn(
            Generate(request_id="r", prompt=PROMPT, sampling=Sampling(max_tokens=max_tokens, seed=0, **sampling))
        )

    def commit(self, *results, **fields):
        for tokens in results:
            plan = self.plans.popleft()
            logprobs = {plan.chunks[0].row: [packed(token) for token in tokens]}
            self._turn(StepDone(plan.id, [tokens], logprobs, **fields))

    @property
    def said(self):
        return [(output.token, output.finish_reason) for output in self.outputs]

    def num_cached(self, tokens):
        assert not self.plans
        assert self.core.status().cache.device.in_use == 0
        lease = self.core.cache.open([*tokens, 1], Namespace(), no_store=True)
        self.core.cache.match(lease)
        return lease.cached.total

    def _turn(self, message):
        turn = self.core.turn(0.0, [message])
        self.outputs += [output for event in turn.events if isinstance(event, Outputs) for output in event.outputs]
        for plan in turn.to_ranks:
            if isinstance(plan, StepPlan):
                self.plans.append(plan)
                self.chunks += [(chunk.start, chunk.tokens) for chunk in plan.chunks]


def test_one_token_keeps_the_step_behind():
    run = Run()
    run.commit([1], [2])
    assert run.said == [(1, None), (2, None)]
    assert run.chunks == [(0, PROMPT), (3, [LAST_SAMPLED]), (4, [LAST_SAMPLED]), (5, [LAST_SAMPLED])]


@pytest.mark.parametrize(
    ("tokens", "next_chunk"), [([], (2, [3])), ([2, 1, 3], (3, [2, 1, 3]))], ids=["none", "several"]
)
def test_any_other_number_voids_the_step_behind_and_the_request_goes_on_from_its_tokens(tokens, next_chunk):
    run = Run()
    run.commit(tokens, STALE, [1], [2])
    assert run.said == [(token, None) for token in [*tokens, 1, 2]]
    assert run.chunks[2:4] == [next_chunk, (len(PROMPT) + len(tokens), [LAST_SAMPLED])]


def test_a_last_token_that_is_not_committed_is_sampled_again():
    run = Run(max_tokens=1)
    run.commit([], [], [2])
    assert run.said == [(2, "length")]
    assert run.chunks == [(0, PROMPT), (2, [3]), (2, [3])]


def test_nan_in_a_stale_chunk_does_not_fail_the_request():
    run = Run()
    run.commit([])
    run.commit(STALE, non_finite_rows=[run.plans[0].chunks[0].row])
    run.commit([1])
    assert run.said == [(1, None)]


@pytest.mark.parametrize(("max_tokens", "last", "reason"), [(20, EOS, "stop"), (20, 3, "stop"), (2, 1, "length")])
def test_a_request_may_end_in_the_middle_of_several_tokens(max_tokens, last, reason):
    run = Run(max_tokens, stop_token_ids=(3,))
    run.commit([2, last, 2, 2], STALE)
    assert run.said == [(2, None), (last, reason)]
    assert run.num_cached([*PROMPT, 2, last]) == len(PROMPT)  # No step has computed the KV of its output.


def test_each_of_several_tokens_has_its_own_logprobs_and_only_the_first_has_the_hit():
    run = Run(logprobs=0)
    run.commit([2, 1, 3])
    assert [output.logprobs for output in run.outputs] == [packed(2), packed(1), packed(3)]
    assert [output.cached is not None for output in run.outputs] == [True, False, False]


def test_penalties_are_set_up_again_without_the_token_of_a_stale_chunk():
    run = Run(frequency_penalty=1)
    run.commit([2, 1])
    assert run.plans[-1].chunks[0].processing.setup.output == [2, 1]


@pytest.fixture
def drafting(monkeypatch):
    """Proposes the tokens 1, 2, 3 after the prompt, as speculation would."""
    add_chunk = Scheduler._add_chunk

    def add_with_draft(scheduler, request, step, start, end):
        add_chunk(scheduler, request, step, start, end)
        if start == 0:
            step.plan.chunks[-1].tokens += [1, 2, 3]
            request.num_computed_tokens += 3
            request.num_expected_tokens += 3

    monkeypatch.setattr(Scheduler, "_add_chunk", add_with_draft)


def test_a_draft_that_is_accepted_whole_keeps_the_step_behind(drafting):
    run = Run()
    run.commit([1, 2, 3, 1], [2])
    assert [token for token, _ in run.said] == [1, 2, 3, 1, 2]
    assert run.chunks[1:3] == [(6, [LAST_SAMPLED]), (7, [LAST_SAMPLED])]


def test_a_draft_that_is_accepted_in_part_is_computed_again_from_the_correction(drafting):
    run = Run()
    run.commit([1, 1], STALE, [2])
    assert [token for token, _ in run.said] == [1, 1, 2]
    assert run.chunks[2] == (4, [1])


@pytest.mark.parametrize(("tokens", "num_cached"), [([1, EOS], 4), ([1, 2, 3, 1], 5)], ids=["corrected", "accepted"])
def test_the_kv_of_a_stop_token_is_cached_only_if_the_draft_had_that_token(drafting, tokens, num_cached):
    run = Run(stop_token_ids=(2,))
    run.commit(tokens, STALE)
    assert run.said == [(1, None), (tokens[1], "stop")]
    assert run.num_cached(PROMPT + tokens) == num_cached
