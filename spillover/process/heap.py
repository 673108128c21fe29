"""How a serving process collects garbage.

A collection stops every thread for a time that grows with the heap, which is mostly the radix tree or the router's
index. Serving frees what it allocates by reference counts alone, so collections are needed only while the heap grows.
"""

import gc

_GROWTH_PER_COLLECTION = 10_000  # containers; Python's default is reached by a single step


def collect_only_on_growth() -> None:
    """For a process that is ours alone. Imports are quicker after it, too."""
    # The middle generation is collected often, so that its pause is short, and the whole heap seldom.
    gc.set_threshold(_GROWTH_PER_COLLECTION, 1, 200)
