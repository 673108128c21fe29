"""A step's result commits none, one or several tokens. These results are invented, and the scheduler is real."""

from collections import deque

import pytest

from spillover.hicache.names import Namespace
from spillover.workers.messages import Generate, Outputs, Sampling
from spillover.workers.plans import LAST_SAMPLED, StepDone, StepPlan
from spillover.workers.scheduler.speculation.costs import DraftCosts
from spillover.workers.scheduler.speculation.ngram import NgramDrafter
from tests.logprobs import packed
from tests.simulation.model import EOS
from tests.simulation.replica import SimulatedReplica

pytestmark = pytest.mark.quick

PROMPT = [1, 2, 3]
STALE = [4]
SAID = [4, 4, 4]


class Run:
    """One request, with two plans in flight. `chunks` has the start and the tokens of every chunk planned so far."""

    def __init__(self, max_tokens=20, draft_tokens=0, **sampling):
        self.core = SimulatedReplica(store=None, host_pages=0, page_size=16, draft_tokens=draft_tokens).core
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


def test_no_token_voids_the_step_behind_and_the_request_goes_on_from_its_tokens():
    run = Run()
    run.commit([], STALE, [1], [2])
    assert run.said == [(1, None), (2, None)]
    assert run.chunks[2:4] == [(2, [3]), (3, [LAST_SAMPLED])]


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


@pytest.fixture
def drafted(monkeypatch):
    """Starts a request whose one step in flight follows `SAID` and has the draft 1, 2, 3. It gets no other draft."""
    monkeypatch.setattr(DraftCosts, "cost", lambda costs, load: 0.1)
    monkeypatch.setattr(
        NgramDrafter, "chances", lambda _, request, size, *rest: [1] * min(size, 3) * (len(request.tokens) in (5, 6))
    )
    monkeypatch.setattr(
        NgramDrafter, "draft", lambda _, step_id, choice: {r: [1, 2, 3][:n] for r, n in choice.sizes.items()}
    )

    def start(**sampling):
        run = Run(draft_tokens=8, **sampling)
        run.commit(*([token] for token in SAID))
        run.outputs.clear()
        return run

    return start


@pytest.mark.parametrize("tokens", [[4], [1, 1], [1, 2, 3, 4]], ids=["none", "some", "all"])
def test_no_step_is_planned_behind_a_draft_and_the_next_follows_what_was_accepted(drafted, tokens):
    run = drafted(logprobs=0)
    assert [plan.chunks[0].draft for plan in run.plans] == [[1, 2, 3]]
    run.commit(tokens)
    assert [(output.token, output.logprobs) for output in run.outputs] == [(token, packed(token)) for token in tokens]
    assert run.chunks[-2:] == [(5 + len(tokens), tokens[-1:]), (6 + len(tokens), [LAST_SAMPLED])]
    status = run.core.status()
    assert (status.num_drafted_tokens, status.num_accepted_tokens) == (3, len(tokens) - 1)


@pytest.mark.parametrize(("tokens", "num_cached"), [([1, EOS], 1), ([1, 2, 3, 1], 2)], ids=["corrected", "accepted"])
def test_the_kv_of_a_stop_token_is_cached_only_if_the_draft_had_that_token(drafted, tokens, num_cached):
    run = drafted(stop_token_ids=(2,))
    run.commit(tokens)
    assert run.said == [(1, None), (tokens[1], "stop")]
    assert run.num_cached(PROMPT + SAID + tokens) == len(PROMPT + SAID) + num_cached


@pytest.mark.parametrize("sampling", [{"max_tokens": 6}, {"min_tokens": 6}], ids=str)
def test_a_draft_stops_short_of_the_last_token_and_of_the_first_that_may_end_the_request(drafted, sampling):
    assert drafted(**sampling).plans[0].chunks[0].draft == [1, 2]


def test_the_next_chunk_names_the_accepted_tokens_that_the_penalties_have_not_counted(drafted):
    run = drafted(frequency_penalty=1)
    run.commit([1, 2, 4])
    assert [plan.chunks[0].processing.uncounted for plan in run.plans] == [[2, 4], []]
