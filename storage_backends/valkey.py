"""Valkey or Redis. Values go from the caller's memory to the socket and back, with no copy in between."""

from collections.abc import Iterator, Sequence
from io import BufferedReader
from typing import Any
from urllib.parse import urlsplit

from spillover.errors import ConfigError
from spillover.storage_backends.interface import Settings, StorageBackend
from spillover.storage_backends.settings import parse_count, parse_text, read_settings, require_client

_PREFIX = "spillover:"
_WINDOW_BYTES = 4 << 20  # The server buffers the replies to all the reads that it has been sent.


class ValkeyBackend(StorageBackend):
    @classmethod
    def check(cls, settings: Settings) -> Settings:
        require_client("valkey", "valkey", "valkey")
        return read_settings("valkey", settings, url=(_parse_url, "valkey://127.0.0.1:6379"), ttl=(parse_count, 0))

    def __init__(self, settings: Settings, memory: memoryview) -> None:
        settings = self.check(settings)
        self._ttl_s: int = settings["ttl"]
        self._client = _client(settings["url"])
        self._client.ping()

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return [bool(reply) for reply in self._run([("EXISTS", _PREFIX + key) for key in keys])]

    def batch_get(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> list[int | None]:
        """Reads the replies itself, since the client's parser would copy each value several times."""
        get, expiry = ("GETEX", ("EX", self._ttl_s)) if self._ttl_s else ("GET", ())
        commands = [(get, _PREFIX + key, *expiry) for key in keys]
        step = _WINDOW_BYTES // max([1, *map(len, buffers)]) + 1
        sizes: list[int | None] = []
        pool = self._client.connection_pool
        connection = pool.get_connection(get)
        try:
            with connection._sock.makefile("rb") as replies:
                connection.send_packed_command(connection.pack_commands(commands[:step]), check_health=False)
                for start in range(0, len(keys), step):  # One window ahead, so that the server is never idle.
                    ahead = commands[start + step : start + 2 * step]
                    connection.send_packed_command(connection.pack_commands(ahead), check_health=False)
                    sizes += [_read_value(replies, buffer) for buffer in buffers[start : start + step]]
        except BaseException:
            connection.disconnect()  # Or the next call would read the rest of these replies.
            raise
        finally:
            pool.release(connection)
        return sizes

    def batch_set(self, keys: Sequence[str], buffers: Sequence[memoryview], *, replace: bool = False) -> list[bool]:
        from valkey.exceptions import OutOfMemoryError

        options = (("EX", self._ttl_s) if self._ttl_s else ()) + (() if replace else ("NX",))
        stored = [False] * len(keys) if replace else self._refresh(keys)
        wanted = [index for index, is_stored in enumerate(stored) if not is_stored]
        replies = self._run([("SET", _PREFIX + keys[i], buffers[i], *options) for i in wanted], OutOfMemoryError)
        for index, reply in zip(wanted, replies, strict=True):
            stored[index] = not isinstance(reply, OutOfMemoryError)
        return stored

    def clear(self) -> None:
        self.remove_prefix("")

    def remove(self, keys: Sequence[str]) -> None:
        if keys:
            self._client.unlink(*(_PREFIX + key for key in keys))

    def list_keys(self, prefix: str) -> Iterator[str]:
        for name in self._client.scan_iter(match=f"{_PREFIX}{prefix}*", count=4096):
            yield name.decode(errors="replace").removeprefix(_PREFIX)

    def used_bytes(self) -> int | None:
        from valkey.exceptions import ResponseError

        try:
            return int(self._client.info("memory")["used_memory"])
        except ResponseError:  # An access list may withhold INFO.
            return None

    def close(self) -> None:
        self._client.close()

    def _refresh(self, keys: Sequence[str]) -> list[bool]:
        """Counts as a use of each key, and says which exist."""
        commands = [("EXPIRE", _PREFIX + key, self._ttl_s) if self._ttl_s else ("TOUCH", _PREFIX + key) for key in keys]
        return [bool(reply) for reply in self._run(commands)]

    def _run(self, commands: Sequence[tuple[object, ...]], *tolerated: type[Exception]) -> list[Any]:
        pipeline = self._client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        replies: list[Any] = pipeline.execute(raise_on_error=False)
        for reply in replies:
            if isinstance(reply, Exception) and not isinstance(reply, tolerated):
                raise reply
        return replies


def _read_value(replies: BufferedReader, buffer: memoryview) -> int | None:
    header = replies.readline()
    if header in (b"$-1\r\n", b"_\r\n"):  # Null, in versions 2 and 3 of the protocol.
        return None
    if header.startswith(b"-WRONGTYPE"):
        return 0
    if not header.startswith(b"$"):
        raise ConnectionError(f"Valkey: {header.decode(errors='replace').strip('-') or 'connection closed'}".strip())
    size_bytes = int(header[1:])
    unread_bytes = size_bytes - replies.readinto(buffer[:size_bytes]) + len(b"\r\n")
    if len(replies.read(unread_bytes)) < unread_bytes:
        raise ConnectionError("Valkey: connection closed")
    return size_bytes


def _client(url: str) -> Any:
    from valkey import Valkey

    return Valkey.from_url(url, socket_timeout=None)


def _parse_url(value: object, name: str) -> str:
    url = parse_text(value, name)
    try:
        _client(url).connection_pool.make_connection()  # Checks the options, and does not connect.
        parts = urlsplit(url)
        # With a bare / ? or # in it, part of a password would be taken for the address, which errors show.
        if "@" not in parts.path + parts.query + parts.fragment:
            return url
    except (ValueError, TypeError):
        pass  # The client's message may quote the password.
    raise ConfigError(
        f"{name} must look like valkey://[[user]:password@]host[:port][/db], with the password percent-encoded; "
        "the schemes valkeys, redis, rediss and unix work too"
    )
