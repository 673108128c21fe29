"""How the real scheduler sizes its drafts, under simulated time."""

import random

import pytest

from spillover.workers.messages import Abort
from spillover.workers.plans import LAST_SAMPLED
from spillover.workers.scheduler.speculation.costs import choose
from tests.simulation.draws import random_tokens
from tests.simulation.replica import REGEX, SimulatedReplica

pytestmark = pytest.mark.quick

DRAFT_MODEL = {"draft_tokens": 15, "draft_model_context": 10**6}
NGRAM = {"draft_tokens": 15}


def replica(accuracy=0.8, token_s=0.0002, **options):
    """A step takes 5 ms and `token_s` for each token. The draft model takes a tenth of that."""
    sizes = {"store": None, "host_pages": 0, "device_pages": 400, "page_size": 16, "step_tokens": 256}
    sim = SimulatedReplica(**sizes | {"running_requests": 32} | options)
    sim.machine.draft_accuracy, sim.machine.speeds.token = accuracy, token_s
    return sim


def duration_s(sim, num_requests=1, max_tokens=400, prompt_length=8, **fields):
    began_at, rng = sim.timeline.now, random.Random(len(sim.replies))
    replies = [sim.submit(random_tokens(rng, prompt_length), max_tokens, **fields) for _ in range(num_requests)]
    sim.settle()
    return max(reply.token_times[-1] for reply in replies) - began_at


def speed_up(options, *, accuracy=0.8, token_s=0.0002, **traffic):
    plain_s, drafted_s = (duration_s(replica(accuracy, token_s, **each), **traffic) for each in ({}, options))
    return plain_s / drafted_s


def mean_draft(sim):
    return sim.core.status().num_drafted_tokens / sum(len(plan.chunks) for plan in sim.plans)


def test_the_likeliest_tokens_are_drafted_first_and_only_while_they_raise_the_rate():
    chances = {"sure": [0.9, 0.8, 0.7], "unsure": [0.4, 0.15], "hopeless": [0.05]}
    assert choose(chances, 3, cost=0.1, budget=9).sizes == {"sure": 3, "unsure": 1}
    assert choose(chances, 3, cost=0.1, budget=2).sizes == {"sure": 2}
    assert choose(chances, 3, cost=0.89, budget=9).sizes == {}


def test_a_good_draft_model_saves_time():
    assert speed_up(DRAFT_MODEL) > 1.8


def test_a_draft_ends_where_the_draft_model_is_unsure():
    rates = []
    for knows in False, True:
        sim = replica(**DRAFT_MODEL)
        sim.machine.draft_knows = knows
        rates.append((1 / duration_s(sim), (s := sim.core.status()).num_accepted_tokens / s.num_drafted_tokens))
    assert rates[1][0] > 1.15 * rates[0][0]
    assert rates[1][1] > 0.85 > 0.6 > rates[0][1]


def test_drafts_shrink_as_acceptance_falls_and_as_load_rises():
    sizes = []
    for accuracy, num_requests in [(0.95, 1), (0.6, 1), (0.6, 24)]:
        duration_s(sim := replica(accuracy, **DRAFT_MODEL), num_requests, max_tokens=200)
        sizes.append(mean_draft(sim))
    assert sizes[0] > 2 * sizes[1] > 4 * sizes[2]


@pytest.mark.parametrize(
    ("options", "case"),
    [
        (NGRAM, {}),
        (NGRAM, {"token_s": 0.05}),
        (DRAFT_MODEL, {"accuracy": 0}),
        (DRAFT_MODEL, {"accuracy": 0.5, "token_s": 0.05}),
        (DRAFT_MODEL, {"accuracy": 0.3, "token_s": 0.002, "num_requests": 8, "max_tokens": 200}),
    ],
    ids=str,
)
def test_where_drafts_cannot_help_they_cost_under_three_percent(options, case):
    assert speed_up(options, **case) > 0.97


def test_a_useless_draft_model_is_tried_on_few_requests_and_ever_less_often():
    sim = replica(1, token_s=0.05, device_pages=600, **DRAFT_MODEL)
    sim.machine.speeds.draft_model = 1
    tried = []
    for _ in range(4):
        sim.draft_plans.clear()
        duration_s(sim, num_requests=8, max_tokens=550)
        tried.append({chunk.row for plan in sim.draft_plans for chunk in plan.chunks})
    assert list(map(len, tried)) == [4, 4, 0, 4]  # after about 0, 500 and 1,600 steps


def test_without_a_draft_a_step_still_overlaps_the_one_before():
    duration_s(sim := replica(token_s=0.05, **NGRAM), max_tokens=100)
    assert sum(plan.chunks[0].tokens == [LAST_SAMPLED] and not plan.chunks[0].draft for plan in sim.plans) > 85


@pytest.mark.parametrize("trouble", [{"accuracy": 0}, {"token_s": 0.005, "accuracy": 0.5}], ids=str)
def test_drafts_that_stopped_begin_again_once_they_would_help(trouble):
    sim = replica(**trouble, **DRAFT_MODEL)
    duration_s(sim, max_tokens=200)
    sim.machine.draft_accuracy, sim.machine.speeds.token = 0.9, 0.0002
    for _ in range(3):
        seconds = duration_s(sim, max_tokens=300)
    assert seconds < 0.6 * duration_s(replica(), max_tokens=300)


def test_a_short_answer_does_not_wait_for_the_draft_model_to_read_a_long_prompt():
    sim = replica(**DRAFT_MODEL)
    duration_s(sim, prompt_length=300, max_tokens=20)  # From this it learns how long catching up takes.
    sim.draft_plans.clear()
    duration_s(sim, prompt_length=3000, max_tokens=10)
    assert not sim.draft_plans
    duration_s(sim, prompt_length=3000, max_tokens=100)
    assert sim.draft_plans


def test_where_answers_are_long_the_draft_model_reads_a_prompt_at_once_unless_max_tokens_is_low():
    def steps_before_a_draft(max_tokens):
        sim.plans.clear()
        duration_s(sim, prompt_length=2000, max_tokens=max_tokens)
        decodes = [plan.chunks[0] for plan in sim.plans if len(plan.chunks[0].tokens) == 1]
        return next((index for index, chunk in enumerate(decodes) if chunk.draft), None)

    sim = replica(**DRAFT_MODEL)
    duration_s(sim, prompt_length=300, max_tokens=20)
    waits = [steps_before_a_draft(200) for _ in range(4)]
    assert waits[0] > 30 > 10 > waits[-1]  # Reading the prompt takes eight steps.
    assert steps_before_a_draft(10) is None


def test_long_answers_to_short_prompts_do_not_make_the_draft_model_read_a_long_one():
    sim = replica(**DRAFT_MODEL)
    for _ in range(5):
        duration_s(sim, prompt_length=300, max_tokens=300)
    sim.draft_plans.clear()
    reply = sim.submit(random_tokens(random.Random(0), 3000), 300)
    sim.run_until(lambda: len(reply.token_times) >= 12)
    assert not sim.draft_plans


def test_the_draft_model_does_not_read_a_cached_prompt_again():
    sim, prompt = replica(**DRAFT_MODEL), random_tokens(random.Random(0), 200)
    sim.generate(prompt, 30)
    sim.draft_plans.clear()
    sim.generate([*prompt, 1, 2], 30)
    assert sim.draft_plans[0].chunks[0].start == 192


def test_nothing_is_drafted_past_the_draft_models_context():
    duration_s(sim := replica(draft_tokens=15, draft_model_context=40), max_tokens=100)
    chunks = [chunk for plan in sim.plans for chunk in plan.chunks if chunk.draft]
    assert 30 < max(chunk.start + 1 + len(chunk.draft) for chunk in chunks) <= 40


def test_a_draft_never_preempts_a_request():
    sims = [replica(1, device_pages=4, **options) for options in ({}, DRAFT_MODEL)]
    for sim in sims:
        duration_s(sim, num_requests=2, max_tokens=24)
    assert [sim.core.status().num_preemptions for sim in sims] == [0, 0]
    assert sims[1].core.status().num_accepted_tokens


def test_a_request_with_a_grammar_may_be_aborted_while_the_draft_model_runs():
    sim = replica(**DRAFT_MODEL)
    other, reply = sim.submit([1], 30), sim.submit([2, 2], 30, constraint=REGEX)
    sim.run_until(lambda: sim.draft_plans and len(sim.draft_plans[-1].chunks) == 2)
    sim.send(Abort(reply.command.request_id))
    sim.settle()
    assert (reply.finish_reason, other.finish_reason) == ("abort", "length")
