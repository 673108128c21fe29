"""How often a drafter's next token is right, for one request or for the whole replica."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from spillover.workers.messages import Generate

_PRIOR_TRIALS = 4  # A prior counts as this many trials.
_REQUEST_WINDOW = 24
_REPLICA_WINDOW = 400


@dataclass(slots=True)
class _Tally:
    window: int  # about how many of the latest trials count
    hits: float = 0.0
    trials: float = 0.0

    def add(self, hits: int, trials: int) -> None:
        """Each call makes all earlier trials count for less."""
        kept = 1 - 1 / self.window
        self.hits, self.trials = self.hits * kept + hits, self.trials * kept + trials

    def rate(self, prior: float) -> float:
        return (self.hits + _PRIOR_TRIALS * prior) / (self.trials + _PRIOR_TRIALS)


class Acceptance:
    """One request's rate. It starts from the replica's, to which it adds its trials."""

    def __init__(self, replica: _Tally, prior: float) -> None:
        self._prior = prior
        self._replica = replica
        self._tally = _Tally(_REQUEST_WINDOW)

    @property
    def rate(self) -> float:
        return self._tally.rate(self._replica.rate(self._prior))

    def record(self, is_hit: bool) -> None:
        self._tally.add(is_hit, 1)
        self._replica.add(is_hit, 1)

    def fade(self) -> None:
        """Moves the rate a little towards its prior, so that a drafter that has stopped is tried again."""
        self._tally.add(0, 0)
        self._replica.add(0, 0)


class ReplicaAcceptance:
    """A rate for each of `priors`, and for each kind of request, so that one kind's misses stop no other's drafts."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._by_kind: defaultdict[object, list[_Tally]] = defaultdict(
            lambda: [_Tally(_REPLICA_WINDOW) for _ in priors]
        )

    def for_request(self, command: Generate) -> list[Acceptance]:
        has_extras = bool(command.constraint or command.logit_bias or command.namespace.adapter or command.images)
        return list(map(Acceptance, self._by_kind[not command.sampling.temperature, has_extras], self._priors))
