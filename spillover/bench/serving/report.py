"""A run's figures, and a comparison of runs, as text."""

from collections.abc import Iterator, Sequence

from spillover.bench.serving.records import Record
from spillover.terminal import printable, table

TIER_NAMES = {"device": "device", "host": "host", "storage": "store", "cached": "cached"}

_LATENCIES = {
    "ttft": "TTFT",
    "tpot": "TPOT",
    "itl": "ITL",
    "e2el": "end to end",
    "wait": "wait in the client",
    "ttft_from_arrival": "TTFT from arrival",
    "e2el_from_arrival": "end to end from arrival",
}
_STATISTICS = ("mean", "p50", "p90", "p95", "p99", "max")


def workload_name(record: Record) -> str:
    """Names the dataset and its settings. Runs with the same name are compared with each other."""
    settings = [f"{name.replace('_', '-')} {value}" for name, value in sorted(record.workload.items())]
    return printable(f"{record.dataset_name}: {', '.join(settings)}")


def by_workload(records: Sequence[Record]) -> dict[str, list[Record]]:
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(workload_name(record), []).append(record)
    return groups


def rate_name(record: Record) -> str:
    return f"{record.request_rate:g} requests/s" if record.request_rate else record.arrivals


def arrivals_name(record: Record) -> str:
    """Names the distribution of arrivals. It is empty for Poisson, which is the default, and for a run with no rate."""
    return printable(f"{record.arrivals} arrivals") if record.request_rate and record.arrivals != "Poisson" else ""


def limit_name(record: Record) -> str:
    return f"{record.max_concurrency} at a time" if record.max_concurrency else "no limit"


def describe(record: Record) -> Iterator[str]:
    figures, each = record.figures, max(1, record.figures.completed)
    rows = {
        "requests": f"{figures.completed:,} completed and {figures.failed:,} failed, in {figures.duration_s:,.2f} s",
        "concurrency": f"{figures.mean_concurrency:,.1f} on average, {figures.peak_concurrency:,} at most",
        "throughput": f"{figures.request_throughput:,.2f} requests/s, {figures.input_throughput:,.1f} input tokens/s, "
        f"{figures.output_throughput:,.1f} output tokens/s",
    }
    if figures.request_goodput is not None:
        targets = ", ".join(f"{_LATENCIES[name]} {most:g} ms" for name, most in record.goodput_ms.items())
        share = figures.request_goodput * figures.duration_s / (figures.completed + figures.failed)
        rows["goodput"] = f"{figures.request_goodput:,.2f} requests/s; {share:.1%} were within {targets}"
    rows["input"] = f"{figures.input_tokens:,} tokens, {figures.input_tokens / each:,.0f} a request"
    rows["output"] = (
        f"{figures.output_tokens:,} tokens, {figures.output_tokens / each:,.0f} a request; "
        f"{figures.output_tokens_retokenized:,} retokenized"
    )
    rates = figures.hit_rates
    tiers = ", ".join(f"{TIER_NAMES[tier]} {rate:.1%}" for tier, rate in rates.items() if tier != "cached")
    rows["hits"] = f"{sum(rates.values()):.1%} of the input" + f": {tiers}" * bool(tiers) if rates else "not reported"

    load = ", ".join(filter(None, [rate_name(record), arrivals_name(record), limit_name(record)]))
    yield printable(f"{record.label}: {record.model} at {record.url}, {load}")
    yield workload_name(record)
    yield from (f"  {name:<12} {text}" for name, text in rows.items())
    if figures.latency_ms:
        latencies = [
            {"ms": _LATENCIES[name]} | {each: _milliseconds(getattr(stats, each)) for each in _STATISTICS}
            for name, stats in figures.latency_ms.items()
        ]
        yield ""
        yield from (f"  {line}" for line in table(latencies))
    if remarks := [*(f"{number:,} failed: {error}" for error, number in figures.errors.items()), *record.notes]:
        yield ""
        yield from (f"  {remark}" for remark in remarks)


def compare(records: Sequence[Record]) -> Iterator[str]:
    """A table for each workload, with a row for each run."""
    for number, (name, group) in enumerate(by_workload(records).items()):
        yield from ["", name] if number else [name]
        yield from table(list(map(_row, group)))
    yield "Latencies are in ms. With timed arrivals, TTFT and end to end count from the arrival."


def _row(record: Record) -> dict[str, str]:
    def latency(name: str, statistic: str) -> str:
        return _milliseconds(getattr(stats, statistic)) if (stats := figures.total_latency(name)) else ""

    figures, rates = record.figures, record.figures.hit_rates
    return {
        "label": record.label,
        "rate": f"{record.request_rate:g}" if record.request_rate else "trace" * (record.arrivals == "trace"),
        "arrivals": arrivals_name(record).removesuffix(" arrivals"),
        "limit": str(record.max_concurrency or ""),
        "req/s": f"{figures.request_throughput:,.2f}",
        "good/s": "" if figures.request_goodput is None else f"{figures.request_goodput:,.2f}",
        "out tok/s": f"{figures.output_throughput:,.1f}",
        "TTFT p50": latency("ttft", "p50"),
        "TTFT p99": latency("ttft", "p99"),
        "TPOT p50": latency("tpot", "p50"),
        "e2e p50": latency("e2el", "p50"),
        "hits": f"{sum(rates.values()):.1%}" if rates else "",
        **{TIER_NAMES[tier]: f"{rates[tier]:.1%}" if rates.get(tier) else "" for tier in ("device", "host", "storage")},
        "failed": f"{figures.failed:,}",
    }


def _milliseconds(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 1000 else 0}f}"
