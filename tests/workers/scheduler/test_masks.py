"""How the real scheduler waits for masks and scores prompts, under simulated time."""

import random

from msgspec.structs import replace

from spillover.workers.messages import Abort, Constraint, Inspect, Sampling
from spillover.workers.plans import StepDone, StepPlan
from spillover.workers.scheduler.masks import Close, Mask, Open
from tests import commands
from tests.logprobs import packed
from tests.simulation.machine import VOCAB_SIZE, Faults, Machine, Sabotage, Speeds
from tests.simulation.replica import Reply, SimulatedReplica, fingerprints

REGEX = Constraint("regex", ".*")


class Rig:
    """Adds matchers to a simulated replica. A mask spells the position that it is for, and so does a score."""

    def __init__(self, mask_s, **options):
        self.sim = sim = SimulatedReplica(**{"store": None, "device_pages": 64} | options)
        self.mask_s = mask_s
        self.error = None
        self.matchers = {}  # how many tokens each has taken
        self.num_dropped = 0
        self.outputs = {}
        self._plans, self._masks, self._held, self._positions = {}, {}, [], {}
        self._turn, sim.core.turn = sim.core.turn, self.turn
        sim.ranks[0].deliver = self._deliver
        for rank in sim.ranks:
            rank._follow = self._rewinding(rank, rank._follow)

    def submit(self, prompt, max_tokens, constraint=None, tenant="", **fields):
        sampling = Sampling(max_tokens=max_tokens, seed=0, **fields)
        command = commands.generate(
            request_id=f"r{len(self.sim.replies)}",
            prompt=prompt,
            sampling=sampling,
            constraint=constraint,
            tenant=tenant,
        )
        reply = Reply(command, self.sim.timeline.now, fingerprints(command, prompt)[-1])
        self.sim.replies[command.request_id] = reply
        self.sim.send(command)
        return reply

    def turn(self, now, inbox):
        turn = self._turn(now, inbox)
        for event in turn.events:
            for output in getattr(event, "outputs", []):
                self.outputs.setdefault(output.request_id, []).append(output)
        for plan in turn.to_ranks:
            if isinstance(plan, StepPlan):
                self._note(plan)
        for work in turn.to_matchers:
            self._match(work)
        self._masks |= {masks.id: masks.bits for masks in turn.masks}
        self._deliver()
        return turn

    def _note(self, plan):
        self._plans[plan.id] = plan
        scheduler = self.sim.core.scheduler
        requests = {request.row: request for request in (*scheduler.running, *scheduler.leaving)}
        for chunk in plan.chunks:
            request = requests[chunk.row]
            self._positions[plan.id, chunk.row] = chunk.start + len(chunk.tokens) - len(request.command.prompt)
            assert request.lease.pages[chunk.start // self.sim.info.page_size].node is None, "writes a published page"

    def _match(self, work):
        if isinstance(work, Close):
            del self.matchers[work.matcher_id]
            return
        position = len(work.output) if isinstance(work, Open) else self.matchers[work.matcher_id] + len(work.tokens)
        self.matchers[work.matcher_id] = position
        mask, timeline = Mask(work.matcher_id, bytes([position]), self.error), self.sim.timeline
        timeline.at(timeline.now + self.sim.machine.takes(self.mask_s), lambda: self.sim.send(mask))

    def _rewinding(self, rank, follow):
        def rewind_then_follow(plan, chunk):
            if chunk.is_masked and chunk.first_new_page and len(rank.rows[chunk.row][1]) == chunk.start + 1:
                rank.rows[chunk.row][1].pop()
                if not chunk.start:  # A prompt of one token begins again.
                    self.sim.machine.first_chunks[plan.id, chunk.row] = fingerprints(self.sim.replies["r0"].command, [])
                    chunk = replace(chunk, first_new_page=0, new_pages=rank.rows[chunk.row][0][:])
            follow(plan, chunk)

        return rewind_then_follow

    def _deliver(self, message=None):
        """Rank 0 finishes a step only once it has the masks. A token drawn without one is junk."""
        if isinstance(message, StepDone):
            self._held.append(message)
        elif message is not None:
            self.sim.send(message)
        while self._held:
            done = self._held[0]
            chunks = self._plans[done.id].chunks
            if any(chunk.is_masked for chunk in chunks) and done.id not in self._masks:
                return
            for index, chunk in enumerate(chunk for chunk in chunks if chunk.sampling):
                if chunk.is_masked and chunk.row in self._masks[done.id]:
                    assert self._masks[done.id][chunk.row] == bytes([self._positions[done.id, chunk.row]])
                elif chunk.is_masked:
                    done.tokens[index] = VOCAB_SIZE
                    self.num_dropped += 1
            for chunk in chunks:
                if chunk.scoring:
                    targets = enumerate(chunk.scoring.targets, chunk.start + chunk.scoring.offset + 1)
                    done.prompt_logprobs[chunk.row] = [packed(position, [(token, 0)]) for position, token in targets]
            self.sim.send(self._held.pop(0))


def free_duration_s(rig, *others):
    free = rig.submit([1, 2, 3], 30, ignore_eos=True)
    for constraint in others:
        rig.submit([2, 2], 30, constraint)
    rig.sim.settle()
    return free.token_times[-1]


def test_a_mask_that_is_quicker_than_a_step_is_hidden_by_it():
    rig = Rig(mask_s=0.003)
    free_duration_s(rig)
    rig.sim.plans.clear()
    free, constrained = rig.submit([3], 40, ignore_eos=True), rig.submit([2, 2], 30, REGEX)
    rig.sim.settle()
    assert len(constrained.tokens) > 10
    first = free.token_times.index(constrained.token_times[0])
    assert constrained.token_times == free.token_times[first : first + len(constrained.tokens)]


def test_slow_masks_do_not_hold_up_a_free_request():
    rig = Rig(mask_s=2.0)
    assert free_duration_s(rig, REGEX) < 1.1 * free_duration_s(Rig(mask_s=2.0))
    assert rig.num_dropped


def test_a_request_that_is_alone_waits_for_its_masks_and_computes_nothing_twice():
    rig = Rig(mask_s=0.05)
    reply = rig.submit([2, 2], 5, REGEX)
    rig.sim.settle()
    assert (len(reply.tokens), rig.sim.machine.num_tokens_computed) == (5, 2 + 4)


def test_a_slow_grammar_does_not_look_like_a_stuck_step():
    rig = Rig(mask_s=60.0)
    reply = rig.submit([2, 2], 1, REGEX)
    rig.sim.run_for(30)
    assert rig.sim.call(Inspect).status.step_age_s == 0
    rig.sim.settle()
    assert len(reply.tokens) == 1


def test_a_bad_grammar_is_refused_while_its_request_is_still_queued():
    rig = Rig(mask_s=0.001, running_requests=1)
    rig.error = "bad"
    long, bad = rig.submit([1], 50, ignore_eos=True), rig.submit([2], 5, REGEX)
    rig.sim.run_until(lambda: bad.finish_reason)
    assert (rig.outputs[bad.command.request_id][0].error, long.finish_reason) == ("bad", None)
    rig.sim.settle()


def test_a_long_queue_compiles_a_bounded_number_of_grammars():
    rig, counts = Rig(mask_s=0.001, running_requests=2), []
    replies = [rig.submit([1, 2], 3, REGEX) for _ in range(30)]
    rig.sim.run_until(lambda: counts.append(len(rig.matchers)) or all(reply.finish_reason for reply in replies))
    assert max(counts) <= 4


def test_slow_grammars_hold_no_rows_and_keep_no_other_tenant_waiting():
    rig = Rig(mask_s=60.0, running_requests=2)
    slow = [rig.submit([1, 2], 1, REGEX) for _ in range(8)]
    rig.sim.run_for(1)
    rig.mask_s = 0.001
    others = [rig.submit([3], 3), rig.submit([3], 3, REGEX, tenant="other")]
    rig.sim.run_for(1)
    assert all(reply.finish_reason for reply in others)
    assert not any(reply.tokens for reply in slow)
    rig.sim.settle()


def test_only_a_rows_first_step_carries_the_requests_tokens():
    rig = Rig(mask_s=0)
    rig.submit([1] * 9, 9, repetition_penalty=2, ignore_eos=True)
    rig.submit([2] * 9, 9, ignore_eos=True)
    rig.sim.settle()
    penalised, plain = zip(*(plan.chunks for plan in rig.sim.plans), strict=True)
    assert [chunk.processing.setup is not None for chunk in penalised] == [True] + [False] * 8
    assert not any(chunk.processing or chunk.scoring for chunk in plain)


def random_run(seed):
    rng = random.Random(seed)
    rig = Rig(
        mask_s=rng.choice([0.001, 0.01, 0.1]),
        machine=Machine(seed, Speeds(), Sabotage()),
        tp_size=rng.choice([1, 2]),
        device_pages=12,
        step_tokens=rng.choice([3, 8]),
        plans_in_flight=rng.choice([1, 2, 3]),
    )
    rig.sim.machine.faults = Faults(non_finite=rng.choice([0, 0.05]))
    shared, replies = rng.choices(range(VOCAB_SIZE), k=20), []
    for _ in range(20):
        prompt = shared[: rng.randrange(20)] + rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 9))
        scoring = rng.choice([{}, {"prompt_logprobs": 1, "prompt_logprobs_from": rng.randint(0, len(prompt))}])
        replies.append(rig.submit(prompt, rng.randint(1, 20), rng.choice([None, REGEX]), **scoring))
        rig.sim.run_for(rng.expovariate(20))
        if rng.random() < 0.2:
            rig.sim.send(Abort(rng.choice(replies).command.request_id))
    return rig, replies


def test_masks_and_scores_keep_their_places_under_preemption_aborts_and_nan():
    num_dropped = num_preemptions = 0
    for seed in range(60):
        rig, replies = random_run(seed)
        num_preemptions += rig.sim.settle().num_preemptions
        num_dropped += rig.num_dropped
        assert not rig.matchers
        for command in (reply.command for reply in replies if reply.tokens):
            first, *others = (output.prompt_logprobs for output in rig.outputs[command.request_id])
            expected = [packed(position, [(token, 0)]) for position, token in enumerate(command.prompt)]
            sampling = command.sampling
            assert first == (sampling.prompt_logprobs and expected[max(1, sampling.prompt_logprobs_from) :]), seed
            assert not any(others)
    assert num_dropped
    assert num_preemptions
