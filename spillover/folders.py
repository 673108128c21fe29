"""Where Spillover keeps its own files: the default store, the digests of weights, and a secret that it has made."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """XDG's rule is to ignore a relative path."""
    cache_home = os.environ.get("XDG_CACHE_HOME", "")
    return Path(cache_home if os.path.isabs(cache_home) else Path.home() / ".cache", "spillover")
