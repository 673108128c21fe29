"""What an earlier start remembered of a model saves time, and never changes what a later one reads."""

import json
import shutil

import pytest

from spillover.cluster.inputs import reference_tokenizer
from spillover.folders import cache_folder
from spillover.workers.loading import memo
from spillover.workers.loading.memo import Memo
from spillover.workers.models import load
from spillover.workers.models.load import read_spec, recall_spec
from tests.cluster.server import Server
from tests.models import tiny_model
from tests.vision_models import tiny_vision_model


@pytest.fixture
def folder(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(tiny, tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_memo_is_for_one_version_of_the_files_our_code_and_the_libraries(folder, tmp_path, monkeypatch):
    (source := tmp_path / "reader.py").write_text("old")
    changes = [
        lambda: edit_config(folder, rms_norm_eps=0.5),
        lambda: (folder / "chat_template.json").write_text("{}"),
        lambda: (folder / "tokenizer.json").unlink(),
        lambda: source.write_text("new"),
        lambda: monkeypatch.setattr(memo, "version", lambda _: "0.0"),
    ]
    for change in changes:
        Memo("test", folder, [source]).write(b"value")
        assert Memo("test", folder, [source]).read() == b"value"
        change()
        assert Memo("test", folder, [source]).read() is None


def test_nothing_is_remembered_of_files_that_changed_during_the_work(folder):
    before = Memo("test", folder, [])
    edit_config(folder, rms_norm_eps=0.5)
    before.write(b"value")
    assert before.read() is Memo("test", folder, []).read() is None


@pytest.mark.parametrize("damage", [lambda _: b"", lambda saved: saved[:-9], lambda saved: saved[:-1] + b"\1"])
def test_a_damaged_memo_is_replaced(folder, damage):
    recall_spec(folder)
    [path] = (cache_folder() / "models").iterdir()
    path.write_bytes(damage(saved := path.read_bytes()))
    assert recall_spec(folder) == read_spec(folder)
    assert path.read_bytes() == saved


def test_a_cache_folder_that_cannot_be_written_costs_only_time(folder, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file in its place")
    assert recall_spec(folder) == read_spec(folder)
    assert "the next start reads it again" in caplog.text


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "deepseek_v3", "qwen2_vl"])
def test_a_recalled_spec_names_pages_alike(tmp_path, monkeypatch, family):
    folder = (tiny_vision_model if family.endswith("_vl") else tiny_model)(tmp_path, family)
    read = recall_spec(folder)
    monkeypatch.setattr(load, "read_spec", pytest.fail)
    assert (recalled := recall_spec(folder)) == read
    assert json.dumps(recalled.architecture.identity()) == json.dumps(read.architecture.identity())


def test_a_whole_number_where_a_float_is_usual_keeps_its_spelling(tmp_path):
    folder = tiny_model(tmp_path, "dbrx")
    config = json.loads((folder / "config.json").read_text())
    edit_config(folder, attn_config=config["attn_config"] | {"clip_qkv": 8})
    assert repr(recall_spec(folder)) == repr(recall_spec(folder)) == repr(read_spec(folder))


def test_a_second_start_does_not_ask_for_the_tokenizers_class(folder, monkeypatch):
    monkeypatch.setattr(reference_tokenizer, "sys", type("WithoutTorch", (), {"modules": {}}))
    monkeypatch.setattr(reference_tokenizer, "_load_auto", pytest.fail)
    first = reference_tokenizer.load_reference(folder)
    monkeypatch.setattr(reference_tokenizer, "_ask_child", pytest.fail)
    assert type(reference_tokenizer.load_reference(folder)) is type(first)


def test_a_second_start_of_a_replica_imports_no_transformers(tiny, tmp_path):
    recall_spec(tiny)
    with Server(tiny, tmp_path, "--skip-tokenizer-init", env={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        imported = {line.rpartition("|")[2].strip() for line in server.ready().log.splitlines()}
    assert imported & {"torch", "transformers"} == {"torch"}
