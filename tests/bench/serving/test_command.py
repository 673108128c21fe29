"""`spillover bench serving` as a user runs it, against a mock of the other servers' wire formats."""

import json
import os
import signal
import socket
import threading

import pytest

from spillover import cli
from spillover.bench.serving.chart import draw
from spillover.bench.serving.protocols import BACKENDS
from spillover.bench.serving.records import read_records
from tests.bench.serving.mock import CUT, Mock, answer, event, word_tokenizer

SMALL = "--num-prompts", 3, "--random-input-len", 20, "--random-output-len", 5
TOKEN = event({"choices": [{"text": " word"}]})


@pytest.fixture(scope="module")
def shared_mock(tmp_path_factory):
    word_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    with Mock(folder) as mock:
        yield mock


@pytest.fixture
def mock(shared_mock):
    shared_mock.reset()
    return shared_mock


@pytest.fixture
def bench(mock, tmp_path):
    def run(*flags, status=0):
        common = "--base-url", mock.url, "--warmup-requests", 0, "--output-file", run.file
        assert cli.main(["bench", "serving", *map(str, (*common, *flags))]) == status
        return [json.loads(line) for line in run.file.read_text().splitlines()] if run.file.exists() else []

    run.file = tmp_path / "runs.jsonl"
    return run


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backend_is_counted_alike(bench, mock, backend, stream):
    flags = ["--tokenizer", mock.card["root"]] * (backend == "trt") + ["--disable-stream"] * (not stream)
    (record,) = bench(*SMALL, "--backend", backend, *flags)
    figures = record["figures"]
    assert (figures["completed"], figures["output_tokens"], figures["output_tokens_retokenized"]) == (3, 15, 15)
    assert (figures["input_tokens"], figures["cached_tokens"]) == ((60, None) if backend == "trt" else (3000, 300))
    assert list(figures["latency_ms"]) == (["ttft", "tpot", "itl", "e2el"] if stream else ["e2el"])
    route = "/v1/chat/completions" if backend.endswith("chat") else "/v1/completions"
    native = {"sglang": "/generate", "trt": "/v2/models/ensemble/generate" + "_stream" * stream}
    assert set(mock.routes) == {native.get(backend, route)}
    assert any("client counted" in note for note in record["notes"]) == (backend == "trt")


def test_eos_and_the_extra_body_reach_the_request(bench, mock):
    bench(*SMALL, "--backend", "vllm", "--extra-request-body", '{"temperature": null, "top_k": 3}')
    assert {name: mock.bodies[-1].get(name) for name in ("ignore_eos", "temperature", "top_k", "stream_options")} == {
        "ignore_eos": True,
        "temperature": None,
        "top_k": 3,
        "stream_options": {"include_usage": True},
    }
    bench(*SMALL, "--backend", "openai", "--disable-ignore-eos")
    assert "ignore_eos" not in mock.bodies[-1]
    bench(*SMALL, "--backend", "sglang", "--extra-request-body", '{"sampling_params": {"top_k": 3}}')
    assert mock.bodies[-1]["sampling_params"] == {"max_new_tokens": 5, "temperature": 0, "ignore_eos": True, "top_k": 3}
    bench(*SMALL, "--backend", "trt", "--tokenizer", mock.card["root"])
    assert mock.bodies[-1]["min_length"] == 5


@pytest.mark.parametrize(
    ("backend", "reply", "error"),
    [
        ("vllm", [TOKEN, CUT], "the reply was cut"),
        ("vllm", [TOKEN], "the reply was cut"),
        ("vllm", [event("[DONE]")], "the reply has no output"),
        ("vllm", {}, "the reply has no output"),
        ("vllm", [TOKEN, event({"error": {"message": "oom\x1b[2J"}}), event("[DONE]")], "error event: oom [2J"),
        ("vllm", [TOKEN, "event: error\r\ndata: oom\r\n\r\n"], "error event: oom"),
        (
            "vllm",
            [TOKEN, event({"choices": [{"finish_reason": "abort"}]})],
            "the server ended it with the reason abort",
        ),
        ("vllm", [event("<html>")], "the reply is not this backend's"),
        ("vllm", [b'data: {"choices": [{"text": "\xff"}]}\n\n'], "the reply is not this backend's"),
        ("vllm", (429, {"error": {"message": "full"}}), "HTTP 429: full"),
        ("vllm", (307, {}), "HTTP 307: a redirect, which is not followed"),
        ("lmdeploy", {"object": "error", "message": "too long"}, "error event: too long"),
        ("sglang", [event({"text": "a", "meta_info": {}})], "the reply was cut"),
        ("sglang", [event({"text": "a", "meta_info": {"finish_reason": {"type": "abort"}}})], "the server ended it"),
        ("trt", [event({"text_output": "a"}), event({"error": "oom"})], "error event: oom"),
        ("trt", [event({"text_output": "a"}), 'data: {"text_'], "the reply was cut"),
        ("trt", [event({"text_output": "a"}), CUT], "the reply was cut"),
    ],
)
def test_a_failure_is_counted_and_adds_no_tokens(bench, mock, capsys, backend, reply, error):
    mock.reply = lambda route, body: reply if len(mock.bodies) == 2 else answer(route, body)
    (record,) = bench(*SMALL, "--max-concurrency", 1, "--backend", backend, "--tokenizer", mock.card["root"], status=1)
    figures = record["figures"]
    assert (figures["completed"], figures["failed"], figures["output_tokens"]) == (2, 1, 10)
    assert [each[: len(error)] for each in figures["errors"]] == [error]
    assert f"1 failed: {error}" in capsys.readouterr().out
    assert len(mock.routes) == 3


def test_a_stalled_request_times_out(bench, mock):
    over = threading.Event()
    mock.reply = lambda *_: over.wait(60) and {}
    (record,) = bench(*SMALL, "--request-timeout", 0.05, "--chart", bench.file.with_suffix(".svg"), status=1)
    over.set()
    assert record["figures"]["errors"] == {"not finished within 0.05 s": 3}


def test_events_may_be_split_anywhere(bench, mock):
    mock.reply = lambda route, body: list("".join(answer(route, body)).replace("\n", "\r\n").replace("data: ", "data:"))
    (record,) = bench(*SMALL)
    assert record["figures"]["output_tokens_retokenized"] == 15


@pytest.mark.parametrize(("backend", "empty"), [("openai", {"text": ""}), ("openai-chat", {"delta": {}})])
def test_an_empty_choice_beside_the_usage_is_not_a_token(bench, mock, backend, empty):
    def reply(route, body):
        usage = event({"choices": [empty], "usage": {"prompt_tokens": 7, "completion_tokens": 1}})
        return [*answer(route, body)[:-2], usage, event("[DONE]")]

    mock.reply = reply
    (record,) = bench(*SMALL, "--backend", backend, "--output-len", 1)
    assert (record["figures"]["input_tokens"], list(record["figures"]["latency_ms"])) == (21, ["ttft", "e2el"])


def test_no_key_is_printed_or_recorded(bench, mock, capsys, monkeypatch):
    monkeypatch.setenv("SPILLOVER_API_KEY", "hunter2 second")
    mock.reply = lambda *_: (401, {"error": {"message": "the key hunter2 is wrong"}})
    extra = json.dumps({"user": "hunter2", "upstream": [{"api_key": "swordfish"}], "min_tokens": 2})
    (record,) = bench(*SMALL, "--extra-request-body", extra, "--output-details", status=1)
    assert mock.keys == {"Bearer hunter2"}
    assert record["figures"]["errors"] == {"HTTP 401: the key *** is wrong": 3}
    assert record["extra_request_body"] == {"user": "***", "upstream": [{"api_key": "***"}], "min_tokens": 2}
    assert "hunter2" not in bench.file.read_text() + "".join(capsys.readouterr())


def test_another_server_is_not_sent_the_admin_key(bench, mock, monkeypatch):
    monkeypatch.setenv("SPILLOVER_ADMIN_API_KEY", "admin")
    bench(*SMALL, "--backend", "vllm", "--flush-cache")
    assert (mock.routes[0], mock.keys) == ("/reset_prefix_cache", {None})
    bench(*SMALL, "--flush-cache")
    assert mock.keys == {None, "Bearer admin"}


def test_a_failed_warm_up_stops_the_command(bench, mock, capsys):
    mock.reply = lambda *_: (404, {"detail": "Not Found"})
    assert bench(*SMALL, "--warmup-requests", 2, status=1) == []
    assert capsys.readouterr().err.endswith(f"request to {mock.url}/v1/completions failed: HTTP 404: Not Found\n")


def test_a_seed_repeats_a_run_and_other_runs_share_no_text(bench, mock):
    def prompts(*flags):
        mock.reset()
        bench(*SMALL, "--random-range-ratio", 0.2, *flags)
        return {(body["prompt"], body["max_tokens"]) for body in mock.bodies}

    one, two = prompts("--max-concurrency", 1), prompts("--max-concurrency", 2)
    assert prompts("--max-concurrency", "1,2") == one | two
    assert sorted((text.count(" "), n) for text, n in one) == sorted((text.count(" "), n) for text, n in two)
    others = prompts("--max-concurrency", 1, "--seed", 1) | prompts("--max-concurrency", 1, "--random-input-len", 21)
    assert len({text[:12] for text, _ in one | two | others}) == 12


def test_arrivals_do_not_wait_for_answers(bench, mock):
    all_here = threading.Barrier(120, timeout=60)  # more than aiohttp's usual pool
    mock.reply = lambda route, body: (all_here.wait(), answer(route, body))[1]
    (record,) = bench(*SMALL, "--num-prompts", 120, "--request-rate", 5000)
    assert (record["figures"]["completed"], record["figures"]["peak_concurrency"]) == (120, 120)


def test_a_wait_for_the_concurrency_limit_is_reported(bench, mock):
    mock.reply = lambda route, body: (threading.Event().wait(0.03), answer(route, body))[1]
    (record,) = bench(*SMALL, "--request-rate", 10000, "--max-concurrency", 1, "--output-details")
    first, second, third = (each["latency_ms"] for each in record["requests"])
    assert third["wait"] >= first["e2el"] + second["e2el"] - 0.2
    assert third["ttft_from_arrival"] == pytest.approx(third["wait"] + third["ttft"])
    assert record["figures"]["peak_concurrency"] == 1
    assert "waited" in record["notes"][0]


@pytest.mark.parametrize(("num_computed", "is_warm"), [(20, False), (1, True)])
def test_a_cached_chat_template_is_not_a_warm_cache(bench, mock, num_computed, is_warm):
    usage = {"prompt_tokens": 50, "prompt_tokens_details": {"cached_tokens": 50 - num_computed}}
    mock.reply = lambda route, body: answer(route, body) | {"usage": usage}
    (record,) = bench(*SMALL, "--backend", "vllm-chat", "--disable-stream")
    assert any("cache was warm" in note for note in record["notes"]) == is_warm


def test_a_chat_carries_its_answers_and_goes_round_by_round(bench, mock):
    flags = "--num-conversations", 6, "--num-turns", 3, "--output-len", 2, "--system-prompt-len", 9
    bench("--dataset-name", "multi-turn", *flags, "--max-concurrency", 1)
    chats = [body["messages"] for body in mock.bodies]
    assert [len(chat) for chat in chats] == [2] * 6 + [4] * 6 + [6] * 6
    assert all(chat[:-2] in chats and chat[-2] == {"role": "assistant", "content": " word word"} for chat in chats[6:])
    assert [chat[1] for chat in chats[:6]] != [chat[1] for chat in chats[6:12]]


def test_a_chat_without_a_template_extends_its_text(bench, mock):
    flags = "--num-conversations", 1, "--num-turns", 2, "--output-len", 2
    bench("--dataset-name", "multi-turn", *flags, "--backend", "sglang")
    assert mock.bodies[1]["text"].startswith(mock.bodies[0]["text"] + " word word\n\nUser:")


def test_the_turns_after_a_failed_one_count_as_failed(bench, mock):
    mock.reply = lambda route, body: (500, {}) if len(body["messages"]) > 1 else answer(route, body)
    (record,) = bench("--dataset-name", "multi-turn", "--num-conversations", 1, status=1)
    assert record["figures"]["errors"] == {"not sent, as an earlier turn failed": 2, "HTTP 500: {}": 1}


def test_ctrl_c_keeps_the_finished_runs(bench, mock, tmp_path):
    over = threading.Event()

    def reply(route, body):
        if len(mock.bodies) == 7:
            os.kill(os.getpid(), signal.SIGINT)
            over.wait(60)
        return answer(route, body)

    mock.reply = reply
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        records = bench(*SMALL, "--max-concurrency", "2,3,1", "--chart", tmp_path / "chart.svg", status=130)
    finally:
        signal.signal(signal.SIGINT, before)
        over.set()
    assert [record["max_concurrency"] for record in records] == [2, 3]
    assert "Concurrency limit" in (tmp_path / "chart.svg").read_text()


def test_labelled_runs_are_compared(bench, tmp_path, capsys):
    for label in "plain", r"$\broken{$", "plain":
        records = bench(*SMALL, "--label", label, "--goodput", "e2el:60000")
    capsys.readouterr()
    assert cli.main(["bench", "serving", "--compare", str(bench.file), "--chart", str(tmp_path / "chart.png")]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:5]] == ["plain", r"$\broken{$", "plain"]
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    throughput, *_, hits = draw(read_records(str(bench.file))).axes
    first, second, third = (record["figures"]["output_throughput"] for record in records)
    assert [bar.get_width() for bar in throughput.patches] == pytest.approx([(first + third) / 2, second])
    assert [bar.get_width() for bar in hits.patches] == pytest.approx([0.1, 0.1])


def test_runs_that_differ_are_not_drawn_as_repeats(bench, mock, capsys):
    for flags in "", "--seed 1", "--burstiness 0.5", "--model other --context-length 99":
        bench(*SMALL, "--request-rate", 9000, "--label", "a", "--tokenizer", mock.card["root"], *flags.split())
    bench(*SMALL, "--request-rate", 9000, "--label", "b", "--disable-ignore-eos")
    names = [
        each.get_text().replace("\n", " ") for each in draw(read_records(str(bench.file))).axes[0].get_yticklabels()
    ]
    assert names == ["a, mock", "a, mock, gamma 0.5 arrivals", "a, other", "b, ending at EOS"]
    assert "9000 requests/s, gamma 0.5 arrivals, no limit" in capsys.readouterr().out


def test_the_flag_that_a_trace_error_names_is_taken(bench, tmp_path, capsys):
    (tmp_path / "trace").write_text('{"timestamp": 0, "input_length": 48, "output_length": 2, "hash_ids": [1, 2, 3]}')
    flags = "--dataset-name", "mooncake", "--dataset-path", tmp_path / "trace"
    bench(*flags, status=2)
    (record,) = bench(*flags, capsys.readouterr().err.split()[-1], 16)
    assert record["workload"]["mooncake_block_size"] == 16


def test_a_torn_line_costs_only_itself(bench):
    bench(*SMALL, "--label", "first")
    with bench.file.open("a") as file:
        file.write('{"label": "torn')
    assert cli.main(["bench", "serving", "--compare", str(bench.file)]) == 0
    with pytest.raises(json.JSONDecodeError):
        bench(*SMALL, "--label", "second")
    assert [record.label for record in read_records(str(bench.file))] == ["first", "second"]


def test_a_file_of_another_kind_is_not_appended_to(bench, mock):
    bench.file.write_text('{"turns": ["Hello"]}\n')
    assert bench(*SMALL, status=2) == [{"turns": ["Hello"]}]
    assert not mock.routes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--request-rate 0", "not a number above 0"),
        ("--request-rate nan", "not a number above 0"),
        ("--random-range-ratio 1.5", "not from 0 to 1"),
        ("--goodput first:5", "like ttft:500"),
        ("--goodput ttft:5 --disable-stream", "--goodput takes e2el"),
        ("--num-turns 2", "--num-turns is not for --dataset-name random"),
        ("--dataset-name sharegpt", "needs --dataset-path"),
        ("--extra-request-body [1]", "should be a JSON object"),
        ("--burstiness 2", "needs a finite --request-rate"),
        ("--backend lmdeploy --flush-cache", "no route for --flush-cache"),
        ("--random-input-len 2000", "2,128 tokens, past the context of 2,048"),
        ("--num-prompts 1000000", "the limit is 268,435,456"),
        ("--tokenizer /no/such/folder", "found no tokenizer.json"),
        ("--output-file /no/such/folder/runs.jsonl", "cannot write"),
        ("--base-url http://me:hunter2@127.0.0.1", "the URL should look like"),
        ("--apikey hunter2", "unknown flag --apikey"),
        ("--port 8000", "unknown flag --port (did you mean --base-url?)"),
        ("--num-prompt 3", "did you mean --num-prompts?"),
        ("--dataset-name multi-turn --dataset-path=", "--dataset-path: it is empty"),
        ("--compare runs.jsonl", "--compare runs nothing"),
    ],
)
def test_a_mistake_is_one_line_and_sends_no_load(bench, mock, capsys, flags, message):
    bench(*flags.split(), status=2)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert "hunter2" not in line
    assert not mock.routes


def test_a_missing_server_is_named(bench, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        bench("--base-url", url := f"http://127.0.0.1:{closed.getsockname()[1]}", status=1)
    assert f"no server answers at {url}" in capsys.readouterr().err
