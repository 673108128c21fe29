"""Where Spillover keeps its own files: the default store, the digests of weights, and a secret that it has made."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """A relative XDG_CACHE_HOME is ignored, as the XDG specification requires."""
    cache_home = os.environ.get("XDG_CACHE_HOME", "")
    return Path(cache_home if os.path.isabs(cache_home) else Path.home() / ".cache", "spillover")
