"""Batches, samples, echo, stops and constraints, through the `openai` package on a real server."""

import json
import math
import re
from typing import Literal

import pydantic
import pytest
import torch

from spillover.cluster.inputs.tokenizer import Tokenizer
from tests.cluster.server import MODEL, PAGE, tiers
from tests.models import Reference

HELLO = [{"role": "user", "content": "Hello"}]

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's view of /v1/completions


def complete(server, prompt, extra=None, **fields):
    """The whole reply, once its stream has been seen to add up to it."""
    request = {"model": MODEL, "prompt": prompt, "seed": 1, **fields, "extra_body": extra}
    whole = server.openai.completions.create(**request)
    *chunks, last = server.openai.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert [choice.index for choice in whole.choices] == list(range(len(whole.choices)))
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        if choice.logprobs:
            assert [token for part in parts for token in part.logprobs.tokens] == choice.logprobs.tokens
            assert [offset for part in parts for offset in part.logprobs.text_offset] == choice.logprobs.text_offset
    assert (last.usage.prompt_tokens, last.usage.total_tokens) == (whole.usage.prompt_tokens, whole.usage.total_tokens)
    return whole


def say(server, text, extra=None, **fields):
    """Makes the model write this text, a byte a token."""
    return complete(server, "so", {"choice": [text], **(extra or {})}, **{"max_tokens": 100, **fields}).choices[0]


@pytest.fixture(scope="module")
def reference(tiny):
    return Reference(tiny)


def test_four_samples_are_four_choices_and_one_prompt_charge(server, prompt):
    names = "prompt_tokens_total", "generation_tokens_total"
    before = list(map(server.metric, names))
    usage = server.complete(prompt, 6, n=4)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(prompt), 24)
    assert list(map(server.metric, names)) == [before[0] + len(prompt), before[1] + 24]

    texts = [choice.text for choice in complete(server, prompt, {"ignore_eos": True}, n=4).choices]
    assert len(set(texts)) == 4
    assert texts[2] == complete(server, prompt, {"ignore_eos": True}, seed=3).choices[0].text


@pytest.mark.parametrize("prompts", [["one", "two", "three"], [[11, 12], [13]]])
def test_a_batch_gives_each_prompts_samples_in_turn(server, prompts):
    alone = [choice.text for prompt in prompts for choice in complete(server, prompt, n=2).choices]
    batch = complete(server, prompts, n=2)
    assert [choice.text for choice in batch.choices] == alone
    assert batch.usage.prompt_tokens == sum(map(len, prompts))


def test_a_chat_gives_several_samples(server):
    request = {"model": MODEL, "messages": HELLO, "n": 3, "seed": 1, "max_tokens": 8}
    streamed = [chunk.choices[0] for chunk in server.openai.chat.completions.create(**request, stream=True)]
    for choice in server.openai.chat.completions.create(**request).choices:
        deltas = [each.delta for each in streamed if each.index == choice.index]
        assert (deltas[0].role, "".join(delta.content for delta in deltas)) == ("assistant", choice.message.content)


def test_an_echo_scores_the_prompt_as_transformers_does_cold_and_cached(server, reference, prompt):
    with torch.inference_mode():
        rows = reference.model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    expected = [row[token].item() for row, token in zip(rows, prompt[1:], strict=True)]
    for _ in "cold", "cached":
        reply = complete(server, prompt, echo=True, logprobs=2, max_tokens=0)
        (choice,) = reply.choices
        assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", 0)
        assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
        likeliest = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        assert likeliest == pytest.approx(rows.max(-1).values.tolist(), abs=1e-3)
        assert tiers(server.complete(prompt)) == {"device": 3 * PAGE}

    first, *scored = server.complete(prompt, prompt_logprobs=1)["choices"][0]["prompt_logprobs"]
    assert first is None
    values = [entry[str(token)]["logprob"] for entry, token in zip(scored, prompt[1:], strict=True)]
    assert values == pytest.approx(expected, abs=1e-3)
    assert all(entry[str(row.argmax().item())]["rank"] == 1 for entry, row in zip(scored, rows, strict=True))


def test_an_echo_puts_the_prompt_before_the_output(server):
    choice = say(server, "né", echo=True, logprobs=0)
    assert choice.text == "soné"
    assert choice.logprobs.text_offset[:4] == [0, 1, 2, 3]
    assert complete(server, "so", echo=True, max_tokens=0).choices[0].text == "so"


def test_logprobs_under_top_k_of_one_are_the_models_own(server, reference, prompt):
    logprobs = complete(server, prompt, {"top_k": 1, "ignore_eos": True}, logprobs=20, max_tokens=4).choices[0].logprobs
    assert logprobs.token_logprobs == pytest.approx(reference.greedy(prompt, 4)[1], abs=1e-3)
    assert all(len(top) == 20 and all(map(math.isfinite, top.values())) for top in logprobs.top_logprobs)


def test_cjk_and_emoji_cut_at_every_length_keep_parity_and_their_bytes(server):
    text = "好é🎉"
    request = {"model": MODEL, "messages": HELLO, "logprobs": True, "extra_body": {"choice": [text]}}
    for cut in range(1, len(text.encode()) + 1):
        (whole,) = server.openai.chat.completions.create(**request, max_tokens=cut).choices
        chunks = list(server.openai.chat.completions.create(**request, max_tokens=cut, stream=True))
        *early, last = [chunk.choices[0].delta.content for chunk in chunks]
        assert "\ufffd" not in "".join(early)
        assert "".join(early) + last == whole.message.content == text.encode()[:cut].decode(errors="replace")
        assert bytes(byte for entry in whole.logprobs.content for byte in entry.bytes) == text.encode()[:cut]
        assert chunks[-1].choices[0].finish_reason == whole.finish_reason


@pytest.mark.parametrize(
    ("fields", "extra", "shown", "finish_reason", "matched"),
    [
        ({"stop": ["three", "two"]}, {}, "one ", "stop", "two"),
        ({"stop": ["wo t", "two t"]}, {}, "one ", "stop", "two t"),
        ({"stop": "two!", "max_tokens": 7}, {}, "one two", "length", None),
        ({"stop": "two"}, {"include_stop_str_in_output": True}, "one two", "stop", "two"),
        ({"stop": "two"}, {"no_stop_trim": True}, "one two", "stop", "two"),
        ({"stop": " "}, {"min_tokens": 5}, "one two", "stop", " "),
    ],
)
def test_stop_strings(server, fields, extra, shown, finish_reason, matched):
    choice = say(server, "one two three", extra, **fields)
    assert (choice.text, choice.finish_reason) == (shown, finish_reason)
    assert choice.stop_reason == choice.matched_stop == matched


def test_bias_penalties_and_min_tokens_reach_the_sampler(server, tiny):
    a, b, start, end = Tokenizer(tiny).encode("ab<|start|><|end|>")

    def write(bias, **fields):
        reply = server.post(prompt="so", max_tokens=12, temperature=0, logit_bias=bias, **fields)
        return reply.raise_for_status().json()["choices"][0]["text"]

    assert write({a: 100}) == "a" * 12
    assert write({a: 100, b: 50}, repetition_penalty=100).startswith("ab")
    assert write({a: 100, b: 97}, frequency_penalty=2) != write({a: 100, b: 97})
    assert write({end: 100, a: 50}, min_tokens=3) == "aaa"
    assert (write({start: 100}), write({start: 100}, skip_special_tokens=False)) == ("", "<|start|>" * 12)
    assert (
        complete(server, "so", {"min_p": 1.0}).choices[0].text == complete(server, "so", temperature=0).choices[0].text
    )


def test_token_ids_and_running_usage_are_given_on_request(server, reference, prompt):
    extra = {"return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True}
    request = {"model": MODEL, "prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 0, "extra_body": extra}
    (choice,) = server.openai.completions.create(**request).choices
    assert (choice.prompt_token_ids, choice.token_ids) == (prompt, reference.greedy(prompt, 4)[0])
    assert choice.logprobs.tokens == [f"token_id:{token}" for token in choice.token_ids]
    chunks = server.openai.completions.create(**request, stream=True, stream_options={"continuous_usage_stats": True})
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 4]


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]
    is_sure: bool


def test_the_client_parses_a_reply_into_its_own_class(server):
    reply = server.openai.chat.completions.parse(model=MODEL, messages=HELLO, response_format=Verdict, seed=1)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


SEVEN = {"enum": [77]}
SPELLINGS = [
    {"response_format": {"type": "json_schema", "json_schema": {"name": "seven", "schema": SEVEN}}},
    {"response_format": {"type": "json_object"}, "guided_json": SEVEN},
    {"json_schema": json.dumps(SEVEN)},
    {"structured_outputs": {"json": SEVEN}},
    {"regex": "7{2}"},
    {"guided_regex": "7{2}"},
    {"structured_outputs": {"regex": "7{2}"}},
    {"guided_choice": ["77"]},
    {"structured_outputs": {"choice": ["77"]}},
    {"ebnf": 'root ::= "7" "7"'},
    {"guided_grammar": 'start: "7" "7"'},
    {"structured_outputs": {"grammar": 'start: "7" "7"'}},
]


@pytest.mark.parametrize("spelling", SPELLINGS, ids=json.dumps)
def test_each_spelling_of_a_constraint_is_enforced(server, spelling):
    (choice,) = server.openai.chat.completions.create(model=MODEL, messages=HELLO, extra_body=spelling).choices
    assert (choice.message.content.strip(), choice.finish_reason) == ("77", "stop")


@pytest.mark.parametrize(
    "extra", [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}]
)
def test_json_object_begins_an_object(server, extra):
    assert re.match(r'\s*\{\s*("|\}|$)', complete(server, "so", extra, max_tokens=40).choices[0].text)
