"""Refusals that SeaweedFS cannot be made to give. The rest of S3 is in the contract, which starts that server once."""

import ssl
import threading
import time
from collections import Counter
from contextlib import ExitStack
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from spillover.storage_backends import s3
from tests.cluster.certificates import issue
from tests.servers import isolate_s3_client, require_module
from tests.storage_backends.stores import Store, new_keys


@pytest.fixture
def open_bucket(monkeypatch):
    """Opens an empty bucket. Its arguments give each method's status, or a function that does."""
    require_module("obstore")

    def open_bucket(certificate=None, **statuses):
        requests = Counter()

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                requests[self.command, self.path] += 1
                status = statuses.get(self.command, 404)
                self.send_response(status() if callable(status) else status)
                self.send_header("ETag", '"0"')
                self.end_headers()

            do_GET = do_HEAD = do_POST = do_PUT = answer

        server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate.certfile, certificate.keyfile)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        cleanup.callback(server.shutdown)
        endpoint = f"http{'s' if certificate else ''}://127.0.0.1:{server.server_port}"
        isolate_s3_client(monkeypatch, endpoint)
        store = cleanup.enter_context(Store("s3", {"url": "s3://pages", "endpoint": endpoint}))
        store.requests = requests
        return store

    with ExitStack() as cleanup:
        yield open_bucket


@pytest.fixture
def _impatient(monkeypatch):
    monkeypatch.setitem(s3._RETRIES, "retry_timeout", timedelta(0))


@pytest.mark.usefixtures("_impatient")
def test_a_full_bucket_is_no_error_and_is_not_sent_the_rest_of_the_batch(open_bucket):
    store = open_bucket(PUT=507)
    assert store.put(new_keys(64), [b"page"] * 64) == [False] * 64
    assert sum(method == "PUT" for method, _ in store.requests) <= s3._NUM_THREADS


@pytest.mark.parametrize(
    ("method", "call", "permission"),
    [
        ("HEAD", lambda store: store.put(["a/0"], [b"page"]), "s3:ListBucket"),
        ("GET", lambda store: store.fetch(["a/0"], 4), "s3:ListBucket"),
        ("GET", lambda store: store.backend.clear(), "s3:ListBucket"),
        ("PUT", lambda store: store.put(["a/0"], [b"page"]), "s3:PutObject"),
        ("POST", lambda store: store.backend.remove(["a/0"]), "s3:DeleteObject"),
    ],
)
def test_a_refusal_names_the_permission_early_in_one_line(open_bucket, method, call, permission):
    with pytest.raises(ConnectionError, match=rf"\AS3 answered 403 Forbidden.{{,80}}{permission}.*\Z"):
        call(open_bucket(**{method: 403}))


def test_slow_down_is_waited_out(open_bucket):
    ready_at = time.monotonic() + 1
    store = open_bucket(PUT=lambda: 503 if time.monotonic() < ready_at else 200)
    assert store.put(["a/0"], [b"page"]) == [True]
    assert max(store.requests.values()) <= 12


@pytest.mark.usefixtures("_impatient")
def test_a_certificate_for_another_host_is_refused(open_bucket, tmp_path, monkeypatch):
    authority = issue(tmp_path, "ca")
    monkeypatch.setenv("SSL_CERT_FILE", authority.certfile)
    assert open_bucket(issue(tmp_path, "ours", ["127.0.0.1"], by=authority)).exists(["a/0"]) == [False]
    store = open_bucket(issue(tmp_path, "theirs", ["other.example"], by=authority))
    with pytest.raises(ConnectionError, match="certificate"):
        store.exists(["a/0"])
    assert not store.requests
