"""A model's `CacheLayout`: its layers, in groups by what they must remember in order to go on. Pure.

    Full     the KV of every token
    Window   the KV of the last few tokens
    State    a recurrent state, which sums up every token

All groups take their pages from the same pools, so they share memory as the traffic needs. A page has the size of the
full group's KV for one page of tokens. For the same tokens, another group has an *entry* of `num_parts` such pages: its
layers' KV, or their state after the last of those tokens that has been computed.

A *checkpoint* is what the other groups need to resume at a page boundary: each one's last `reach` entries before it.
"""

from bisect import bisect_right

from msgspec import Struct


class Full(Struct, frozen=True, tag=True):
    layers: tuple[int, ...]


class Window(Struct, frozen=True, tag=True):
    layers: tuple[int, ...]
    size: int  # A token sees this many keys, its own included.
    num_parts: int

    def reach(self, page_size: int) -> int:
        """How many entries before a page boundary the next token reads."""
        return -(-(self.size - 1) // page_size)

    def written_by(self, start: int, end: int, page_size: int) -> range:
        """The indexes of the entries that a chunk of tokens writes."""
        return range(start // page_size, -(-end // page_size))


class State(Struct, frozen=True, tag=True):
    """A chunk reads the entry of the token before it, and writes the entry of its last token."""

    layers: tuple[int, ...]
    num_parts: int

    def reach(self, page_size: int) -> int:
        return 1

    def written_by(self, start: int, end: int, page_size: int) -> range:
        return range((end - 1) // page_size, -(-end // page_size))


class CacheLayout(Struct, frozen=True):
    full: Full = Full(())
    bounded: tuple[Window | State, ...] = ()  # the groups whose memory does not grow with the context

    @property
    def has_state(self) -> bool:
        return any(isinstance(group, State) for group in self.bounded)

    def num_checkpoint_pages(self, num_tokens: int, page_size: int) -> int:
        """The size of the checkpoint at the last page boundary within these tokens."""
        return sum(group.num_parts * min(num_tokens // page_size, group.reach(page_size)) for group in self.bounded)

    def num_bounded_pages(self, num_tokens: int, page_size: int) -> int:
        """What the bounded groups need for a request of this length: a checkpoint, and the entries after it."""
        num_entries = -(-num_tokens // page_size)
        return sum(group.num_parts * min(num_entries, group.reach(page_size) + 1) for group in self.bounded)

    def num_pages(self, num_tokens: int, page_size: int) -> int:
        """The fewest device pages in which a request of this length can run."""
        return -(-num_tokens // page_size) + self.num_bounded_pages(num_tokens, page_size)

    def max_tokens(self, num_pages: int, page_size: int) -> int:
        """The longest request that can run in a device pool of this size."""
        counts = range(1, num_pages + 1)
        return page_size * bisect_right(
            counts, num_pages, key=lambda count: self.num_pages(count * page_size, page_size)
        )


class Entry(Struct, array_like=True):
    """Tells the ranks where a row's entry is. They keep it for the row's later chunks.

    One that lies before its chunk is a checkpoint's, and must not be written. Any other is new, and holds another
    request's bytes: the ranks zero it if it is a state, or wherever no layer will write.
    """

    group: int  # its index in `CacheLayout.bounded`
    index: int  # of the page of tokens
    pages: list[int]  # one for each part
