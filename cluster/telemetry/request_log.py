"""One line of JSON for each request that ends: where its time went, and which tiers supplied its prompt.

A line has no prompt, output, key or error message, which might quote any of them. The tenant is its only free text.
"""

import json
import logging
import time
from datetime import UTC, datetime

from msgspec.structs import asdict

from spillover.cluster.router.stream import Stream
from spillover.errors import RequestError, SpilloverError
from spillover.process import logs

_MAX_TENANT_CHARACTERS = 64

logger = logging.getLogger("spillover")


class RequestLog:
    def __init__(self) -> None:
        self._num_dropped = 0  # since the last line that was not

    def write(self, stream: Stream, replica_id: int | None, error: SpilloverError | None) -> None:
        if not logger.isEnabledFor(logging.INFO):
            return
        generation = stream.generation
        fields = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request": generation.command.request_id,
            "tenant": generation.command.namespace.tenant[:_MAX_TENANT_CHARACTERS],
            "outcome": _outcome(stream, error),
            "replica": replica_id,
            "migrations": stream.num_migrations,
            "prompt_tokens": generation.prompt_tokens,
            "cached_tokens": asdict(generation.cached),
            "completion_tokens": generation.completion_tokens,
            **{name: round(seconds, 6) for name, seconds in _times(stream, time.monotonic()).items()},
        }
        if self._num_dropped:
            fields["lines_dropped"] = self._num_dropped
        # As one word: Ray folds lines from different routers whose words differ only where they have digits.
        line = json.dumps(fields, separators=(",", ":")).replace(" ", "\\u0020")
        self._num_dropped = 0 if logs.write_line(line) else self._num_dropped + 1

    def flush(self) -> None:
        logs.flush()


def _outcome(stream: Stream, error: SpilloverError | None) -> str | None:
    if error is None or stream.is_cut_short:
        return stream.generation.finish_reason
    if isinstance(error, RequestError):
        return "refused" if stream.generation.finish_reason == "abort" else "cancelled"
    return "failed"


def _times(stream: Stream, now: float) -> dict[str, float]:
    """The phases add up to the total. A replica reports its own with the first token, so without one there are none."""
    total = {"total_s": now - stream.admitted_at}
    if stream.first_token_at is None or stream.phases is None:
        return total
    phases: dict[str, float] = asdict(stream.phases)
    queue_s = max(0.0, stream.first_token_at - stream.admitted_at - sum(phases.values()))
    return {"queue_s": queue_s, **phases, "decode_s": now - stream.first_token_at, **total}
