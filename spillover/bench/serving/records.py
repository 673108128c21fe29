"""The record of a run, and the JSONL file that records are appended to.

The file is a stored format (see docs/reference/commands.md). The field names of the structs here are its keys: fields
may be added, but none may be renamed or change its meaning.
"""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

from msgspec import DecodeError, Meta, Struct, json

from spillover.bench.serving.traffic.datasets import read_text
from spillover.errors import ConfigError, SpilloverError
from spillover.plan.trace import BLANK

logger = logging.getLogger("spillover")


class LatencyStats(Struct):
    """The distribution of one latency over a run, in milliseconds."""

    mean: float
    std: float
    min: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


class Figures(Struct, kw_only=True):
    completed: int
    failed: int
    errors: dict[str, int]
    duration_s: float
    request_throughput: float
    input_throughput: float
    output_throughput: float
    request_goodput: float | None
    input_tokens: int
    output_tokens: int
    output_tokens_retokenized: int
    cached_tokens: int | None
    cached_tokens_by_tier: dict[str, int] | None
    mean_concurrency: float
    peak_concurrency: int
    latency_ms: dict[str, LatencyStats]
    client_cpu_share: float
    client_lag_p99_ms: float

    def total_latency(self, name: str) -> LatencyStats | None:
        """The latency that a user would see: from the scheduled arrival if there was one, or else from sending."""
        return self.latency_ms.get(f"{name}_from_arrival") or self.latency_ms.get(name)

    @property
    def hit_rates(self) -> dict[str, float]:
        """The share of input tokens hit in each tier. Hits for which the server named no tier are under `cached`."""
        if self.cached_tokens is None or not self.input_tokens:
            return {}
        tiers = dict(self.cached_tokens_by_tier or {})
        if (rest := self.cached_tokens - sum(tiers.values())) > 0 or not tiers:
            tiers["cached"] = rest
        return {tier: num_tokens / self.input_tokens for tier, num_tokens in tiers.items()}


class Record(Struct, kw_only=True):
    label: str
    time: str
    version: str
    backend: str
    url: str
    model: str
    dataset_name: str
    workload: dict[str, Any]
    seed: int
    request_rate: Annotated[float, Meta(gt=0)] | None  # None if infinite, or a trace's
    max_concurrency: Annotated[int, Meta(gt=0)] | None
    arrivals: str
    stream: bool
    ignore_eos: bool
    extra_request_body: dict[str, Any]
    goodput_ms: dict[str, float]
    figures: Figures
    notes: list[str]
    requests: list[dict[str, Any]] | None = None


def check_appendable(path: Path) -> None:
    """Checks `--output-file` before any run, so that no file of another kind is damaged."""
    if os.path.isfile(path) and os.path.getsize(path):
        read_records(str(path))
        with path.open("rb") as file:
            if (start := file.read(4)).startswith(b"\x1f\x8b") or b"\0" in start:
                raise ConfigError(f"--output-file: cannot append to {path}, which is gzipped or in UTF-16")


def append_record(record: Record, path: Path) -> None:
    line = json.encode(record) + b"\n"
    try:
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as before:
                before.seek(-1, os.SEEK_END)
                line = line if before.read() == b"\n" else b"\n" + line
        with path.open("ab") as file:
            file.write(line)
    except OSError as error:
        raise SpilloverError(f"cannot append to {path}: {error.strerror}") from None


def read_records(path: str) -> list[Record]:
    """Skips, with a warning, any line that is not a record, such as one that a full disk cut short."""
    records, problems = [], []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if content := line.strip(BLANK):
            try:
                records.append(json.decode(content, type=Record))
            except (DecodeError, RecursionError) as error:
                problems.append(f"line {number}: {error}")
    if not records:
        raise ConfigError(f"{path} has no records of spillover bench serving" + "".join(f"; {p}" for p in problems[:1]))
    for problem in problems:
        logger.warning("%s, %s; left out", path, problem)
    return records
