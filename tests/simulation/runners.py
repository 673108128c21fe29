"""What a fake rank does with a step plan, and with a plan for the draft model.

A KV slot holds its token's fingerprint (see model.py), plus its head's number. A rank computes it from the images, the
RoPE shift and the adapter that the plan gave it. Attention checks every slot that it reads, so KV that is stale,
misplaced, late, rejected or another tenant's fails the run at the step that reads it.

A chunk that is not finite writes junk over all of its slots and draws a junk token, and so do its row's later chunks.
Reading that junk fails the run. A store may also hold spoilt pages, which pass its checks and make their readers not
finite.

A chunk whose mask did not come commits no token. The chunks planned behind it then draw junk, until the scheduler goes
back to the committed tokens.
"""

import math
from itertools import accumulate

from spillover.workers.plans import LAST_SAMPLED, StepDone
from spillover.workers.rank.drafts import Draw, commit
from tests.logprobs import packed
from tests.simulation.model import (
    EOS,
    JUNK,
    NUM_LAYERS,
    SPOILT,
    VOCAB_SIZE,
    WrongKVError,
    extend,
    fingerprints,
    next_token,
    settings,
)


class FakeRunner:
    def __init__(self, rank):
        self.rank = rank
        self.machine = rank.machine
        self.rows = {}  # row -> (pages, the fingerprint that each position should have)
        self.roots = {}  # row -> the fingerprint before its first token
        self.commands = {}  # by row
        self.last_sampled = {}
        self.resume_at = {}  # row -> the start of its next good chunk, while its chunks are stale
        self.counted = {}  # row -> the tokens that its penalties count
        self.awaiting_masks = None  # a plan
        self.junk_rows = set()

    def run_layer(self, plan, layer):
        rank, page_size = self.rank, self.rank.page_size
        non_finite_rows = self.machine.non_finite_rows[plan.id]
        if layer == 0:
            rank.adapters.begin_step(plan)
        for chunk in plan.chunks:
            if layer == 0:
                self._follow(plan, chunk)
            if chunk.row in non_finite_rows:
                self.junk_rows.add(chunk.row)
            pages, expected = self.rows[chunk.row]
            for position in range(chunk.start, len(expected)):
                slot = JUNK if chunk.row in self.junk_rows else expected[position] + rank.head
                rank.slots(layer, pages[position // page_size])[position % page_size] = slot
        for chunk in plan.chunks:
            pages, expected = self.rows[chunk.row]
            found = [slot for page in pages for slot in rank.slots(layer, page)][: len(expected)]
            is_spoilt = rank.groups.run(chunk, layer, expected, chunk.row in self.junk_rows)
            if chunk.row in self.junk_rows or SPOILT in found or is_spoilt:
                non_finite_rows.append(chunk.row)
            elif [slot - rank.head for slot in found] != expected:
                raise WrongKVError(f"step {plan.id} read wrong KV for row {chunk.row} in layer {layer}")
        if layer == NUM_LAYERS - 1:
            self._finish(plan)

    def take_masks(self):
        if self.awaiting_masks is not None:
            self._finish(self.awaiting_masks)

    def _finish(self, plan):
        machine = self.machine
        if any(chunk.is_masked for chunk in plan.chunks) and plan.id not in machine.masks:
            self.awaiting_masks = plan
            return
        self.awaiting_masks = None
        done = StepDone(plan.id)
        for chunk in plan.chunks:
            if chunk.sampling:
                commit([chunk], self._draws(plan, chunk), done)
                self._note_committed(plan, chunk, done.committed[-1])
            if chunk.scoring:  # A score spells its position and its token.
                targets = enumerate(chunk.scoring.targets, chunk.start + chunk.scoring.offset + 1)
                done.prompt_logprobs[chunk.row] = [packed(position, [(token, 0)]) for position, token in targets]
        done.non_finite_rows = [] if machine.sabotage.finite_check else machine.non_finite_rows[plan.id]
        self.rank.deliver(StepDone(plan.id) if self.rank.rank else done)

    def _draws(self, plan, chunk):
        """One after the chunk's tokens, and one after each token of its draft."""
        machine, row = self.machine, chunk.row
        is_junk = row in self.resume_at or row in machine.non_finite_rows[plan.id]
        for depth, fingerprint in enumerate(self.rows[row][1][-1 - len(chunk.draft) :]):
            is_valid = not chunk.is_masked or depth < len(machine.masks[plan.id].get(row, ()))
            yield Draw(EOS if is_junk else next_token(fingerprint), None, is_valid, is_finite=True)

    def _note_committed(self, plan, chunk, tokens):
        machine, row, end = self.machine, chunk.row, chunk.start + len(chunk.tokens)
        is_stale, is_junk = row in self.resume_at, row in machine.non_finite_rows[plan.id]
        machine.num_stale_chunks += is_stale and self.rank.rank == 0
        if chunk.sampling.is_penalised:
            if setup := chunk.processing.setup:
                self.counted[row] = setup.prompt + setup.output
            self.counted[row] += chunk.processing.uncounted
            is_right = fingerprints(self.commands[row], self.counted[row])[1:] == self.rows[row][1][:end]
            assert is_right or is_stale or is_junk, "penalties count the wrong tokens"
            self.counted[row] += tokens[:1]
        self.last_sampled[row] = tokens[0] if tokens and not chunk.draft else JUNK
        if len(tokens) != 1 + len(chunk.draft) and not is_stale:
            self.resume_at[row] = end + len(tokens) - 1

    def _follow(self, plan, chunk):
        row, tokens = chunk.row, chunk.tokens + chunk.draft
        pages, expected = self.rows.setdefault(row, ([], []))
        pages[chunk.first_new_page :] = chunk.new_pages
        self.rank.groups.follow(chunk)
        if chunk.first_new_page == 0:
            self.commands[row], (self.roots[row], *expected[:]) = self.machine.first_chunks[plan.id, row]
            self.junk_rows.discard(row)
            self.resume_at.pop(row, None)
        elif row in self.resume_at and chunk.tokens != [LAST_SAMPLED]:
            resume_at = self.resume_at.pop(row)
            del expected[min(resume_at, chunk.start) if self.rank.groups.has_state else resume_at :]
            self.junk_rows.discard(row)
        assert len(expected) == chunk.start, "a chunk skips or repeats tokens"
        fingerprint = expected[-1] if expected else self.roots[row]
        adapter = self.rank.adapters.in_slot(chunk.adapter_slot)
        given = settings(chunk.start, chunk.start + len(tokens), chunk.images, adapter, chunk.rope_shift)
        for token, setting in zip(tokens, given, strict=True):
            fingerprint = extend(fingerprint, self.last_sampled[row] if token == LAST_SAMPLED else token, setting)
            expected.append(fingerprint)


class FakeDraftRunner:
    """Guesses each token rightly with the machine's `draft_accuracy`. It checks its own pool as the model does."""

    def __init__(self, rank):
        self.rank = rank
        self.page_table = {}  # by row
        self.pool = {}  # by page and offset
        self.drawn = {}  # by plan id and row

    def run(self, plan):
        machine, done, fed = self.rank.machine, StepDone(plan.id), []
        for chunk in plan.chunks:
            command, tokens = machine.drafted_for[plan.id, chunk.row]
            drawn = self.drawn.setdefault((plan.id, chunk.row), [])
            tokens = (tokens + drawn)[: chunk.start + len(chunk.tokens)]
            assert chunk.tokens == tokens[chunk.start :] != []
            if chunk.sampling:
                draw = self._draw(fingerprints(command, tokens)[-1])
                token, confidence = machine.draft_draws.setdefault((plan.id, chunk.row, len(tokens)), draw)
                drawn.append(token)
                done.committed.append([token])
                done.packed_logprobs[chunk.row] = [packed(math.log(confidence))]
            pages = self.page_table.setdefault(chunk.row, [])
            pages[chunk.first_new_page :] = chunk.new_pages
            slots = [(page, offset) for page in pages for offset in range(self.rank.page_size)][: len(tokens)]
            expected = list(accumulate(tokens, lambda fingerprint, token: extend(fingerprint, token, 0)))
            self.pool.update(zip(slots[chunk.start :], expected[chunk.start :], strict=True))
            fed.append((slots, expected))
        if any([self.pool.get(slot) for slot in slots] != expected for slots, expected in fed):
            raise WrongKVError(f"the draft model read wrong KV for step {plan.id}")
        self.rank.deliver(StepDone(plan.id) if self.rank.rank else done)

    def _draw(self, fingerprint):
        """A token and its probability."""
        machine = self.rank.machine
        is_wrong = hash((fingerprint, 1)) % 1000 >= 1000 * machine.draft_accuracy
        return (next_token(fingerprint) + is_wrong) % VOCAB_SIZE, 0.1 if is_wrong and machine.draft_knows else 0.9
