"""What a replay found, in real tokens and seconds."""

from dataclasses import dataclass, field

from spillover.hicache.status import CachedTokens


@dataclass
class Outcome:
    cached: CachedTokens = field(default_factory=CachedTokens)
    num_refused: int = 0  # requests longer than the device pool, whose tokens count as missed
    first_token_s: list[float] = field(default_factory=list)  # if timed

    def count(self, cached: CachedTokens, scale: int) -> None:
        self.cached.device += cached.device * scale
        self.cached.host += cached.host * scale
        self.cached.storage += cached.storage * scale
