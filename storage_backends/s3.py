"""S3 and stores that speak its protocol, through obstore. An object is a request, so a batch runs on many threads."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar

from spillover.errors import ConfigError
from spillover.storage_backends.interface import Settings, StorageBackend
from spillover.storage_backends.settings import parse_text, read_settings, require_client

_T = TypeVar("_T")

_NUM_THREADS = 16
_URL = re.compile(r"s3://[\w.-]+(/[\w=+-][\w.=+-]*)*/?", re.ASCII)
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[\w:.]+\])(:\d{1,5})?(/[\w./-]*)?", re.ASCII)
_KEY = re.compile(r"[a-z0-9]+(/[a-z0-9]+)*")
_NO_ROOM = re.compile(r"Insufficient Storage|QuotaExceeded")


class S3Backend(StorageBackend):
    @classmethod
    def check(cls, settings: Settings) -> Settings:
        require_client("s3", "obstore", "s3")
        text = (parse_text, "")
        checked = read_settings("s3", settings, url=text, endpoint=text, region=text)
        if not _URL.fullmatch(checked["url"]):
            raise ConfigError("the s3 store needs a url like s3://bucket/prefix")
        if checked["endpoint"] and not _ENDPOINT.fullmatch(checked["endpoint"]):
            raise ConfigError("the s3 store's endpoint must look like https://host:port, with no credentials in it")
        return checked

    def __init__(self, settings: Settings, memory: memoryview) -> None:
        from obstore.store import S3Store

        settings = self.check(settings)
        bucket, _, prefix = settings["url"].removeprefix("s3://").partition("/")
        self._store = S3Store(
            bucket,
            prefix=f"{prefix.rstrip('/')}/spillover-v1".lstrip("/"),  # The prefix may hold other people's objects.
            client_options={"allow_http": True},  # An endpoint may come from a variable; https is used unless it says.
            retry_config={"max_retries": 2},  # S3 fails a request now and then by design.
            **{key: settings[key] for key in ("endpoint", "region") if settings[key]},
        )
        # Apart, so that a read never queues behind writes.
        self._readers = ThreadPoolExecutor(_NUM_THREADS, "s3-read")
        self._writers = ThreadPoolExecutor(_NUM_THREADS, "s3-write")

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return _map(self._readers, self._has, keys)

    def batch_get(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> list[int | None]:
        return _map(self._readers, self._get, keys, buffers)

    def batch_set(self, keys: Sequence[str], buffers: Sequence[memoryview], *, replace: bool = False) -> list[bool]:
        return _map(self._writers, partial(self._put, replace=replace), keys, buffers)

    def clear(self) -> None:
        self.remove_prefix("")

    def remove(self, keys: Sequence[str]) -> None:
        _map(self._writers, self._store.delete, [list(keys)] if keys else [])  # One request takes 1,000 keys.

    def list_keys(self, prefix: str) -> Iterator[str]:
        for listing in self._store.list(prefix, chunk_size=1000):
            yield from (entry["path"] for entry in listing if _KEY.fullmatch(entry["path"]))

    def close(self) -> None:
        self._readers.shutdown()
        self._writers.shutdown()

    def _has(self, key: str) -> bool:
        try:
            self._store.head(key)
        except FileNotFoundError:
            return False
        return True

    def _get(self, key: str, buffer: memoryview) -> int | None:
        try:
            reply = self._store.get(key)
        except FileNotFoundError:
            return None
        if (size_bytes := reply.meta["size"]) == len(buffer):
            buffer[:] = memoryview(reply.bytes())
        return size_bytes

    def _put(self, key: str, buffer: memoryview, *, replace: bool) -> bool:
        try:
            if replace or not self._has(key):  # A conditional put would send the bytes before it is refused.
                self._store.put(key, buffer, use_multipart=False)
        except Exception as error:
            if _NO_ROOM.search(str(error)):
                return False
            raise
        return True


def _map(pool: ThreadPoolExecutor, call: Callable[..., _T], *columns: Sequence[Any]) -> list[_T]:
    """Like `pool.map`, but even on failure returns only when no thread can still touch a buffer."""
    futures = [pool.submit(call, *row) for row in zip(*columns, strict=True)]
    try:
        return [future.result() for future in futures]
    except Exception as error:
        raise ConnectionError(str(error).partition("\n")[0]) from error  # The other lines are a Rust debug dump.
    finally:
        wait([future for future in futures if not future.cancel()])
