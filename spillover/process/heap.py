"""Tunes the garbage collector for a serving process.

A collection stops every thread for a time that grows with the heap, which is mostly the radix tree or the router's
index. Serving frees what it allocates by reference counts alone, so collections are needed only while the heap grows.
"""

import gc

_GROWTH_PER_COLLECTION = 10_000  # net new containers; one step would exceed Python's default


def collect_only_on_growth() -> None:
    """Changes the whole process, so a library must not call it. It also speeds up later imports."""
    # The middle generation is collected often, so that its pause is short, and the whole heap seldom.
    gc.set_threshold(_GROWTH_PER_COLLECTION, 1, 200)
