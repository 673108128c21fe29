"""A tiny random model of each vision family, served by an engine, against transformers in float32."""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache

import pytest
from safetensors import safe_open

from spillover.workers.models.load import read_spec
from spillover.workers.models.vision import encoder
from spillover.workers.rank.graphs.decode import DecodeGraphs
from tests.engines import PAGE, assert_clean, greedy, start
from tests.pictures import picture, user_turn
from tests.vision_models import VISION_FAMILIES, VisionReference, tiny_vision_model
from tests.workers.models.vision.cases import (
    CHAT,
    SPECK,
    TALL,
    WIDE,
    ask,
    assert_batch_is_same,
    assert_every_tier_is_same,
    placeholders,
    record_calls,
)

pytestmark = [pytest.mark.usefixtures("forked_ranks"), pytest.mark.slow]


@pytest.fixture(scope="module")
def tiny_of(tmp_path_factory):
    @cache
    def folder_and_reference(family):
        folder = tiny_vision_model(tmp_path_factory.mktemp(family), family)
        return folder, VisionReference(folder)

    return folder_and_reference


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_family_matches_chunked_batched_and_from_every_tier(tiny_of, tmp_path, monkeypatch, family, tp_size):
    folder, reference = tiny_of(family)
    with start(folder, tmp_path, tp_size=tp_size, chunked_prefill_size=29) as engine:
        replays = record_calls(monkeypatch, DecodeGraphs, "run")
        assert_every_tier_is_same(engine, reference)
        assert_batch_is_same(engine, reference)
    assert replays or tp_size > 1  # Steps with collectives are not recorded.


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_whole_prompts_in_one_step_match_and_so_do_those_that_were_preempted(tiny_of, family):
    folder, reference = tiny_of(family)
    chats = [[user_turn(name, picture(61, 36, seed), "?")] for seed, name in enumerate("ab")]
    num_pages = -(-len(reference.tokens(chats[0])) // PAGE)
    with start(folder) as engine:
        assert_batch_is_same(engine, reference, [CHAT, chats[0]])
    # With no cache, the request that is preempted computes its image again.
    with start(folder, max_total_tokens=(2 * num_pages + 1) * PAGE, disable_radix_cache=True) as engine:
        assert_batch_is_same(engine, reference, chats, max_tokens=2 * PAGE)
        assert assert_clean(engine).num_preemptions


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_two_images_of_one_size_share_nothing_past_the_first_image_token(tiny_of, tmp_path, family):
    folder, reference = tiny_of(family)
    first, second, third = ([user_turn("Say what is in this:", picture(61, 36, seed), "Now.")] for seed in range(3))
    assert reference.tokens(first) == reference.tokens(second)
    image_start = placeholders(reference, first)[0]
    with start(folder, tmp_path) as engine:
        assert ask(engine, reference, first) == {}
        assert ask(engine, reference, second) == {"device": image_start}
        engine.flush_cache("all")
        assert ask(engine, reference, third) == {"storage": image_start // PAGE * PAGE}


@pytest.mark.parametrize(("family", "num_tiles"), [("qwen3_vl", 1), ("idefics3", 5)])
def test_only_tiles_with_tokens_to_compute_are_encoded_and_each_once(tiny_of, tmp_path, monkeypatch, family, num_tiles):
    folder, reference = tiny_of(family)
    chat, again = ([user_turn("Look", WIDE, question)] for question in ("What?", "Why?"))
    with start(folder, tmp_path, chunked_prefill_size=7) as engine:
        tiles, decodes = record_calls(monkeypatch), record_calls(monkeypatch, encoder, "decode")
        assert ask(engine, reference, chat) == {}
        assert (len(tiles), len(decodes)) == (num_tiles, 1)

        last = placeholders(reference, chat)[-1]
        assert ask(engine, reference, again)["device"] > last
        engine.flush_cache("all")
        assert ask(engine, reference, [user_turn("Look", WIDE, "Else?")])["storage"] > last
        assert (len(tiles), len(decodes)) == (num_tiles, 1)

        # Scoring the image's last tokens ends the hit inside its last tile.
        scored = engine.chat(chat, replace(greedy(), prompt_logprobs=0, prompt_logprobs_from=last - 2))
        reference.assert_same(chat, scored)
        assert scored.cached.total == last - 3
        assert (len(tiles), len(decodes)) == (num_tiles + 1, 2)


def test_a_prompt_may_begin_and_end_with_an_image(tiny_of):
    folder, reference = tiny_of("qwen2_vl")
    text, images = f"{reference.placeholder} {reference.placeholder}", [WIDE, TALL]
    with start(folder) as engine:
        for cached in (0, len(reference.tokens(text, images)) - 1):  # The second computes one token, of an image.
            # Past one token, transformers' `generate` would count on from the image's row and column, as if within it.
            completion = engine.generate(text, greedy(1), images=images)
            reference.assert_same(text, completion, images)
            assert completion.cached.total == cached


@pytest.mark.parametrize(("family", "heads"), [("qwen2_5_vl", "num_heads"), ("smolvlm", "num_attention_heads")])
def test_a_tower_may_have_fewer_heads_than_there_are_ranks(tmp_path, family, heads):
    folder = tiny_vision_model(tmp_path, family, vision={heads: 1})
    with start(folder, tp_size=2) as engine:
        assert ask(engine, VisionReference(folder), [user_turn(WIDE)]) == {}


def test_every_rank_decodes_a_damaged_file_that_the_program_told_pillow_to_accept(tiny_of, monkeypatch):
    folder, reference = tiny_of("qwen2_vl")
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    with start(folder, tp_size=2) as engine:
        assert ask(engine, reference, [user_turn(picture(format="JPEG")[:-100])]) == {}


def test_transformers_own_tensor_names_and_other_settings_match(tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 512}
    text = {"rope_parameters": yarn | {"mrope_section": [4, 1, 3]}}
    vision = {"temporal_patch_size": 1, "spatial_merge_size": 3, "hidden_act": "gelu"}
    processor = {"temporal_patch_size": 1, "merge_size": 3, "resample": 2, "image_mean": 0.2}
    options = {"text": text, "vision": vision, "processor": processor, "save_original_format": False}
    folder = tiny_vision_model(tmp_path, "qwen2_vl", **options)
    names = safe_open(folder / "model.safetensors", "pt").keys()
    assert {"model.visual.merger.ln_q.weight", "model.language_model.norm.weight"} <= set(names)
    with start(folder) as engine:
        assert ask(engine, VisionReference(folder), [user_turn(WIDE, TALL)]) == {}


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_dummy_weights_need_no_checkpoint_and_see_the_image(tiny_of, tmp_path, family):
    folder = shutil.copytree(tiny_of(family)[0], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with start(folder, load_format="dummy") as engine:
        one, other = engine.chat_batch([[user_turn(picture(seed=seed))] for seed in (0, 1)], greedy(1))
    assert one.logprobs[0].chosen != pytest.approx(other.logprobs[0].chosen, abs=1e-3)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_towers_weights_are_counted(tiny_of, family):
    folder, reference = tiny_of(family)
    matrices = [each for name, each in reference.model.named_parameters() if "vis" in name or "connector" in name]
    assert read_spec(folder).architecture.vision.num_parameters == sum(
        each.numel() for each in matrices if each.ndim > 1
    )


def answer_through_triton(folders, chat):
    results = []
    for folder in folders:
        with start(folder, attention_backend="triton", chunked_prefill_size=14) as engine:
            results.append(engine.chat(chat, greedy(2)))
    return results


def test_each_tower_and_mrope_run_through_the_triton_kernels_in_the_interpreter(tmp_path, monkeypatch):
    """It takes a child process, because TRITON_INTERPRET takes effect, for good, when Triton is imported."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    small = dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]) | {"idefics3": {"do_image_splitting": False}}
    text = {"num_hidden_layers": 2, "num_key_value_heads": 1}
    folders = [tiny_vision_model(tmp_path / each, each, text=text, processor=small[each]) for each in small]
    chat = [user_turn(SPECK)]
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as child:
        completions = child.submit(answer_through_triton, folders, chat).result()
    for folder, completion in zip(folders, completions, strict=True):
        VisionReference(folder).assert_same(chat, completion)
