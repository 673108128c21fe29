"""The store's secret and its clears, through a real server and the Mooncake that it starts."""

import psutil
import pytest

from spillover.hicache.store.secret import SECRET_VARIABLE, parse_secret
from tests.cluster.server import PAGE, Server, tiers
from tests.engines import prompt
from tests.servers import eventually

SECRET = "a secret that must never be shown"
STORE = "/hicache/storage-backend"
PROMPT = prompt("secret", 2 * PAGE + 1)
HIT = {"storage": 2 * PAGE}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    pytest.importorskip("mooncake")
    store = "--hicache-storage-backend", "mooncake"
    size = "--hicache-storage-backend-extra-config", '{"global_segment_size": "64MiB"}'
    with Server(tiny, tmp_path_factory.mktemp("secret"), *store, *size, env={SECRET_VARIABLE: SECRET}) as server:
        yield server.ready()


def hits(server):
    found = [tiers(server.complete(PROMPT, tenant=tenant)) for tenant in ("support", "sales")]
    server.flush()
    return found


def test_pages_are_cleared_by_tenant_or_by_model_or_all(server):
    assert [hits(server), hits(server)] == [[{}, {}], [HIT, HIT]]
    eventually(lambda: server.http.get(STORE).json()["replicas"][0]["size_bytes"])
    for arguments, left in [("tenant=support", [{}, HIT]), ("", [{}, {}]), ("all=true", [{}, {}])]:
        reply = server.http.post(f"{STORE}/clear?{arguments}").raise_for_status()
        assert "unreachable" not in reply.text
        assert [hits(server), hits(server)] == [left, [HIT, HIT]]


def test_the_secret_is_shown_nowhere(server):
    shown = [server.http.get(route).raise_for_status().text for route in ("/server_info", STORE, "/metrics")]
    assert '"encrypt"' in shown[1]
    assert "mooncake, encrypted" in server.log
    text = " ".join([*shown, server.log, *(" ".join(each.cmdline()) for each in server.survivors())])
    text += "".join(str(each.environ()) for each in psutil.Process(server.process.pid).children(recursive=True))
    key = parse_secret(SECRET, "the secret").key
    assert not [form for form in (SECRET, key.hex(), repr(key)) if form in text]


def test_a_store_that_is_attached_later_has_the_secret_too(server, tmp_path):
    body = {"hicache_storage_backend": "file", "hicache_storage_backend_extra_config": {"path": str(tmp_path)}}
    server.http.put(STORE, json=body).raise_for_status()
    assert [hits(server), hits(server)] == [[{}, {}], [HIT, HIT]]
    assert {b"encrypt" in path.read_bytes()[-64:] for path in tmp_path.rglob("*.kv")} == {True}
