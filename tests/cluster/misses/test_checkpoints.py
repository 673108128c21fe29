"""What is said of a prompt under windows or a state, given a real core's hits. Pages have 4 tokens."""

import pytest
from msgspec.structs import replace

from spillover.cluster.inputs.generation import Generation
from spillover.cluster.misses.diagnosis import Dispatch, Misses
from spillover.hicache.config import CacheConfig, StoreTuning
from spillover.hicache.names import Namespace, chain_seed, pack_tokens, page_names
from spillover.workers.messages import ClearStore
from tests.cluster.misses.test_diagnosis import miss
from tests.hicache.test_checkpoints import LAYOUTS, TEXT, fork, started
from tests.simulation.machine import Faults
from tests.simulation.replica import STORE

pytestmark = [pytest.mark.quick, pytest.mark.parametrize("groups", LAYOUTS.values(), ids=LAYOUTS)]


class Client:
    def __init__(self, groups, **options):
        self.replica = started(groups, **options)
        self._misses = Misses(CacheConfig(page_size=4))

    def send(self, prompt, max_tokens=1, held=0, **sampling):
        self.last = reply = self.replica.generate(prompt, max_tokens, sampling=sampling)
        generation = Generation(reply.command)
        generation.cached = reply.cached
        sent = Dispatch(reply.command, pack_tokens(prompt), reply.sent_at, held)
        found = self._misses.explain(generation, sent, reply.outputs[0].shortfall, reply.token_times[0])
        self._misses.finish(reply.command, reply.tokens)
        return found

    def drop(self, condition):
        """Takes nodes out of the pools, as an eviction would."""
        self.replica.settle()
        cache = self.replica.core.cache
        for node in filter(condition, cache._tree.nodes()):
            cache._tiers.drop(node, keeps_host=False)


@pytest.mark.parametrize("length", [99, 100, 101])
def test_a_hit_that_ends_at_a_page_boundary_is_no_miss(groups, length):
    client = Client(groups)
    assert client.send(TEXT[:length]) == miss("new", 0, length - 1)
    assert client.send(TEXT[:length], max_tokens=6) is None
    next_turn = [*TEXT[:length], *client.last.tokens, 1, 2]
    client.replica.flush()
    assert client.send(next_turn) is None
    assert (
        client.send(next_turn, prompt_logprobs=0, prompt_logprobs_from=len(next_turn) - (len(next_turn) - 1) % 4)
        is None
    )


@pytest.mark.parametrize("threshold", [0, 1000])
def test_the_first_fork_has_no_checkpoint_and_the_second_loses_nothing(groups, threshold):
    store = replace(STORE, tuning=StoreTuning(prefetch_threshold=threshold))
    client = Client(groups, checkpoint_interval=64, store=store)
    client.send(TEXT[:200])
    client.replica.flush("device")
    assert client.send(fork(103)) == miss("no_checkpoint", 64, 36)
    assert client.send(fork(103, turn=2)[:105]) is None


def test_a_lost_page_is_blamed_for_all_since_the_last_checkpoint(groups):
    client = Client(groups, store=None)
    client.send(TEXT[:103])
    client.drop(lambda node: node.part)
    assert client.send(TEXT[:103]) == miss("no_checkpoint", 0, 100)
    last_page = page_names(chain_seed(bytes(32), Namespace()), TEXT, 4)[24]
    client.drop(lambda node: node.part or node.name == last_page)
    assert client.send(TEXT[:103]) == miss("evicted", 0, 100)
    client.drop(lambda node: node.part)
    assert client.send(TEXT[:103], held=80) == miss("elsewhere", 0, 80)


def test_a_store_that_does_not_supply_the_checkpoint_is_blamed_if_it_had_one(groups):
    client = Client(groups)
    client.send(TEXT[:103])
    client.drop(lambda node: node.part)
    client.replica.machine.faults = Faults(damage=1)
    assert client.send(TEXT[:103]) == miss("store_failed", 0, 100, "damaged")
    client.replica.machine.faults = Faults()
    client.drop(lambda node: node.part)
    client.replica.call(ClearStore)
    assert client.send(TEXT[:103]) == miss("no_checkpoint", 0, 100)


def test_a_checkpoint_that_the_policy_does_not_wait_for_was_skipped(groups):
    client = Client(groups, prefetch_policy="best_effort")
    client.send(TEXT[:103])
    client.drop(lambda node: node.part)
    assert client.send(TEXT[:103]) == miss("store_skipped", 0, 100, "deadline")


def test_a_change_and_scoring_lose_whole_pages(groups):
    client = Client(groups)
    client.send(TEXT[:103])
    assert client.send([(TEXT[0] + 1) % 5, *TEXT[1:103]]) == miss("changed", 0, 100)
    assert client.send(TEXT[:103], prompt_logprobs=0, prompt_logprobs_from=3) == miss("scoring", 0, 100)
