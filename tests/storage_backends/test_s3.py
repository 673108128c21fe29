"""Refusals that SeaweedFS cannot be made to give. The rest of S3 is in the contract, which starts that server once."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.servers import isolate_s3_client, require_module
from tests.storage_backends.stores import Store


@pytest.fixture
def store(request, monkeypatch):
    """An empty bucket that answers every put with the status in `request.param`."""
    require_module("obstore")

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(404)

        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(request.param)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        isolate_s3_client(monkeypatch, endpoint)
        with Store("s3", {"url": "s3://pages", "endpoint": endpoint}) as store:
            yield store
        server.shutdown()


@pytest.mark.parametrize("store", [507], indirect=True)
def test_a_full_bucket_is_no_error(store):
    assert store.put(["a/0"], [b"page"]) == [False]


@pytest.mark.parametrize("store", [403], indirect=True)
def test_a_refusal_is_raised_in_one_line(store):
    with pytest.raises(ConnectionError, match=r"\A.*403 Forbidden.*\Z"):
        store.put(["a/0"], [b"page"])
