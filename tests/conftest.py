import os

import pytest

pytest.register_assert_rewrite("tests.engines", "tests.models", "tests.simulation")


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
