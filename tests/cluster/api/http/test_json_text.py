"""What the JSON parser refuses, and that its count of values is right whatever the strings hold."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spillover.cluster.api.http import json_text
from spillover.cluster.api.http.json_text import CONTAINER_WEIGHT, MAX_DEPTH, MAX_VALUES, STRING_WEIGHT, parse
from spillover.cluster.inputs import limits
from spillover.errors import RequestError

AWKWARD = st.text('"\\,:[]{} aé🎉\n', max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | AWKWARD,
    lambda inner: st.lists(inner, min_size=1, max_size=5) | st.dictionaries(AWKWARD, inner, min_size=1, max_size=5),
)


@pytest.fixture(params=[json_text.MAX_NATIVE_VALUES, 0], ids=["native", "yielding"])
def either_parser(request, monkeypatch):
    monkeypatch.setattr(json_text, "MAX_NATIVE_VALUES", request.param)


def weight(value):
    if isinstance(value, dict):
        return weight([*value, *value.values()])
    if isinstance(value, list):
        return CONTAINER_WEIGHT + sum(map(weight, value))
    return STRING_WEIGHT if isinstance(value, str) else 1


@patch.object(json_text, "MAX_NATIVE_VALUES", 0)
@settings(derandomize=True, deadline=None, max_examples=200)
@given(VALUES, st.sampled_from([None, 0, 9]), st.booleans())
def test_a_body_is_read_at_the_limit_and_refused_past_it(value, indent, ascii_only):
    text = f" {json.dumps(value, indent=indent, ensure_ascii=ascii_only)}\r\n".encode()
    with patch.object(json_text, "MAX_VALUES", weight(value)):
        assert json.dumps(parse(text)) == json.dumps(value)
    with patch.object(json_text, "MAX_VALUES", weight(value) - 1), pytest.raises(RequestError, match="too many values"):
        parse(text)


@pytest.mark.parametrize(("item", "cost"), [("0", 1), ('""', STRING_WEIGHT), ("[]", CONTAINER_WEIGHT)])
def test_too_many_values_are_refused_unparsed_unless_they_are_text(item, cost):
    items = f"{item}," * (MAX_VALUES // cost)
    with (
        patch.multiple(json_text, from_json=None, msgspec=None),
        pytest.raises(RequestError, match=f"the limit is {MAX_VALUES}"),
    ):
        parse(f"[{items}0]".encode())
    assert parse(json.dumps([items]).encode()) == [items]


def test_the_limit_leaves_room_for_the_largest_calls():
    prompt = [0] * (limits.MAX_PROMPT_TOKENS // limits.MAX_PROMPTS)
    message = {"role": "user", "content": [{"type": "text", "text": "a"}]}
    assert weight(prompt) * limits.MAX_PROMPTS < MAX_VALUES
    assert weight(message) * limits.MAX_MESSAGES < MAX_VALUES


@pytest.mark.parametrize(
    "value", [b"NaN", b"Infinity", b"-Infinity", b'"\\ud800"', b'"\\udc00"', b'{"\\ud800a": 1}', b'"\xed\xa0\x80"']
)
def test_nan_and_lone_surrogates_are_refused(either_parser, value):
    with pytest.raises(RequestError, match="not valid JSON"):
        parse(b'{"a": %b}' % value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_saved_on_windows_is_read(either_parser, encoding):
    assert parse('{"prompt": "é"}\r\n'.encode(encoding)) == {"prompt": "é"}


def test_nesting_is_allowed_up_to_the_limit(either_parser):
    def nested(depth):
        return b"[" * depth + b"]" * depth

    assert parse(nested(MAX_DEPTH)) == json.loads(nested(MAX_DEPTH))
    for depth in MAX_DEPTH + 2, 10_000, 100_000:
        with pytest.raises(RequestError, match=f"the limit is {MAX_DEPTH} levels"):
            parse(nested(depth))
