"""S3 and stores that speak its protocol, through obstore. Each object takes one request, so a batch runs on threads."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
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
_DENIED = re.compile(r"403 Forbidden|AccessDenied")
_BAD_CERTIFICATE = re.compile(r"InvalidCertificate\(\s*(\w+)")
_TO_READ = "s3:GetObject, and s3:ListBucket, without which S3 refuses to say that a key is missing"
# S3 answers SlowDown while it scales a prefix up. The last try ends within a call's default deadline of 5 s.
_RETRIES: Any = {
    "max_retries": 30,
    "retry_timeout": timedelta(seconds=3),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=1), "base": 3},
}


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
            client_options={"allow_http": True},  # It is used only if the endpoint starts with http://.
            retry_config=_RETRIES,
            **{key: settings[key] for key in ("endpoint", "region") if settings[key]},
        )
        # Separate pools, so that a read never queues behind writes.
        self._readers = ThreadPoolExecutor(_NUM_THREADS, "s3-read")
        self._writers = ThreadPoolExecutor(_NUM_THREADS, "s3-write")

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return _map(self._readers, self._has, keys)

    def batch_get(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> list[int | None]:
        return _map(self._readers, self._get, keys, buffers)

    def batch_set(self, keys: Sequence[str], buffers: Sequence[memoryview], *, replace: bool = False) -> list[bool]:
        stored: set[str] = set()
        try:
            _map(self._writers, partial(self._put, stored, replace=replace), keys, buffers)
        except ConnectionError as error:
            if not _NO_ROOM.search(str(error)):
                raise
        return [key in stored for key in keys]

    def clear(self) -> None:
        self.remove_prefix("")

    def remove(self, keys: Sequence[str]) -> None:
        with _needing("s3:DeleteObject"):
            self._store.delete(list(keys))  # One request takes 1,000 keys.

    def list_keys(self, prefix: str) -> Iterator[str]:
        with _needing("s3:ListBucket"):
            for listing in self._store.list(prefix, chunk_size=1000):
                yield from (entry["path"] for entry in listing if _KEY.fullmatch(entry["path"]))

    def close(self) -> None:
        self._readers.shutdown()
        self._writers.shutdown()

    def _has(self, key: str) -> bool:
        with _needing(_TO_READ), suppress(FileNotFoundError):
            self._store.head(key)
            return True
        return False

    def _get(self, key: str, buffer: memoryview) -> int | None:
        with _needing(_TO_READ), suppress(FileNotFoundError):
            reply = self._store.get(key)
            if (size_bytes := reply.meta["size"]) == len(buffer):
                buffer[:] = memoryview(reply.bytes())
            return size_bytes
        return None

    def _put(self, stored: set[str], key: str, buffer: memoryview, *, replace: bool) -> None:
        if replace or not self._has(key):  # A conditional put would send the bytes before it is refused.
            with _needing("s3:PutObject"):
                self._store.put(key, buffer, use_multipart=False)
        stored.add(key)


@contextmanager
def _needing(permissions: str) -> Iterator[None]:
    """Turns the client's errors into one line, which for a refusal names what the credentials need."""
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\n")[0]  # The other lines are a Rust debug dump.
        if _DENIED.search(cause):
            cause = f"S3 answered 403 Forbidden: the credentials are wrong, or lack {permissions}. {cause}"
        elif problem := _BAD_CERTIFICATE.search(str(error)):
            cause = f"the certificate of S3's endpoint is refused: {problem[1]}. {cause}"
        raise ConnectionError(cause) from error


def _map(pool: ThreadPoolExecutor, call: Callable[..., _T], *columns: Sequence[Any]) -> list[_T]:
    """Like `pool.map`, but starts nothing after a failure, and returns only when no thread can still touch a buffer."""
    failures: list[Exception] = []

    def run(*row: Any) -> _T:
        if failures:
            raise failures[0]
        try:
            return call(*row)
        except Exception as error:
            failures.append(error)
            raise

    futures = [pool.submit(run, *row) for row in zip(*columns, strict=True)]
    wait(futures)
    return [future.result() for future in futures]
