import traceback

import pytest

from spillover.storage_backends.mooncake_services import free_ports, is_listening
from tests.cluster.certificates import issue
from tests.servers import ValkeyServer, eventually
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


def test_the_clients_private_socket_is_connected_and_has_no_reply_left_unread(server):
    """`batch_get` reads from it. Run this file before raising the bound on the client's version."""
    with Store("valkey", server.settings) as store:
        connection = store.backend._client.connection_pool.get_connection("GET")
        connection.send_packed_command(connection.pack_commands([("ECHO", "hi")]), check_health=False)
        with connection._sock.makefile("rb") as replies:
            assert replies.read(8) == b"$2\r\nhi\r\n"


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


@pytest.mark.parametrize("scheme", ["valkeys", "rediss"])
def test_a_certificate_for_another_host_is_refused_unless_the_url_allows_it(tmp_path, scheme):
    authority = issue(tmp_path, "ca")
    ours, [port] = issue(tmp_path, "ours", ["localhost"], by=authority), free_ports(1)
    flags = ["--tls-port", str(port), "--tls-auth-clients", "no"]

    def round_trips(host, options):
        with Store("valkey", {"url": f"{scheme}://{host}:{port}?{options}"}) as store:
            return store.put(["a/0"], [b"page"]) == [True] and store.fetch(["a/0"], 4) == [b"page"]

    with ValkeyServer(*flags, "--tls-cert-file", ours.certfile, "--tls-key-file", ours.keyfile):
        trust = f"ssl_ca_certs={authority.certfile}"
        assert eventually(lambda: is_listening(("127.0.0.1", port)))
        assert round_trips("localhost", trust)
        with pytest.raises(Exception, match=r"certificate is not valid for '127\.0\.0\.1'"):
            round_trips("127.0.0.1", trust)
        assert round_trips("127.0.0.1", f"{trust}&ssl_check_hostname=false")
        assert round_trips("127.0.0.1", "ssl_cert_reqs=none")
