"""The load that is made, and the figures of answers whose times are known."""

import gzip
import json
import math
import tracemalloc
from array import array

import numpy as np
import pytest

from spillover.bench.serving.figures import measure, summarise
from spillover.bench.serving.load import RunResult, TurnResult
from spillover.bench.serving.protocols import CachedByTier, ReportedUsage
from spillover.bench.serving.sender import RequestResult
from spillover.bench.serving.traffic.arrivals import draw_schedule
from spillover.bench.serving.traffic.datasets import read_conversations, read_documents, read_text
from spillover.bench.serving.traffic.tokenizer import load_tokenizer
from spillover.bench.serving.traffic.workloads import (
    BenchConversation,
    BenchTurn,
    LongDocuments,
    Mooncake,
    MultiTurn,
    Random,
    SharedPrefix,
    ShareGPT,
    Source,
)
from spillover.errors import ConfigError
from tests.bench.serving.mock import word_tokenizer

SHAREGPT = [{"conversations": [{"from": "human", "value": "Café?"}, {"from": "gpt", "value": "Oui"}]}]


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    word_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return load_tokenizer([str(folder)])


def texts(conversations):
    return ["".join(turn.parts) for each in conversations for turn in each.turns]


def write(path, entries):
    path.write_text("".join(json.dumps(each) + "\n" for each in entries))
    return str(path)


def test_random_prompts_have_exactly_their_lengths(words):
    made = Random(200, 20, 10, random_range_ratio=0.5, random_prefix_len=7).make(Source(words, 0, 0, ""))
    assert words.count(texts(made)) == [each.turns[0].input_len for each in made]
    assert {each.turns[0].input_len for each in made} == set(range(17, 28))
    assert {each.turns[0].output_len for each in made} == set(range(5, 11))
    assert len({words.cut(text, 7) for text in texts(made)}) == 1
    assert len({words.cut(text, 8) for text in texts(made)}) > 100


def test_groups_share_a_prefix_and_are_mixed(words):
    made = texts(SharedPrefix(3, 4, 30, 5).make(Source(words, 0, 0, "")))
    prefixes = [words.cut(text, 30) for text in made]
    assert sorted(map(prefixes.count, set(prefixes))) == [4, 4, 4]
    assert len(set(prefixes[:4])) > 1
    assert (len(set(made)), set(words.count(made))) == (12, {35})


def test_sharegpt_takes_lengths_from_answers_and_repeats_no_prompt(words, tmp_path):
    def entry(question, length):
        return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": " word" * length}]}

    workload = ShareGPT(write(tmp_path / "chats", [entry("short", 3), entry("long", 500)]), num_prompts=3)
    source = Source(words, 0, 0, "first", context_length=100)
    made = workload.make(source)
    assert [each.turns[0].output_len for each in made] == [3, 3, 3]
    assert texts(made)[0] == "short"
    assert "do not fit the context of 100" in source.notes[0]
    assert len({*texts(made), *texts(workload.make(Source(words, 0, 1, "second", 100)))}) == 6
    with pytest.raises(ConfigError, match="nothing in the file fits"):
        workload.make(Source(words, 0, 0, "", context_length=10))


def test_another_seed_gives_a_files_text_a_new_start(words, tmp_path):
    path = write(tmp_path / "chats", SHAREGPT)
    for workload in ShareGPT(path, 1), MultiTurn(path, 1, num_turns=1), LongDocuments(path, 1, num_turns=1):
        assert len({words.cut(texts(workload.make(Source(words, seed, 0, "")))[0], 4) for seed in range(3)}) == 3


def test_unusable_conversations_are_counted_aloud(words, tmp_path, caplog):
    entries = [*SHAREGPT, {"turns": ["unanswered"]}, *[{"messages": [{"role": "visitor", "content": "Hello"}]}] * 2]
    assert texts(ShareGPT(write(tmp_path / "chats", entries), 1).make(Source(words, 0, 0, ""))) == ["Café?"]
    assert "passed over 2 with no question" in caplog.text
    assert "passed over 1 whose first question has no answer" in caplog.text


def test_a_short_conversation_goes_on_with_the_next(words, tmp_path):
    path = write(tmp_path / "questions", [{"turns": ["a1", "a2"]}, {"turns": ["b1", "b2"]}])
    made = MultiTurn(path, num_conversations=1, num_turns=3).make(Source(words, 0, 0, ""))
    assert texts(made) in (["a1", "a2", "b1"], ["b1", "b2", "a1"])


def test_documents_come_from_a_folder_and_are_cut(words, tmp_path):
    (tmp_path / "a.txt").write_text(" word" * 100, "utf-16")
    (tmp_path / "b.png").write_bytes(b"\x89PNG")
    made = LongDocuments(str(tmp_path), 2, 30, num_turns=2, question_len=5).make(Source(words, 0, 0, ""))
    assert words.count(texts(made)) == [35] * 4
    assert len(set(texts(made))) == 4
    assert [len({turn.parts[0] for turn in each.turns}) for each in made] == [1, 1]
    assert made[0].turns[0].parts[0] != made[1].turns[0].parts[0]


def test_hidden_folders_hold_no_documents(tmp_path):
    for name in ".notes/.venv/LICENSE.txt", ".notes/._a.txt", ".notes/book/a.txt":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    assert list(read_documents(str(tmp_path / ".notes"))) == [".notes/book/a.txt"]


def test_a_scaled_trace_keeps_its_sharing(words, tmp_path):
    lines = [(1000, 1280, 64, [1, 2, 3]), (3000, 1152, 1, [1, 4]), (4000, 1536, 64, [1, 2, 3]), (5000, 512, 9999, [9])]
    keys = "timestamp", "input_length", "output_length", "hash_ids"
    path = write(tmp_path / "trace", [dict(zip(keys, line, strict=True)) for line in lines])
    source = Source(words, 0, 0, "", context_length=200)
    made = Mooncake(path, mooncake_length_scale=1 / 32, mooncake_slowdown_factor=0.5).make(source)
    first, second, third = texts(made)
    assert words.count([first, second, third]) == [40, 36, 48]
    assert third.startswith(first)
    assert words.cut(first, 16) == words.cut(second, 16)
    assert words.cut(first, 18) != words.cut(second, 18)
    assert [each.turns[0].output_len for each in made] == [2, 1, 2]
    assert draw_schedule(made, 0, None, 1, 0)[:2] == (True, [0, 1, 1.5])
    assert not draw_schedule(made, 0, math.inf, 1, 0).is_timed
    assert source.notes[0].startswith("1 of 4 requests do not fit")


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2), (math.inf, 0)])
def test_arrivals_have_their_rate_and_spread(burstiness, variation):
    two_turns = [BenchConversation([BenchTurn((), 1, 1)] * 2)] * 4000
    schedule = draw_schedule(two_turns, 0, 10, burstiness, think_time_s=3)
    gaps = np.diff(schedule.starts_s)
    assert gaps.mean() == pytest.approx(0.2)
    assert gaps.std() / gaps.mean() == pytest.approx(variation, rel=0.1, abs=1e-6)
    assert np.mean(schedule.pauses_s, axis=0) == pytest.approx([0, 3], rel=0.1)


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(SHAREGPT, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(SHAREGPT, ensure_ascii=False).encode("utf-16"),
        gzip.compress(json.dumps(SHAREGPT).encode()),
        f'\n{{"conversations": []}}\n\n{json.dumps(SHAREGPT[0])}\n'.encode(),
        b'{"messages": [{"role": "system", "content": "x"}, {"role": "user", "content": [{"text": "Caf\\u00e9?"}]},'
        b'{"role": "assistant", "content": "Oui"}]}',
    ],
    ids=["windows", "utf-16", "gzip", "jsonl", "openai"],
)
def test_conversations_read_as_people_save_them(tmp_path, content):
    (tmp_path / "chats").write_bytes(content)
    assert read_conversations(str(tmp_path / "chats")) == [[("Café?", "Oui")]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no conversation"),
        ('{"turns": ["Café"]}'.encode("cp1252"), "not UTF-8"),
        (b'{"turns": ["a"]}\n{"turns": ["b', "line 2"),
        (b'{"turns": ["a"]}\n{"prompt": "b"}', "conversation 2: expected an object with a list"),
        (b'{"turns": [5]}', "a message has"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not valid JSON at 'version https://git-lfs"),
        (b'[{"turns": ["a"]},\n]', "not valid JSON at .*: line [12] column"),
        (b"```json\n[]", "not valid JSON at '```json"),
        (b"[" * 5000, "nested too deeply"),
    ],
    ids=range(9),
)
def test_a_bad_file_names_its_fault(tmp_path, content, message):
    (tmp_path / "chats").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_conversations(str(tmp_path / "chats"))


def test_reading_a_small_file_reserves_little_memory(tmp_path):
    (tmp_path / "a.txt").write_text("A document.")
    tracemalloc.start()
    try:
        assert read_text(str(tmp_path / "a.txt")) == "A document."
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_the_figures_follow_their_definitions(words):
    def answer(sent_at, times, num_tokens, tiers=None):
        usage = ReportedUsage(100, num_tokens, tiers and tiers.device + tiers.storage, tiers)
        return RequestResult(sent_at, times[-1], array("d", times), [" word"] * len(times), usage)

    answers = [
        answer(10.0, [10.1, 10.2, 10.5], 5, CachedByTier(10, 0, 40)),  # Some of its events have two tokens.
        answer(11.0, [11.1], 1),  # It was due at 10.
        RequestResult(10.0, 12.0, array("d", [10.0, 11.9]), error="cut"),
    ]
    run = RunResult([TurnResult(number, 0, 10.0, each) for number, each in enumerate(answers)], True, 10.0, 2, 0.1, [])
    requests = measure(run, [BenchConversation([BenchTurn((), 1, 5)])] * 3, words)
    figures = summarise(run, requests, {"ttft": 150, "tpot": 101})
    assert (figures.request_throughput, figures.input_throughput, figures.output_throughput) == (1, 100, 3)
    assert (figures.output_tokens, figures.output_tokens_retokenized, figures.errors) == (6, 4, {"cut": 1})
    assert {name: stats.mean for name, stats in figures.latency_ms.items()} == pytest.approx(
        {"ttft": 100, "tpot": 100, "itl": 200, "e2el": 300, "wait": 500}
        | {"ttft_from_arrival": 600, "e2el_from_arrival": 800}
    )
    assert figures.latency_ms["e2el"].p90 == pytest.approx(460)
    assert figures.hit_rates == {"device": 0.05, "host": 0, "storage": 0.2}
    assert figures.mean_concurrency == pytest.approx(1.3)
    assert figures.request_goodput == 0.5
    assert summarise(run, requests, {"tpot": 99}).request_goodput == 0.5
    assert summarise(run, requests, {"e2el": 1200}).request_goodput == 1
