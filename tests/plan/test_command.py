import json
import os
import re
import subprocess
import sys
from dataclasses import asdict
from itertools import count
from pathlib import Path
from xml.etree import ElementTree

import pytest

from spillover.cli import main
from spillover.hicache.config import CacheConfig
from spillover.plan import chart, progress
from spillover.plan.costs import ModelWork, read_model_work
from spillover.units import format_seconds
from tests.plan.traces import conversations, save, trace_of

LLAMA_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return save(conversations(100), tmp_path_factory.mktemp("plan") / "trace.jsonl")


@pytest.fixture
def plan(capsys):
    def plan(path, flags):
        assert main(["plan", path, *flags.split()]) == 0
        out = capsys.readouterr().out
        return list(map(json.loads, out.splitlines())) if "--json" in flags else out

    return plan


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    return str(tmp_path)


def test_one_configuration_is_one_object(plan, tmp_path):
    path = save(trace_of("abcd", "abcd", "efgh", "abcd"), tmp_path / "trace.jsonl")
    flags = "--replicas 1 --device-tokens 80 --host-tokens 1k --store-tokens 0 --page-size 16"
    [result] = plan(path, f"{flags} --radix-eviction-policy lru --router-policy cache_aware --json")
    assert result["hit_rate"] == result["unbounded_hit_rate"] == result["clairvoyant_hit_rate"] == 128 / 260
    assert result["hit_rate_by_tier"] == {"device": 64 / 260, "host": 64 / 260, "storage": 0}
    assert (result["capacity_tokens"], result["requests"], result["refused_requests"]) == (1080, 4, 0)
    assert "time_to_first_token_seconds" not in result


def test_lists_sweep_every_combination_with_the_servers_defaults(plan, trace):
    results = plan(trace, "--replicas 1,2 --device-tokens 2048,4.1k --router-policy cache_aware,round_robin --json")
    rates = {(each["replicas"], each["device_tokens"], each["router_policy"]): each["hit_rate"] for each in results}
    assert len(rates) == len(results) == 8
    assert rates[2, 4100, "cache_aware"] > rates[2, 4100, "round_robin"] > rates[2, 2048, "round_robin"]
    assert {(each["page_size"], each["radix_eviction_policy"]) for each in results} == {
        (64, CacheConfig().eviction_policy)
    }


def test_the_table_has_the_columns_that_say_something(plan, tmp_path):
    path = save(trace_of("abcd", "efgh", "abcd", "abcdefgh"), tmp_path / "trace.jsonl")
    assert plan(path, "--device-tokens 80 --host-tokens 0,1k --radix-eviction-policy lru") == (
        "4 requests in 30 s, with 324 prompt tokens, of which an unbounded cache hits 39.5%.\n"
        "Simulated with pages of 16 tokens, eviction policy lru, write policy write_through, "
        "router policy cache_aware.\n"
        "\n"
        "replicas  device  host  hit rate  on device  on host  clairvoyant  refused\n"
        "       1      80     -      0.0%          -        -        39.5%        1\n"
        "       1      80    1k     19.8%       0.0%    19.8%        39.5%        1\n"
        "\n"
        "Sizes are in tokens, and the pools are one replica's. Hit rates are shares of all prompt tokens.\n"
        "Clairvoyant is the hit rate of one cache, as large as all the tiers together, that knows the future.\n"
        "A request that is longer than the device pool is refused, and counts as a miss.\n"
    )


@pytest.mark.parametrize(
    "slower",
    [
        "--tflops 50",
        "--memory-speed 100GB/s",
        "--host-speed 0.1",
        "--store-speed 100MiB",
        "--rate 1000",
        "--chunked-prefill-size 32",
        "--max-running-requests 1",
    ],
)
def test_each_timing_flag_has_its_effect(plan, trace, slower):
    flags = "--timed --device-tokens 2048 --host-tokens 4096 --store-tokens 1M --radix-eviction-policy lru --json"
    usual, slow = (plan(trace, each)[0]["time_to_first_token_seconds"] for each in (flags, f"{flags} {slower}"))
    assert usual["median"] <= usual["p90"] <= usual["p99"]
    assert slow["mean"] > 1.05 * usual["mean"]


def test_the_default_model_is_what_its_config_gives(llama):
    assert read_model_work(llama, 10_000, quantization="fp8").step_bytes == pytest.approx(8.03e9, rel=2e-3)
    read, default = asdict(read_model_work(llama, 10_000)), asdict(ModelWork())
    assert read.pop("groups") == default.pop("groups")
    assert read == pytest.approx(default, rel=1e-3)


def test_a_model_gives_sizes_in_bytes(plan, trace, llama):
    assert "iB" not in plan(trace, "--device-tokens 8192")
    assert " 8.192k (1.0 GiB) " in plan(trace, f"--device-tokens 8192 --model {llama}")
    assert " 8.192k (512.0 MiB) " in plan(trace, f"--device-tokens 8192 --model {llama} --kv-cache-dtype fp8_e4m3")


def test_sizes_in_bytes_become_tokens_of_that_model(plan, trace, llama):
    [result] = plan(trace, f"--model {llama} --device-size 1GiB --hicache-size 2 --store-size 0.5TiB --json")
    assert [result[f"{tier}_tokens"] for tier in ("device", "host", "store")] == [8192, 15258, 1 << 22]


def test_a_timed_table_names_each_statistic_and_what_was_assumed(plan, trace):
    [result], out = plan(trace, "--timed --json"), plan(trace, "--timed")
    times = [format_seconds(result["time_to_first_token_seconds"][name]) for name in ("median", "p90", "p99")]
    assert re.search(rf"TTFT median +TTFT p90 +TTFT p99\n.* {' +'.join(times)}\n", out)
    assert "Llama 3.1 8B (--model) runs at 400 TFLOP/s" in out
    assert "device pool holds 1M tokens" in out
    assert "cannot keep up" not in out
    assert "cannot keep up" in plan(trace, "--timed --tflops 1")


@pytest.mark.parametrize("flags", ["", "--timed"])
@pytest.mark.parametrize(("is_terminal", "tick_s"), [(True, 1), (False, 10)])
def test_progress_counts_requests_on_standard_error(trace, capsys, monkeypatch, flags, is_terminal, tick_s):
    monkeypatch.setattr(progress, "monotonic", count(0, tick_s).__next__)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert main(["plan", trace, "--replicas", "1,2", "--json", *flags.split()]) == 0
    out, error = capsys.readouterr()
    assert [json.loads(line)["replicas"] for line in out.splitlines()] == [1, 2]
    assert "reading the trace: 50 requests" in error
    assert "replaying configuration 2 of 2: 50 of 100 requests" in error
    assert error.endswith("\r\x1b[K" if is_terminal else "\n")
    assert ("\n" in error) != is_terminal


def test_the_chart_draws_the_results_and_both_limits(plan, trace, tmp_path, monkeypatch):
    figures, draw = [], chart.draw
    monkeypatch.setattr(chart, "draw", lambda results: figures.append(draw(results)) or figures[0])
    flags = "--timed --device-tokens 2k --host-tokens 9k,0,4k --replicas 1,2 --json"
    results = plan(trace, f"{flags} --chart {tmp_path / 'chart.svg'}")
    assert ElementTree.parse(tmp_path / "chart.svg").getroot().tag.endswith("svg")
    hits, times = figures[0].axes
    lines = {each.get_label(): each.get_xydata().tolist() for each in hits.lines}
    assert list(lines) == ["1 replica", "2 replicas", "clairvoyant", "unbounded"]
    assert lines["1 replica"] == sorted([each["capacity_tokens"], each["hit_rate"]] for each in results[:3])
    assert lines["clairvoyant"] == sorted([each["capacity_tokens"], each["clairvoyant_hit_rate"]] for each in results)
    assert set(times.lines[0].get_ydata()) == {each["time_to_first_token_seconds"]["median"] for each in results[:3]}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--device-tokens 40GB", "'40GB' is not a number of tokens; for bytes, use --device-size"),
        ("--device-size 40GB", "--device-size needs --model or --calibrate"),
        ("--gpu H100", "--gpu needs --model"),
        ("--tp-size 4", "--tp-size needs --gpu"),
        ("--model m --gpu H100 --timed --tflops 9", "takes no --tflops"),
        ("--device-tokens 1.5", "not a number of tokens"),
        ("--device-tokens 1,000,000", "a comma separates values"),
        ("--device-tokens 250,500,750 --page-size 512", "--device-tokens 250 is less than a page"),
        ("--device-tokens 0", "less than a page of 64 tokens"),
        ("--host-tokens 1M,", "'' is not a number of tokens"),
        ("--store-tokens 10", "--store-tokens 10 is less than a page"),
        ("--replicas 0", "from 1 to 1,024"),
        ("--replicas " + ",".join(map(str, range(1, 600))) + " --host-tokens 0,1M", "the limit is 1,000"),
        ("--radix-eviction-policy fifo", "'fifo' is not one of"),
        ("--block-size 512", "line 1: its blocks have 64 tokens"),
        ("--tflops 100", "--tflops needs --timed"),
        ("--timed --rate 0", "above 0"),
        ("--timed --store-speed 100Gb", "looks like bits"),
        ("--timed --host-speed fast", "is not a speed"),
        ("--timed --calibrate http://127.0.0.1:1 --model m", "takes no --model"),
        ("--kv-cache-dtype fp8_e4m3", "--kv-cache-dtype needs --model"),
        ("--timed --quantization int8", "--quantization needs --model"),
        ("--model m --quantization int8", "--quantization needs --timed or --gpu"),
        ("--model=", "--model is empty"),
        ("--timed --calibrate=", "--calibrate is empty"),
        ("--replicas 1,1024 --device-tokens 1T --host-tokens 1T --page-size 1", "the limit is 100,000,000"),
        ("--chart ~nobody-at-all/chart.png", "is not a folder"),
        ("--chart chart.txt", "should end in one of"),
        ("--chart missing/chart.png", "missing is not a folder"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_one_line_that_names_it(trace, capsys, monkeypatch, flags, cause):
    monkeypatch.setattr(progress, "monotonic", lambda: 0)
    assert main(["plan", trace, *flags.split()]) == 2
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert cause in error


def test_a_chart_that_cannot_be_written_is_refused_before_the_sweep(trace, tmp_path, capsys):
    (chart_path := tmp_path / "chart.png").mkdir()
    assert main(["plan", trace, "--chart", str(chart_path)]) == 2
    assert "cannot be written" in capsys.readouterr().err


def test_output_that_cannot_be_written_leaves_no_traceback(trace):
    def run(stdout):
        result = subprocess.run(
            [sys.executable, "-m", "spillover", "plan", trace], stdout=stdout, stderr=subprocess.PIPE
        )
        return result.returncode, re.sub(rb".* requests\n", b"", result.stderr)  # A slow machine shows progress.

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as unread, open("/dev/full", "wb") as full:
        assert run(unread) == (141, b"")
        assert run(full) == (1, b"spillover: [Errno 28] No space left on device\n")


def test_it_reads_a_pipe_and_imports_no_torch(trace):
    command = [sys.executable, "-X", "importtime", "-m", "spillover", "plan", "-", "--timed", "--json"]
    result = subprocess.run(command, input=Path(trace).read_text(), capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["requests"] == 100
    assert "spillover.workers.scheduler.core" in result.stderr
    assert not re.search(r"\| +(torch|ray|matplotlib)$", result.stderr, re.MULTILINE)
