import os

import pytest

from spillover.process import heap

pytest.register_assert_rewrite(
    "tests.engines", "tests.models", "tests.simulation", "tests.vision_models", "tests.workers.models.vision.cases"
)


def pytest_configure(config):
    heap.collect_only_on_growth()
    if hasattr(config, "workerinput"):
        share_the_cores()


def share_the_cores():
    """Keeps an xdist worker, and all that it starts, from spinning on cores that the other workers need."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Slow files go first, so that the workers finish together."""
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


@pytest.fixture(scope="session", autouse=True)
def private_cache_folder(tmp_path_factory):
    """Keeps the default store out of the user's own cache folder, while downloaded models stay where they are."""
    with pytest.MonkeyPatch.context() as patch:
        user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or os.path.join(user_cache, "huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.models import tiny_model

    return tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_reference(tiny):
    from tests.models import Reference

    return Reference(tiny)


@pytest.fixture
def forked_ranks(monkeypatch):
    """The engines that this test starts get their other ranks in a moment: see tests/forked_ranks.py."""
    from tests.forked_ranks import ForkedRank, start_fork_server

    start_fork_server()
    monkeypatch.setattr("spillover.engine.spawn_rank", ForkedRank)
