"""Where the file store's objects lie, and the SQLite index that finds the least recently used of them.

An object's modification time is its last use, so readers need no index. A row holds that time as last seen, which
is never too late: eviction takes the oldest row, and sends it to its true place if the file has been used since.

Every object has a row: a row is committed before its file appears, and deleted after the file is gone. A kill can
therefore only leave rows without files, which age out like any other. Only the holder of the store's lock opens this.
"""

import os
import re
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

NUM_SHARDS = 256

_OBJECT_NAME = re.compile(r"([a-z0-9]+(?:-[a-z0-9]+)*)\.kv")
_SCHEMA = """
    BEGIN;
    CREATE TABLE objects (key TEXT PRIMARY KEY, size INTEGER, used INTEGER) WITHOUT ROWID;
    CREATE INDEX by_use ON objects (used);
    CREATE TABLE totals AS SELECT 0 AS size, 0 AS scanned_shards;
    CREATE TRIGGER added AFTER INSERT ON objects BEGIN UPDATE totals SET size = size + new.size; END;
    CREATE TRIGGER removed AFTER DELETE ON objects BEGIN UPDATE totals SET size = size - old.size; END;
    CREATE TRIGGER resized AFTER UPDATE OF size ON objects
        BEGIN UPDATE totals SET size = size + new.size - old.size; END;
    PRAGMA user_version = 1;
    COMMIT;
"""

Row = tuple[str, int, int]  # key, size in bytes, last use in nanoseconds


def object_path(folder: str, key: str) -> str:
    return f"{folder}/{zlib.crc32(key.encode()) % NUM_SHARDS:02x}/{key.replace('/', '-')}.kv"


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


class Index:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._db = sqlite3.connect(f"{folder}/index.sqlite")

    @staticmethod
    def discard(folder: str) -> None:
        remove(f"{folder}/index.sqlite-journal")
        remove(f"{folder}/index.sqlite")

    def close(self) -> None:
        self._db.close()

    def prepare(self) -> None:
        """Builds a missing index from the files. Each shard is committed, so a kill does not lose the work done."""
        self._db.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = PERSIST")
        if self._value("PRAGMA user_version") == 0:
            self._db.executescript(_SCHEMA)
        for shard in range(self._value("SELECT scanned_shards FROM totals"), NUM_SHARDS):
            self._db.execute("UPDATE totals SET scanned_shards = ?", (shard + 1,))
            if rows := list(self._scan(shard)):
                self.add(rows)
        self._db.commit()

    @property
    def size_bytes(self) -> int:
        return self._value("SELECT size FROM totals")

    def add(self, rows: Iterable[Row]) -> None:
        upsert = "INSERT INTO objects VALUES (?1, ?2, ?3) ON CONFLICT (key) DO UPDATE SET size = ?2, used = ?3"
        with self._db:
            self._db.executemany(upsert, rows)

    def forget(self, keys: Iterable[str]) -> None:
        with self._db:
            self._db.executemany("DELETE FROM objects WHERE key = ?", zip(keys))

    def evict_to(self, limit_bytes: int) -> None:
        """Deletes objects, least recently used first, until the rest fit in `limit_bytes`."""
        while (excess_bytes := self.size_bytes - max(limit_bytes, 0)) > 0:
            oldest = self._db.execute("SELECT key, size, used FROM objects ORDER BY used LIMIT 128").fetchall()
            if not oldest:
                raise sqlite3.DatabaseError("the total counts objects that have no row")
            with self._db:
                self._evict_from(oldest, excess_bytes)

    def _evict_from(self, oldest: list[Row], excess_bytes: int) -> None:
        earliest_moved_ns = oldest[-1][2]
        for key, size_bytes, seen_ns in oldest:
            if excess_bytes <= 0 or seen_ns > earliest_moved_ns:  # A row that was moved may now be next in line.
                return
            path = object_path(self._folder, key)
            try:
                used_ns = os.stat(path).st_mtime_ns
            except FileNotFoundError:
                used_ns = seen_ns
            if used_ns > seen_ns:
                self._db.execute("UPDATE objects SET used = ? WHERE key = ?", (used_ns, key))
                earliest_moved_ns = min(earliest_moved_ns, used_ns)
            else:
                remove(path)
                self._db.execute("DELETE FROM objects WHERE key = ?", (key,))
                excess_bytes -= size_bytes

    def _scan(self, shard: int) -> Iterator[Row]:
        for key, entry in shard_objects(self._folder, shard):
            with suppress(FileNotFoundError):
                status = entry.stat()
                yield key, status.st_size, status.st_mtime_ns

    def _value(self, query: str) -> int:
        return int(self._db.execute(query).fetchone()[0])


def shard_objects(folder: str, shard: int) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """The objects in one shard. A file is ours only if it lies exactly where we would put a key of its name."""
    with suppress(FileNotFoundError), os.scandir(f"{folder}/{shard:02x}") as entries:
        for entry in entries:
            if name := _OBJECT_NAME.fullmatch(entry.name):
                key = name[1].replace("-", "/")
                if entry.path == object_path(folder, key) and entry.is_file(follow_symlinks=False):
                    yield key, entry
