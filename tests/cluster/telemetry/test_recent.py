import pytest

from spillover.cluster.telemetry.recent import NUM_SLOTS, SLOT_S, RecentTraffic
from spillover.hicache.status import CachedTokens


def test_traffic_lands_in_its_slot_and_ages_out():
    recent = RecentTraffic()
    recent.finished(100, CachedTokens(10, 20, 30), now=1000)
    recent.finished(50, CachedTokens(host=5), now=1000 + 2 * SLOT_S)

    described = recent.describe(1000 + 2 * SLOT_S)
    assert [slot["requests"] for slot in described["slots"]] == [0] * (NUM_SLOTS - 3) + [1, 0, 1]
    assert described["whole"]["tokens"] == {"device": 10, "host": 25, "storage": 30, "computed": 85}
    assert recent.describe(1000 + NUM_SLOTS * SLOT_S)["whole"]["requests"] == 1


def test_quantiles_are_within_a_hundredth():
    recent = RecentTraffic()
    assert recent.describe(0)["whole"]["first_token_s"] is None
    for index in range(1000):
        recent.first_token(index / 1000, now=index / 10)
    assert recent.describe(100)["whole"]["first_token_s"] == pytest.approx({"p50": 0.499, "p95": 0.949}, rel=0.01)
