"""How the real scheduler waits for masks and scores prompts, under simulated time."""

import random

import pytest

from spillover.workers.messages import Abort, Inspect
from tests.logprobs import packed
from tests.simulation.machine import Faults, Machine, Sabotage, Speeds
from tests.simulation.model import VOCAB_SIZE
from tests.simulation.replica import REGEX, SimulatedReplica

pytestmark = pytest.mark.quick


def replica(mask_s, **options):
    sim = SimulatedReplica(**{"store": None, "device_pages": 64} | options)
    sim.machine.speeds.mask = mask_s
    return sim


def free_duration_s(sim, *others):
    free = sim.submit([1, 2, 3], 30)
    for constraint in others:
        sim.submit([2, 2], 30, constraint=constraint)
    sim.settle()
    return free.token_times[-1]


def test_a_mask_that_is_quicker_than_a_step_is_hidden_by_it():
    sim = replica(mask_s=0.003)
    free_duration_s(sim)
    sim.plans.clear()
    free, constrained = sim.submit([3], 40), sim.submit([2, 2], 30, constraint=REGEX)
    sim.settle()
    assert len(constrained.tokens) > 10
    first = free.token_times.index(constrained.token_times[0])
    assert constrained.token_times == free.token_times[first : first + len(constrained.tokens)]


def test_slow_masks_do_not_hold_up_a_free_request():
    sim = replica(mask_s=2.0)
    assert free_duration_s(sim, REGEX) < 1.1 * free_duration_s(replica(mask_s=2.0))
    assert sim.machine.num_late_masks


def test_a_request_that_is_alone_waits_for_its_masks_and_computes_nothing_twice():
    sim = replica(mask_s=0.05)
    reply = sim.submit([2, 2], 5, constraint=REGEX)
    sim.settle()
    assert (len(reply.tokens), sim.machine.num_tokens_computed) == (5, 2 + 4)


def test_a_slow_grammar_does_not_look_like_a_stuck_step():
    sim = replica(mask_s=60.0)
    reply = sim.submit([2, 2], 1, constraint=REGEX)
    sim.run_for(30)
    assert sim.call(Inspect).status.step_age_s == 0
    sim.settle()
    assert len(reply.tokens) == 1


def test_a_bad_grammar_is_refused_while_its_request_is_still_queued():
    sim = replica(mask_s=0.001, running_requests=1)
    sim.grammar_error = "bad"
    long, bad = sim.submit([1], 50), sim.submit([2], 5, constraint=REGEX)
    sim.run_until(lambda: bad.finish_reason)
    assert (bad.outputs[0].error, long.finish_reason) == ("bad", None)
    sim.settle()


def test_a_long_queue_compiles_a_bounded_number_of_grammars():
    sim, counts = replica(mask_s=0.001, running_requests=2), []
    replies = [sim.submit([1, 2], 3, constraint=REGEX) for _ in range(30)]
    sim.run_until(lambda: counts.append(len(sim.matchers)) or all(reply.finish_reason for reply in replies))
    assert max(counts) <= 4


def test_slow_grammars_hold_no_rows_and_keep_no_other_tenant_waiting():
    sim = replica(mask_s=60.0, running_requests=2)
    slow = [sim.submit([1, 2], 1, constraint=REGEX) for _ in range(8)]
    sim.run_for(1)
    sim.machine.speeds.mask = 0.001
    others = [sim.submit([3], 3, ignore_eos=False), sim.submit([3], 3, constraint=REGEX, tenant="other")]
    sim.run_for(1)
    assert all(reply.finish_reason for reply in others)
    assert not any(reply.tokens for reply in slow)
    sim.settle()


def test_only_a_rows_first_step_carries_the_requests_tokens():
    sim = replica(mask_s=0)
    sim.submit([1] * 9, 9, sampling={"repetition_penalty": 2})
    sim.submit([2] * 9, 9)
    sim.settle()
    penalised, plain = zip(*(plan.chunks for plan in sim.plans), strict=True)
    assert [chunk.processing.setup is not None for chunk in penalised] == [True] + [False] * 8
    assert not any(chunk.processing or chunk.scoring for chunk in plain)


def random_run(seed):
    rng = random.Random(seed)
    sim = replica(
        mask_s=rng.choice([0.001, 0.01, 0.1]),
        machine=Machine(seed, Speeds(), Sabotage()),
        tp_size=rng.choice([1, 2]),
        device_pages=12,
        step_tokens=rng.choice([3, 8]),
        plans_in_flight=rng.choice([1, 2, 3]),
    )
    sim.machine.faults = Faults(non_finite=rng.choice([0, 0.05]))
    shared, replies = rng.choices(range(VOCAB_SIZE), k=20), []
    for _ in range(20):
        prompt = shared[: rng.randrange(20)] + rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 9))
        scoring = rng.choice([{}, {"prompt_logprobs": 1, "prompt_logprobs_from": rng.randint(0, len(prompt))}])
        replies.append(sim.submit(prompt, rng.randint(1, 20), False, scoring, constraint=rng.choice([None, REGEX])))
        sim.run_for(rng.expovariate(20))
        if rng.random() < 0.2:
            sim.send(Abort(rng.choice(replies).command.request_id))
    return sim, replies


def test_masks_and_scores_keep_their_places_under_preemption_aborts_and_nan():
    num_late_masks = num_preemptions = 0
    for seed in range(60):
        sim, replies = random_run(seed)
        num_preemptions += sim.settle().num_preemptions
        num_late_masks += sim.machine.num_late_masks
        assert not sim.matchers
        for reply in (reply for reply in replies if reply.tokens):
            command = reply.command
            first, *others = (output.prompt_logprobs for output in reply.outputs)
            expected = [packed(position, [(token, 0)]) for position, token in enumerate(command.prompt)]
            sampling = command.sampling
            assert first == (sampling.prompt_logprobs and expected[max(1, sampling.prompt_logprobs_from) :]), seed
            assert not any(others)
    assert num_late_masks
    assert num_preemptions
