"""From made-up measurements to the recommended tuning."""

import pytest

from spillover.bench.store.advice import recommend
from spillover.bench.store.sweep import StoreCase
from spillover.hicache.config import StoreTuning

CURRENT = StoreTuning(batch_size=16, threads=2, timeout_s=5)


def case(batch_size, threads, fetch=100, put=100, size=1000, spread=0, **slowest_s):
    calls_s = {kind: [0.001, slowest_s.get(f"{kind}_s", 0.001)] for kind in ("put", "fetch", "lookup")}
    return StoreCase(
        size, 1, batch_size, threads, {"fetch": [fetch - spread, fetch, fetch + spread], "put": [put]}, calls_s
    )


def skipped(batch_size, threads, reason, size=1000):
    return StoreCase(size, 1, batch_size, threads, skipped=reason)


@pytest.mark.parametrize(
    ("cases", "expected"),
    [
        pytest.param([case(16, 2), case(4, 8, fetch=120, put=10)], (4, 8), id="fetches decide"),
        pytest.param([case(16, 2), case(4, 8, fetch=95, put=200)], (4, 8), id="puts decide among equals"),
        pytest.param([case(1, 1, 105, 105), case(16, 2)], (16, 2), id="noise changes nothing"),
        pytest.param([case(16, 2), case(64, 8, 150, spread=50)], (16, 2), id="a lucky turn changes nothing"),
        pytest.param([case(16, 2, 50), case(1, 8), case(64, 4), case(4, 4, 95)], (4, 4), id="the least load"),
        pytest.param(
            [case(1, 1, 100), case(1, 1, 200, size=9000), case(4, 4, 70), case(4, 4, 900, size=9000)],
            (4, 4),
            id="the worst size counts",
        ),
        pytest.param(
            [case(1, 1), case(1, 1, size=9000), case(64, 8, 900), skipped(64, 8, "--max-bytes", size=9000)],
            (1, 1),
            id="every size must be measured",
        ),
        pytest.param([case(1, 1), skipped(16, 2, "timeout_s")], (1, 1), id="the config's own would time out"),
    ],
)
def test_the_batch_and_threads(cases, expected):
    assert recommend(cases, CURRENT) == dict(zip(["batch_size", "threads"], expected, strict=True))


@pytest.mark.parametrize(
    ("slowest", "expected"), [({"put_s": 1.2}, None), ({"put_s": 2.1}, 9), ({"fetch_s": 3}, 12), ({"lookup_s": 1}, 32)]
)
def test_the_deadline_only_rises_and_only_for_the_chosen_case(slowest, expected):
    assert recommend([case(16, 2, **slowest), case(64, 8, put_s=99)], CURRENT).get("timeout_s") == expected
