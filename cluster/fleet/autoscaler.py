"""How many replicas there should be. Pure: no I/O, threads or clock.

It adds replicas quickly, while requests wait too long, and removes one slowly, once the rest could easily do its work.
"""

from collections.abc import Mapping
from statistics import fmean

from spillover.cluster.config import Autoscaling
from spillover.workers.messages import ReplicaStatus

_SPARE_UTILIZATION = 0.5  # that the remaining replicas may reach
_SPARE_QUEUE_SHARE = 0.25  # of the target


class Autoscaler:
    def __init__(self, config: Autoscaling) -> None:
        self._config = config
        self._wish = 0  # more, fewer or neither
        self._wished_since = 0.0

    def wanted(self, now: float, count: int, ready: Mapping[int, ReplicaStatus]) -> int:
        """`count` replicas have been asked for, and these are the statuses of those that serve, by id."""
        config = self._config
        if (wish := self._wish_for(count, ready)) != self._wish:
            self._wish, self._wished_since = wish, now
        if not wish or now - self._wished_since < (config.queue_time_s if wish > 0 else config.down_delay_s):
            return count
        self._wished_since = now
        return min(config.max_replicas, count + (count + 1) // 2) if wish > 0 else max(config.min_replicas, count - 1)

    def _wish_for(self, count: int, ready: Mapping[int, ReplicaStatus]) -> int:
        if not ready:
            return 0
        waits_s, target_s = [status.queue_age_s for status in ready.values()], self._config.queue_time_s
        if fmean(waits_s) > target_s:
            return int(len(ready) == count)  # Those that are still starting may be enough.
        room = _SPARE_UTILIZATION * min(len(ready), count - 1)  # One that is not ready would go first.
        used = sum(status.utilization for status in ready.values())
        return -(room > 0 and used <= room and max(waits_s) <= _SPARE_QUEUE_SHARE * target_s)
