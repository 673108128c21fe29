"""The cache of compiled grammars, with real llguidance in its real processes. No model."""

import json
import queue
import shutil
import subprocess
import sys
import time
from itertools import count, repeat

import psutil
import pytest
from tokenizers import Tokenizer

from spillover.process import children
from spillover.workers.grammar import cache as grammars_module
from spillover.workers.grammar import processes as grammar_processes
from spillover.workers.grammar.cache import Grammars
from spillover.workers.messages import Constraint
from spillover.workers.scheduler.masks import Advance, Close, Open, Peek

A, B, START, END, PAD = 64, 65, 256, 257, 258  # in the tiny model's tokenizer
DEADLINE_S = 120


class Client:
    def __init__(self, folder, vocab_size=300, eos_token_ids=(END, PAD)):
        self._masks = queue.SimpleQueue()
        self._ids = count(1)
        self.grammars = Grammars(folder, vocab_size, eos_token_ids, lambda masks: list(map(self._masks.put, masks)))

    def open(self, text, kind="regex", output=(), tenant=""):
        matcher_id = next(self._ids)
        self.grammars.send([Open(matcher_id, tenant, Constraint(kind, text), list(output))])
        return matcher_id

    def receive(self):
        return self._masks.get(timeout=DEADLINE_S)

    def allowed(self):
        mask = self.receive()
        assert mask.error is None
        bits = int.from_bytes(mask.bits, "little")
        return [token for token in range(bits.bit_length()) if bits >> token & 1]

    def use_once(self, text, **fields):
        matcher_id = self.open(text, **fields)
        allowed = self.allowed()
        self.grammars.send([Close(matcher_id)])
        return allowed

    @property
    def sidecar(self):
        return psutil.Process(self.grammars._sidecar._running[0].pid)


@pytest.fixture
def connect(tiny):
    clients = []

    def connect(folder=tiny, **options):
        clients.append(Client(folder, **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.grammars.close()


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_every_end_token_may_end_a_match_and_no_padding_is_allowed(connect):
    client = connect()
    assert client.use_once("a", output=[A]) == [END, PAD]
    assert client.use_once("start: <|end|>", kind="grammar") == [END]
    assert [token for token in client.use_once("(?s).*") if token >= START] == [END, PAD]


def test_a_token_that_only_the_tokenizers_config_declares_can_be_named(connect, tiny, tmp_path):
    shutil.copy(tiny / "tokenizer.json", tmp_path)
    config = {"added_tokens_decoder": {"259": {"content": "<call>", "special": True}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert connect(tmp_path, vocab_size=259).use_once("start: <call>", kind="grammar") == [259]


@pytest.mark.parametrize(
    ("kind", "constraint", "text"),
    [
        ("choice", '["a<|start|>b"]', "a<|start|>b"),
        ("regex", r"<\|end\|><\|pad\|>", "<|end|><|pad|>"),
        ("json_schema", '{"const": "<|end|>"}', '"<|end|>"'),
        ("grammar", 'start: <|start|> "<|start|>"', "<|start|><|start|>"),
    ],
)
def test_text_that_spells_a_special_token_is_plain_text(connect, tiny, kind, constraint, text):
    client, output = connect(), []
    matcher_id = client.open(constraint, kind)
    while (allowed := client.allowed()) != [END, PAD]:
        output += allowed[:1]
        client.grammars.send([Advance(matcher_id, allowed[:1])])
    assert Tokenizer.from_file(str(tiny / "tokenizer.json")).decode(output, skip_special_tokens=False) == text
    assert [token for token in output if token >= START] == [START] * (kind == "grammar")


def test_matchers_of_one_grammar_do_not_share_their_state(connect):
    client = connect()
    first = client.open("ab")
    assert client.allowed() == [A]
    client.grammars.send([Advance(first, [A])])
    assert client.allowed() == [B]
    assert client.use_once("ab") == [A]


def test_a_peek_gives_the_masks_along_a_draft_while_the_grammar_allows_it_and_changes_nothing(connect):
    client = connect()
    matcher_id = client.open("aab+")
    client.allowed()
    client.grammars.send([Peek(matcher_id, 7, [A, A, A, B])])
    peeked = client.receive()
    assert (peeked.step_id, [int.from_bytes(bits, "little") for bits in peeked.bits]) == (7, [1 << A, 1 << B])
    client.grammars.send([Advance(matcher_id, [A])])
    assert client.allowed() == [A]


def test_a_peek_that_finds_its_process_dead_is_dropped_and_fails_nothing(connect):
    client = connect()
    matcher_id = client.open("ab")
    client.allowed()
    client.sidecar.children()[0].kill()
    client.grammars.send([Peek(matcher_id, 1, [A]), Advance(matcher_id, [A])])
    assert client.allowed() == [B]


def test_a_grammar_is_compiled_once_for_each_tenant_and_the_cache_is_bounded(connect, monkeypatch):
    monkeypatch.setattr(grammars_module, "MAX_IDLE_GRAMMARS", 3)
    client = connect()
    in_use = client.open("ab")
    client.allowed()
    client.use_once("b")
    first_two = set(client.sidecar.children())
    client.use_once("b")
    assert set(client.sidecar.children()) == first_two
    client.use_once("b", tenant="other")
    assert len(client.sidecar.children()) == 3
    for length in range(10):
        client.use_once("a" * length)
    wait_until(lambda: len(client.sidecar.children()) == 1 + 3)
    assert len(first_two & set(client.sidecar.children())) == 1
    client.grammars.send([Advance(in_use, [A])])
    assert client.allowed() == [B]


@pytest.mark.parametrize("harm", [psutil.Process.kill, psutil.Process.suspend])
def test_matchers_outlive_their_process_and_the_sidecar(connect, monkeypatch, harm):
    monkeypatch.setattr(grammar_processes, "FROZEN_S", 0.3)
    client = connect()
    matcher_id = client.open("a{4}b", output=[A])
    client.allowed()
    for with_sidecar in False, True, True:
        harmed = [*client.sidecar.children(), *[client.sidecar] * with_sidecar]
        for process in harmed:
            harm(process)
        client.grammars.send([Advance(matcher_id, [A])])
        allowed = client.allowed()
        wait_until(lambda harmed=harmed: all(map(has_ended, harmed)))
    assert allowed == [B]


def test_a_grammar_is_not_blamed_when_its_process_is_killed_while_it_replays(connect, monkeypatch):
    client, ask, kills = connect(), grammar_processes.GrammarProcess.ask, iter([True, True, False, True])

    def kill_first(process, message):
        if next(kills, False):
            process._process.kill()
        return ask(process, message)

    monkeypatch.setattr(grammar_processes.GrammarProcess, "ask", kill_first)
    assert client.use_once("ab", output=[A]) == [B]
    kills = repeat(True)
    client.open("b")
    mask = client.receive()
    assert mask.is_fault
    assert "5 times in a row" in mask.error


def test_every_sidecar_has_the_tokenizer_that_the_replica_started_with(connect, tiny, tmp_path):
    shutil.copy(tiny / "tokenizer.json", tmp_path)
    client = connect(tmp_path)
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    spec["model"]["vocab"] |= {"a": B, "b": A}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    assert client.use_once("a") == [A]
    client.sidecar.kill()
    (tmp_path / "tokenizer.json").unlink()
    assert client.use_once("b") == [B]


def test_a_frozen_grammars_process_ends_with_the_sidecar(connect):
    client = connect()
    client.use_once("a")
    [process] = client.sidecar.children()
    process.suspend()
    client.sidecar.kill()
    wait_until(lambda: has_ended(process))


def slow_grammar(seed):
    rules = (f'r{rule} ::= "{seed}" r{rule + 1} | "b"\n' for rule in range(20_000))
    return f'root ::= r0\n{"".join(rules)}r20000 ::= "c"'


def test_slow_grammars_are_refused_and_hold_up_no_other(connect, monkeypatch):
    monkeypatch.setattr(grammars_module, "MAX_CPU_S", 1.0)
    client = connect()
    healthy = client.open("a*")
    client.allowed()
    slow = [client.open(slow_grammar(seed), kind="grammar") for seed in range(5)]
    client.grammars.send([Advance(healthy, [A])])
    quick = {healthy, client.open("b"), client.open("b", tenant="other")}
    assert {client.receive().matcher_id for _ in quick} == quick
    refusal = client.receive()
    assert refusal.matcher_id in slow
    assert "limit of 1 s of CPU time or 1 GiB" in refusal.error
    assert not refusal.is_fault


def test_a_grammar_too_slow_for_the_quick_lane_is_still_compiled(connect, monkeypatch):
    monkeypatch.setattr(grammars_module, "_QUICK_CPU_S", 0.001)
    assert connect().use_once(json.dumps([f"a{number}" for number in range(5000)]), kind="choice") == [A]


def test_a_sidecar_that_cannot_start_is_the_replicas_fault_and_is_tried_again(connect, monkeypatch):
    client, spawn = connect(), children.spawn_module

    def out_of_processes(*_, **__):
        raise BlockingIOError("no more processes")

    def dying(_, *args, **options):
        return spawn("spillover.errors", *args, **options)

    for start, cause in (out_of_processes, "no more processes"), (dying, "grammar sidecar"):
        with monkeypatch.context() as patch:
            patch.setattr(children, "spawn_module", start)
            client.open("a")
            mask = client.receive()
        assert cause in mask.error
        assert mask.is_fault
    assert client.use_once("a") == [A]
    client.open("(")
    assert not client.receive().is_fault


def test_closing_leaves_no_process(connect):
    client = connect()
    client.use_once("a")
    processes = [*client.sidecar.children(), client.sidecar]
    client.grammars.close()
    wait_until(lambda: all(map(has_ended, processes)))


def test_what_is_missing_is_named(connect, tmp_path, monkeypatch):
    for client, cause in [(connect(tmp_path), "no tokenizer.json"), (connect(eos_token_ids=()), "no end token")]:
        client.open("a")
        assert cause in client.receive().error
    monkeypatch.setitem(sys.modules, "llguidance", None)
    client = connect()
    client.open("a")
    assert "pip install llguidance" in client.receive().error


def test_the_engine_imports_without_llguidance():
    code = "import sys; sys.modules['llguidance'] = None; from spillover import Engine"
    subprocess.run([sys.executable, "-c", code], check=True)
