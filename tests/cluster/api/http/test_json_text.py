"""A body parsed in slices is the body parsed whole, and its limits hold."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spillover.cluster.api.http import json_text
from spillover.cluster.api.http.json_text import MAX_CONTAINERS, MAX_DEPTH, MAX_VALUES, SLICE_BYTES, parse
from spillover.errors import RequestError

AWKWARD = st.text('"\\,:[]{} aé🎉\n', max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | AWKWARD,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(AWKWARD, inner, max_size=5),
)


def outcome(text, slice_bytes):
    try:
        return json.dumps(parse(text, slice_bytes))
    except RequestError:
        return "refused"


@settings(derandomize=True, deadline=None, max_examples=300)
@given(VALUES, st.integers(1, 40), st.sampled_from([None, 0, 9]), st.booleans())
def test_slices_add_up_to_the_whole(value, slice_bytes, indent, ascii_only):
    text = f" {json.dumps(value, indent=indent, ensure_ascii=ascii_only)}\r\n".encode()
    assert outcome(text, slice_bytes) == json.dumps(value)


@settings(derandomize=True, deadline=None, max_examples=500)
@given(VALUES, st.integers(1, 20), st.data())
def test_a_damaged_text_fares_the_same_in_slices(value, slice_bytes, data):
    text = json.dumps([value, {"a": value}]).encode()
    place = data.draw(st.integers(0, len(text)))
    damage = data.draw(st.sampled_from([b"", b",", b"]", b"}", b"[", b'"', b"\\", b":", b"NaN", b"\xff", b"\\ud800"]))
    text = text[:place] + damage + text[place + data.draw(st.integers(0, 1)) :]
    assert outcome(text, slice_bytes) == outcome(text, SLICE_BYTES)


def test_the_native_parser_never_gets_more_than_a_slice(monkeypatch):
    sizes, whole = [], json_text._whole
    monkeypatch.setattr(json_text, "_whole", lambda text: sizes.append(len(text)) or whole(text))
    body = {"prompt": [list(range(100_000)), *[[7] * 50] * 5000], "messages": [{"content": "a, b"}] * 20_000}
    assert parse(json.dumps(body).encode()) == body
    assert max(sizes) <= SLICE_BYTES + 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(encoding):
    assert parse('{"prompt": "é"}\r\n'.encode(encoding)) == {"prompt": "é"}


@pytest.mark.parametrize("padding", [0, SLICE_BYTES])
def test_nesting_is_allowed_up_to_the_limit(padding):
    def nested(depth):
        return b"[" * depth + b" " * padding + b"]" * depth

    assert parse(nested(MAX_DEPTH)) == json.loads(nested(MAX_DEPTH))
    for depth in MAX_DEPTH + 2, 10_000, 100_000:
        with pytest.raises(RequestError, match=f"the limit is {MAX_DEPTH} levels"):
            parse(nested(depth))


@pytest.mark.parametrize(("item", "limit"), [(b"0,", MAX_VALUES), (b"[],", MAX_CONTAINERS)])
def test_too_many_values_are_refused_unless_they_are_text(item, limit):
    with pytest.raises(RequestError, match=f"the limit is {limit}"):
        parse(b"[" + item * limit + b"0]")
    assert parse(b'["' + item * limit + b'"]') == [item.decode() * limit]
