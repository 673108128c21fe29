"""The real engine over real store servers, which are killed, frozen and restarted under load."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.engines import PAGE, ask, assert_clean, assert_every_tier_is_same, greedy, prompt, start, wait_for
from tests.servers import MooncakeServer, S3Server, ValkeyServer, eventually

pytestmark = pytest.mark.waits

DOCUMENTS = [[index, *prompt(index, 5 * PAGE)] for index in range(12)]  # more than the pools hold
MAX_ROUNDS = 100_000


@pytest.fixture(params=[MooncakeServer, ValkeyServer])
def server(request):
    with request.param() as server:
        yield server


@contextmanager
def load(engine, reference):
    """Two clients ask about the documents throughout. Yields a function that waits for them to get more answers."""
    answers, done = [], threading.Event()

    def client(offset):
        for index in range(offset, MAX_ROUNDS):
            if done.is_set():
                return
            tokens = DOCUMENTS[index % len(DOCUMENTS)]
            answers.append((tokens, engine.generate(tokens, greedy())))

    def progress():
        target = len(answers) + len(DOCUMENTS)
        eventually(lambda: len(answers) >= target or any(future.done() for future in clients))

    with ThreadPoolExecutor(2) as threads:
        clients = [threads.submit(client, offset) for offset in (0, 6)]
        try:
            yield progress
        finally:
            done.set()
    for future in clients:
        future.result()
    for tokens, completion in answers:
        reference.assert_same(tokens, completion)


def hits_return(engine, reference):
    def hits():
        engine.flush_cache()
        return ask(engine, reference, prompt("probe", 2 * PAGE + 1)) == {"storage": 2 * PAGE}

    eventually(hits, timeout_s=120)


def test_requests_go_on_while_the_store_is_frozen_killed_and_restarted(tiny, tiny_reference, server):
    with start(tiny, server=server, hicache_ratio=0.5, store={"timeout_s": 1}) as engine:
        for fail, recover in [(server.freeze, server.thaw), (server.kill, server.restart)]:
            with load(engine, tiny_reference) as progress:
                progress()
                fail()
                wait_for(engine, lambda status: not status.cache.store.up)
                progress()
                recover()
                wait_for(engine, lambda status: status.cache.store.up)
                progress()
            hits_return(engine, tiny_reference)
        counters = assert_clean(engine).cache.counters
    assert counters.storage_errors["timeout"]
    assert counters.skipped_fetches["store_down"]


def test_under_the_default_policy_no_request_waits_out_a_frozen_or_crawling_store(tiny, tiny_reference, server):
    options = {"hicache_storage_prefetch_policy": "auto", "hicache_ratio": 0.5}
    with start(tiny, server=server, store={"timeout_s": 3600}, **options) as engine:
        with load(engine, tiny_reference) as progress:
            progress()
            for _ in range(3):  # It runs only for moments between rounds of requests.
                server.freeze()
                progress()
                server.thaw()
                time.sleep(0.02)
        hits_return(engine, tiny_reference)
        counters = assert_clean(engine).cache.counters
    assert counters.skipped_fetches["deadline"]
    assert "timeout" not in counters.storage_errors


def test_a_running_stream_does_not_wait_for_a_frozen_store(tiny, tiny_reference, server):
    with start(tiny, server=server, store={"timeout_s": 120}) as engine, ThreadPoolExecutor(1) as background:
        stream = engine.stream(DOCUMENTS[0], greedy(200))
        tokens = [next(stream).token]
        server.freeze()
        stuck = background.submit(engine.generate, DOCUMENTS[1], greedy())
        tokens += [delta.token for delta in stream]  # It fills pages, whose puts are stuck too.
        assert not stuck.done()
        server.thaw()
        tiny_reference.assert_same(DOCUMENTS[1], stuck.result())
    assert tokens == tiny_reference.greedy(DOCUMENTS[0], 200)[0]


def test_a_store_that_is_down_at_start_up_is_used_once_up_and_missed_while_idle(tiny, tiny_reference, server):
    server.kill()
    with start(tiny, server=server) as engine:
        assert not engine.status().cache.store.up
        assert ask(engine, tiny_reference, DOCUMENTS[0]) == {}
        server.restart()
        hits_return(engine, tiny_reference)
        assert assert_clean(engine).cache.store.up
        server.kill()
        wait_for(engine, lambda status: not status.cache.store.up)


def test_pages_outlive_the_replica_that_wrote_them(tiny, tiny_reference, server):
    script = f"""
import os, signal, types
from tests.engines import greedy, start
server = types.SimpleNamespace(backend={server.backend!r}, settings={server.settings!r})
engine = start({str(tiny)!r}, server=server, skip_tokenizer_init=True)
engine.generate({DOCUMENTS[0]}, greedy())
engine.flush_cache()
os.kill(os.getpid(), signal.SIGKILL)"""
    writer = subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    assert writer.returncode == -signal.SIGKILL
    with start(tiny, server=server) as engine:
        assert ask(engine, tiny_reference, DOCUMENTS[0]) == {"storage": 5 * PAGE}


def test_s3_serves_as_the_third_tier(tiny, tiny_reference):
    with S3Server() as server, start(tiny, server=server) as engine:
        assert_every_tier_is_same(engine, tiny_reference, DOCUMENTS[0])


def test_a_file_store_keeps_a_long_prompts_head_and_tells_a_restart_its_fill(tiny, tiny_reference, tmp_path):
    folder, tokens = tmp_path / "store", prompt("long", 12 * PAGE + 1)
    with start(tiny) as engine:
        max_size = 6 * PAGE * engine.info.bytes_per_token  # With their trailers, five pages fit.
        engine.attach_store("file", {"path": folder, "batch_size": 2, "max_size": max_size})
        ask(engine, tiny_reference, tokens)
        engine.flush_cache()
    with start(tiny, folder) as engine:
        assert engine.status().cache.store.size_bytes == sum(path.stat().st_size for path in folder.rglob("*.kv"))
        assert ask(engine, tiny_reference, tokens) == {"storage": 5 * PAGE}
