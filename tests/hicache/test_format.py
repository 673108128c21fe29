"""What a release has stored, every later one reads. The files under tests/fixtures are never regenerated.

Each format's folder holds a small model, a file store with two pages of a prompt for each of two tenants, and the
answer that transformers gave. Format 2 has those pages both encrypted and signed, and one tenant's keys follow from
the marker of an erasure. `format-1-vision` has the pages and the span tail of an image, the pages of a text under an
adapter, and those of the image under that adapter. `format-1-quantized` has those of format 1's model under each
`--quantization`, and of a checkpoint that compressed-tensors made of it. Its answer with a scaled FP8 cache is our own.

The rest have several models, and three pages of a prompt for each. `format-1-windows` is what commit 54fad37 stored for
families whose windows, shorter than the prompt, are in the one group. `format-1-sparse` has pages with an indexer's
keys. `format-3` has checkpoints: of windows, of Gemma 4's lanes and cut pages, and of both kinds of state.
"""

import json
import shutil

import pytest

from tests.checkout import FIXTURES
from tests.engines import greedy, start, tiers

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("version", "protection"), [(1, None), (2, "encrypt"), (2, "sign")])
def test_stored_pages_are_found_and_read(version, protection, tmp_path):
    fixture = FIXTURES / f"format-{version}"
    expected = json.loads((fixture / "expected.json").read_text())
    store = shutil.copytree(fixture / "store", tmp_path / "store")
    options = {"store": {"protection": protection}, "store_secret": expected["secret"]} if protection else {}
    with start(
        fixture / "model", store, skip_tokenizer_init=True, page_size=expected["page_size"], **options
    ) as engine:
        for fields in expected["requests"]:
            completion = engine.generate(expected["prompt"], greedy(len(expected["tokens"])), **fields)
            assert tiers(completion) == {"storage": 2 * expected["page_size"]}
            assert completion.token_ids == expected["tokens"]
            assert [entry.chosen for entry in completion.logprobs] == pytest.approx(expected["logprobs"], abs=1e-3)


def test_stored_pages_of_an_image_and_of_an_adapter_are_found_and_read(tmp_path):
    fixture = FIXTURES / "format-1-vision"
    expected = json.loads((fixture / "expected.json").read_text())
    store = shutil.copytree(fixture / "store", tmp_path / "store")
    adapters = {"tuned": fixture / "adapter"}
    with start(fixture / "model", store, page_size=expected["page_size"], lora_paths=adapters) as engine:
        for request in expected["requests"]:
            images = [(fixture / name).read_bytes() for name in request["images"]]
            params = greedy(len(request["tokens"]))
            completion = engine.generate(request["prompt"], params, images=images, lora_path=request["adapter"])
            assert tiers(completion) == {"storage": request["stored"]}
            assert completion.token_ids == request["tokens"]
            assert [entry.chosen for entry in completion.logprobs] == pytest.approx(request["logprobs"], abs=1e-3)


@pytest.mark.parametrize("case", ["fp8", "int8", "int4", "published", "kv scales"])
def test_stored_pages_of_a_quantised_model_are_found_and_read(case, tmp_path):
    fixture = FIXTURES / "format-1-quantized"
    expected = json.loads((fixture / "expected.json").read_text())
    store, answer = shutil.copytree(fixture / "store", tmp_path / "store"), expected["cases"][case]
    options = {"skip_tokenizer_init": True, "page_size": expected["page_size"], **answer["options"]}
    with start(FIXTURES / answer["model"], store, **options) as engine:
        completion = engine.generate(expected["prompt"], greedy(len(answer["tokens"])))
    assert tiers(completion) == {"storage": 2 * expected["page_size"]}
    assert completion.token_ids == answer["tokens"]
    assert [entry.chosen for entry in completion.logprobs] == pytest.approx(answer["logprobs"], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        (name, case)
        for name in ("format-1-windows", "format-1-sparse", "format-3")
        for case in json.loads((FIXTURES / name / "expected.json").read_text())["cases"]
    ],
)
def test_stored_windows_states_and_index_keys_are_found_and_read(name, case, tmp_path):
    fixture = FIXTURES / name
    expected = json.loads((fixture / "expected.json").read_text())
    store, answer = shutil.copytree(fixture / "store", tmp_path / "store"), expected["cases"][case]
    options = {"skip_tokenizer_init": True, "page_size": expected["page_size"], **answer["options"]}
    with start(fixture / answer["model"], store, **options) as engine:
        completion = engine.generate(expected["prompt"], greedy(len(answer["tokens"])))
    assert tiers(completion) == {"storage": 3 * expected["page_size"]}
    assert completion.token_ids == answer["tokens"]
    assert [entry.chosen for entry in completion.logprobs] == pytest.approx(answer["logprobs"], abs=1e-3)
