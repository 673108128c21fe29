"""HTTP/1.1 connections: uvicorn's fast protocol, with a limit on a request's head, which it lacks."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 1024


class HttpProtocol(HttpToolsProtocol):
    """A head is read before any key is checked, so without the limit anyone could fill the server's memory."""

    _head_bytes = 0  # received since the last progress: the end of a head, or a piece of a body

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the request's headers are too large; the limit is {MAX_HEAD_BYTES // 1024} KiB")

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)
