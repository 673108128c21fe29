"""A model's name in the cache comes from the bytes that were loaded, whatever happens to its files meanwhile."""

import hashlib
import json
import os
import shutil
from collections import Counter
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from spillover.errors import ConfigError
from spillover.workers import setup
from spillover.workers.loading import weight_files
from spillover.workers.loading.weight_files import BLOCK_BYTES, WeightFile, WeightFiles
from spillover.workers.loading.weights import CheckpointWeights
from spillover.workers.rank import rank
from tests.engines import ask, prompt, start
from tests.models import tiny_model
from tests.workers.rank import test_graphs

ranks_as_threads = test_graphs.ranks_as_threads
TOKENS = prompt("names", 40)
WEIGHTS = "model.safetensors"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Other weights of the same size."""
    return (tiny_model(tmp_path_factory.mktemp("tuned"), seed=1) / WEIGHTS).read_bytes()


def digests(*paths):
    with closing(WeightFiles(paths)) as files:
        files.hash_new_files()
        return files.digests([])


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def root_of(folder, **options):
    with start(folder, skip_tokenizer_init=True, **options) as engine:
        return engine.info.root


def before(monkeypatch, owner, name, action):
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **named: (action(*args), function(*args, **named))[1])


def rename_into_place(path, content):
    path.with_name("new").write_bytes(content)
    path.with_name("new").replace(path)


def test_a_file_of_the_hubs_cache_is_named_by_its_content_not_by_its_name(tiny, tuned, tmp_path):
    blob, link = tmp_path / "blobs" / sha256(tiny / WEIGHTS), tmp_path / WEIGHTS
    blob.parent.mkdir()
    link.symlink_to(shutil.copy(tiny / WEIGHTS, blob))
    assert digests(link) == [blob.name]
    link.write_bytes(tuned)
    assert digests(link) == [hashlib.sha256(tuned).hexdigest()]


def test_a_remembered_digest_is_not_believed_for_other_bytes_with_the_same_inode_and_times(folder, tuned, monkeypatch):
    path, stat = folder / WEIGHTS, (folder / WEIGHTS).stat()
    monkeypatch.setattr(weight_files.os, "fstat", lambda fd: stat)
    assert digests(path) == [sha256(path)]
    path.write_bytes(tuned)
    assert digests(path) == [sha256(path)]


def test_a_second_start_reads_each_byte_once_and_finds_the_same_name(tmp_path, monkeypatch):
    folder, reads = tiny_model(tmp_path, max_shard_size="300KB"), Counter()
    first = root_of(folder)
    before(monkeypatch, WeightFile, "read_block", lambda file, start, target: reads.update({file.path: len(target)}))
    assert root_of(folder) == first
    assert reads == {path: path.stat().st_size for path in folder.glob("*.safetensors")}


def test_any_part_of_a_tensor_of_many_blocks_is_read_exactly_and_few_others_are(tmp_path):
    whole = torch.randn(1000, 3, 301)
    save_file({"empty": torch.ones(0, 4), "odd": torch.ones(3).half(), "whole": whole}, tmp_path / WEIGHTS)
    for part, num_blocks in [(slice(None), 4), (slice(300, 600), 2), (slice(999, 1000), 1), (slice(0, 0), 0)]:
        with closing(WeightFiles([tmp_path / WEIGHTS])) as files:
            read = CheckpointWeights(files).read("whole", (1000, 3, 301), part)
            assert torch.equal(read, whole[part])
            assert read.untyped_storage().nbytes() == read.nbytes
            assert len(files.blocks()[0]) == 1 + num_blocks
            assert files.digests([]) == [sha256(tmp_path / WEIGHTS)]
    assert whole.nbytes > 3 * BLOCK_BYTES


def test_weights_renamed_into_place_during_the_start_are_neither_loaded_nor_named(
    tiny, tiny_reference, folder, tuned, monkeypatch
):
    expected = root_of(tiny)
    before(monkeypatch, rank, "build_model", lambda *_: rename_into_place(folder / WEIGHTS, tuned))
    with start(folder) as engine:
        assert engine.info.root == expected
        assert ask(engine, tiny_reference, TOKENS) == {}


@pytest.mark.parametrize("is_remembered", [False, True])
@pytest.mark.parametrize("is_cut_short", [False, True])
def test_weights_overwritten_halfway_through_loading_fail_the_start(
    folder, tuned, monkeypatch, is_remembered, is_cut_short
):
    def overwrite(weights, name, *_):
        if name == "model.layers.1.input_layernorm.weight":
            with open(folder / WEIGHTS, "r+b") as file:
                file.truncate(len(tuned) // 2) if is_cut_short else file.write(tuned)

    if is_remembered:
        digests(folder / WEIGHTS)
    before(monkeypatch, CheckpointWeights, "read", overwrite)
    with pytest.raises(ConfigError, match=f"{WEIGHTS} changed while the model was loading"):
        root_of(folder)


def test_weights_overwritten_under_a_running_engine_change_no_answer(tiny_reference, folder, tuned):
    with start(folder, attention_backend="torch") as engine:
        (folder / WEIGHTS).write_bytes(tuned)
        assert ask(engine, tiny_reference, TOKENS) == {}
        assert str(folder) not in "".join(os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd"))


def retune_config(folder):
    config = json.loads((folder / "config.json").read_text())
    rename_into_place(folder / "config.json", json.dumps(config | {"rms_norm_eps": 0.1}).encode())


def test_a_config_replaced_before_the_weights_are_opened_fails_the_start(folder, monkeypatch):
    before(monkeypatch, setup, "weight_files", retune_config)
    with pytest.raises(ConfigError, match=r"config\.json changed while the model was loading"):
        root_of(folder)


@pytest.mark.usefixtures("ranks_as_threads")
@pytest.mark.parametrize("file", [WEIGHTS, "config.json"])
def test_ranks_that_found_different_files_fail_the_start(folder, monkeypatch, file):
    """The weights differ in one value, which only rank 1 uses."""
    tensors = load_file(folder / WEIGHTS)
    tensors["lm_head.weight"] = tensors["lm_head.weight"].index_put((torch.tensor(-1),) * 2, torch.tensor(9.0))
    save_file(tensors, folder / "tuned", {"format": "pt"})
    connect = rank.connect_to_scheduler

    def connect_then_swap(*args):
        channel = connect(*args)  # Rank 0 listens only once it has opened its files.
        (folder / "tuned").replace(folder / WEIGHTS) if file == WEIGHTS else retune_config(folder)
        return channel

    monkeypatch.setattr(rank, "connect_to_scheduler", connect_then_swap)
    with pytest.raises(ConfigError, match=f"{file} changed while the model was loading"):
        root_of(folder, tp_size=2)
