import traceback

import pytest

from tests.servers import ValkeyServer
from tests.storage_backends.stores import MIB, Store, new_keys


@pytest.fixture
def server():
    with ValkeyServer() as server:
        yield server


@pytest.mark.parametrize("use", [lambda store: store.fetch(["a/0"], 4), lambda store: store.put(["a/0"], [b"page"])])
def test_ttl_counts_from_the_last_use(server, use):
    with Store("valkey", {**server.settings, "ttl": 5000}) as store:
        client = store.backend._client
        store.put(["a/0"], [b"page"])
        assert client.ttl("spillover:a/0") > 4000
        client.expire("spillover:a/0", 1000)
        use(store)
        assert client.ttl("spillover:a/0") > 4000


def test_a_full_server_refuses_new_keys_and_still_serves_old_ones():
    with ValkeyServer("--maxmemory", "8mb") as server, Store("valkey", server.settings) as store:
        keys = new_keys(16)
        stored = store.put(keys, [b"v" * MIB] * 16)
        assert (stored[0], stored[-1]) == (True, False)
        assert store.fetch(keys, MIB) == [b"v" * MIB if is_stored else None for is_stored in stored]


def test_clear_spares_other_peoples_keys(server):
    with Store("valkey", server.settings) as store:
        store.backend._client.set("spillover", "theirs")
        store.put(new_keys(5000), [b"ours"] * 5000)
        store.backend.clear()
        assert store.backend._client.keys() == [b"spillover"]


@pytest.mark.parametrize("protocol", [2, 3])
def test_a_password_a_database_and_either_protocol_work(protocol):
    with ValkeyServer("--requirepass", "hunter/2") as server:
        url = f"redis://:hunter%2F2@127.0.0.1:{server.port}/3?protocol={protocol}"
        with Store("redis", {"url": url}) as store:
            store.put(["a/0"], [b"page"])
            assert store.fetch(["b/0", "a/0"], 4) == [None, b"page"]


def test_a_wrong_password_is_not_shown():
    with ValkeyServer("--requirepass", "other") as server:
        url = f"valkey://:hunter2@127.0.0.1:{server.port}"
        with pytest.raises(Exception, match="password") as failure:
            Store("valkey", {"url": url})
    assert "hunter2" not in "".join(traceback.format_exception(failure.value))


def test_a_refused_read_does_not_leak_its_replies_into_the_next(server):
    with Store("valkey", server.settings) as store:
        store.put(["a/0", "b/0"], [b"aaaa", b"bbbb"])
        store.backend._client.execute_command("ACL SETUSER default resetkeys ~spillover:a*")
        with pytest.raises(ConnectionError, match="NOPERM"):
            store.fetch(["b/0", "a/0"], 4)
        assert store.fetch(["a/1", "a/0"], 4) == [None, b"aaaa"]
