"""HTTP/1.1 connections: uvicorn's fast protocol, with limits on a request's head, and no change of protocol.

A head is read before any key is checked, so without the limits anyone could use up the server's memory or sockets.
"""

import asyncio

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 1024


class HttpProtocol(HttpToolsProtocol):
    _head_bytes = 0  # received since the end of a head or a piece of a body
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_expecting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._head_bytes += len(data)
        try:
            while data:
                data = self._feed(data)
        except HttpParserError:
            self.send_400_response("this is not an HTTP/1.1 request")
            return
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"the request's headers are too large; the limit is {MAX_HEAD_BYTES // 1024} KiB")
        elif self._is_idle():
            self._expect_head()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._stop_expecting()
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _feed(self, data: bytes) -> bytes:
        """Returns what must be fed again.

        Java's client offers HTTP/2 with each request, and the parser then drops the body. So such a request is read
        once more, without the offer.
        """
        try:
            self.parser.feed_data(data)
        except HttpParserUpgrade as upgrade:
            kept = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
            if len(kept) == len(self.headers):  # CONNECT
                raise HttpParserError from None
            line = b"%b %b HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
            self.parser = HttpRequestParser(self)
            return b"".join([line, *kept, b"\r\n", data[upgrade.args[0] :]])
        return b""

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _expect_head(self) -> None:
        """uvicorn times only the silence after a reply, and any byte stops its clock."""
        if self._deadline is None:
            self._deadline = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _stop_expecting(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None
