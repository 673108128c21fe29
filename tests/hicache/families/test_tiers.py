"""Each family gives transformers' answer after every kind of hit, and to the bit the answer that it gives with none.

A test with `is_wrong` runs once more with one wrong page in its hit, and the same comparison must then fail. A
family's engines, one for each TP size, serve all of its tests and share a store. Each test has a salt of its own.
"""

from contextlib import ExitStack
from functools import cache

import pytest

from spillover import SamplingParams
from spillover.hicache.cache import Cache
from tests.engines import PAGE, assert_clean, delay_masks, greedy, prompt, start, tiers
from tests.exactness import answer
from tests.forked_ranks import ForkedRank, start_fork_server
from tests.hicache.families.cases import FAMILIES, NUM_PAGES, TOKENS, TOLERANCE, Model
from tests.hicache.families.wrong_pages import Resumptions, spoil_in_host_pool, spoil_in_store, stored_object
from tests.hicache.ranks import SECRET
from tests.pictures import user_turn
from tests.workers.models.vision import cases as images

pytestmark = pytest.mark.slow

WHOLE_PAGES = NUM_PAGES * PAGE
right_and_wrong = pytest.mark.parametrize("is_wrong", [False, True], ids=["right", "wrong page"])


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return Model(request.param, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def engines(model, store):
    """By TP size. Four ranks are more than the KV heads. Two requests fit a pool until each has six pages."""
    options = {
        "max_total_tokens": model.layout.max_tokens(2 * model.layout.num_pages(6 * PAGE, PAGE), PAGE),
        "hicache_ratio": 8,
        "chunked_prefill_size": 29,
        "speculative_algorithm": "none",  # Drafts follow measured time, and take pages.
        "skip_tokenizer_init": True,
    }
    start_fork_server()
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setattr("spillover.engine.spawn_rank", ForkedRank)
        sizes = [1, 2, 4] if model.keeps == "state" else [1, 2]
        yield {size: stack.enter_context(start(model.folder, store, tp_size=size, **options)) for size in sizes}
    uncached.cache_clear()


@pytest.fixture(params=[1, 2], ids=["tp1", "tp2"])
def engine(request, engines):
    engines[request.param].flush_cache()
    return engines[request.param]


@pytest.fixture
def salt(request):
    return request.node.name


@cache
def uncached(engine, tokens, max_tokens):
    completion = engine.generate(list(tokens), greedy(max_tokens), cache_salt="uncached", no_store=True)
    assert not completion.cached.total
    return answer(completion)


def is_off(model, tokens, completion):
    return model.error(tokens, completion.token_ids, [each.chosen for each in completion.logprobs]) > TOLERANCE


def ask(model, engine, salt, tokens=TOKENS, max_tokens=6, is_wrong=False, is_exact=True):
    """Judges the answer, and returns the tokens cached by tier. Another TP size's pages have other bits."""
    expected = uncached(engine, tuple(tokens), max_tokens)
    completion = engine.generate(tokens, greedy(max_tokens), cache_salt=salt)
    assert is_off(model, tokens, completion) == is_wrong
    assert not is_exact or (answer(completion) != expected) == is_wrong
    assert_clean(engine)
    return tiers(completion)


def test_chunked_prompts_in_a_batch_match(model, engine, salt):
    prompts = [prompt(length, length) for length in (1, 19, 40)]
    for tokens, completion in zip(prompts, engine.generate_batch(prompts, greedy(12), cache_salt=salt), strict=True):
        assert not is_off(model, tokens, completion)


@right_and_wrong
@pytest.mark.parametrize("tier", ["device", "host", "storage"])
def test_a_hit_from_a_tier_matches(model, engine, store, salt, monkeypatch, tier, is_wrong):
    assert ask(model, engine, salt) == {}
    if tier != "device":
        engine.flush_cache("device" if tier == "host" else "all")
    if is_wrong and tier == "device":
        Resumptions(model, engine, monkeypatch, spoils=True)
    elif is_wrong and tier == "host":
        spoil_in_host_pool(model, engine, salt, TOKENS)
    elif is_wrong:
        spoil_in_store(model, store, engine.info.root, salt, TOKENS)
    num_cached = WHOLE_PAGES if model.is_grouped or tier == "storage" else len(TOKENS) - 1
    assert ask(model, engine, salt, is_wrong=is_wrong) == {tier: num_cached}


@right_and_wrong
def test_any_tp_size_goes_on_from_what_another_stored(model, engines, store, salt, is_wrong):
    for size, writer in engines.items():
        own_salt = f"{salt} {size}"
        assert ask(model, writer, own_salt) == {}
        writer.flush_cache()
        if is_wrong:
            spoil_in_store(model, store, writer.info.root, own_salt, TOKENS)
        for reader in (each for each in engines.values() if each is not writer):
            assert ask(model, reader, own_salt, is_wrong=is_wrong, is_exact=False) == {"storage": WHOLE_PAGES}


@right_and_wrong
def test_a_fork_in_mid_prefix_matches_and_leaves_the_prefix_as_it_was(model, engine, salt, monkeypatch, is_wrong):
    shared = TOKENS[: 3 * PAGE + 5]
    first, second = ([*shared, (TOKENS[len(shared)] + each) % 256, *prompt(each, PAGE)] for each in (1, 2))
    assert ask(model, engine, salt) == {}
    ask(model, engine, salt, first)  # It may find no checkpoint, but it leaves one.
    Resumptions(model, engine, monkeypatch, spoils=is_wrong)
    hit = ask(model, engine, salt, second, is_wrong=is_wrong)
    assert sum(hit.values()) == (3 * PAGE if model.is_grouped else len(shared))
    if not is_wrong:
        assert sum(ask(model, engine, salt).values()) >= WHOLE_PAGES


@right_and_wrong
def test_a_request_that_was_preempted_matches(model, engine, salt, monkeypatch, is_wrong):
    prompts, max_tokens = [TOKENS, prompt("younger", 4 * PAGE + 11)], 3 * PAGE
    num_preemptions, resumptions = engine.status().num_preemptions, Resumptions(model, engine, monkeypatch, is_wrong)
    older, younger = engine.generate_batch(prompts, greedy(max_tokens), cache_salt=salt)
    assert assert_clean(engine).num_preemptions > num_preemptions
    assert min(resumptions.starts) > len(prompts[1])  # It went on from what its decodes had written.
    assert [is_off(model, *each) for each in zip(prompts, (older, younger), strict=True)] == [False, is_wrong]
    assert (answer(younger) != uncached(engine, tuple(prompts[1]), max_tokens)) == is_wrong


@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_a_store_that_lost_one_object_gives_a_shorter_hit_and_gets_it_back(model, engines, store, salt, fault):
    """The objects are the last KV head's: of the first and the last part of the checkpoint, and of the last page."""
    engine, objects = engines[2], []
    for group in model.layout.bounded:
        objects += [(NUM_PAGES + 1 - group.reach(PAGE), 0), (NUM_PAGES, group.num_parts - 1)]
    ask(model, engine, salt, TOKENS[: 2 * PAGE + 9])
    ask(model, engine, salt)
    for num_pages, part in [*objects, (NUM_PAGES, None)]:
        engine.flush_cache()
        head = 0 if model.architecture.latent else model.architecture.num_kv_heads - 1
        _, file = stored_object(store, engine.info.root, salt, TOKENS[: num_pages * PAGE], part, head)
        if fault == "missing":
            file.unlink()
        else:
            file.write_bytes(bytes([(stored := file.read_bytes())[0] ^ 1]) + stored[1:])
        assert ask(model, engine, salt) == {"storage": 2 * PAGE if model.is_grouped else WHOLE_PAGES - PAGE}
        engine.flush_cache()
        assert ask(model, engine, salt) == {"storage": WHOLE_PAGES}


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize("name", ["Gemma-4-unequal-heads", "Nemotron-H"])
def test_an_encrypted_checkpoint_is_read_at_another_tp_size(tmp_path, name):
    model, store = Model(name, tmp_path / "model"), tmp_path / "store"
    options = {"store": {"protection": "encrypt"}, "store_secret": SECRET, "skip_tokenizer_init": True}
    with start(model.folder, store, tp_size=2, **options) as writer, start(model.folder, store, **options) as reader:
        assert ask(model, writer, "") == {}
        writer.flush_cache()
        assert ask(model, reader, "", is_exact=False) == {"storage": WHOLE_PAGES}
    assert {file.read_bytes()[-48:-41] for file in store.rglob("*.kv")} == {b"encrypt"}


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize("name", ["Qwen3.5", "Qwen3.5-MoE"])
def test_a_checkpoint_inside_an_image_is_read_at_another_tp_size(tmp_path, monkeypatch, name):
    model, chat = Model(name, tmp_path / "model"), [user_turn("Look at both images", images.WIDE, images.TALL)]
    boundary = (len(model.reference.tokens(chat)) - 1) // PAGE * PAGE
    assert {boundary - 1, boundary} <= set(images.placeholders(model.reference, chat))
    with start(model.folder, tmp_path, tp_size=2) as writer:
        assert images.ask(writer, model.reference, chat) == {}
        writer.flush_cache()
    with start(model.folder, tmp_path) as reader:
        assert images.ask(reader, model.reference, chat) == {"storage": boundary}
        reader.flush_cache()
        Resumptions(model, reader, monkeypatch, spoils=True)
        completion = reader.chat(chat, greedy())
        assert tiers(completion) == {"storage": boundary}
        with pytest.raises(AssertionError):
            model.reference.assert_same(chat, completion)


@pytest.mark.parametrize("name", ["Qwen3-Next", "Nemotron-H"])
def test_a_token_that_is_redone_for_a_late_mask_advances_a_state_once(tmp_path, monkeypatch, name):
    model, params = Model(name, tmp_path), SamplingParams(max_tokens=40, seed=1, regex="[a-h]{20}", logprobs=0)
    with start(model.folder, max_total_tokens=128 * PAGE) as engine:
        expected = answer(engine.generate(TOKENS, params, no_store=True))
        was_dropped = delay_masks(engine, monkeypatch)

        def late_answer(salt):
            was_dropped.clear()
            late, _ = engine.generate_batch([TOKENS, [1]], [params, greedy(100)], cache_salt=salt)
            assert any(was_dropped)
            return late

        late = late_answer("")
        assert answer(late) == expected
        assert ask(model, engine, "", TOKENS + late.token_ids) == {"device": WHOLE_PAGES + PAGE}
        monkeypatch.setattr(Cache, "rewind", lambda cache, num_tokens: num_tokens)
        assert answer(late_answer("not rewound")) != expected
