"""Starting, stopping and losing replicas, as child processes."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.cluster.network import at_home
from tests.cluster.server import PAGE, Server, events, tiers
from tests.servers import eventually

LONG_STREAM = {"prompt": "Hello", "max_tokens": 4000, "ignore_eos": True, "stream": True}


def mapped_shared_files(processes):
    return {area.path for process in processes for area in process.memory_maps() if area.path.startswith("/dev/shm/")}


def test_a_port_in_use_is_reported_before_anything_starts(tiny, tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        Server(tiny, tmp_path, "--port", taken.getsockname()[1]) as server,
    ):
        assert "is already in use" in server.failure()
        assert "loading" not in server.log


def test_an_unknown_model_is_reported(tmp_path):
    with Server(tmp_path / "no-such-model", tmp_path) as server:
        assert "no-such-model" in server.failure()


def test_a_pool_that_cannot_fit_is_reported(tiny, tmp_path):
    with Server(tiny, tmp_path, "--hicache-size", "1000TiB") as server:
        assert "TiB" in server.failure()


def test_a_rank_that_dies_while_loading_is_reported(tiny, tmp_path):
    with Server(tiny, tmp_path) as server:
        server.wait_for_log("replica 0: starting")
        for process in server.descendants():
            process.kill()
        assert "rank 0 was killed by SIGKILL" in server.failure()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_loading_leaves_nothing(tiny, tmp_path, signal_number):
    with Server(tiny, tmp_path, "--tp-size", 2) as server:
        server.wait_for_log("replica 0: starting")
        assert len(server.descendants()) >= 2
        assert server.stop(signal_number) == (-signal.SIGKILL if signal_number == signal.SIGKILL else 0)
        server.assert_nothing_left()
        assert "Traceback" not in server.log


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_serving_leaves_nothing(tiny, tmp_path, signal_number):
    with Server(tiny, tmp_path, "--tp-size", 2) as server:
        shared_files = mapped_shared_files(server.ready().descendants())
        with server.http.stream("POST", "/v1/completions", json=LONG_STREAM) as stream:
            status = server.stop(signal_number)
            if signal_number == signal.SIGTERM:
                assert status == 0
                assert "shutting down" in events(stream.read().decode().split("\n"))[-1]["error"]["message"]
        server.assert_nothing_left()
        assert not any(map(os.path.exists, shared_files))
        assert "Traceback" not in server.log
        socket.create_server(("127.0.0.1", server.port)).close()


@at_home
def test_a_public_listener_with_its_store_down_serves_but_hides_the_admin_routes(tiny, tmp_path):
    options = "--host", "0.0.0.0", "--port", 30000, "--metrics-prefix", "sglang"
    broken_store = "--hicache-storage-backend-extra-config", '{"path": "/proc/no-such-folder"}'
    with Server(tiny, tmp_path, *options, *broken_store) as server:
        server.wait_for_log("replica 0: starting")
        loading = httpx.get("http://127.0.0.1:30000/ready", timeout=60, trust_env=False)
        assert (loading.status_code, loading.json()["error"]["message"]) == (503, "the model is still loading")

        assert server.ready().complete("Hello")["usage"]["completion_tokens"] == 4
        assert "cannot use the file store" in server.log
        assert 'sglang:storage_up{model_name="test-model",replica="0"} 0.0' in server.http.get("/metrics").text
        store = "/hicache/storage-backend"
        admin = [("GET", "/server_info"), ("POST", "/flush_cache"), ("POST", f"{store}/clear")]
        admin += [(method, store) for method in ("GET", "PUT", "DELETE")]
        assert {server.http.request(method, route).status_code for method, route in admin} == {403}


def test_replicas_freeze_and_die_one_by_one(tiny, tmp_path, prompt):
    options = "--dp-size", 2, "--router-policy", "round_robin", "--max-queued-requests", 1
    with Server(tiny, tmp_path, *options) as server, ThreadPoolExecutor(2) as pool:
        pids = [replica["pids"][0] for replica in server.ready().replicas()]

        # What replica 0 wrote, replica 1 reads.
        server.complete(prompt)
        server.flush()
        assert tiers(server.complete(prompt)) == {"storage": 3 * PAGE}

        with server.http.stream("POST", "/v1/completions", json=LONG_STREAM) as stream:
            assert stream.headers["x-spillover-replica"] == "0"
            os.kill(pids[0], signal.SIGKILL)
            error = events(stream.read().decode().split("\n"))[-1]["error"]
        assert "replica 0 stopped: rank 0 was killed by SIGKILL" in error["message"]
        assert [replica["state"] for replica in server.replicas()] == ["dead", "ready"]
        assert [server.post(prompt="Hello").headers["x-spillover-replica"] for _ in range(2)] == ["1", "1"]
        assert server.http.get("/health").status_code == 200
        server.assert_clean()

        # A frozen replica takes one request into its queue, and the other is turned away.
        os.kill(pids[1], signal.SIGSTOP)
        asked = [pool.submit(server.post, prompt="Hello", stream=True) for _ in range(2)]
        (refused,) = eventually(lambda: [future for future in asked if future.done()])
        assert (refused.result().status_code, refused.result().headers["retry-after"]) == (429, "1")
        assert server.metric("num_aborted_requests_total", replica="0") == 1

        os.kill(pids[1], signal.SIGKILL)
        assert sorted(future.result().status_code for future in asked) == [429, 503]
        assert "replica 1 stopped: rank 0 was killed by SIGKILL" in server.failure()
