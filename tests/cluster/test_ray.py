"""The server as Ray actors. Ray contacts outside addresses by default, so each test runs with no route out."""

import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from spillover import children
from tests.cluster.network import at_home
from tests.cluster.server import PAGE, Server, assert_answers, assert_every_tier_answers, events, tiers
from tests.models import Reference, real_model
from tests.servers import eventually, require_module

HEAD = "127.0.0.1:6379"


@pytest.fixture
def env():
    """A throwaway home with every switch that keeps Ray in. Its path is short, as Ray puts sockets under it."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {
            "HOME": home,
            "TMPDIR": home,
            "RAY_TMPDIR": home,
            "HF_HUB_OFFLINE": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:0/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),
        }


def has_raylet(server):
    with suppress(psutil.NoSuchProcess):
        return any(process.name() == "raylet" for process in server.descendants() if process.is_running())


@at_home
def test_every_tier_at_tp_2_and_a_restart_at_tp_1_give_the_reference_answer(real_answer, tmp_path, env):
    options = "--ray-address", "local", "--max-total-tokens", 512
    with Server(real_model(), tmp_path, *options, "--tp-size", 2, env=env) as server:
        assert_every_tier_answers(server.ready(), real_answer)
        (replica,) = server.replicas()
        titles = [psutil.Process(pid).cmdline()[0].partition(".")[0] for pid in replica["pids"]]
        assert titles == ["ray::FirstRank", "ray::OtherRank"]
        assert server.stop(signal.SIGTERM) == 0
        server.assert_nothing_left()
        assert "Traceback" not in server.log

    with Server(real_model(), tmp_path, *options, env=env) as server:
        assert_answers(server.ready(), real_answer, {"storage": 3 * PAGE})


@at_home
def test_mooncake_and_preemption_give_the_reference_answer(real_answer, tmp_path, env):
    require_module("mooncake")
    options = [
        *("--ray-address", "local", "--max-total-tokens", 8 * PAGE, "--hicache-storage-backend", "mooncake"),
        *("--hicache-storage-backend-extra-config", '{"global_segment_size": "256MiB"}'),
    ]
    with Server(real_model(), tmp_path, *options, env=env) as server:
        assert_every_tier_answers(server.ready(), real_answer)

        # Each request is admitted with 4 of the 8 pages, and comes to need a fifth.
        tokens, logprobs = Reference(real_model()).greedy(real_answer.prompt, 3 * PAGE)
        with ThreadPoolExecutor(2) as clients:
            ask = partial(server.complete, real_answer.prompt, len(tokens), logprobs=0)
            for reply in clients.map(lambda salt: ask(cache_salt=salt), "ab"):
                assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=1e-3)
                assert tiers(reply) == {}
        assert server.metric("num_retracted_requests_total")
        assert server.stop(signal.SIGINT) == 0
        server.assert_nothing_left()


@at_home
def test_killing_the_command_ends_the_ray_that_it_started(tiny, tmp_path, env):
    with Server(tiny, tmp_path, "--ray-address", "local", env=env) as server:
        server.wait_for_log("replica 0: ")
        assert has_raylet(server)
        server.stop(signal.SIGKILL)
        server.assert_nothing_left()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@at_home
def test_a_signal_while_ray_starts_leaves_nothing(tiny, tmp_path, env, signal_number):
    with Server(tiny, tmp_path, "--ray-address", "local", env=env) as server:
        eventually(lambda: has_raylet(server), timeout_s=120)
        assert server.stop(signal_number) == 0
        server.assert_nothing_left()
        assert "Traceback" not in server.log


@at_home
def test_an_address_with_no_ray_is_reported(tiny, tmp_path, env):
    with Server(tiny, tmp_path, "--ray-address", HEAD, env=env) as server:
        assert "no Ray head answers" in server.failure()


@at_home
def test_replicas_come_and_go_on_a_running_cluster(tiny, tmp_path, prompt, env):
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", "--num-cpus=2", "--num-gpus=0"]
    small = ["--include-dashboard=false", f"--object-store-memory={80 * 2**20}"]
    head = subprocess.Popen([*start, *small], env=os.environ | env)
    try:
        eventually(Path(env["RAY_TMPDIR"], "ray", "ray_current_cluster").exists, timeout_s=120)
        with Server(tiny, tmp_path, "--ray-address", HEAD, "--tp-size", 3, env=env) as server:
            assert (
                "needs 3 CPU on one node for each replica, but the Ray cluster's nodes have 2 CPU" in server.failure()
            )

        options = "--ray-address", "auto", "--dp-size", 2, "--router-policy", "round_robin"
        with Server(tiny, tmp_path, *options, env=env) as server:
            first, second = [psutil.Process(replica["pids"][0]) for replica in server.ready().replicas()]
            other_store = {"hicache_storage_backend_extra_config": {"path": str(tmp_path / "other")}}
            body = {"hicache_storage_backend": "file", **other_store}
            server.http.put("/hicache/storage-backend", json=body).raise_for_status()
            server.complete(prompt)
            server.flush()
            assert tiers(server.complete(prompt)) == {"storage": 3 * PAGE}

            body = {"prompt": "Hello", "max_tokens": 4000, "ignore_eos": True, "stream": True}
            with server.http.stream("POST", "/v1/completions", json=body) as stream:
                first.kill()
                error = events(stream.read().decode().split("\n"))[-1]["error"]
            assert "replica 0 stopped: rank 0 lost its Ray actor" in error["message"]
            assert server.post(prompt="Hello").headers["x-spillover-replica"] == "1"

            assert server.stop(signal.SIGINT) == 0
            eventually(lambda: not second.is_running(), timeout_s=10)
            assert head.poll() is None
    finally:
        started = psutil.Process(head.pid).children(recursive=True)
        children.stop([head], grace_s=0)
        for process in psutil.wait_procs(started, timeout=5)[1]:
            process.kill()
