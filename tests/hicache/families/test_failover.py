"""A stream of each family outlives its replica, and goes on from what the dead one stored. One server runs them all."""

import json
import os
import signal
from contextlib import ExitStack

import pytest

from tests.cluster.server import PAGE, Server
from tests.hicache.families import cut_streams
from tests.hicache.families.cases import FAMILIES, TOKENS, TOLERANCE, Model
from tests.hicache.families.cut_streams import NUM_SENT
from tests.hicache.families.wrong_pages import spoil_in_store
from tests.servers import eventually

pytestmark = pytest.mark.slow

MAX_TOKENS = NUM_SENT + 6
NUM_RESUMED = (len(TOKENS) + NUM_SENT - 1) // PAGE * PAGE  # Its last page, and its checkpoint, were written by decodes.


class CutServer(Server):
    module = cut_streams.__name__

    def __init__(self, model, folder, *options):
        self.cut = folder / "cut"
        super().__init__(model, folder, *options, env={"CUT_BY": str(self.cut)})

    def change(self, **options):
        self.http.put("/config", json=options).raise_for_status()
        eventually(lambda: self.http.get("/config").json()["state"] != "updating", timeout_s=240)
        assert self.http.get("/config").json()["state"] == "steady"
        self.wait_for_replicas("ready")

    def stream(self, stack, salt):
        """Yields the tokens so far, and their log-probabilities."""
        sampling = {"temperature": 0, "max_new_tokens": MAX_TOKENS, "ignore_eos": True}
        body = {"input_ids": TOKENS, "sampling_params": sampling, "return_logprob": True, "cache_salt": salt}
        reply = stack.enter_context(self.http.stream("POST", "/generate", json=body | {"stream": True}))
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                yield chunk["output_ids"], [entry[0] for entry in chunk["meta_info"]["output_token_logprobs"]]


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    options = "--chunked-prefill-size", 29, "--replica-timeout", 600, "--skip-tokenizer-init"
    with CutServer(tiny, tmp_path_factory.mktemp("server"), *options) as server:
        yield server.ready()
        assert "Traceback" not in server.log
    server.assert_nothing_left()


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return Model(request.param, tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("tp_size", [1, 2])
def test_a_stream_goes_on_after_a_kill_and_shows_a_wrong_page(server, model, tp_size):
    server.change(model=str(model.folder), tp_size=tp_size)
    counters = "num_migrated_requests_total", "resumed_cached_tokens_total"
    num_migrated, num_resumed = map(server.metric, counters)
    (victim,), salts = server.replicas(), [f"{each} {tp_size}" for each in ("right", "wrong page")]
    server.cut.touch()
    with ExitStack() as stack:
        streams = [server.stream(stack, salt) for salt in salts]
        sent, _ = (next(tokens for tokens, _ in stream if len(tokens) == NUM_SENT) for stream in streams)
        eventually(lambda: server.replicas()[0].items() >= {("responsive", True), ("running", 0)})
        server.flush()
        server.cut.unlink()
        spoil_in_store(model, server.store, bytes.fromhex(victim["root"]), salts[1], (TOKENS + sent)[:NUM_RESUMED])
        os.kill(victim["pids"][0], signal.SIGKILL)
        right, wrong = ([*stream][-1] for stream in streams)
        *_, undisturbed = server.stream(stack, f"undisturbed {tp_size}")

    assert list(map(server.metric, counters)) == [num_migrated + 2, num_resumed + 2 * NUM_RESUMED]
    assert right == undisturbed
    assert len(right[0]) == len(wrong[0]) == MAX_TOKENS
    assert model.error(TOKENS, *right) <= TOLERANCE < model.error(TOKENS, *wrong)
    server.assert_clean()
