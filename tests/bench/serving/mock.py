"""A server that speaks the wire formats of vLLM, SGLang, LMDeploy and Triton, and fails on cue."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CUT = object()  # among a stream's events: the connection breaks here


def word_tokenizer(folder):
    """A byte-level BPE that knows a few hundred words, "word" among them."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    words = [a + b + c for a in "bcdfgklm" for b in "aeiou" for c in "nprstz"]
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([" " + " ".join([*words, "word"])], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def event(value):
    return f"data: {value if isinstance(value, str) else json.dumps(value)}\n\n"


def answer(route, body):
    """A whole reply, or a list of events. The server counts 1,000 prompt tokens, of which 100 are cached."""
    if "/v2/" in route:
        if route.endswith("_stream"):
            return [event({"model_name": "ensemble", "text_output": " word"})] * body["max_tokens"]
        return {"text_output": " word" * body["max_tokens"]}
    if route == "/generate":
        length = body["sampling_params"]["max_new_tokens"]
        meta = {"prompt_tokens": 1000, "cached_tokens": 100, "finish_reason": None}
        replies = [{"text": " word" * n, "meta_info": meta | {"completion_tokens": n}} for n in range(1, length + 1)]
        replies[-1]["meta_info"]["finish_reason"] = {"type": "length", "length": length}
        return [*map(event, replies), event("[DONE]")] if body["stream"] else replies[-1]
    length, is_chat = body["max_tokens"], "messages" in body
    usage = {"prompt_tokens": 1000, "completion_tokens": length, "prompt_tokens_details": {"cached_tokens": 100}}

    def choice(text, finish_reason=None, key="delta", **more):
        content = {key: {"content": text, **more}} if is_chat else {"text": text}
        return {"choices": [{"index": 0, **content, "finish_reason": finish_reason}], "usage": None}

    if not body["stream"]:
        return choice(" word" * length, "length", "message", role="assistant") | {"usage": usage}
    chunks = [choice("", role="assistant")] * is_chat + [choice(" word")] * length + [choice("", "length")]
    return [": ping\n\n", *map(event, [*chunks, {"choices": [], "usage": usage}, "[DONE]"])]


class Mock(ThreadingHTTPServer):
    """`reply` is as `answer`, and may also give a status with a reply."""

    request_queue_size = 256

    def __init__(self, tokenizer_folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.card = {"id": "mock", "root": str(tokenizer_folder), "max_model_len": 2048}
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def reset(self):
        self.reply, self.routes, self.bodies, self.keys = answer, [], [], set()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client hangs up on a stream that has failed."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.keys.add(self.headers["Authorization"])
        self._send(*((200, {"data": [self.server.card]}) if self.path == "/v1/models" else (404, {})))

    def do_POST(self):
        self.server.keys.add(self.headers["Authorization"])
        self.server.routes.append(self.path)
        if not (content := self.rfile.read(int(self.headers["Content-Length"]))):
            return self._send(200, {})
        self.server.bodies.append(body := json.loads(content))
        reply = self.server.reply(self.path, body)
        return self._send(*(reply if isinstance(reply, tuple) else (200, reply)))

    def _send(self, status, reply):
        is_whole = isinstance(reply, dict)
        self.send_response(status)
        self.send_header("Content-Type", "application/json" if is_whole else "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.end_headers()
        for piece in [json.dumps(reply)] if is_whole else reply:
            if piece is CUT:
                self.close_connection = True
                return
            data = piece.encode() if isinstance(piece, str) else piece
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
