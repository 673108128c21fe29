"""`spillover bench store`, as a user runs it."""

import json
import re
import shlex
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from spillover import Engine, SamplingParams, cli
from spillover.hicache.memory.layout import TRAILER_BYTES
from spillover.options.flags import serve_options
from spillover.storage_backends import mooncake_services
from spillover.storage_backends.file import FileBackend
from tests.servers import MooncakeServer, ValkeyServer, eventually, require_module
from tests.storage_backends.stores import KIB, MIB, Store, install_documented_plug_in, install_plug_in, new_keys

EXTRA = "hicache-storage-backend-extra-config"
SMALL = ["--object-size", "16KiB", "--batch-size", "1,4", "--threads", "1,2", "--max-bytes", "256KiB"]
ONE_CASE = ["--object-size", "16KiB", "--batch-size", "4", "--threads", "2", "--max-bytes", "256KiB"]

PLUG_IN = """
import os, time
from spillover.storage_backends.file import FileBackend

class Backend(FileBackend):
    def batch_get(self, keys, buffers):
        before = bytes(buffers[0][:8])
        sizes = list(super().batch_get(keys, buffers))
        if not keys[0].startswith("selftest"):
            {fault}
        return sizes
"""


def flags_for(backend, settings):
    return ["--hicache-storage-backend", backend, f"--{EXTRA}", json.dumps(settings)]


@pytest.fixture
def bench(capsys):
    def run(*argv):
        status = cli.main(["bench", "store", *map(str, argv)])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    def install(fault, **settings):
        (tmp_path / "bench_fault.py").write_text(PLUG_IN.format(fault=fault))
        install_plug_in(tmp_path, {"faulty": "bench_fault:Backend"})
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "bench_fault", raising=False)
        return flags_for("faulty", {"path": str(tmp_path / "store"), **settings})

    return install


@pytest.fixture(scope="module")
def valkey():
    with ValkeyServer() as server:
        from valkey import Valkey

        server.client = Valkey.from_url(server.settings["url"])
        yield server


def test_serve_takes_the_last_line_with_the_users_own_settings_in_it(bench, tmp_path):
    folder = tmp_path / "it's a store"
    result = bench(*SMALL, *flags_for("file", {"path": str(folder), "max-size": "1GiB", "max_write_rate": "2MB/s"}))
    [marked] = [line.split() for line in result.out.splitlines() if line.endswith("<")]
    store = serve_options(["serve", "m", *shlex.split(result.out.splitlines()[-1])]).server_config().replica.cache.store
    assert result.status == 0
    assert store.settings == {"path": str(folder), "max_size": 1 << 30}
    assert (store.tuning.batch_size, store.tuning.threads) == (int(marked[2]), int(marked[3]))
    assert store.tuning.max_write_rate == 2_000_000


def test_a_models_objects_are_the_size_that_an_engine_stores_and_the_report_is_a_config_file(bench, tiny, tmp_path):
    store, config = tmp_path / "store", tmp_path / "server.yaml"
    config.write_text(f"model: {tiny}\r\nport: 1\r\npage-size: 16\r\n{EXTRA}:\r\n  path: {store}\r\n", "utf-16")
    report = json.loads(bench("--config", config, "--json", *ONE_CASE[2:6], "--max-bytes", "1MiB").out)
    config.write_text(json.dumps(report["recommended"]))
    options = serve_options(["serve", "m", "--config", str(config)])
    extra = options.hicache_storage_backend_extra_config
    with Engine(str(tiny), page_size=16, max_total_tokens=256, hicache_storage_backend_extra_config=extra) as engine:
        engine.generate(list(range(20)), SamplingParams(max_tokens=1))
        engine.flush_cache()
    [row] = report["rows"]
    sizes = [path.stat().st_size for path in store.rglob("*.kv")]
    assert sizes == [row["object_bytes"] + TRAILER_BYTES] * report["objects_per_page"]


def test_a_file_store_keeps_every_page_even_under_a_cap_that_is_too_low(bench, tmp_path):
    with Store("file", {"path": str(tmp_path)}) as store:
        store.put(new_keys(8), [bytes(64 * KIB)] * 8)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert bench(*SMALL, *flags_for("file", {"path": str(tmp_path), "max_size": "64KiB"})).status == 0
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_shared_store_ends_as_it_began_and_the_report_counts_what_it_was_sent(bench, valkey):
    valkey.client.flushall()
    valkey.client.config_resetstat()
    with Store("valkey", valkey.settings) as store:
        store.put([key := new_keys(1)[0]], [b"theirs"])
        report = json.loads(bench(*SMALL, "--json", *flags_for("valkey", valkey.settings)).out)
        assert (store.fetch([key], 6), valkey.client.dbsize(), report["left_bytes"]) == ([b"theirs"], 1, 0)
    calls = valkey.client.info("commandstats")
    num_objects = report["written_bytes"] // (16 * KIB + TRAILER_BYTES)
    assert calls["cmdstat_set"]["calls"] == num_objects + 2  # theirs, and the self-test's
    assert [(row["batch_size"], row["threads"]) for row in report["rows"]] == [(1, 1), (1, 2), (4, 1), (4, 2)]
    assert all(row["fetch_mib_per_s"] > 0 and 0 < row["put_p50_ms"] <= row["put_p99_ms"] for row in report["rows"])


def test_a_password_is_not_printed(bench, valkey):
    valkey.client.acl_setuser("bench", True, passwords=["+hunter2"], keys=["*"], categories=["+@all"])
    url = valkey.settings["url"].replace("://", "://bench:hunter2@")
    result = bench(*ONE_CASE, *flags_for("valkey", {"url": url}))
    assert (result.status, "hunter2" in result.out + result.err) == (0, False)
    assert "in place of ***" in result.out


def test_a_store_that_refuses_removal_gets_one_turn_and_is_told_what_is_left(bench, valkey):
    valkey.client.flushall()
    valkey.client.acl_setuser(
        "keeper", True, nopass=True, keys=["*"], categories=["+@all"], commands=["-del", "-unlink"]
    )
    result = bench(*SMALL, *flags_for("valkey", {"url": valkey.settings["url"].replace("://", "://keeper:x@")}))
    prefix = re.search(r"is left, in keys that have (\w+/)", result.err)[1]
    assert (result.status, "remove failed" in result.err) == (1, True)
    assert 0 < len(valkey.client.keys(f"spillover:{prefix}*")) <= 256 // 16


def test_a_store_that_fills_up_is_emptied_again(bench):
    with ValkeyServer("--maxmemory", "8mb") as server:
        result = bench(
            "--object-size", "1MiB", *ONE_CASE[2:6], "--max-bytes", "16MiB", *flags_for("valkey", server.settings)
        )
    assert result.status == 1
    assert result.err.splitlines()[-2].endswith("removed it all.")
    assert result.err.endswith("put failed: the store has no room; lower --max-bytes\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_with_its_pages_removed(valkey, number):
    valkey.client.flushall()
    argv = ["--object-size", "4KiB", "--max-bytes", "16MiB", "--duration", "600", *flags_for("valkey", valkey.settings)]
    with subprocess.Popen(
        [sys.executable, "-m", "spillover", "bench", "store", *argv],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        eventually(lambda: valkey.client.dbsize() > 10)
        process.send_signal(number)
        assert process.stderr.read().endswith("removed it all.\n")
    assert (process.returncode, valkey.client.dbsize()) == (128 + number, 0)


@pytest.mark.parametrize("is_shared", [True, False])
def test_mooncake_gets_an_owner_only_with_a_master_of_its_own(bench, monkeypatch, is_shared):
    require_module("mooncake")
    owners, start = [], mooncake_services.owner_daemon
    monkeypatch.setattr(mooncake_services, "owner_daemon", lambda settings: owners.append(1) or start(settings))
    with MooncakeServer() if is_shared else nullcontext(SimpleNamespace(settings={})) as server:
        result = bench(*ONE_CASE, *flags_for("mooncake", server.settings | {"global_segment_size": "64MiB"}))
    assert (result.status, len(owners)) == (0, 0 if is_shared else 1)


def test_a_backend_that_cannot_remove_is_left_no_more_than_the_bytes_allowed(bench, tmp_path, monkeypatch):
    install_documented_plug_in(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    result = bench(*SMALL[:-1], "1MiB", "--json", *flags_for("sqlite", {"path": str(tmp_path / "pages.db")}))
    report = json.loads(result.out)
    assert "cannot remove" in result.err
    assert 0 < report["left_bytes"] == report["written_bytes"] <= MIB


@pytest.mark.parametrize(
    ("fault", "settings", "complaint"),
    [
        ("buffers[0][:8] = before", {}, "fetch failed: a stored page failed its check"),
        ("sizes[-1] = None", {}, "fetch failed: a page that was just put is gone"),
        ("raise OSError('\\x1b[2Jgone')", {}, "fetch failed: OSError:  [2Jgone"),
        ("os._exit(1)", {}, "fetch failed: the store's sidecar ended"),
        ("time.sleep(600)", {"timeout_s": 0.5}, "fetch failed: the store did not answer in time; raise timeout_s"),
    ],
)
def test_a_fault_ends_the_run_with_no_figures_and_no_pages(bench, faulty, tmp_path, fault, settings, complaint):
    result = bench(*ONE_CASE, *faulty(fault, **settings))
    assert (result.status, result.out) == (1, "")
    assert complaint in result.err.splitlines()[-1]
    assert list(tmp_path.rglob("*.kv")) == []


def test_cases_past_the_time_or_the_bytes_are_skipped_and_then_nothing_is_recommended(bench, faulty, tmp_path):
    argv = ["--object-size", "16KiB", "--batch-size", "1,16,64", "--threads", "2", "--max-bytes", "1MiB"]
    slow = faulty(f"time.sleep(1); open('{tmp_path}/gets', 'a').write('.')", timeout_s=3600)
    report = json.loads(bench(*argv, "--duration", "1", "--json", *slow).out)
    assert [row.get("skipped") for row in report["rows"]] == [None, "raise --duration", "raise --max-bytes"]
    assert len((tmp_path / "gets").read_text()) == 2  # one on each thread, of the many pages that were put
    assert report["recommended"][EXTRA] == {"path": str(tmp_path / "store"), "timeout_s": 3600}


def test_a_store_that_is_down_is_named_in_one_line(bench):
    require_module("valkey")
    [port] = mooncake_services.free_ports(1)
    result = bench(*ONE_CASE, *flags_for("valkey", {"url": f"valkey://127.0.0.1:{port}"}))
    assert result.status == 1
    assert re.match(rf"spillover: connect failed: .*{port}", result.err.splitlines()[-1])


@pytest.mark.parametrize(("batch_size", "is_left_out"), [(4, False), (2, True)])
def test_a_recommendation_says_if_the_configs_own_was_not_tried(bench, tmp_path, batch_size, is_left_out):
    out = bench(*ONE_CASE, *flags_for("file", {"path": str(tmp_path), "batch_size": batch_size})).out
    assert (f"leave out the config's own batch_size {batch_size} with threads 2" in out) == is_left_out


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--hicache-storage-backend none", "no store to measure"),
        ("--hicache-storage-backend valky", "did you mean 'valkey'"),
        ("--page-size 16", "--page-size needs a model"),
        ("a --model b", "two models"),
        ("--threads 65", "from 1 to 64"),
        ("--batch-size 1,,2", "from 1 to 1,024"),
        ("--batch-size 1,000", "a comma separates values"),
        ("--duration 0", "from 1 to 3,600"),
        ("--max-bytes 4", "not a size"),
        ("--object-size 1,5MiB", "not a size"),
        ("--object-size 2GiB", "no case fits --max-bytes"),
        ("--object-size 1TiB --max-bytes 99TiB", "this machine's memory"),
        (f"--batch-size {','.join(map(str, range(1, 99)))}", "the limit is 500"),
        ("--config missing.yaml", "cannot read missing.yaml"),
    ],
)
def test_a_mistake_is_refused_in_one_line_before_anything_is_written(bench, line, complaint):
    folder = Path(FileBackend.check({})["path"])
    before = set(folder.glob("*"))
    result = bench(*line.split())
    assert (result.status, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert complaint in result.err
    assert set(folder.glob("*")) == before
