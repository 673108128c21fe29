"""Fits `Costs` to a running server, by timing requests that leave nothing in its cache."""

import logging
import math
import random
import secrets
import time
from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from statistics import median
from typing import NamedTuple

import numpy as np
from msgspec import convert
from prometheus_client.parser import text_string_to_metric_families

from spillover.client import Client, admin_client
from spillover.errors import SpilloverError
from spillover.hicache.groups import CacheLayout
from spillover.plan.costs import Costs, groups_in_pages
from spillover.workers.config import DEFAULT_LIMITS

_SHORT = 8  # tokens in a prompt that only starts decodes
_OUTPUT = 33
_BATCH = 8  # on each replica
_LONG_ENOUGH_S = 1.5  # Prompts grow until one takes this long, or is as long as the trace's.
_FAR_LONGER = 4  # Warn if the trace's prompts are this many times the longest timed, as attention then dominates.
_HOT = 100  # At this temperature the output never repeats, so no draft is accepted and each token takes a step.
_ROUNDS = 5
_TIMEOUT_S = 300.0
_POOR_FIT = 0.15

logger = logging.getLogger("spillover")


class CalibrationBatch(NamedTuple):
    """A batch of equal requests that one replica is timed on."""

    num_requests: int
    input_length: int
    output_length: int

    def work(self, step_tokens: int) -> dict[str, float]:
        """How many units of each term of `Costs` this batch takes."""
        num_tokens, num_decodes = self.num_requests * self.input_length, self.output_length - 1
        return {
            "request_s": 1,
            "step_s": math.ceil(num_tokens / step_tokens) + num_decodes,
            "decode_s": self.num_requests * num_decodes,
            "context_s": self.num_requests * num_decodes * (self.input_length + self.output_length / 2),
            "prefill_s": num_tokens,
            "pair_s": num_tokens * self.input_length / 2,
        }


def calibrate(url: str, key: str | None, typical_length: int, page_size: int | None = None) -> Costs:
    """`page_size` is the plan's, if that is not the server's."""
    client = admin_client(url, key, _TIMEOUT_S)
    info = client.server_info()
    if not (replicas := [each for each in info["replicas"] if each["state"] == "ready"]):
        raise SpilloverError(f"{client.url} has no replica that is ready")
    if info.get("speculative_draft_model_path"):
        raise SpilloverError(f"{client.url} has a draft model, which a plan does not simulate; calibrate without it")
    if any(each["running"] or each["waiting"] for each in replicas):
        logger.warning("%s is serving other requests, which will make it seem slower than it is", client.url)
    step_tokens, running_requests = DEFAULT_LIMITS[replicas[0]["device"]]
    step_tokens = info.get("chunked_prefill_size") or step_tokens
    running_requests = info.get("max_running_requests") or running_requests
    context_length = replicas[0]["context_length"]
    if context_length < (least := _BATCH * (_SHORT + _OUTPUT)):
        raise SpilloverError(f"{client.url} has a context of {context_length} tokens; calibrating needs {least}")

    def seconds(probe: CalibrationBatch) -> float:
        return _time(client, probe, len(replicas))

    longest, length = min(context_length - _OUTPUT, max(2 * typical_length, 256)), 64
    while length < longest and seconds(CalibrationBatch(1, length, 1)) < _LONG_ENOUGH_S:
        length = min(2 * length, longest)
    if typical_length > _FAR_LONGER * length:
        text = "the longest prompt timed has %d tokens and the trace's have about %d, so its times are a rough guess"
        logger.warning(text, length, typical_length)
    probes = [CalibrationBatch(1, each, 1) for each in (_SHORT, length // 8, length // 3, length)]
    probes += [CalibrationBatch(1, _SHORT, _OUTPUT), CalibrationBatch(min(_BATCH, running_requests), _SHORT, _OUTPUT)]
    probes += [CalibrationBatch(1, length // 2, 1), CalibrationBatch(1, length // 2, _OUTPUT)]
    rounds = [list(map(seconds, probes)) for _ in range(_ROUNDS)]
    terms, error = fit(dict(zip(probes, map(median, zip(*rounds, strict=True)), strict=True)), step_tokens)
    if error > _POOR_FIT:
        logger.warning("the costs fit the server's times only within %.0f%%; is its machine busy?", 100 * error)

    speeds = _transfer_speeds(client)
    layout, own_page_size = convert(replicas[0].get("cache_layout", {}), CacheLayout), replicas[0]["page_size"]
    return Costs(
        **terms,
        kv_bytes=replicas[0]["bytes_per_token"],
        groups=groups_in_pages(layout, own_page_size, page_size or own_page_size),
        host_bytes_per_s=speeds.get("load") or speeds.get("offload") or Costs.host_bytes_per_s,
        store_bytes_per_s=speeds.get("fetch") or speeds.get("put") or Costs.store_bytes_per_s,
        step_tokens=step_tokens,
        running_requests=running_requests,
    )


def fit(seconds: Mapping[CalibrationBatch, float], step_tokens: int) -> tuple[dict[str, float], float]:
    """Fits the terms by non-negative least squares on relative error. Returns them and the worst error left."""
    works = [probe.work(step_tokens) for probe in seconds]
    matrix = np.array([list(work.values()) for work in works]) / np.array(list(seconds.values()))[:, None]
    units = matrix.max(axis=0)
    # There are only six terms, so solve for every subset of them and keep the best.
    solutions = (
        np.linalg.lstsq(matrix / units * kept, np.ones(len(matrix)))[0].clip(0) / units
        for kept in map(np.array, product((1, 0), repeat=len(units)))
    )
    best = min(solutions, key=lambda terms: float(np.square(matrix @ terms - 1).sum()))
    return dict(zip(works[0], best.tolist(), strict=True)), float(np.abs(matrix @ best - 1).max())


def _time(client: Client, probe: CalibrationBatch, num_replicas: int) -> float:
    """Times a probe. A batch is sent once per replica, since every router policy spreads unrelated prompts evenly."""
    num_prompts = probe.num_requests * num_replicas if probe.num_requests > 1 else 1
    body = {
        "input_ids": [random.choices(range(100), k=probe.input_length) for _ in range(num_prompts)],
        "sampling_params": {"max_new_tokens": probe.output_length, "temperature": _HOT, "ignore_eos": True},
        "cache_salt": secrets.token_hex(8),
        "no_store": True,
    }
    began = time.perf_counter()
    client.read("POST", "/generate", body)
    return time.perf_counter() - began


def _transfer_speeds(client: Client) -> dict[str, float]:
    """Reads bytes a second from the server's metrics, for each direction in which it has moved pages."""
    size_bytes: dict[str, float] = defaultdict(float)
    seconds: dict[str, float] = defaultdict(float)
    for family in text_string_to_metric_families(client.read("GET", "/metrics").decode()):
        for sample in family.samples:
            if sample.name.endswith("transfer_bytes_total"):
                size_bytes[sample.labels["direction"]] += sample.value
            elif sample.name.endswith("transfer_seconds_sum"):
                seconds[sample.labels["direction"]] += sample.value
    return {direction: size / seconds[direction] for direction, size in size_bytes.items() if seconds[direction]}
