"""A name tells apart all that KV depends on, and the tree, the router and the trace agree on it."""

import json
import struct

import pytest
from blake3 import blake3
from hypothesis import example, given, settings
from hypothesis import strategies as st

from spillover.clock import Clock
from spillover.cluster.router.routing import Routing
from spillover.cluster.telemetry import trace
from spillover.hicache.cache import Cache, MatchStatus
from spillover.hicache.config import CacheConfig
from spillover.hicache.names import Namespace, Span, chain_seed, count_tokens, pack_pages, pack_tokens, page_names
from spillover.hicache.routing_keys import page_keys
from spillover.hicache.transfers import Done
from spillover.workers.messages import Generate, Sampling
from tests.simulation.replica import SimulatedReplica

pytestmark = pytest.mark.quick

PAGE = 4
ROOT = bytes(32)
# The first three differ only in their first or last byte, and the last is made of words that could be token ids.
DIGESTS = [b"\7" * 32, b"\6" + b"\7" * 31, b"\7" * 31 + b"\6", bytes(32)]
seeded = settings(derandomize=True, deadline=None, database=None)


@st.composite
def prompts(draw):
    """Tokens and spans. As with an image, a span's digest settles its length."""
    tokens, spans = [], []
    for part in draw(st.lists(st.sampled_from([0, 0, 2**31 - 1, *DIGESTS]), min_size=1, max_size=10)):
        if isinstance(part, bytes):
            spans.append(Span(len(tokens), len(tokens) + [5, 5, 5, 1][DIGESTS.index(part)], part))
        tokens += [0] * (spans[-1].end - len(tokens)) if isinstance(part, bytes) else [part]
    return tokens, spans


def joined(first, second):
    shift = len(first[0])
    return first[0] + second[0], first[1] + [Span(s.start + shift, s.end + shift, s.digest) for s in second[1]]


def num_alike(first, second):
    """The leading tokens whose KV is the same in both prompts."""

    def inputs(tokens, spans):
        return [(token, [span for span in spans if span.start == index]) for index, token in enumerate(tokens)]

    pairs = list(zip(inputs(*first), inputs(*second), strict=False))
    return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))


def new_cache():
    return Cache(CacheConfig(page_size=PAGE), ROOT, Clock(), device_pages=128, host_pages=0, page_bytes=1)


def serve(cache, tokens, spans, *space):
    lease = cache.open(tokens, Namespace(*space), no_store=False, spans=spans)
    assert cache.match(lease) is MatchStatus.DONE
    assert cache.grow(lease, len(tokens))
    cache.confirm(lease, len(tokens))
    cache.close(lease)
    for transfer in cache.take_transfers():
        cache.report(Done(transfer.id))
    return lease


@seeded
@given(st.lists(st.integers(0, 2**31 - 1), max_size=20), st.sampled_from(["", "é"]), st.sampled_from(["", '"']))
def test_text_for_the_base_model_keeps_the_names_that_it_was_stored_under(tokens, tenant, salt):
    names = [blake3(json.dumps([tenant, salt], separators=(",", ":")).encode(), key=ROOT).digest()]
    for end in range(PAGE, len(tokens) + 1, PAGE):
        names.append(blake3(names[-1] + struct.pack("<4I", *tokens[end - PAGE : end])).digest())
    assert page_names(chain_seed(ROOT, Namespace(tenant, salt)), tokens, PAGE) == names[1:]


def test_a_digest_is_packed_before_its_spans_first_token_as_words_that_no_token_is():
    packed = pack_tokens([1, 2], [Span(9, 12, bytes(range(32)))], start=8)
    words = bytes(byte | 0x80 * (byte % 4 == 3) for byte in range(32))
    assert packed == b"\1\0\0\0" + words + b"\2\0\0\0"


def test_no_tenant_or_salt_can_stand_in_for_an_adapter():
    spaces = [("", ""), ("", "", "a"), ("", "", "b"), ("", "a"), ("a", ""), ("", '","a'), ("", "a", "a")]
    assert len({chain_seed(ROOT, Namespace(*space)) for space in spaces}) == len(spaces)


@seeded
@given(prompts())
def test_a_page_is_packed_alike_in_the_prompt_and_alone(prompt):
    tokens, spans = prompt
    starts = range(0, len(tokens) - PAGE + 1, PAGE)
    pages = pack_pages(tokens, spans, PAGE)
    assert pages == [pack_tokens(tokens[start : start + PAGE], spans, start) for start in starts]
    assert all(count_tokens(page) == PAGE for page in pages)


@settings(seeded, max_examples=200)
@given(prompts(), prompts(), prompts())
@example(([0] * 3, []), ([0] * 5, [Span(0, 5, DIGESTS[0])]), ([0] * 5, [Span(0, 5, DIGESTS[2])]))  # at a page's last
@example(([0] * 4, []), ([0] * 5, [Span(0, 5, DIGESTS[0])]), ([0] * 5, [Span(0, 5, DIGESTS[2])]))  # at its first
@example(([0], []), ([0], [Span(0, 1, DIGESTS[3])]), ([0] * 12, []))
def test_two_prompts_share_pages_and_parts_of_pages_exactly_as_far_as_their_kv_is_alike(start, one_end, other_end):
    first, second, cache = joined(start, one_end), joined(start, other_end), new_cache()
    names = [set(page_names(ROOT, tokens, PAGE, spans)) for tokens, spans in (first, second)]
    assert len(names[0] & names[1]) == num_alike(first, second) // PAGE
    serve(cache, *first)
    assert serve(cache, *second).cached.total == min(num_alike(first, second), len(second[0]) - 1)


def test_a_forged_collision_of_routing_keys_cannot_reach_another_namespace(monkeypatch):
    monkeypatch.setattr("spillover.hicache.routing_keys.xxh3_64_intdigest", lambda page, seed: 7)
    namespaces = [Namespace(), Namespace("tenant"), Namespace("tenant", "salt"), Namespace(adapter="ab")]
    assert len({page_keys(chain_seed(ROOT, each), [b"page"])[0] for each in namespaces}) == len(namespaces)


@settings(seeded, max_examples=40)
@given(prompt=prompts(), adapter=st.sampled_from(["", "ab"]))
def test_the_router_and_the_trace_name_pages_as_the_tree_does(tmp_path_factory, prompt, adapter):
    (tokens, spans), namespace = prompt, Namespace("tenant", "salt", adapter)
    sampling = Sampling(max_tokens=1, seed=0)
    command = Generate(request_id="", prompt=tokens, images=spans, sampling=sampling, namespace=namespace)
    path = serve(new_cache(), tokens, spans, "tenant", "salt", adapter).path
    whole = [node.name for node in path[1:]]
    tail = [node.name for node in path[-1].children if node.num_tokens == len(tokens) % PAGE]

    routing = Routing("cache_aware")
    routing.join(0, SimulatedReplica().info, "")
    assert routing.book(command, [0], 0.0).keys == [node.routing_key for node in path[1:]]

    file = tmp_path_factory.mktemp("trace") / "trace.jsonl"
    recorder = trace.Recorder(str(file), ROOT, PAGE)
    recorder.record(command, [], 0.0)
    recorder.close()
    recorder._thread.join()
    assert json.loads(file.read_text())["hash_ids"] == trace._ids(whole + tail)
