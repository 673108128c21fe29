"""Whole or streamed, by OpenAI's routes, SGLang's, gRPC or `Engine`, a request has one answer."""

from typing import NamedTuple

import pytest

from spillover import SamplingParams
from spillover.cluster.grpc.v1 import inference_pb2 as pb
from tests.cluster.inputs.test_tokenizer import save_sentencepiece
from tests.cluster.protocols import generate, grpc_request, joined, stub_of
from tests.cluster.server import Server, events
from tests.engines import start
from tests.models import CHAT_TEMPLATE, tiny_model

# The tiny model has a token for each byte, and a regex makes it spell this.
SPELT = "你好🌍é!"
PROMPT = "Say:"
_SGLANG_NAMES = {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}


class Outcome(NamedTuple):
    text: str
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int


@pytest.fixture(scope="module")
def ask(server, tiny):
    """Gives the outcome, once all six ways of asking have agreed on it."""

    def ask(**sampling):
        sampling = {"max_tokens": 40, "temperature": 0, "ignore_eos": False} | sampling
        outcomes = {
            "openai": _openai(server, sampling),
            "openai stream": _openai_stream(server, sampling),
            "sglang": _sglang(server, sampling, stream=False),
            "sglang stream": _sglang(server, sampling, stream=True),
            "grpc": _grpc(stub, sampling),
            "engine": _engine(engine, sampling),
        }
        assert len(set(outcomes.values())) == 1, outcomes
        return outcomes["grpc"]

    with stub_of(server) as stub, start(tiny) as engine:
        yield ask


def _openai(server, sampling):
    reply = server.post(prompt=PROMPT, **sampling).raise_for_status().json()
    (choice,), usage = reply["choices"], reply["usage"]
    return Outcome(choice["text"], choice["finish_reason"], usage["prompt_tokens"], usage["completion_tokens"])


def _openai_stream(server, sampling):
    reply = server.post(prompt=PROMPT, stream=True, stream_options={"include_usage": True}, **sampling)
    *chunks, last = events(reply.raise_for_status().iter_lines())
    choices, usage = [chunk["choices"][0] for chunk in chunks], last["usage"]
    text = "".join(choice["text"] for choice in choices)
    return Outcome(text, choices[-1]["finish_reason"], usage["prompt_tokens"], usage["completion_tokens"])


def _sglang(server, sampling, stream):
    reply = generate(server, PROMPT, {_SGLANG_NAMES.get(k, k): v for k, v in sampling.items()}, stream=stream)
    *earlier, last = reply if stream else [reply]
    assert all(last["text"].startswith(chunk["text"]) for chunk in earlier)
    meta = last["meta_info"]
    assert len(last["output_ids"]) == meta["completion_tokens"]
    return Outcome(last["text"], meta["finish_reason"]["type"], meta["prompt_tokens"], meta["completion_tokens"])


def _grpc(stub, sampling):
    whole = joined(stub.Generate(grpc_request(PROMPT, sampling)))
    reason, usage = pb.FinishReason.Name(whole.finish.reason).removeprefix("FINISH_REASON_"), whole.finish.usage
    assert len(whole.token_ids) == usage.completion_tokens
    return Outcome(whole.text, reason.lower(), usage.prompt_tokens, usage.completion_tokens)


def _engine(engine, sampling):
    done = engine.generate(PROMPT, SamplingParams(**sampling))
    return Outcome(done.text, done.finish_reason, done.prompt_tokens, len(done.token_ids))


@pytest.mark.parametrize("max_tokens", range(1, len(SPELT.encode())))
def test_cjk_and_emoji_cut_anywhere(ask, max_tokens):
    text = SPELT.encode()[:max_tokens].decode(errors="replace")
    assert ask(regex=SPELT, max_tokens=max_tokens) == (text, "length", len(PROMPT), max_tokens)


def test_text_that_ends_by_itself(ask):
    assert ask(regex=SPELT)[:2] == (SPELT, "stop")


@pytest.mark.parametrize(
    ("stop", "max_tokens", "text", "finish_reason", "completion_tokens"),
    [
        pytest.param(["好🌍"], 40, "你", "stop", 10, id="spanning tokens"),
        pytest.param(["🌍", "好🌍"], 40, "你", "stop", 10, id="overlapping"),
        pytest.param(["你"], 40, "", "stop", 3, id="at the start"),
        pytest.param(["🌍"], 10, "你好", "stop", 10, id="on the last token"),
        pytest.param(["好🌍é"], 10, "你好🌍", "length", 10, id="nearly, at the limit"),
        pytest.param(["好🌍x"], 12, "你好🌍é", "length", 12, id="nearly, before the limit"),
    ],
)
def test_stop_strings(ask, stop, max_tokens, text, finish_reason, completion_tokens):
    assert ask(regex=SPELT, stop=stop, max_tokens=max_tokens) == (text, finish_reason, len(PROMPT), completion_tokens)


def test_each_sampling_option_means_the_same(ask):
    seeded = {"temperature": 1.5, "seed": 3, "ignore_eos": True}
    changes = [{}, {"seed": 4}, {"temperature": 0.7}, {"top_k": 3}, {"top_p": 0.3}, {"min_p": 0.4}]
    changes += [{"presence_penalty": -2}, {"frequency_penalty": 2}, {"repetition_penalty": 0.2}]
    plain, *changed = [ask(**seeded | change).text for change in changes]
    assert plain not in changed


def test_a_chats_answer_drops_the_leading_space_that_a_continuation_keeps(tmp_path):
    word, messages = 285, [{"role": "user", "content": "a"}]  # The word is "▁a".
    model = save_sentencepiece(tiny_model(tmp_path / "model", vocab_size=word + 2), CHAT_TEMPLATE)
    sampling = {"max_tokens": 2, "logit_bias": {word: 100}}
    with Server(model, tmp_path) as server, start(model) as engine:
        server.ready()

        def chat(**fields):
            reply = server.http.post("/v1/chat/completions", json={"messages": messages, **sampling, **fields})
            return reply.json()["choices"][0]["message"]["content"]

        assert chat() == engine.chat(messages, SamplingParams(**sampling)).text == "a a"
        assert chat(continue_final_message=True) == engine.generate("a", SamplingParams(**sampling)).text == " a a"
