import hashlib
import os
import shutil
import time

import pytest

from spillover.errors import ConfigError
from spillover.workers.checkpoint import locate, weight_digests
from spillover.workers.models.weights import CheckpointWeights
from tests.models import real_model


def sha256(folder):
    return [hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()]


def test_the_hubs_digest_is_that_of_the_content():
    assert weight_digests(real_model()) == sha256(real_model())


def test_a_digest_is_remembered_until_the_file_changes_even_if_its_mtime_is_restored(tmp_path, monkeypatch):
    file = tmp_path / "model.safetensors"
    file.write_bytes(b"first")
    assert weight_digests(tmp_path) == sha256(tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert weight_digests(tmp_path) == sha256(tmp_path)
    before = file.stat()
    time.sleep(0.02)  # A file's times advance by the kernel's tick.
    file.write_bytes(b"other")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weight_digests(tmp_path) == sha256(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "cannot read .*config.json"),
        ("config.json", b"{", "not valid JSON"),
        ("config.json", b"[]", "not a JSON object"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", b"version https://git-lfs", "not a whole safetensors file"),
    ],
)
def test_a_broken_folder_is_refused_with_the_file_at_fault(tiny, tmp_path, name, content, message):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / name).unlink()
    if content:
        (folder / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        CheckpointWeights(locate(str(folder), weights=True))


@pytest.mark.parametrize(("model", "message"), [("./nowhere", "is not a folder"), ("a/b/c", "neither a folder nor")])
def test_a_name_that_cannot_be_a_model_is_refused(model, message):
    with pytest.raises(ConfigError, match=message):
        locate(model, weights=True)
