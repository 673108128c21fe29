"""The facts about the attached store that the pools and the journal read. Only `StoreConnection` changes them."""

import math
from dataclasses import dataclass

from spillover.hicache.config import StoreConfig, StoreTuning


@dataclass(eq=False)
class StoreState:
    config: StoreConfig | None  # None while no store is attached
    up: bool = False
    trusted_since: float = -math.inf  # The store may have lost the pages that it held before this time.
    generation: int = 0  # rises each time that the store is cleared or replaced

    @property
    def tuning(self) -> StoreTuning:
        return self.config.tuning if self.config else StoreTuning()
