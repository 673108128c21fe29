"""What a fake rank does for the window and state layers of a step.

A window's slot holds its token's fingerprint, and every slot of a state holds the fingerprint of the last token that
it has taken in. Each is marked with its head and its part, so a page of another group, part or position fails the run.
"""

from spillover.hicache.groups import CacheLayout, State, Window
from tests.simulation.model import JUNK, SPOILT, WrongKVError

LAYOUTS = [
    CacheLayout(bounded=(Window((), size=6, num_parts=1),)),
    CacheLayout(bounded=(Window((), size=9, num_parts=2),)),
    CacheLayout(bounded=(State((), num_parts=3),)),
    CacheLayout(bounded=(Window((), size=3, num_parts=1), State((), num_parts=2))),
]


def holder_of(part, share):
    return part % share.num_holders


class FakeGroups:
    def __init__(self, rank, layout):
        self.rank = rank
        self.groups = layout.bounded
        self.has_state = layout.has_state
        self.entries = {}  # by row and group, then by index

    def follow(self, chunk):
        """Like a real rank, it remembers no state but the one that the row last wrote."""
        size = self.rank.page_size
        for group, each in enumerate(self.groups):
            known = self.entries.setdefault((chunk.row, group), {})
            if chunk.first_new_page == 0:
                known.clear()
            elif isinstance(each, State):
                known = self.entries[chunk.row, group] = dict([known.popitem()])
            for entry in chunk.entries:
                if entry.group == group:
                    known.pop(entry.index, None)
                    known[entry.index] = entry.pages
                    assert len(entry.pages) == each.num_parts
                    if entry.index * size >= chunk.start:
                        for layer in self.rank.device:
                            layer.update({page: [JUNK] * size for page in entry.pages})

    def run(self, chunk, layer, expected, is_junk):
        """`expected` has the fingerprints up to the chunk's end. Returns whether the chunk read a spoilt page."""
        is_spoilt = False
        for group, each in enumerate(self.groups):
            run_part = self._run_state if isinstance(each, State) else self._run_window
            for part in range(each.num_parts):
                pages = {index: pages[part] for index, pages in self.entries[chunk.row, group].items()}
                mark = self.rank.head + 1000 * (1 + part) + 100_000 * group
                slots = [JUNK if is_junk else fingerprint + mark for fingerprint in expected]
                found, right = run_part(each, part, pages, chunk.start, layer, slots)
                is_spoilt |= SPOILT in found
                if found != right and not is_junk and SPOILT not in found:
                    raise WrongKVError(f"row {chunk.row} read a wrong {type(each).__name__} in layer {layer}")
        return is_spoilt

    def _run_window(self, window, part, pages, start, layer, slots):
        size, first = self.rank.page_size, max(0, start - window.size + 1)
        for position in range(start, len(slots)):
            self.rank.slots(layer, pages[position // size])[position % size] = slots[position]
        seen = range(first, len(slots))
        return [self.rank.slots(layer, pages.get(at // size))[at % size] for at in seen], slots[first:]

    def _run_state(self, state, part, pages, start, layer, slots):
        size = self.rank.page_size
        if holder_of(part, self.rank.share) != self.rank.share.holder:
            return [], []
        found = list(self.rank.slots(layer, pages.get((start - 1) // size))) if start else []
        self.rank.device[layer][pages[(len(slots) - 1) // size]] = [slots[-1]] * size
        return found, [slots[start - 1]] * len(found)
