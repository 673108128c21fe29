import os
from functools import cache, partial

import pytest
import torch

from tests import engines
from tests.models import Reference, tiny_model


def pytest_collection_modifyitems(items):
    """Most of the time goes on compiling kernels, so `make test-gpu` deals the tests out to several processes."""
    if share := os.environ.get("SPILLOVER_TEST_SHARE"):
        index, count = map(int, share.split("/"))
        items[:] = items[index::count]


def pytest_sessionfinish(session, exitstatus):
    """`make test-gpu` interrupts tests that run out of time, and records these lines."""
    if exitstatus == pytest.ExitCode.INTERRUPTED and "SPILLOVER_TEST_DEVICE" in os.environ:
        terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        outcomes = ("passed", "failed", "skipped", "error")
        ended = {report.nodeid for outcome in outcomes for report in terminal.stats.get(outcome, ())}
        for item in session.items:
            if item.nodeid not in ended:
                terminal.write(f"\nNOT REACHED {item.nodeid}")


@pytest.fixture(scope="session")
def device():
    """SPILLOVER_TEST_DEVICE=cpu tries the tests themselves, and shows nothing about a GPU."""
    name = os.environ.get("SPILLOVER_TEST_DEVICE", "cuda")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return name


@pytest.fixture
def start(device):
    return partial(engines.start, device=device, skip_tokenizer_init=True, max_running_requests=20)


@pytest.fixture(scope="session")
def tiny_of(device, tmp_path_factory):
    @cache
    def folder_and_reference(family):
        folder = tiny_model(tmp_path_factory.mktemp(family), family)
        return folder, Reference(folder)

    return folder_and_reference
