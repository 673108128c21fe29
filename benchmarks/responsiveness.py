"""Measures what one call can cost the router and other clients, against a replica that computes nothing.

    python -m benchmarks.responsiveness [WORD ...]      # only the kinds of call whose names have one of the words

Each kind of call is sent at ten times its usual size, at its limit and past it, to a server of its own with a context
of 131,072 tokens. The router may grow by 1 GiB, after which its allocations fail. A bystander gets a token every 10 ms.

CPU     the router's seconds, from the first byte to the last. An accepted call's include relaying its tokens.
memory  how far the router's peak, or the replica's if that is more, rose above its size before the first call
gap     the longest wait between two of the bystander's tokens

It exits with 1 if a refusal took over 2 CPU seconds, or any call over 400 MiB or a gap over 200 ms.
"""

import json
import pydoc_data.topics
import resource
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from io import StringIO
from itertools import cycle, islice, pairwise
from pathlib import Path

import grpc
import psutil

from benchmarks.peer import MODEL
from spillover.cluster.api.grpc.wire_size import MAX_WIRE_FIELDS
from spillover.cluster.api.http import json_text, protocol
from spillover.cluster.api.http.bodies import MAX_BODY_BYTES
from spillover.cluster.grpc.v1 import inference_pb2 as pb
from spillover.cluster.inputs import limits
from spillover.cluster.inputs.limits import MAX_MESSAGES, MAX_TOOLS
from spillover.cluster.inputs.params import MAX_BIASED_TOKENS
from spillover.workers.loading.checkpoint import locate, read_json
from tests.cluster.protocols import grpc_address
from tests.cluster.server import HollowServer
from tests.servers import eventually

MAX_REFUSAL_CPU_S, MAX_MEMORY_MIB, MAX_GAP_MS = 2, 400, 200
CAP_BYTES = 1024**3
CONTEXT = 131072
HIDDEN_SIZE = 4096
LONG_TOKEN = 45855  # 80 characters in this vocabulary
PROSE = pydoc_data.topics.topics["execmodel"].encode("ascii", "ignore").decode()  # a chapter of Python's manual

Call = Callable[[HollowServer], str]  # gives the outcome, such as an HTTP status


def prose(length: int) -> str:
    return (PROSE * (length // len(PROSE) + 1))[:length]


def ids(count: int) -> list[int]:
    return list(islice(cycle(range(300, 999)), count))


def names(count: int) -> list[str]:
    return [f"{each:x}" for each in range(count)]


def post(route: str, **fields: object) -> Call:
    body = json.dumps(fields, separators=(",", ":")).encode()

    def call(server: HollowServer) -> str:
        with closing(HTTPConnection("127.0.0.1", server.port, timeout=600)) as client:
            client.request("POST", route, body)
            reply = client.getresponse()
            while reply.read(1 << 20):
                pass
            return str(reply.status)

    return call


complete = partial(post, "/v1/completions", prompt="Hello", max_tokens=1, ignore_eos=True)
chat = partial(post, "/v1/chat/completions", messages=[{"role": "user", "content": "Hello"}], max_tokens=1)


def rpc(method: str, request: pb.GenerateRequest | pb.EmbedRequest, times: int = 1) -> Call:
    """Repeats the message's bytes `times` times, which protobuf reads as one message with its lists joined."""
    data = request.SerializeToString() * times

    def call(server: HollowServer) -> str:
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(grpc_address(server), options) as channel:
            try:
                for _ in channel.unary_stream(f"/spillover.v1.Inference/{method}")(data):
                    pass
            except grpc.RpcError as error:
                return error.code().name
            return "OK"

    return call


def hold(data: bytes, num_connections: int = 1, hold_s: float = 1) -> Call:
    """Sends the bytes on each connection, and then neither sends nor reads."""

    def call(server: HollowServer) -> str:
        with ExitStack() as connections:
            for _ in range(num_connections):
                connection = connections.enter_context(socket.create_connection(("127.0.0.1", server.port), 60))
                with suppress(ConnectionError):
                    connection.sendall(data)
            time.sleep(hold_s)
            return f"health {server.http.get('/health').status_code}"

    return call


def raw(body: bytes, header: bytes = b"") -> bytes:
    header = header or b"Content-Length: %d" % len(body)
    return b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n%b\r\n\r\n%b" % (header, body)


def never_read(n: int) -> Call:
    body = {"prompt": "Hello", "n": n, "max_tokens": 30000, "ignore_eos": True, "logprobs": 20, "stream": True}
    return hold(raw(json.dumps(body).encode()), hold_s=10)


def scoring(entries: int, top: int, length: int, **fields: object) -> Call:
    """Sends enough prompts of this length for the reply to have about `entries` entries."""
    return complete(prompt=[ids(length)] * max(1, entries // ((length + 1) * (2 + top))), **fields)


def sglang_scoring(length: int) -> Call:
    fields = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 20, "return_text_in_logprobs": True}
    return post("/generate", input_ids=ids(length), sampling_params={"max_new_tokens": 8}, stream=True, **fields)


def tools(count: int) -> list[object]:
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    return [{"function": {"name": f"tool{index}", "parameters": parameters}} for index in range(count)]


def grpc_prompt(**content: object) -> pb.GenerateRequest:
    return pb.GenerateRequest(prompt=content, sampling={"max_tokens": 1})


@dataclass
class Kind:
    name: str
    call: Callable[[int], Call]  # from a size
    usual: int
    limit: int
    past: int


ENTRIES, TEXT_TOKENS = limits.MAX_REPLY_ENTRIES, limits.MAX_TEXT_TOKENS
PROMPT_BYTES = limits.MAX_TEXT_BYTES // limits.MAX_PROMPTS  # each prompt's share of the text, in the largest batch
VALUES, STRING, CONTAINER = json_text.MAX_VALUES - 999, json_text.STRING_WEIGHT, json_text.CONTAINER_WEIGHT
BODY = MAX_BODY_BYTES - 999
KINDS = [
    # Reading
    Kind("unknown numbers", lambda size: complete(x=ids(size)), 100, VALUES, BODY),
    Kind("unknown strings", lambda size: complete(x=names(size)), 100, VALUES // STRING, 2_000_000),
    Kind(
        "unknown keys", lambda size: complete(x=[dict.fromkeys(names(size), 0)]), 10, VALUES // (STRING + 1), 1_100_000
    ),
    Kind("unknown objects", lambda size: complete(x=[{}] * size), 10, VALUES // (CONTAINER + 1), 2_000_000),
    # The arrays set off the garbage collector while the parser holds the GIL, and it walks the numbers.
    Kind("unknown arrays", lambda size: complete(x=[ids(100)] * size), 10, VALUES // (CONTAINER + 100), 40_000),
    Kind("unknown punctuation", lambda size: complete(x='",[{:\\' * size), 100, BODY // 8, BODY // 4),
    Kind(
        "invalid logit_bias",
        lambda size: complete(logit_bias={f"x{each:x}": "" for each in range(size)}),
        100,
        VALUES // (2 * STRING),
        1_100_000,
    ),
    Kind("messages", lambda size: chat(messages=[{"role": "user", "content": "a"}] * size), 20, MAX_MESSAGES, 130_000),
    Kind(
        "text parts",
        lambda size: chat(messages=[{"role": "user", "content": [{"type": "text", "text": ""}] * size}]),
        10,
        VALUES // (CONTAINER + 4 * STRING),
        600_000,
    ),
    Kind(
        "earlier calls",
        lambda size: chat(messages=[{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * 100}] * size),
        1,
        VALUES // (102 * (2 * CONTAINER + 3 * STRING)),
        5000,
    ),
    Kind("tools", lambda size: chat(tools=tools(size), n=8), 10, MAX_TOOLS, 50_000),
    # Text
    Kind("prompt of prose", lambda size: complete(prompt=prose(size)), 4000, 3 * CONTEXT, limits.MAX_PROMPT_BYTES),
    Kind("prompt of signs", lambda size: complete(prompt="a1" * (size // 2)), 4000, CONTEXT - 2, TEXT_TOKENS),
    Kind("prompt of spaces", lambda size: complete(prompt=" " * size), 4000, limits.MAX_PROMPT_BYTES, BODY),
    Kind("batch of prose", lambda size: complete(prompt=[prose(PROMPT_BYTES)] * size), 8, 2048, 12_000),
    Kind("batch, last empty", lambda size: complete(prompt=[prose(size)] * 2047 + [""]), 50, PROMPT_BYTES, 7000),
    Kind("batch of signs", lambda size: complete(prompt=["a1" * 512] * size), 8, 512, 2048),
    Kind(
        "tokenize",
        lambda size: post("/tokenize", prompt=prose(size), return_token_strs=True),
        4000,
        limits.MAX_PROMPT_BYTES,
        BODY // 2,
    ),
    Kind(
        "tokenize signs", lambda size: post("/tokenize", prompt="a1" * (size // 2)), 4000, TEXT_TOKENS, 2 * TEXT_TOKENS
    ),
    Kind("detokenize", lambda size: post("/detokenize", tokens=ids(size)), 1000, limits.MAX_DECODED_TOKENS, VALUES),
    Kind("detokenize lines", lambda size: post("/detokenize", tokens=[LONG_TOKEN] * size), 1000, 100_000, 500_000),
    Kind("echo times n", lambda size: complete(prompt=[LONG_TOKEN] * size, n=128, echo=True), 100, 1600, 32768),
    # Samples
    Kind("batch of ids", lambda size: complete(prompt=[ids(size)] * 2048, return_token_ids=True), 10, 1024, 1130),
    Kind("batch of ids, last empty", lambda size: complete(prompt=[ids(size)] * 2047 + [[]]), 10, 1024, 1130),
    Kind("prompt times n", lambda size: complete(prompt=ids(size), n=128), 1000, 16384, CONTEXT - 1),
    Kind(
        "logit_bias times n",
        lambda size: complete(logit_bias=dict.fromkeys(range(MAX_BIASED_TOKENS), 1), n=size),
        1,
        limits.MAX_BIASES // MAX_BIASED_TOKENS,
        128,
    ),
    Kind(
        "schema times n, last empty",
        lambda size: complete(prompt=["a", ""], json_schema={"enum": [0] * size}, n=8),
        100,
        500_000,
        VALUES,
    ),
    Kind(
        "schemas, last empty",
        lambda size: post(
            "/generate",
            text=["a"] * 7 + [""],
            sampling_params=[{"json_schema": {"enum": [each] * size}} for each in range(8)],
        ),
        100,
        130_000,
        VALUES // 8,
    ),
    Kind(
        "stop strings",
        lambda size: complete(stop=[f"{each:>{size}}" for each in range(64)], n=128, max_tokens=100),
        10,
        1024,
        200_000,
    ),
    # Replies
    Kind("embeddings", lambda size: post("/v1/embeddings", input=[prose(PROMPT_BYTES)] * size), 32, 2048, 4096),
    Kind("lm-eval scoring", lambda size: scoring(size, 1, 2048, echo=True, logprobs=1), 25_000, ENTRIES, 10 * ENTRIES),
    Kind("long scoring", lambda size: scoring(size, 0, CONTEXT - 1, echo=True, logprobs=0), 1, ENTRIES, 4 * ENTRIES),
    Kind("prompt_logprobs", lambda size: complete(prompt=ids(size), prompt_logprobs=20), 1000, 47_000, 100_000),
    Kind("prompt_logprobs times n", lambda size: complete(prompt=ids(1000), prompt_logprobs=20, n=size), 1, 47, 128),
    Kind("SGLang's scoring", sglang_scoring, 1000, 47_000, 100_000),
    Kind(
        "output logprobs",
        lambda size: chat(n=128, max_tokens=size, logprobs=True, top_logprobs=20),
        10,
        ENTRIES // (128 * 22),
        8000,
    ),
    Kind("output tokens", lambda size: complete(prompt=["a"] * 8, n=128, max_tokens=size), 10, ENTRIES // 1024, 8000),
    # Connections
    Kind("never reads", never_read, 1, 64, 128),
    Kind("stalled uploads", lambda size: hold(raw(b" " * BODY)[:-1], size), 1, 16, 64),
    Kind("unfinished heads", lambda size: hold(b"GET / HTTP/1.1\r\nX: " + b"x" * 60_000, size), 10, 4000, 8000),
    Kind("idle connections", partial(hold, b""), 100, 12_288, 16_384),
    Kind(
        "tiny chunks",
        lambda size: hold(raw(b"1\r\n \r\n" * size, b"Transfer-Encoding: chunked")),
        100,
        protocol.MAX_CHUNKS,
        10_000_000,
    ),
    Kind("pipelining", lambda size: hold(b"GET /ready HTTP/1.1\r\n\r\n" * size), 1, protocol.MAX_PIPELINED, 1_000_000),
    # gRPC
    Kind("gRPC ids", lambda size: rpc("Generate", grpc_prompt(token_ids={"ids": [7] * size})), 1000, CONTEXT - 1, BODY),
    Kind(
        "gRPC empty messages",
        lambda size: rpc("Generate", grpc_prompt(chat={"messages": [{}] * 1000}), times=size // 1000),
        1000,
        MAX_WIRE_FIELDS - 999,
        8_000_000,
    ),
    Kind(
        "gRPC embeddings",
        partial(rpc, "Embed", pb.EmbedRequest(prompts=[{"text": prose(PROMPT_BYTES)}])),
        32,
        2048,
        16_000,
    ),
    Kind(
        "gRPC scoring",
        lambda size: rpc(
            "Generate",
            pb.GenerateRequest(
                prompt={"token_ids": {"ids": ids(size)}}, sampling={"max_tokens": 1, "prompt_logprobs": 20}
            ),
        ),
        1000,
        47_000,
        100_000,
    ),
]


@dataclass
class Result:
    size: int
    outcome: str
    cpu_s: float
    memory_mib: float
    gap_ms: float

    def is_over(self) -> bool:
        is_refused = self.outcome in ("400", "413", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")
        is_answered = is_refused or self.outcome in ("200", "OK", "health 200")
        is_slow = is_refused and self.cpu_s > MAX_REFUSAL_CPU_S
        return is_slow or not is_answered or self.memory_mib > MAX_MEMORY_MIB or self.gap_ms > MAX_GAP_MS

    def __str__(self) -> str:
        figures = f"{self.cpu_s:6.2f}{self.memory_mib:6.0f}{self.gap_ms:8.0f}"
        return f"{self.size:11,}  {self.outcome:19}{figures}{'  over' * self.is_over()}"


@contextmanager
def serving() -> Iterator[HollowServer]:
    model = locate(MODEL, weights=False)
    options = (
        *("--page-size", 64, "--max-total-tokens", 2**21, "--context-length", CONTEXT),
        *("--max-running-requests", 256, "--chunked-prefill-size", 8192, "--grpc-port", 0),
    )
    pace = {"step_s": 0.01, "vocab_size": read_json(model / "config.json")["vocab_size"], "hidden_size": HIDDEN_SIZE}
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(StringIO()),
        HollowServer(model, Path(folder), *options, **pace) as server,
    ):
        server.ready()
        chat()(server)  # Whatever is loaded on first use should count in the size at rest.
        yield server


@contextmanager
def bystander(server: HollowServer) -> Iterator[list[float]]:
    """Streams a long completion, and yields the list of the times at which its tokens arrive."""
    times, over = list[float](), threading.Event()
    body = {"prompt": "Hello", "max_tokens": CONTEXT - 9, "ignore_eos": True, "stream": True}

    def read() -> None:
        with closing(HTTPConnection("127.0.0.1", server.port, timeout=600)) as client:
            client.request("POST", "/v1/completions", json.dumps(body))
            reply = client.getresponse()
            while not over.is_set() and reply.readline():
                times.append(time.perf_counter())

    (reader := threading.Thread(target=read)).start()
    eventually(lambda: times)
    try:
        yield times
        time.sleep(0.5)  # Cleaning up after a call counts too.
        times.append(time.perf_counter())
    finally:
        over.set()
        reader.join()


def status_bytes(pid: int, name: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{name}:"))


def measure(kind: Kind) -> Iterator[Result]:
    with serving() as server:
        router = psutil.Process(server.process.pid)
        at_rest = {pid: status_bytes(pid, "VmRSS") for pid in (router.pid, *server.replicas()[0]["pids"])}
        router.rlimit(psutil.RLIMIT_DATA, (status_bytes(router.pid, "VmData") + CAP_BYTES,) * 2)
        for size in 10 * kind.usual, kind.limit, kind.past:
            call = kind.call(size)
            for pid in at_rest:
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
            with bystander(server) as times:
                cpu_s = -sum(router.cpu_times()[:2])
                outcome = call(server)
                cpu_s += sum(router.cpu_times()[:2])
            grown = max(status_bytes(pid, "VmHWM") - before for pid, before in at_rest.items())
            gap_s = max(later - earlier for earlier, later in pairwise(times))
            yield Result(
                size, "traceback" if "Traceback" in server.log else outcome, cpu_s, grown / 2**20, 1000 * gap_s
            )


def main(words: list[str]) -> int:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(f"{'call':28}{'size':>11}  {'outcome':19}{'CPU s':>6}{'MiB':>6}{'gap ms':>8}")
    is_over = False
    for kind in KINDS:
        if not words or any(word in kind.name for word in words):
            for result in list(measure(kind)):  # Until its server has stopped, stdout is redirected.
                print(f"{kind.name:28}{result}", flush=True)
                is_over |= result.is_over()
    return int(is_over)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
