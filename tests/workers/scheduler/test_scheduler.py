"""The real scheduler, under simulated time. The simulated ranks check all KV that each step reads."""

import pytest

from spillover.workers.messages import Abort, Flush, Generate, Inspect, Sampling
from spillover.workers.plans import LAST_SAMPLED
from tests.simulation.replica import SimulatedReplica

pytestmark = pytest.mark.quick


def replica(**options):
    return SimulatedReplica(**{"store": None, "device_pages": 64} | options)


def shapes(plans):
    return [[len(chunk.tokens) for chunk in plan.chunks] for plan in plans]


def test_decodes_come_first_and_a_long_prompt_takes_the_rest_of_the_budget():
    sim = replica(step_tokens=8, plans_in_flight=1)
    sim.submit([1, 1], max_tokens=4)
    sim.submit([2] * 22)
    sim.settle()
    assert shapes(sim.plans) == [[2, 6], [1, 7], [1, 7], [1, 2]]


@pytest.mark.parametrize(("depth", "is_ahead"), [(1, False), (2, True)])
def test_with_two_plans_in_flight_a_decode_is_planned_before_its_token_is_known(depth, is_ahead):
    sim = replica(plans_in_flight=depth)
    sim.generate([1, 2, 3], max_tokens=5)
    assert [plan.chunks[0].tokens == [LAST_SAMPLED] for plan in sim.plans[1:]] == [is_ahead] * 4


def test_a_burst_is_taken_in_over_several_turns_and_no_command_overtakes_another():
    core, sampling = replica(intake_tokens=1).core, Sampling(max_tokens=4, seed=0)
    burst = [Generate(request_id=name, prompt=[1, 2], sampling=sampling) for name in "abc"]
    assert core.turn(5.0, [*burst, Abort("c")]).alarm == 5.0
    assert (list(core.scheduler.requests), core.request_ids()) == (["a"], ["a", "b", "c"])
    while core.turn(5.0, []).alarm == 5.0:
        pass
    assert [name for name, request in core.scheduler.requests.items() if not request.is_finished] == ["a", "b"]


def test_a_plan_names_each_page_only_once():
    sim = replica()
    sim.generate([1] * 100, max_tokens=100)
    assert sum(len(chunk.new_pages) for plan in sim.plans for chunk in plan.chunks) == 50


def test_a_preempted_request_resumes_from_the_host_pool_and_reports_no_hit():
    sim = replica(device_pages=12)
    replies = [sim.submit([token] * 8, max_tokens=36) for token in (1, 2)]
    assert sim.settle().num_preemptions
    assert [(len(reply.tokens), reply.cached.total) for reply in replies] == [(36, 0)] * 2
    assert sim.machine.num_tokens_computed == 2 * (8 + 35)


def test_a_request_preempted_while_matching_still_credits_the_store():
    sim, prompts = SimulatedReplica(device_pages=4, host_pages=64), ([0] * 8, [1] * 8)
    for prompt in prompts:
        sim.generate(prompt)
    sim.settle()
    sim.call(Flush)
    replies = [sim.submit(prompt, max_tokens=8) for prompt in prompts]
    assert sim.settle().num_preemptions
    assert [reply.cached.storage for reply in replies] == [7, 7]


def test_requests_with_one_new_prefix_compute_it_once():
    sim = replica()
    for token in range(4):
        sim.submit([1] * 40 + [token])
    sim.settle()
    assert sim.machine.num_tokens_computed == 40 + 4


def test_a_request_that_waits_for_anothers_prefix_computes_it_if_that_one_is_aborted():
    sim = replica(step_tokens=4)
    first, second = sim.submit([1] * 41), sim.submit([1] * 42)
    sim.run_until(lambda: len(sim.plans) == 3)
    sim.send(Abort(first.command.request_id))
    sim.settle()
    assert (first.finish_reason, second.finish_reason) == ("abort", "length")
    assert sim.machine.num_tokens_computed == 42


def test_cached_prompts_pass_a_cold_one_but_do_not_starve_it():
    sim = replica(running_requests=1)
    warm = [1] * 20
    sim.generate(warm)
    cold = sim.submit([2] * 20)
    others = [sim.submit(warm, max_tokens=10) for _ in range(100)]
    sim.settle()
    assert others[0].first_token_s < cold.first_token_s < 1.2 < others[-1].first_token_s


@pytest.mark.parametrize(("prompt", "max_tokens"), [([], 1), ([-1], 1), ([5], 1), ([1], -1), ([1] * 250, 7)])
def test_an_invalid_request_is_refused_alone(prompt, max_tokens):
    sim = replica()
    command = Generate(request_id="bad", prompt=prompt, sampling=Sampling(max_tokens=max_tokens, seed=0))
    turn = sim.core.turn(0, [command])
    [output] = turn.events[0].outputs
    assert (output.finish_reason, turn.to_ranks) == ("abort", [])
    assert output.error
    assert sim.generate([1], max_tokens=2).finish_reason == "length"


def test_the_status_shows_a_step_that_a_rank_never_finishes():
    sim = replica(tp_size=2)
    sim.generate([1])
    sim.run_for(5)
    assert sim.call(Inspect).status.step_age_s == 0
    sim.ranks[1].send = lambda message: None
    sim.submit([2])
    sim.run_for(200)
    assert sim.call(Inspect).status.step_age_s == pytest.approx(200, abs=0.01)
