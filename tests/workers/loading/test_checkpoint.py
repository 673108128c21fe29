import json
import shutil

import huggingface_hub
import pytest

from spillover.errors import ConfigError
from spillover.workers.config import ReplicaConfig
from spillover.workers.loading.checkpoint import locate, weight_files, with_folders
from spillover.workers.loading.weight_files import WeightFiles


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "cannot read .*config.json"),
        ("config.json", b"{", "not valid JSON"),
        ("config.json", b"[]", "not a JSON object"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", b"\x02" + bytes(7) + b"{}cut", "do not fill its 13 bytes"),
        ("model.safetensors", b"\x07" + bytes(7) + b'{"a":1}', "not a whole safetensors file: Expected `object`"),
        ("model.safetensors", b"version https://git-lfs", "not a whole safetensors file"),
    ],
)
def test_a_broken_folder_is_refused_with_the_file_at_fault(tiny, tmp_path, name, content, message):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / name).unlink()
    if content:
        (folder / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        WeightFiles(weight_files(locate(str(folder), weights=True)))


@pytest.mark.parametrize("weight_map", [[], {"lm_head.weight": 1}])
def test_a_broken_index_is_refused(tmp_path, weight_map):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ConfigError, match="weight_map"):
        weight_files(tmp_path)


def test_the_shards_that_the_index_names_are_downloaded_and_no_others(tiny, tmp_path, monkeypatch):
    shard = "pytorch_model-00001-of-00001.safetensors"
    hub = {"config.json": (tiny / "config.json").read_text(), shard: "", "consolidated.safetensors": ""}
    hub["model.safetensors.index.json"] = json.dumps({"weight_map": {"lm_head.weight": shard}})

    def download(model, *, allow_patterns, **options):
        for name in huggingface_hub.utils.filter_repo_objects(hub, allow_patterns=allow_patterns):
            (tmp_path / name).write_text(hub[name])
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert [path.name for path in locate("owner/model", weights=True).glob("*.safetensors")] == [shard]


@pytest.mark.parametrize(("model", "message"), [("./nowhere", "is not a folder"), ("a/b/c", "neither a folder nor")])
def test_a_name_that_cannot_be_a_model_is_refused(model, message):
    with pytest.raises(ConfigError, match=message):
        locate(model, weights=True)


def test_each_replica_is_given_the_folder_that_its_branch_names_now(tiny, tmp_path, monkeypatch):
    commits = [shutil.copytree(tiny, tmp_path / name) for name in ("old", "new", "no weights yet")]
    (commits[-1] / "model.safetensors").unlink()
    config = ReplicaConfig(model="owner/model", tokenizer_path="owner/model")
    for commit in commits:
        monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, commit=commit, **__: commit)
        expected = config.model if commit is commits[-1] else str(commit)
        assert with_folders(config) == ReplicaConfig(model=expected, tokenizer_path=expected)
