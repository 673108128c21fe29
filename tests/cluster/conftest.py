import random
from types import SimpleNamespace

import pytest

from tests.cluster.server import PAGE, Server
from tests.models import Reference, real_model, tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=4096)


@pytest.fixture(scope="session")
def server(tiny, tmp_path_factory):
    """Two replicas of the tiny model. Requests sent one at a time all go to replica 0."""
    options = ("--dp-size", 2, "--router-policy", "least_loaded", "--grpc-port", 0)
    with Server(tiny, tmp_path_factory.mktemp("server"), *options) as server:
        yield server.ready()
        assert "Traceback" not in server.log


@pytest.fixture
def prompt(request):
    """Three whole pages and the one token that is always computed, which no other test sends."""
    return random.Random(request.node.nodeid).choices(range(10, 200), k=3 * PAGE + 1)


@pytest.fixture(scope="session")
def real_answer():
    """What transformers makes of a prompt of three whole pages and a token, with the real model."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(real_model())
    text = (
        "A lighthouse keeper on a rock in the North Sea wrote down the weather every hour for forty years. When the "
        "light was automated, he rowed ashore with eleven crates of notebooks, and the first thing that the people "
        "at the university asked him was whether he had ever missed a day."
    )
    prompt = tokenizer.encode(text)[: 3 * PAGE + 1]
    assert len(prompt) == 3 * PAGE + 1
    tokens, logprobs = Reference(real_model()).greedy(prompt, 8)
    return SimpleNamespace(prompt=prompt, tokens=[tokenizer.decode([token]) for token in tokens], logprobs=logprobs)
