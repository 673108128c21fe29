"""Names and settings, right and wrong. Nothing here contacts a store."""

import json
import subprocess
import sys
import traceback

import pytest

from spillover.errors import ConfigError
from spillover.storage_backends.registry import backend_class
from tests.servers import require_module
from tests.storage_backends.stores import install_plug_in

CLIENTS = {"mooncake": "mooncake", "valkey": "valkey", "s3": "obstore"}


def check(backend, **settings):
    if backend in CLIENTS:
        require_module(CLIENTS[backend])
    return backend_class(backend).check(settings)


def test_redis_is_another_name_for_valkey():
    assert backend_class("redis") is backend_class("valkey")


def test_an_unknown_backend_is_refused_with_the_valid_names(tmp_path, monkeypatch):
    install_plug_in(tmp_path, {"tape": "tape:Backend"})
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=r"mean 'mooncake'\? valid names: file, mooncake, redis, s3, tape, valkey"):
        backend_class("moncake")


@pytest.mark.parametrize(
    ("target", "message"), [("absent:Backend", "No module named"), ("json:loads", "not a subclass")]
)
def test_a_broken_plug_in_is_named(tmp_path, monkeypatch, target, message):
    install_plug_in(tmp_path, {"tape": target})
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=f"'tape'.*{message}"):
        backend_class("tape")


def test_finding_a_backend_imports_no_client():
    script = f"""
import sys
from spillover.storage_backends.registry import backend_class
for name in {["file", *CLIENTS]}:
    backend_class(name)
print([name for name in {["torch", *CLIENTS.values()]} if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize("backend", CLIENTS)
def test_a_missing_client_is_reported_with_its_install_command(monkeypatch, backend):
    monkeypatch.setitem(sys.modules, CLIENTS[backend], None)
    with pytest.raises(ConfigError, match=rf"in Spillover's folder run: pip install '\.\[{backend}(-cpu)?\]'"):
        backend_class(backend).check({})


@pytest.mark.parametrize(
    ("backend", "settings", "message"),
    [
        ("file", {"maxsize": 1}, "did you mean 'max_size'"),
        ("file", {"max_size": "lots"}, "max_size: 'lots' is not a size"),
        ("file", {"max_size": 0}, "more than 0"),
        ("file", {"path": 3}, "path must be text, not 3"),
        ("file", {"path": ""}, "must be a folder"),
        ("file", {"path": __file__}, "must be a folder"),
        ("mooncake", {"master_server": "a:1"}, "did you mean 'master_server_address'"),
        ("mooncake", {"master_server_address": "localhost"}, "host:50051"),
        ("mooncake", {"master_server_address": "localhost:70000"}, "host:50051"),
        ("mooncake", {"replica_num": 0}, "1 or more"),
        ("mooncake", {"replica_num": True}, "whole number"),
        ("mooncake", {"global_segment_size": 0}, "has no memory"),
        ("mooncake", {"device_name": "mlx5_0"}, "which TCP ignores"),
        ("valkey", {"url": "valkey://localhost/pages"}, "must look like valkey://"),
        ("valkey", {"ttl": -1}, "ttl must be a whole number, 0 or more, not -1"),
        ("valkey", {"ttl": 1.5}, "whole number"),
        ("valkey", {"ttl": [1]}, "not a list"),
        ("valkey", {"url": "localhost:6379"}, "must look like valkey://"),
        ("s3", {}, "needs a url"),
        ("s3", {"url": "s3://bucket/../up"}, "needs a url"),
        ("s3", {"url": "s3://bucket", "endpoint": "localhost:9000"}, "must look like https://"),
    ],
)
def test_a_bad_setting_is_refused_by_name(backend, settings, message):
    with pytest.raises(ConfigError, match=message):
        check(backend, **settings)


@pytest.mark.parametrize(
    ("backend", "key", "value"),
    [
        ("valkey", "url", "http://:{}@localhost"),
        ("valkey", "url", "valkey://:{}/x@localhost"),
        ("valkey", "url", "valkey://{}:1/x@localhost"),
        ("valkey", "url", "valkey://:{}@localhost?colour=red"),
        ("valkey", "ttl", "valkey://:{}@localhost"),
        ("valkey", "uri", "valkey://:{}@localhost"),
        ("s3", "url", "s3://key:{}@bucket"),
        ("mooncake", "master_server_address", "user:{}@localhost:1"),
    ],
)
def test_a_refusal_never_shows_a_password(backend, key, value):
    settings = {key: value.format("hunter2")}
    with pytest.raises(ConfigError) as refusal:
        check(backend, **settings)
    assert "hunter2" not in "".join(traceback.format_exception(refusal.value))


def test_numbers_may_be_quoted_and_a_null_is_the_default():
    assert check("valkey", ttl="60", url=None) == {"url": "valkey://127.0.0.1:6379", "ttl": 60}
    assert backend_class("file").capacity_bytes({"max_size": "4096"}) == 4096


@pytest.mark.parametrize(("cache_home", "folder"), [("/xdg", "/xdg"), ("", "/me/.cache"), ("relative", "/me/.cache")])
def test_files_go_to_the_users_cache_folder(monkeypatch, cache_home, folder):
    monkeypatch.setenv("HOME", "/me")
    monkeypatch.setenv("XDG_CACHE_HOME", cache_home)
    assert check("file") == {"path": f"{folder}/spillover/store", "max_size": 10 << 30}


def test_mooncake_takes_a_key_from_the_settings_then_sglangs_file_then_its_variable(tmp_path, monkeypatch):
    config = {"protocol": "rdma", "device_name": "from-file", "check_server": True, "master_metrics_port": 9003}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setenv("SGLANG_HICACHE_MOONCAKE_CONFIG_PATH", str(tmp_path / "config.json"))
    monkeypatch.setenv("MOONCAKE_MASTER", "localhost:1")
    monkeypatch.setenv("MOONCAKE_PROTOCOL", "tcp")
    monkeypatch.setenv("MOONCAKE_GLOBAL_SEGMENT_SIZE", "1024")
    expected = {"device_name": "mlx5_0", "protocol": "rdma", "master_server_address": "localhost:1"}
    assert check("mooncake", device_name="mlx5_0").items() >= {**expected, "global_segment_size": 1024}.items()


@pytest.mark.parametrize("content", [None, "{", "[]"])
def test_a_bad_mooncake_config_file_is_named(tmp_path, monkeypatch, content):
    if content:
        (tmp_path / "config.json").write_text(content)
    monkeypatch.setenv("SGLANG_HICACHE_MOONCAKE_CONFIG_PATH", str(tmp_path / "config.json"))
    with pytest.raises(ConfigError, match=r"SGLANG_HICACHE_MOONCAKE_CONFIG_PATH: .*config\.json"):
        check("mooncake")
