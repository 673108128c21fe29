"""The real core, wired to fake ranks. Checks every reply against what the fake model should say."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from spillover.hicache.config import CacheConfig, StoreConfig
from spillover.hicache.groups import CacheLayout
from spillover.hicache.journal import PageEvents
from spillover.hicache.memory.layout import HeadShare
from spillover.hicache.names import chain_seed, page_names, tail_name
from spillover.workers.messages import (
    Constraint,
    Flush,
    Generate,
    LoadAdapter,
    Outputs,
    Probe,
    ReplicaInfo,
    Sampling,
    Stopped,
    UnloadAdapter,
)
from spillover.workers.plans import DraftPlan, StepPlan
from spillover.workers.scheduler.core import Core
from spillover.workers.scheduler.masks import Close, DraftMasks, Mask, Open, Peek
from spillover.workers.scheduler.step import SchedulerLimits
from tests import commands
from tests.simulation.holds import check_holds
from tests.simulation.machine import FakeRank, Machine, Sabotage, Speeds, digest_of
from tests.simulation.model import (
    EOS,
    IMAGE_FORMAT,
    NUM_LAYERS,
    SPOILT,
    VOCAB_SIZE,
    extend_output,
    fingerprints,
    next_token,
)
from tests.simulation.shares import check_shares

STORE = StoreConfig(backend="simulated")
REGEX = Constraint("regex", ".*")


@dataclass
class Reply:
    command: Generate
    sent_at: float
    fingerprint: int
    may_be_refused: bool  # Its adapter was not known to be loaded when it was sent.
    tokens: list = field(default_factory=list)
    token_times: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    cached: object = None
    finish_reason: str | None = None
    is_non_finite: bool = False

    @property
    def first_token_s(self):
        return self.token_times[0] - self.sent_at


def mask_after(output):
    """A fake mask spells the output that it follows."""
    return bytes([0, *output])


def _is_pooled(node):
    return node.device or (node.host and node.host.arriving != "fetch")


class SimulatedReplica:
    def __init__(
        self,
        *,
        machine=None,
        tp_size=1,
        one_head=False,
        device_pages=16,
        host_pages=32,
        page_bytes=1 << 20,
        step_tokens=32,
        running_requests=8,
        plans_in_flight=2,
        intake_tokens=10**6,
        adapter_slots=1,
        adapters=(),
        draft_tokens=0,
        draft_model_context=0,
        layout=None,
        **cache,
    ):
        """`adapters` are the folders of those that it starts with."""
        self.machine = machine or Machine(0, Speeds(jitter=False), Sabotage())
        self.timeline = self.machine.timeline
        config = CacheConfig(**{"page_size": 4, "store": STORE, "prefetch_policy": "wait_complete"} | cache)
        size, self._max_held_share = config.page_size, config.max_held_share
        layout = layout or CacheLayout()
        self.info = ReplicaInfo(
            root=bytes(32),
            pids=[0] * tp_size,
            device="simulated",
            dtype="simulated",
            vocab_size=VOCAB_SIZE,
            context_length=layout.max_tokens(device_pages, size),
            page_size=size,
            bytes_per_token=page_bytes // size,
            device_tokens=device_pages * size,
            device_bytes=device_pages * page_bytes,
            host_tokens=host_pages * size,
            host_bytes=host_pages * page_bytes,
            host_is_staging=config.host_is_staging,
            layout=layout,
            image_format=IMAGE_FORMAT,
        )
        self.limits = limits = SchedulerLimits(
            step_tokens,
            running_requests,
            plans_in_flight,
            intake_tokens,
            adapter_slots,
            draft_tokens,
            draft_model_context,
        )
        self.core = Core(config, self.info, limits, frozenset([EOS]))
        shares = [HeadShare(0, rank, tp_size) if one_head else HeadShare(rank) for rank in range(tp_size)]
        hosts = {share.head: {} for share in shares}
        self.ranks = [
            FakeRank(self.machine, rank, share, hosts[share.head], size, layout, self.send)
            for rank, share in enumerate(shares)
        ]
        self.replies = {}
        self.answers = {}
        self.probes = {}
        self.loaded = Counter()  # by digest: the loads that were answered, less the unloads that were sent
        self.plans = []
        self.tokens_by_tenant = Counter()  # that those plans compute
        self.draft_plans = []
        self.made_non_finite = set()  # request ids
        self.matchers = {}  # by id: the output that each has heard
        self.grammar_error = None
        self.is_dead = False
        self.emit = lambda event: None  # hears every event, once it has been checked
        self._ids = count()
        self._masked = {}  # step -> row -> the request, the position that it samples, and its draft
        self._inbox = []
        self._alarm = math.inf
        self._turn()
        for folder in adapters:
            (read,) = self.core.turn(self.timeline.now, [LoadAdapter("", folder)]).adapter_work
            answers = [rank.adapters.read(read.id, folder) for rank in self.ranks]
            self.core.turn(self.timeline.now, answers)
            self.loaded[answers[0].digest] += 1

    def send(self, message):
        if not self._inbox:
            self.timeline.at(self.timeline.now + self.machine.takes(1e-4), self._turn)
        self._inbox.append(message)

    def submit(self, prompt, max_tokens=1, ignore_eos=True, sampling=None, **fields):
        sampling = Sampling(max_tokens=max_tokens, seed=0, ignore_eos=ignore_eos, **sampling or {})
        command = commands.generate(request_id=str(next(self._ids)), prompt=prompt, sampling=sampling, **fields)
        return self.accept(command)

    def accept(self, command):
        fingerprint = fingerprints(command, command.prompt + command.output)[-1]
        may_be_refused = bool(command.namespace.adapter) and not self.loaded[command.namespace.adapter]
        self.replies[command.request_id] = Reply(command, self.timeline.now, fingerprint, may_be_refused)
        self._note_span_tails(command)
        self.send(command)
        return self.replies[command.request_id]

    def generate(self, prompt, max_tokens=1, **fields):
        reply = self.submit(prompt, max_tokens, **fields)
        self.run_until(lambda: reply.finish_reason)
        return reply

    def call(self, kind, *args, wait=True, **fields):
        call_id = str(next(self._ids))
        self.answers[call_id] = None
        self.send(kind(call_id, *args, **fields))
        if wait:
            self.run_until(lambda: self.answers[call_id])
        return self.answers[call_id]

    def probe(self, prompt, num_pages, leave_in, wait=True, **fields):
        first = num_pages * self.info.page_size + 1
        sampling = Sampling(max_tokens=0, seed=0, prompt_logprobs=0, prompt_logprobs_from=first)

        def make(call_id):
            self.probes[call_id] = commands.generate(request_id=call_id, prompt=prompt, sampling=sampling, **fields)
            return Probe(call_id, self.probes[call_id], leave_in)

        answer = self.call(make, wait=wait)
        return answer and answer.probed

    def unload(self, digest, wait=True):
        assert self.loaded[digest]
        self.loaded[digest] -= 1
        return self.call(UnloadAdapter, digest, wait=wait)

    def flush(self, tier="all"):
        self.call(Flush, device_only=tier == "device")

    def run_until(self, condition):
        self.timeline.run_until(condition)

    def run_for(self, seconds):
        self.timeline.run_for(seconds)

    def held_keys(self):
        """The keys of the whole pages and entries on the device, and of those in either pool."""
        nodes = self.core.cache._tree.nodes()
        wholes = [[node] for node in nodes if node.num_tokens == self.info.page_size]
        for index, group in enumerate(self.info.layout.bounded):
            entries = ([each for each in node.children if each.part and each.part.group == index] for node in nodes)
            wholes += [parts for parts in entries if len(parts) == group.num_parts]
        device = {each[-1].routing_key for each in wholes if all(node.device for node in each)}
        return device, {each[-1].routing_key for each in wholes if all(map(_is_pooled, each))}

    def settle(self):
        """Runs until all is answered, and checks that nothing has leaked."""
        self.run_until(lambda: all(r.finish_reason for r in self.replies.values()) and all(self.answers.values()))
        scheduler, cache = self.core.scheduler, self.core.cache
        self.run_until(lambda: not scheduler.leaving and not self._inbox and not cache.status().pending_transfers)
        status = self.core.status()
        assert (status.running, status.waiting) == (0, 0)
        assert not self.matchers
        assert not any(self._drafters_state()), "a drafter remembers a finished request"
        assert all(rank.adapters.held == set(+self.loaded) for rank in self.ranks), "a rank holds the wrong adapters"
        assert status.num_adapters == len(+self.loaded)
        assert status.cache.device.in_use == status.cache.host.in_use == 0
        nodes = cache._tree.nodes()
        for node in nodes:
            assert not node.pins
            assert node.computed_by is None
            assert node.children or not node.is_hole, "a hole was left in the tree"
        assert sum(node.device is not None for node in nodes) == status.cache.device.cached
        assert sum(node.host is not None for node in nodes) == status.cache.host.cached
        self.check_holds()
        check_shares(self.core)
        return status

    def check_holds(self):
        check_holds(self.core.cache, self._max_held_share)

    def _drafters_state(self):
        drafter = self.core._speculator._drafter
        return [getattr(drafter, name, None) for name in ("_lookups", "_progress")]

    def _turn(self):
        if self.is_dead:
            return
        inbox, self._inbox = self._inbox, []
        turn = self.core.turn(self.timeline.now, inbox)
        if turn.alarm < math.inf and (turn.alarm < self._alarm or self._alarm <= self.timeline.now):
            self._alarm = turn.alarm
            self.timeline.at(turn.alarm, self._turn)
        for event in turn.events:
            if isinstance(event, Outputs):
                for output in event.outputs:
                    self._take(output)
            elif isinstance(event, Stopped):
                self.is_dead = True
            elif not isinstance(event, PageEvents):
                self.answers[event.call_id] = event
                if event.adapter:
                    self.loaded[event.adapter] += 1
                if event.probed:
                    self._check_probed(self.probes[event.call_id], event.probed)
            self.emit(event)
        for work in turn.to_matchers:
            self._match(work)
        for work in turn.to_ranks:
            if isinstance(work, DraftPlan):
                self._note_draft_plan(work)
            elif isinstance(work, StepPlan):
                self._note_plan(work)
            for rank in self.ranks:
                rank.send(work)
        for work in turn.adapter_work:
            for rank in self.ranks:
                rank.adapters.send(work)
        for masks in turn.masks:
            self._note_masks(masks)
            for rank in self.ranks:  # Every rank waits for the masks, as a real one waits for rank 0's tokens.
                rank.send(masks)

    def _match(self, work):
        if isinstance(work, Close):
            del self.matchers[work.matcher_id]
            return
        if isinstance(work, Peek):  # The grammar rejects the token 1, but only in a draft.
            depths = range(1, [*work.draft, 1].index(1) + 1)
            bits = [mask_after(self.matchers[work.matcher_id] + work.draft[:depth]) for depth in depths]
            mask = DraftMasks(work.matcher_id, work.step_id, bits)
        else:
            output = work.output if isinstance(work, Open) else self.matchers[work.matcher_id] + work.tokens
            self.matchers[work.matcher_id] = output
            mask = Mask(work.matcher_id, mask_after(output), self.grammar_error)
        self.timeline.at(self.timeline.now + self.machine.takes(self.machine.speeds.mask), lambda: self.send(mask))

    def _note_span_tails(self, command):
        seed, size = chain_seed(self.info.root, command.namespace), self.info.page_size
        for image in command.images:
            if num_tokens := image.end % size:
                tokens = command.prompt[: image.end]
                previous = [seed, *page_names(seed, tokens, size, command.images)][-1]
                name = tail_name(previous, tokens, size, command.images)
                self.machine.span_tails[name] = fingerprints(command, tokens)[-num_tokens:]

    def _note_masks(self, masks):
        self.machine.masks[masks.id] = masks.bits
        for row, (request, position, draft) in self._masked.pop(masks.id).items():
            for depth, bits in enumerate(masks.bits.get(row, ())):
                output = request.tokens[len(request.command.prompt) :] + draft[:depth]
                assert (bits, position) == (mask_after(output), len(request.tokens)), "a wrong mask"
            self.machine.num_late_masks += row not in masks.bits and not request.is_finished

    def _note_draft_plan(self, plan):
        self.draft_plans.append(plan)
        assert plan.num_tokens <= self.limits.step_tokens
        for request in self.core.scheduler.running:
            self.machine.drafted_for[plan.id, request.row] = request.command, list(request.tokens)

    def _note_plan(self, plan):
        self.plans.append(plan)
        assert sum(1 + len(chunk.draft) for chunk in plan.chunks if chunk.sampling) <= self.limits.max_samples
        scheduler, machine = self.core.scheduler, self.machine
        requests = {request.row: request for request in (*scheduler.running, *scheduler.leaving)}
        for chunk in plan.chunks:
            request = requests[chunk.row]
            self.tokens_by_tenant[request.tenant] += len(chunk.tokens)
            assert request.lease.pages[chunk.start // self.info.page_size].node is None, "writes a published page"
            self._check_entries(request, chunk)
            if chunk.is_masked:
                self._masked.setdefault(plan.id, {})[chunk.row] = request, chunk.start + len(chunk.tokens), chunk.draft
            if chunk.first_new_page == 0:
                cached = fingerprints(request.command, request.tokens[: chunk.start])
                machine.first_chunks[plan.id, chunk.row] = request.command, cached
            if machine.faults.non_finite and machine.happens(machine.faults.non_finite):
                machine.non_finite_rows[plan.id].append(chunk.row)
                self.made_non_finite.add(request.command.request_id)

    def _check_entries(self, request, chunk):
        size, end = self.info.page_size, chunk.start + len(chunk.tokens) + len(chunk.draft)
        for index, group in enumerate(self.info.layout.bounded):
            for written in group.written_by(chunk.start, end, size):
                pages = request.lease.checkpoints.entries._pages[index][written]
                assert not any(page.node for page in pages), "writes a published entry"

    def _check_probed(self, command, probed):
        size, first = self.info.page_size, command.sampling.prompt_logprobs_from
        slots = fingerprints(command, command.prompt)[1:first]
        for index, digests in enumerate(probed.digests):
            page = slots[index * size : (index + 1) * size]
            expected = [digest_of([[slot + rank.head for slot in page]] * NUM_LAYERS) for rank in self.ranks]
            spoilt = digest_of([[SPOILT] * size] * NUM_LAYERS)
            assert spoilt in digests or sorted(digests) == sorted(expected), "a wrong digest"
        assert len(probed.logprobs) == len(command.prompt) - first

    def _take(self, output):
        reply = self.replies[output.request_id]
        sampling = reply.command.sampling
        assert reply.finish_reason is None, "an output after the last"
        reply.outputs.append(output)
        reply.finish_reason = output.finish_reason
        if output.token is None:
            assert output.finish_reason == "abort"
            assert output.request_id in self.made_non_finite or not output.is_non_finite, "another's NaN failed it"
            may_be_refused = reply.may_be_refused and not reply.tokens
            assert may_be_refused or "adapter" not in (output.error or ""), "a request lost its adapter"
            reply.is_non_finite = output.is_non_finite
            return
        assert output.token == next_token(reply.fingerprint), "a wrong token"
        reply.fingerprint = extend_output(reply.fingerprint, output.token, reply.command)
        reply.tokens.append(output.token)
        reply.token_times.append(self.timeline.now)
        reply.cached = reply.cached or output.cached
        assert reply.cached.total < len(reply.command.prompt) + len(reply.command.output)
        num_generated = len(reply.command.output) + len(reply.tokens)
        stops = output.token == EOS and (not sampling.ignore_eos or reply.command.constraint)
        assert output.finish_reason == ("stop" if stops else "length" if num_generated == sampling.max_tokens else None)
