"""The planner beside a running server: calibrated from it, and replaying what it recorded."""

import json
import random

import pytest

from spillover.cli import main
from spillover.plan.calibrate import CalibrationBatch, calibrate, fit
from tests.cluster.server import PAGE, HollowServer
from tests.servers import eventually

pytestmark = pytest.mark.waits

STEP_S = 0.01
TERMS = {"request_s": 4e-3, "step_s": 6e-3, "decode_s": 5e-5, "context_s": 5e-8, "prefill_s": 3e-5, "pair_s": 1e-9}
PROBES = [CalibrationBatch(1, length, output) for length in (8, 3000, 20000) for output in (1, 33)] + [
    CalibrationBatch(8, 8, 33)
]


def seconds_of(probe, terms):
    return sum(terms[name] * times for name, times in probe.work(8192).items())


def test_a_fit_finds_the_costs_that_gave_the_times():
    terms, error = fit({probe: seconds_of(probe, TERMS) for probe in PROBES}, 8192)
    assert terms == pytest.approx(TERMS)
    assert error < 1e-6


def test_noise_makes_no_cost_negative():
    terms, error = fit({probe: seconds_of(probe, TERMS | {"pair_s": -1e-10}) for probe in PROBES}, 8192)
    assert min(terms.values()) == pytest.approx(0, abs=1e-15)
    assert min(terms.values()) >= 0
    assert 0 < error < 0.05


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    options = "--record-trace", folder / "trace.jsonl", "--max-total-tokens", 512, "--chunked-prefill-size", 128
    with HollowServer(tiny, folder, *options, step_s=STEP_S) as server:
        server.trace = folder / "trace.jsonl"
        yield server.ready()


def test_a_recorded_trace_replays_to_the_hits_that_the_server_had(server, capsys):
    """Turns are whole pages, since a trace does not show what is shared within one."""
    server.flush()
    server.trace.unlink(missing_ok=True)
    rng, replies = random.Random(0), []
    histories = [[number] * PAGE for number in range(8)]
    for history in rng.choices(histories, k=30):
        history += [len(replies) + 100] * PAGE
        sampling = {"max_new_tokens": PAGE + 1, "ignore_eos": True}
        reply = server.http.post("/generate", json={"input_ids": history, "sampling_params": sampling}).json()
        replies.append(reply["meta_info"])
        history += reply["output_ids"][:PAGE]
        server.assert_clean()
    eventually(lambda: server.trace.read_text().count("\n") == len(replies))

    assert main(["plan", str(server.trace), "--device-tokens", "512", "--host-tokens", "1024", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert (planned["page_size"], planned["prompt_tokens"]) == (PAGE, sum(each["prompt_tokens"] for each in replies))
    for tier in "device", "host":
        rate = sum(each["cached_tokens_details"][tier] for each in replies) / planned["prompt_tokens"]
        assert planned["hit_rate_by_tier"][tier] == pytest.approx(rate, abs=0.03)
        assert rate > 0.05


def test_calibration_reads_the_servers_limits_and_leaves_its_cache_alone(server, caplog):
    server.complete("x" * 100)
    server.assert_clean()
    before = server.replicas()[0]["pages"]
    costs = calibrate(server.url, None, 30_000)
    assert "the trace's have about 30000" in caplog.text
    assert (costs.step_tokens, costs.running_requests, costs.kv_bytes) == (128, 64, 1)
    assert costs.step_s + costs.decode_s + 100 * costs.context_s > STEP_S / 4  # A busy machine only adds.
    assert costs.host_bytes_per_s < 1e9  # Measured: its pages are 16 bytes.
    server.assert_clean()
    assert server.replicas()[0]["pages"]["host"] == before["host"]


def test_a_url_that_is_not_a_server_is_reported(server, tmp_path, capsys):
    (path := tmp_path / "trace").write_text('{"timestamp": 0, "input_length": 1, "output_length": 1, "hash_ids": [1]}')
    assert main(["plan", str(path), "--timed", "--calibrate", f"{server.url}/elsewhere"]) == 1
    assert "answers 404" in capsys.readouterr().err
