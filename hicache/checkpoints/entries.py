"""A lease's entries in the bounded groups, and the checkpoints that it leaves.

A lease always has the checkpoint at its last confirmed boundary, and the entries after it. It releases the rest. So
that this holds for a state too, a chunk that leaves its page must end at a boundary.

A checkpoint is as large as thousands of tokens of KV, so few are *kept*, which is to say cached like pages:

    TURN      where the prompt's last page begins, where the request or a hold ends, and where a match found pages
              but no checkpoint
    SHARED    at a fork in the tree
    FALLBACK  at every `checkpoint_interval` tokens, which bounds what any other hit must compute again

A turn's checkpoints become fallbacks once the next turn has left its own, and a fallback that hits becomes shared.
A window's other entries cost nothing to make, so they stay on the device as *spares*, which are evicted first.
"""

from collections.abc import Iterator, Sequence

from spillover.hicache.groups import Entry, State
from spillover.hicache.pools.parts import Parts
from spillover.hicache.pools.tiers import Tiers
from spillover.hicache.pools.tree import Node, Page, Role


class Entries:
    def __init__(self, parts: Parts, tiers: Tiers, path: Sequence[Node], num_tokens: int, interval: int) -> None:
        """`path` is the lease's own list, which grows. `interval` is in pages."""
        self.wanted: set[int] = set()  # boundaries at which to keep a checkpoint, besides forks and intervals
        self.num_pages = 0
        self._parts = parts
        self._groups = parts.layout.bounded
        self._num_parts = sum(group.num_parts for group in self._groups)
        self._num_state_parts = sum(group.num_parts for group in self._groups if isinstance(group, State))
        self._page_size = parts.page_size
        self._tiers = tiers
        self._path = path
        self._interval = interval
        self._last_prompt_page = (num_tokens - 1) // parts.page_size
        self._pages: list[dict[int, list[Page]]] = [{} for _ in self._groups]  # by group, then by index, in order
        self._boundary = 0  # the last that has been confirmed
        self._resumed_at = self._last_kept = 0
        self._num_grown = 0  # the pages of tokens that it has entries for, or has had
        self._sent = [-1] * len(self._groups)  # by group: a window's last entry, or the state that was last written

    def resume(self, boundary: int, pages: dict[Node, Page], publishes: bool) -> None:
        """Takes over a checkpoint's device pages, which have been acquired."""
        self._boundary = self._num_grown = self._resumed_at = boundary
        self.num_pages = len(pages)
        for group, index in sorted(self._parts.entries_of(boundary)):
            self._pages[group][index] = [pages[node] for node in self._parts.add(self._path[index + 1], group)]
        if publishes:
            last_parts = (node for node in self._path[boundary].parts if node in pages and not node.is_spare)
            self._keep(boundary, Role.SHARED if any(node.role is Role.FALLBACK for node in last_parts) else Role.TURN)

    # Planning a chunk

    def chunk_end(self, start: int, end: int, publishes: bool) -> int:
        """Where a chunk must stop, if before `end`."""
        size = self._page_size
        # A window needs pages for a whole chunk at once, so a chunk shrinks to what the pool can spare.
        first, window_parts = start // size + 1, self._num_parts - self._num_state_parts
        if window_parts:
            num_spare = (self._tiers.device.num_available - self._num_state_parts) // (1 + window_parts)
            end = min(end, size * max(first, self._num_grown + num_spare))
        if not self._num_state_parts or end <= first * size:
            return end
        if start % size:
            return first * size
        last = min(end // size, self._last_prompt_page)
        return size * next((each for each in range(first, last) if publishes and self._role(each) is not None), last)

    def num_pages_to_grow(self, num_tokens: int) -> int:
        return sum(self._groups[group].num_parts for group, _ in self._lacking(num_tokens))

    def grow(self, num_tokens: int, pages: list[Page]) -> None:
        """Takes the pages that it needs from the end of `pages`."""
        for group, index in self._lacking(num_tokens):
            self._pages[group][index] = [pages.pop() for _ in range(self._groups[group].num_parts)]
            self.num_pages += self._groups[group].num_parts
        self._num_grown = max(self._num_grown, -(-num_tokens // self._page_size))

    def take_unsent(self, start: int, end: int) -> tuple[Entry, ...]:
        """The entries that the ranks must be told of for this chunk."""
        unsent = []
        for group, entries in enumerate(self._pages):
            if isinstance(self._groups[group], State):
                source, target = (start - 1) // self._page_size, (end - 1) // self._page_size
                is_source_known = start == 0 or source == self._sent[group]
                indexes = ([] if is_source_known else [source]) + ([] if target == source else [target])
            else:
                indexes = [index for index in entries if index > self._sent[group]]
            unsent += [Entry(group, index, [page.id for page in entries[index]]) for index in indexes]
            self._sent[group] = indexes[-1] if indexes else self._sent[group]
        return tuple(unsent)

    # After a step

    def confirm(self, boundary: int, publishes: bool, replaces: bool) -> None:
        """Publishes the entries that have become whole, and releases those that it no longer needs."""
        if boundary <= self._boundary:
            return
        for passed in range(self._boundary + 1, boundary + 1) if publishes else ():
            for group, each in enumerate(self._groups):
                if not isinstance(each, State):
                    self._publish(group, passed - 1, replaces)
            # A state exists only where a chunk has ended.
            if (role := self._role(passed)) is not None and (passed == boundary or not self._num_state_parts):
                self._keep(passed, role, replaces)
        self._boundary = boundary
        for group, reach in enumerate(self._parts.reaches):
            self._release(group, before=boundary - reach)

    def keep_last(self, replaces: bool) -> None:
        """For a lease that is closing, or whose replica is."""
        if self._boundary != self._last_kept:
            self._keep(self._boundary, Role.TURN, replaces)
        self.wanted.add(self._boundary)

    def supersede(self) -> None:
        """Makes fallbacks of the checkpoints that earlier turns left. Follows `keep_last`."""
        reached = [boundary for boundary in self.wanted if boundary <= self._boundary]
        if self._tiers.is_selective:  # Its own have been used only once, so they will not leave the device.
            reached.append(self._resumed_at)
        own = {node for boundary in reached for node in self._parts.checkpoint(self._path, boundary)}
        for node in self._kept_parts(self._path[: self._boundary + 1]):
            if node in own:
                node.role = max(node.role, Role.TURN)
            elif node.role is Role.TURN:
                node.role = Role.FALLBACK
                self._tiers.touch(node)

    def touch(self) -> None:
        """Counts the checkpoints along the path as used with their pages, but leaves older fallbacks to age."""
        for node in self._kept_parts(self._path[: self._resumed_at + 1]):
            if node.role is not Role.FALLBACK or node.hold_s:
                self._tiers.touch(node)
        for node in self._kept_parts(self._path[self._resumed_at + 1 :]):
            self._tiers.touch(node)

    def last_checkpoint(self, boundary: int) -> list[Node]:
        """The nodes of the last checkpoint that was kept, up to this boundary."""
        for each in range(min(boundary, len(self._path) - 1), 0, -1):
            if (nodes := self._parts.checkpoint(self._path, each)) and not any(node.is_spare for node in nodes):
                return nodes
        return []

    def close(self) -> None:
        for group in range(len(self._groups)):
            self._release(group, before=self._num_grown)

    def _role(self, boundary: int) -> Role | None:
        """Why a checkpoint should be kept here, if it should."""
        if boundary < len(self._path):
            page = self._path[boundary]  # Another request's prompt may go on differently from here, or end here.
            if page.is_fork or page.pins > (page is self._path[-1]):
                return Role.SHARED
        if boundary in self.wanted:
            return Role.TURN
        return None if boundary % self._interval else Role.FALLBACK

    def _keep(self, boundary: int, role: Role, replaces: bool = False) -> None:
        """Caches a checkpoint whose entries the lease has."""
        for group, index in sorted(self._parts.entries_of(boundary)):
            for node in self._publish(group, index, replaces):
                node.is_spare, node.role = False, role if node.is_spare else max(role, node.role)
                node.uses = max(node.uses, self._path[boundary].uses) - 1  # Its pages cannot hit without it.
                self._tiers.use(node)
                self._tiers.touch(node)  # It may be an idle spare of another request's.
        self._last_kept = boundary

    def _kept_parts(self, pages: Sequence[Node]) -> list[Node]:
        return [node for page in pages if page.has_parts for node in page.parts if not node.is_spare]

    def _lacking(self, num_tokens: int) -> Iterator[tuple[int, int]]:
        if num_tokens > (start := self._num_grown * self._page_size):
            for group, each in enumerate(self._groups):
                for index in each.written_by(start, num_tokens, self._page_size):
                    yield group, index

    def _publish(self, group: int, index: int, replaces: bool) -> list[Node]:
        """A part that another request has published already stays private. One that is new to the pools is a spare."""
        nodes = self._parts.add(self._path[index + 1], group)
        for node, page in zip(nodes, self._pages[group][index], strict=True):
            self._tiers.tree.pin(node)
            if replaces and node.device is not page:
                self._tiers.replace(node)
            if node.device is None:
                node.is_spare = node.is_hole
                self._tiers.place_on_device(node, page)
            self._tiers.tree.unpin(node)
        return nodes

    def _release(self, group: int, before: int) -> None:
        entries = self._pages[group]
        while entries and (index := next(iter(entries))) < before:
            for page in entries.pop(index):
                self._tiers.device.release(page)
                self.num_pages -= 1
