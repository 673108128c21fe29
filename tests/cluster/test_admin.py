import json
from contextlib import contextmanager

import pytest

from tests.cluster.server import MODEL, PAGE, tiers

STORE = "/hicache/storage-backend"
CACHED = 3 * PAGE


def attach(server, path, **fields):
    extra = json.dumps({"path": str(path)})
    body = {"hicache_storage_backend": "file", "hicache_storage_backend_extra_config_json": extra, **fields}
    return server.http.put(STORE, json=body)


@contextmanager
def restoring_the_store(server):
    try:
        yield
    finally:
        attach(server, server.store).raise_for_status()


def after_a_flush(server, prompt):
    server.flush()
    return tiers(server.complete(prompt))


def test_server_info_describes_the_options_and_every_replica(server):
    info = server.http.get("/server_info").json()
    assert (info["served_model_name"], info["dp_size"], info["page_size"]) == (MODEL, 2, PAGE)
    assert [(replica["id"], replica["state"]) for replica in info["replicas"]] == [(0, "ready"), (1, "ready")]
    assert {pid for replica in info["replicas"] for pid in replica["pids"]} <= {p.pid for p in server.descendants()}
    assert info["replicas"][0]["pages"]["device"]["total"] == 4096 // PAGE


def test_flushing_an_unknown_tier_is_refused(server):
    reply = server.http.post("/flush_cache", params={"tier": "disk"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tier")


def test_the_store_can_be_detached_and_attached_again(server, prompt):
    server.complete(prompt)
    server.flush()
    with restoring_the_store(server):
        detached = server.http.delete(STORE).json()
        assert (detached["hicache_storage_backend"], detached["replicas"]) == (None, [])
        assert after_a_flush(server, prompt) == {}
        assert server.http.post(f"{STORE}/clear").status_code == 400
    assert after_a_flush(server, prompt) == {"storage": CACHED}


def test_another_store_can_take_its_place(server, prompt, tmp_path):
    server.complete(prompt)
    server.flush()
    with restoring_the_store(server):
        attached = attach(server, tmp_path / "other").json()
        assert attached["hicache_storage_backend_extra_config"]["path"] == str(tmp_path / "other")
        assert [replica["up"] for replica in attached["replicas"]] == [True, True]
        assert after_a_flush(server, prompt) == {}
        assert after_a_flush(server, prompt) == {"storage": CACHED}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "the store was not changed"),
        ({"hicache_storage_backend": "floppy"}, "floppy"),
        ({"hicache_storage_backend_extra_config_json": "{"}, "not valid JSON"),
        ({"hicache_write_policy": "write_back"}, "without a restart"),
    ],
)
def test_a_failed_attach_leaves_the_old_store(server, prompt, fields, cause):
    server.complete(prompt)
    before = server.http.get(STORE).json()
    reply = attach(server, "/proc/no-such-folder", **fields)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]
    assert server.http.get(STORE).json() == before
    assert after_a_flush(server, prompt) == {"storage": CACHED}


def test_clearing_empties_the_store(server, prompt):
    server.complete(prompt)
    assert after_a_flush(server, prompt) == {"storage": CACHED}
    server.http.post(f"{STORE}/clear").raise_for_status()
    assert after_a_flush(server, prompt) == {}
    assert after_a_flush(server, prompt) == {"storage": CACHED}


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"Origin": "http://page.invalid"}, "web pages"),
        ({"Sec-Fetch-Site": "cross-site"}, "web pages"),
        ({"Host": "page.invalid:30000"}, "only localhost"),
        ({"X-Forwarded-For": "192.0.2.1"}, "no proxy"),
    ],
)
def test_with_no_key_a_web_page_or_a_proxy_cannot_use_the_admin_routes(server, headers, cause):
    reply = server.http.post("/hicache/storage-backend/clear", headers=headers)
    assert reply.status_code == 403
    assert cause in reply.json()["error"]["message"]
