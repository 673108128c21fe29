"""A GPU that torch cannot use is never passed over in silence. torch's answers are injected."""

import pytest
import torch

from spillover.errors import ConfigError
from spillover.workers import gpus
from tests.workers.rank.test_warmup import resolve


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    (tmp_path / "nvidia0").touch()
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 2024\n")
    monkeypatch.setattr(gpus, "_DEVICES", tmp_path)
    monkeypatch.setattr(gpus, "_DRIVER", tmp_path / "version")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.usefixtures("old_driver")
@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_driver_that_is_too_old_is_an_error_that_names_it(tiny, device):
    with pytest.raises(
        ConfigError, match=r"CUDA 13\.0, cannot use it with driver 550\.54\.15; .*--device cpu.*too old"
    ):
        resolve(tiny, device=device)


@pytest.mark.usefixtures("old_driver")
def test_the_cpu_serves_if_it_is_asked_for_or_the_cards_are_hidden_or_absent(tiny, tmp_path, monkeypatch):
    assert resolve(tiny, device="cpu").device.type == "cpu"
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert resolve(tiny, device="auto").device.type == "cpu"
    (tmp_path / "nvidia0").unlink()
    assert resolve(tiny, device="auto").device.type == "cpu"


@pytest.mark.usefixtures("old_driver")
def test_a_cpu_build_of_torch_beside_a_gpu_says_so(tiny, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", None)
    gpus._warn_of_cpu_build.cache_clear()
    assert resolve(tiny, device="auto").device.type == "cpu"
    assert "was built without CUDA" in caplog.text
