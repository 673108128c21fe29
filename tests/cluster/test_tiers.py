"""The real model, as child processes, against transformers."""

import signal

import pytest

from tests.cluster.server import MODEL, PAGE, Server, assert_answers, assert_every_tier_answers, tiers
from tests.models import real_model

pytestmark = pytest.mark.quick

SMALL_POOL = ("--max-total-tokens", 512)


def test_every_tier_and_a_restart_give_the_reference_answer(real_answer, prompt, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)  # It uses every core, as a user's server does.
    with Server(real_model(), tmp_path, *SMALL_POOL) as server:
        assert_every_tier_answers(server.ready(), real_answer)
        # Nothing waits for this prompt's pages to land, except the shutdown.
        server.complete(prompt, 1)
        assert server.stop(signal.SIGINT) == 0
        server.assert_nothing_left()

    with Server(real_model(), tmp_path, *SMALL_POOL) as server:
        assert_answers(server.ready(), real_answer, {"storage": 3 * PAGE})
        assert tiers(server.complete(prompt, 1)) == {"storage": 3 * PAGE}

        question = [{"role": "user", "content": "What is the capital of France?"}]
        (choice,) = server.openai.chat.completions.create(model=MODEL, messages=question, temperature=0).choices
        assert "Paris" in choice.message.content
        assert choice.finish_reason == "stop"
