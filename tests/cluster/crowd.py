"""Many streams at once, read as fast as they come, so that a test can act on how far they have got."""

import json
import threading
import time
from concurrent.futures import Future
from http.client import HTTPConnection

from tests.cluster.server import events
from tests.servers import eventually


class Reader:
    """One streamed completion, on a thread of its own."""

    def __init__(self, server, **body):
        self.body = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}, **body}
        self.num_events = 0
        self.response = self.begun_at = None  # once the headers have come
        self._payload = Future()
        threading.Thread(target=self._read, args=[server.port], daemon=True).start()

    @property
    def is_done(self):
        return self._payload.done()

    @property
    def replica(self):
        return int(eventually(lambda: self.response).headers["x-spillover-replica"])

    @property
    def status(self):
        self._payload.result(280)
        return self.response.status

    def events(self):
        assert self.status == 200, self._payload.result()
        return events(self._payload.result().split("\n"))

    def error(self):
        reply = self.events()[-1] if self.status == 200 else json.loads(self._payload.result())
        return reply["error"]["message"]

    def text(self):
        """Of a stream that ran to its limit, and counted each token once."""
        *chunks, last = self.events()
        assert "error" not in last, last
        assert last["usage"]["completion_tokens"] == self.body["max_tokens"]
        assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [*[None] * (len(chunks) - 1), "length"]
        return "".join(chunk["choices"][0]["text"] for chunk in chunks)

    def _read(self, port):
        connection, pieces = HTTPConnection("127.0.0.1", port, timeout=280), []
        try:
            connection.request("POST", "/v1/completions", json.dumps(self.body), {"content-type": "application/json"})
            self.response, self.begun_at = connection.getresponse(), time.monotonic()
            while piece := self.response.read1():
                pieces.append(piece)
                self.num_events += piece.count(b"\n\n")
            self._payload.set_result(b"".join(pieces).decode())
        except Exception as error:
            self._payload.set_exception(error)
        finally:
            connection.close()


def progress(readers):
    """The share of their tokens that has arrived."""
    return sum(reader.num_events for reader in readers) / sum(reader.body["max_tokens"] for reader in readers)
