"""`spillover status` and `spillover stop` by URL. Their way through Ray is in test_ray.py."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from spillover import cli
from tests.cluster.server import Server, events

KEY = "the-admin-key"


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.delenv("SPILLOVER_ADMIN_API_KEY", raising=False)

    def run(*argv):
        capsys.readouterr()
        return cli.main(argv), "".join(capsys.readouterr())

    return run


def test_status_shows_the_replicas_and_stop_drains_and_waits(tiny, tmp_path, run, monkeypatch):
    with Server(tiny, tmp_path, "--drain-timeout", 120, env={"SPILLOVER_ADMIN_API_KEY": KEY}) as server:
        url = server.ready().url
        for command in "status", "stop":
            code, shown = run(command, url)
            assert (code, "SPILLOVER_ADMIN_API_KEY" in shown) == (1, True)
            code, shown = run(command, url, "--admin-api-key", "a-wrong-key")
            assert (code, "a-wrong-key" in shown) == (1, False)

        code, shown = run("status", f"{url}/v1/", "--admin-api-key", KEY)
        title, _, _, row = shown.splitlines()
        assert (code, title) == (0, "test-model: 1 of 1 replicas ready, store file")
        assert row.split()[:3] == ["0", "ready", "127.0.0.1"]
        monkeypatch.setenv("SPILLOVER_ADMIN_API_KEY", KEY)
        (replica,) = json.loads(run("status", url, "--json")[1])["replicas"]

        body = {"prompt": "Hello", "max_tokens": 1000, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as stream, ThreadPoolExecutor(1) as reader:
            chunks = reader.submit(events, stream.iter_lines())
            assert run("stop", url) == (0, "stopped\n")
            assert replica["pids"][0] in {process.pid for process in server.descendants()}
            assert not server.survivors()
            assert chunks.result()[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("command", ["status", "stop"])
def test_a_port_with_no_server_is_reported(run, command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        code, shown = run(command, f"127.0.0.1:{unused.getsockname()[1]}")
    assert (code, "no server answers" in shown) == (1, True)


@pytest.mark.parametrize(("code", "content"), [(200, b"{}"), (200, b"<html>"), (307, b""), (404, b"[]")])
def test_another_kind_of_server_is_not_told_to_shut_down(run, code, content):
    asked = []

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response_only(code)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.serve_forever, args=[0.01]).start()
        try:
            status, shown = run("stop", f"http://127.0.0.1:{other.server_port}")
        finally:
            other.shutdown()
    assert (status, "is not a Spillover server" in shown, asked) == (1, True, ["/server_info"])
