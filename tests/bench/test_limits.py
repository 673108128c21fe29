"""A device's limits are the best that was measured, or a step could seem to pass them."""

import torch

from spillover.bench import limits


def test_a_cpus_matmul_limit_is_that_of_its_fastest_library(monkeypatch):
    seconds = iter([4.0, 2.0, 3.0])  # torch's default comes first
    monkeypatch.setattr(limits, "device_seconds", lambda product, device: next(seconds))
    assert limits._matmul_rate(torch.device("cpu"), torch.float32) == 1024**3
