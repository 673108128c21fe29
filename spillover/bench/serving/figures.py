"""Computes a run's figures, as docs/reference/commands.md defines them, and the caveats to print beside them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict
from numpy.typing import ArrayLike

from spillover.bench.serving.load import RunResult
from spillover.bench.serving.protocols import CachedByTier
from spillover.bench.serving.records import Figures, LatencyStats
from spillover.bench.serving.traffic.tokenizer import BenchTokenizer
from spillover.bench.serving.traffic.workloads import BenchConversation

_MAX_KINDS_OF_ERROR = 20
_BUSY_CPU_SHARE = 0.8
_NOTABLE_MS = 20.0


class RequestMetrics(NamedTuple):
    """One request's figures; a failed one has no latencies. `--output-details` saves these field names in records."""

    conversation: int
    turn: int
    sent_s: float  # since the run began
    error: str | None
    finish_reason: str | None
    input_tokens: int
    output_tokens: int
    output_tokens_asked: int
    output_tokens_retokenized: int
    cached_tokens: int | None
    cached_tokens_by_tier: dict[str, int] | None
    latency_ms: dict[str, float]


def measure(
    run: RunResult, conversations: Sequence[BenchConversation], tokenizer: BenchTokenizer
) -> list[RequestMetrics]:
    requests, history_len = [], 0
    for played, retokenized in zip(run.turns, tokenizer.count([each.result.text for each in run.turns]), strict=True):
        conversation, result, usage = conversations[played.conversation], played.result, played.result.usage
        turn = conversation.turns[played.turn]
        if played.turn == 0 or not conversation.is_dialogue:
            history_len = conversation.system_len
        input_tokens = usage.prompt_tokens or history_len + turn.input_len
        output_tokens = usage.completion_tokens or retokenized
        history_len += turn.input_len + output_tokens
        seconds = {}
        if not result.error:
            seconds["e2el"] = result.ended_at - result.sent_at
            if result.token_times:
                seconds["ttft"] = result.token_times[0] - result.sent_at
                if output_tokens > 1:
                    seconds["tpot"] = (seconds["e2el"] - seconds["ttft"]) / (output_tokens - 1)
            if run.is_timed:
                wait_s = seconds["wait"] = result.sent_at - played.due_at
                seconds |= {f"{name}_from_arrival": wait_s + seconds[name] for name in {"ttft", "e2el"} & set(seconds)}
        by_tier = asdict(usage.cached_tokens_details or CachedByTier())
        requests.append(
            RequestMetrics(
                conversation=played.conversation,
                turn=played.turn,
                sent_s=result.sent_at - run.started_at,
                error=result.error,
                finish_reason=result.finish_reason,
                input_tokens=input_tokens,
                output_tokens=output_tokens,
                output_tokens_asked=turn.output_len,
                output_tokens_retokenized=retokenized,
                cached_tokens=usage.cached_tokens,
                cached_tokens_by_tier={tier: num for tier, num in by_tier.items() if num is not None} or None,
                latency_ms={name: 1000 * float(value) for name, value in sorted(seconds.items())},
            )
        )
    return requests


def summarise(run: RunResult, requests: Sequence[RequestMetrics], targets_ms: Mapping[str, float]) -> Figures:
    done = [each for each in requests if not each.error]
    duration_s = max(each.result.ended_at for each in run.turns) - run.started_at
    series: dict[str, ArrayLike] = {
        name: [each.latency_ms[name] for each in done if name in each.latency_ms]
        for name in ("ttft", "tpot", "itl", "e2el", "wait", "ttft_from_arrival", "e2el_from_arrival")
    }
    gaps_s = [np.diff(each.result.token_times) for each in run.turns if not each.result.error]
    series["itl"] = 1000 * np.concatenate([[], *gaps_s])
    errors = Counter(each.error for each in requests if each.error).most_common()
    if others := errors[_MAX_KINDS_OF_ERROR:]:
        errors[_MAX_KINDS_OF_ERROR:] = [("other errors", sum(number for _, number in others))]
    cached = [each.cached_tokens for each in done if each.cached_tokens is not None]
    tiers = Counter[str]()
    for each in done:
        tiers.update(each.cached_tokens_by_tier)
    input_tokens, output_tokens = sum(each.input_tokens for each in done), sum(each.output_tokens for each in done)
    return Figures(
        completed=len(done),
        failed=len(requests) - len(done),
        errors=dict(errors),
        duration_s=duration_s,
        request_throughput=len(done) / duration_s,
        input_throughput=input_tokens / duration_s,
        output_throughput=output_tokens / duration_s,
        request_goodput=sum(_is_good(each, targets_ms) for each in done) / duration_s if targets_ms else None,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        output_tokens_retokenized=sum(each.output_tokens_retokenized for each in done),
        cached_tokens=sum(cached) if cached else None,
        cached_tokens_by_tier=dict(tiers) or None,
        mean_concurrency=sum(each.result.ended_at - each.result.sent_at for each in run.turns) / duration_s,
        peak_concurrency=run.peak_concurrency,
        latency_ms={name: _latency_stats(values) for name, values in series.items() if np.size(values)},
        client_cpu_share=run.cpu_share,
        client_lag_p99_ms=1000 * float(np.percentile(run.lags_s or [0.0], 99)),
    )


def caveats(
    run: RunResult,
    conversations: Sequence[BenchConversation],
    requests: Sequence[RequestMetrics],
    figures: Figures,
    ignore_eos: bool,
) -> Iterator[str]:
    done = [each for each in requests if not each.error]
    if (wait := figures.latency_ms.get("wait")) and wait.p99 > _NOTABLE_MS:
        yield (
            f"Requests waited up to {wait.max:,.0f} ms in the client, which did not keep to the schedule or was held "
            "by --max-concurrency. The times from arrival include that."
        )
    if (figures.client_cpu_share > _BUSY_CPU_SHARE and run.lags_s) or figures.client_lag_p99_ms > _NOTABLE_MS:
        yield (
            f"The client took {figures.client_cpu_share:.0%} of a core and ran {figures.client_lag_p99_ms:,.0f} ms "
            "late at p99, so it may have slowed the run. Give it a core of its own."
        )
    if number := sum(not each.result.error and not each.result.usage.completion_tokens for each in run.turns):
        yield f"The server gave no token counts for {number:,} of the requests, so the client counted them."
    if ignore_eos and (number := sum(_ended_early(each) for each in done)):
        yield f"{number:,} of the answers stopped short of their length: the server may not ignore EOS."
    firsts = [each for each in done if each.turn == 0]
    if firsts and all(_was_warm(each, conversations[each.conversation]) for each in firsts):
        yield "Every prompt was mostly a hit, so the cache was warm at the start. Another --seed gives new text."


def _was_warm(first: RequestMetrics, conversation: BenchConversation) -> bool:
    """Whether over half of the prompt's own text was a hit. The chat template is left out, since it always hits."""
    cached, own_len = first.cached_tokens or 0, conversation.system_len + conversation.turns[0].input_len
    return cached > 0 and 2 * (first.input_tokens - cached) < own_len


def _ended_early(request: RequestMetrics) -> bool:
    return request.finish_reason not in (None, "length") and request.output_tokens < request.output_tokens_asked


def _is_good(request: RequestMetrics, targets_ms: Mapping[str, float]) -> bool:
    """Whether a request met every goodput target. A missing TPOT passes, and a missing TTFT counts as end to end."""
    times = request.latency_ms
    latencies = {"ttft": times["e2el"], "tpot": 0.0} | times
    waits = {"ttft": times.get("wait", 0.0), "e2el": times.get("wait", 0.0), "tpot": 0.0}
    return all(latencies[name] + waits[name] <= most for name, most in targets_ms.items())


def _latency_stats(values: ArrayLike) -> LatencyStats:
    array = np.asarray(values, dtype=float)
    percentiles = np.percentile(array, [0, 50, 90, 95, 99, 100]).tolist()
    return LatencyStats(float(array.mean()), float(array.std()), *percentiles)
