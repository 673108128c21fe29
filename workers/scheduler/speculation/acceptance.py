"""How often a drafter's next token is right, for one request or for the whole replica."""

from dataclasses import dataclass

_PRIOR_TRIALS = 4  # A prior counts as this many trials.
_REQUEST_MEMORY = 24  # trials
_REPLICA_MEMORY = 400


@dataclass(slots=True)
class _Tally:
    memory: int
    hits: float = 0.0
    trials: float = 0.0

    def add(self, hits: int, trials: int) -> None:
        """Each call makes all earlier trials count for less."""
        kept = 1 - 1 / self.memory
        self.hits, self.trials = self.hits * kept + hits, self.trials * kept + trials

    def rate(self, prior: float) -> float:
        return (self.hits + _PRIOR_TRIALS * prior) / (self.trials + _PRIOR_TRIALS)


class ReplicaAcceptance:
    def __init__(self, prior: float) -> None:
        self.prior = prior
        self.tally = _Tally(_REPLICA_MEMORY)


class Acceptance:
    """One request's rate. It starts from the replica's, to which it adds its trials."""

    def __init__(self, replica: ReplicaAcceptance) -> None:
        self._replica = replica
        self._tally = _Tally(_REQUEST_MEMORY)

    @property
    def rate(self) -> float:
        return self._tally.rate(self._replica.tally.rate(self._replica.prior))

    def record(self, is_hit: bool) -> None:
        self._tally.add(is_hit, 1)
        self._replica.tally.add(is_hit, 1)

    def fade(self) -> None:
        """Moves the rate a little towards its prior, so that a drafter that has stopped is tried again."""
        self._tally.add(0, 0)
        self._replica.tally.add(0, 0)
