"""Penalties, prompt log-probabilities and structured output, through an engine with the tiny model."""

import json
import math
import re
import threading
from dataclasses import replace

import jsonschema
import msgspec
import pytest
import torch
from transformers import MinNewTokensLengthLogitsProcessor, RepetitionPenaltyLogitsProcessor

from spillover import RequestError, SamplingParams
from spillover.cluster.inputs.preprocessor import Preprocessor, RequestInput
from tests.engines import PAGE, ask, assert_clean, delay_masks, greedy, prompt, start, tiers

pytestmark = pytest.mark.slow

START, END = 256, 257
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["a", "é"]}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
PROCESSINGS = [
    {"presence_penalty": 2},
    {"frequency_penalty": -1.5},
    {"repetition_penalty": 1.8},
    {"logit_bias": {7: 3.5, 9: 4}},
    {"logit_bias": {END: 100}, "min_tokens": 5},
    {"presence_penalty": -2, "frequency_penalty": 0.4, "repetition_penalty": 0.8, "logit_bias": {3: 2}},
]


@pytest.fixture(scope="module", params=[1, 2], ids=["tp1", "tp2"])
def engine(request, tiny):
    """Prompts take several chunks, and a few long requests overflow the pool."""
    with start(tiny, tp_size=request.param, chunked_prefill_size=24, max_total_tokens=14 * PAGE) as engine:
        yield engine


one_rank = pytest.mark.parametrize("engine", [1], ids=["tp1"], indirect=True)


@torch.inference_mode()
def reference_logits(reference, tokens):
    return reference.model(torch.tensor([tokens])).logits[0]


def assert_processed(reference, tokens, params, completion):
    """Each token is the best by transformers' processors and OpenAI's formula, and its logprob is the model's own."""
    output = completion.token_ids
    for index, logits in enumerate(reference_logits(reference, tokens + output)[len(tokens) - 1 : -1]):
        assert completion.logprobs[index].chosen == pytest.approx(
            logits.log_softmax(-1)[output[index]].item(), abs=1e-3
        )
        ids, scores = torch.tensor([tokens + output[:index]]), logits.clone().unsqueeze(0)
        for token, bias in (params.logit_bias or {}).items():
            scores[0, token] += bias
        scores = RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty or 1))(ids, scores)
        counts = ids[0, len(tokens) :].bincount(minlength=len(logits))
        scores = scores - params.presence_penalty * (counts > 0) - params.frequency_penalty * counts
        scores = MinNewTokensLengthLogitsProcessor(len(tokens), params.min_tokens, END)(ids, scores)[0]
        assert scores[output[index]] >= scores.max() - 1e-3, index


def assert_scored(reference, tokens, completion, first, num_top):
    expected = reference_logits(reference, tokens).log_softmax(-1)
    assert len(completion.prompt_logprobs) == len(tokens) - first
    for position, entry in enumerate(completion.prompt_logprobs, first):
        if position == 0:
            assert entry is None
            continue
        row = expected[position - 1]
        assert entry.chosen == pytest.approx(row[tokens[position]].item(), abs=1e-3)
        assert [value for _, value in entry.top] == pytest.approx(row.topk(num_top).values.tolist(), abs=1e-3)
        assert [value for _, value in entry.top] == pytest.approx([row[t].item() for t, _ in entry.top], abs=1e-3)


def resume(engine, tokens, params, output):
    """The rest of the output, as a replica gives it that is sent a request which another began."""
    (generation,) = Preprocessor(None).prepare([RequestInput(tokens, params)], engine.info)
    generation.output += output
    generation.command = msgspec.structs.replace(generation.command, output=output)
    return engine._complete([generation])[0]


def test_penalties_and_biases_match_the_reference_in_one_batch_under_preemption(engine, tiny_reference):
    params = [SamplingParams(max_tokens=60, temperature=0, logprobs=0, **fields) for fields in [*PROCESSINGS, {}]]
    prompts = [prompt(("steered", index), 30) for index in range(len(params))]
    before = engine.status().num_preemptions
    completions = engine.generate_batch(prompts, params)
    assert assert_clean(engine).num_preemptions > before
    for tokens, each, completion in zip(prompts, params, completions, strict=True):
        assert_processed(tiny_reference, tokens, each, completion)
        plain = tiny_reference.greedy(tokens, len(completion.token_ids))[0]
        assert (completion.token_ids == plain) == (each is params[-1])
    ask(engine, tiny_reference, prompt("in a row that was steered", 20))


@pytest.mark.parametrize(
    "fields",
    [
        PROCESSINGS[-1] | {"min_p": 0.1},
        {"logit_bias": {END: 100}, "min_tokens": 12},
        {"json_schema": PERSON, "frequency_penalty": 1},
    ],
    ids=["penalties", "min_tokens", "schema"],
)
def test_a_request_that_is_resumed_goes_on_as_it_would_have(engine, fields):
    tokens, params = prompt("resumed", 20), SamplingParams(max_tokens=40, seed=3, prompt_logprobs=0, **fields)
    whole = engine.generate(tokens, params)
    for cut in (1, 9, len(whole.token_ids) - 1):
        rest = resume(engine, tokens, params, whole.token_ids[:cut])
        assert (rest.token_ids, rest.finish_reason) == (whole.token_ids[cut:], whole.finish_reason)
        assert not rest.prompt_logprobs  # They went out with the first token.


@one_rank
def test_nothing_stops_a_request_before_min_tokens(engine):
    a = engine.tokenizer.encode("a")[0]
    params = SamplingParams(max_tokens=9, temperature=0, min_tokens=4, logit_bias={a: 100})
    by_string = engine.generate("x", replace(params, stop="a"))
    assert (by_string.text, len(by_string.token_ids), by_string.matched_stop) == ("aaaa", 5, "a")
    by_token = engine.generate("x", replace(params, stop_token_ids=[a]))
    assert (by_token.token_ids.index(a), by_token.matched_stop) == (4, a)
    by_end = engine.generate("x", replace(params, logit_bias={END: 100}))
    assert (by_end.token_ids.index(END), by_end.matched_stop) == (4, END)


@pytest.mark.parametrize("length", [1, 2, PAGE, 24, 25, 4 * PAGE + 1, 14 * PAGE])
def test_prompt_logprobs_are_the_same_cold_and_cached(engine, tiny_reference, length):
    tokens = prompt(("scored", length), length)
    for _ in range(2):
        completion = engine.generate(tokens, SamplingParams(max_tokens=0, prompt_logprobs=3))
        assert_scored(tiny_reference, tokens, completion, 0, 3)
        assert (completion.token_ids, completion.finish_reason, tiers(completion)) == ([], "length", {})
        assert all(math.isfinite(entry.chosen) for entry in completion.prompt_logprobs[1:])
    assert_clean(engine)


@pytest.mark.parametrize("first", [1, 2 * PAGE, 2 * PAGE + 1, 2 * PAGE + 5, 59, 60])
def test_what_comes_before_the_first_scored_token_is_taken_from_the_cache(engine, tiny_reference, first):
    tokens = prompt(("partly scored", first), 60)
    assert engine.generate(tokens, SamplingParams(max_tokens=0)).prompt_logprobs is None
    engine.flush_cache("device")
    completion = engine.generate(tokens, replace(greedy(), prompt_logprobs=1, prompt_logprobs_from=first))
    assert_scored(tiny_reference, tokens, completion, first, 1)
    tiny_reference.assert_same(tokens, completion)
    assert completion.cached.host == completion.cached.total == first - 1


def test_prompt_logprobs_are_the_same_after_preemption(engine, tiny_reference):
    """The two fill the pool, and the first needs another page while the second is still being scored."""
    before = engine.status().num_preemptions
    prompts = [prompt("decoding", 2 * PAGE - 4), prompt("preempted", 12 * PAGE)]
    _, scored = engine.generate_batch(prompts, [greedy(20), SamplingParams(max_tokens=0, prompt_logprobs=2)])
    assert_scored(tiny_reference, prompts[1], scored, 0, 2)
    assert assert_clean(engine).num_preemptions > before


def test_a_scored_prompt_is_cached_for_the_next_request(engine, tiny_reference):
    tokens = prompt("scored, then plain", 50)
    [delta] = engine.stream(tokens, SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert (delta.token, delta.finish_reason, len(delta.prompt_logprobs)) == (None, "length", 50)
    assert ask(engine, tiny_reference, tokens) == {"device": 49}


@one_rank
def test_a_step_may_score_more_tokens_than_are_scored_at_once(engine, tiny_reference, monkeypatch):
    monkeypatch.setattr("spillover.workers.rank.runner._SCORED_AT_ONCE", 5)
    prompts = [prompt(("sliced", index), 9) for index in range(4)]
    params = [SamplingParams(max_tokens=2, prompt_logprobs=index, prompt_logprobs_from=index) for index in range(4)]
    for index, completion in enumerate(engine.generate_batch(prompts, params)):
        assert_scored(tiny_reference, prompts[index], completion, index, index)


def test_constrained_and_free_requests_share_steps_under_preemption(engine, tiny_reference):
    constraints = [{"json_schema": PERSON}] * 3 + [
        {"regex": r"[a-f]{60}\d", "frequency_penalty": 1},
        {"choice": ["yes", "naïve 😀"]},
        {"grammar": 'start: "(" start ")" | "x"'},
        {"grammar": 'root ::= "n=" [0-9] [0-9]'},
    ]
    params = [SamplingParams(max_tokens=190, seed=seed, **fields) for seed, fields in enumerate(constraints)]
    prompts = [prompt(("constrained", index), 2 * PAGE) for index in range(len(params) + 1)]
    before = engine.status().num_preemptions
    free, *completions = engine.generate_batch(prompts, [greedy(60), *params])
    assert assert_clean(engine).num_preemptions > before
    tiny_reference.assert_same(prompts[0], free)
    assert {completion.finish_reason for completion in completions} == {"stop"}
    *people, letters, choice, brackets, number = (completion.text for completion in completions)
    for person in people:
        jsonschema.validate(json.loads(person), PERSON)
    assert re.fullmatch(r"[a-f]{60}\d", letters)
    assert choice in ("yes", "naïve 😀")
    assert brackets == "(" * brackets.index("x") + "x" + ")" * brackets.index("x")
    assert re.fullmatch("n=[0-9]{2}", number)
    for tokens, each, completion in zip(prompts[1:], params, completions, strict=True):
        assert engine.generate(tokens, each).token_ids == completion.token_ids


@one_rank
def test_a_token_that_is_redone_for_a_late_mask_changes_nothing(engine, tiny_reference, monkeypatch):
    tokens = prompt("late", 2 * PAGE)
    # With this bias a token drawn without its mask is a letter too, so counting it for the penalty would show.
    bias = dict.fromkeys(engine.tokenizer.encode("abcdefgh"), 50)
    params = SamplingParams(
        max_tokens=40, seed=1, regex="[a-h]{20}", frequency_penalty=2, logit_bias=bias, prompt_logprobs=0
    )
    expected = engine.generate(tokens, params, no_store=True)
    engine.flush_cache()  # In a full pool, the learned policy may evict this answer before earlier tests' pages.
    drops = delay_masks(engine, monkeypatch)
    late, _ = engine.generate_batch([tokens, [1]], [params, greedy(100)])
    assert any(drops)
    assert late.token_ids == expected.token_ids
    assert_scored(tiny_reference, tokens, late, 0, 0)
    assert ask(engine, tiny_reference, tokens + late.token_ids) == {"device": 2 * PAGE + 20}


@one_rank
@pytest.mark.parametrize(
    ("fields", "text"),
    [({}, ""), ({"min_tokens": 2}, "aa"), ({"min_tokens": 6}, "aaaa"), ({"ignore_eos": True}, "aaaa")],
    ids=repr,
)
def test_an_end_token_is_put_off_only_as_far_as_the_grammar_allows(engine, fields, text):
    completion = engine.generate("x", SamplingParams(max_tokens=9, regex="a{0,4}", logit_bias={END: 100}, **fields))
    assert (completion.text, completion.finish_reason) == (text, "stop")


@one_rank
def test_a_grammar_can_name_special_tokens(engine):
    params = SamplingParams(max_tokens=9, grammar=f'start: <|start|> "a" <[{START}]>')
    assert engine.generate("x", params).text == "a"
    shown = engine.generate("x", replace(params, skip_special_tokens=False))
    assert (shown.text, shown.token_ids[-1]) == ("<|start|>a<|start|>", END)
    assert engine.generate("x", replace(params, skip_special_tokens=False, include_stop_text=True)).text.endswith(
        "|end|>"
    )


@one_rank
def test_json_cannot_be_padded_for_ever(engine):
    space, brace = engine.tokenizer.encode(" }")
    params = SamplingParams(max_tokens=99, json_schema={"type": "object"}, logit_bias={space: 100, brace: 50})
    assert engine.generate("x", params).text == "{" + " " * 32 + "}"


@one_rank
def test_bad_grammars_fail_alone_beside_a_healthy_stream(engine, tiny_reference):
    chain = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(10_000)}
    tokens, healthy = prompt("healthy", 10), []
    thread = threading.Thread(target=lambda: healthy.append(engine.generate(tokens, greedy(60))))
    thread.start()
    for fields, message in [
        ({"regex": "(a"}, "regex cannot be compiled.*unclosed group"),
        ({"regex": r"[^\s\S]"}, "no token can match"),
        ({"grammar": "start: missing"}, "grammar cannot be compiled.*missing"),
        ({"grammar": ""}, "grammar cannot be compiled"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$defs": chain | {"d10000": {}}, "$ref": "#/$defs/d0"}}, "json_schema is too complex"),
    ]:
        with pytest.raises(RequestError, match=message):
            engine.generate("x", SamplingParams(max_tokens=5, **fields))
    thread.join()
    tiny_reference.assert_same(tokens, healthy[0])
    assert engine.generate("x", SamplingParams(max_tokens=5, choice=["ok"])).text == "ok"
    assert_clean(engine)


@one_rank
def test_an_output_that_breaks_its_grammar_is_not_resumed(engine):
    with pytest.raises(RequestError, match="regex cannot be followed"):
        resume(engine, [1], SamplingParams(max_tokens=9, regex="a+"), engine.tokenizer.encode("ab"))
    assert_clean(engine)
