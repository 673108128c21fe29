import pytest

from spillover.errors import ConfigError
from spillover.hicache.config import StoreConfig, StoreTuning
from spillover.hicache.store.attach import public_settings, store_config


def test_tuning_keys_are_read_as_people_write_them_and_kept_from_the_backend(tmp_path):
    extra = {"path": str(tmp_path), "batch-size": "8", "timeout_s": 2, "max_write_rate": "100 MB/s", "threads": None}
    store = store_config("file", extra)
    assert store.tuning == StoreTuning(batch_size=8, timeout_s=2.0, max_write_rate=100_000_000)
    assert set(store.settings) == {"path", "max_size"}


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"batch_size": 0}, "batch_size: expected a whole number from 1 to 1024, not 0"),
        ({"threads": 1.5}, "threads: expected a whole number"),
        ({"threads": True}, "threads: expected a whole number"),
        ({"timeout_s": "nan"}, "timeout_s: expected a number"),
        ({"max_queued_writes": 10**30}, "max_queued_writes"),
        ({"max_write_rate": "fast"}, "max_write_rate: 'fast' is not a size"),
        ({"batchsize": 4}, "did you mean 'batch_size'"),
        ({"max-size": 1, "max_size": 2}, "a key twice"),
    ],
)
def test_bad_tuning_is_refused_by_key(extra, message):
    with pytest.raises(ConfigError, match=message):
        store_config("file", extra)


def test_secrets_are_masked():
    settings = {"url": "valkey://me:hunter2@host/0", "socket": "unix:///s?password=hunter2", "a": {"token": "hunter2"}}
    shown = public_settings(StoreConfig(backend="any", settings=settings))
    assert "hunter2" not in str(shown)
    assert shown["url"] == "valkey://***@host/0"
