"""Tunes the garbage collector and malloc. A library may call only `trim`, since the rest change the whole process.

A collection stops every thread for a time that grows with the heap, which is mostly the radix tree or the router's
index. Serving frees what it allocates by reference counts alone, so collections are needed only while the heap grows.
"""

import ctypes
import gc

_GROWTH_PER_COLLECTION = 10_000  # net new containers; one step would exceed Python's default


def collect_only_on_growth() -> None:
    # The middle generation is collected often, so that its pause is short, and the whole heap seldom.
    gc.set_threshold(_GROWTH_PER_COLLECTION, 1, 200)
    gc.enable()


def pause_collection() -> None:
    """For imports, which make many objects and little garbage. `collect_only_on_growth` ends the pause."""
    gc.disable()


def settle() -> None:
    """Call it once a process has loaded. It returns the memory that loading has freed, which malloc would keep."""
    gc.freeze()  # Objects made by imports are never freed, and scanning them in each full collection would be a pause.
    collect_only_on_growth()
    trim()


def trim() -> None:
    """Returns freed memory to the system."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        malloc_trim(0)
