"""One seed of a replica: random settings, then random traffic and faults, which then stop."""

import random

from spillover.storage_backends.interface import HoldTerms
from spillover.workers.messages import Abort, ClearStore, Flush, LoadAdapter, SetStore, TurnEnded
from tests.simulation.adapters import FOLDERS
from tests.simulation.draws import (
    Traffic,
    random_faults,
    random_options,
    random_speeds,
    random_store,
    random_tokens,
    with_groups,
)
from tests.simulation.machine import Faults, Machine, Sabotage
from tests.simulation.policy import check_policy, hurry_policy
from tests.simulation.replica import REGEX, SimulatedReplica
from tests.simulation.shares import check_shares

NUM_ACTIONS = 80
HOLD_TERMS = [HoldTerms(), HoldTerms(300 << 20, is_remembered=False), None]


def simulate(seed, sabotage=None, has_groups=False):
    rng = random.Random(seed)
    machine = Machine(seed, random_speeds(rng), sabotage or Sabotage())
    machine.speeds.mask = rng.choice([0.001, 0.01, 0.1])
    machine.hold_terms = HOLD_TERMS[seed % len(HOLD_TERMS)]
    store = random_store(rng)
    folders = rng.choice([[], FOLDERS])
    options = with_groups(rng, random_options(rng, store)) if has_groups else random_options(rng, store)
    replica = SimulatedReplica(machine=machine, adapters=folders[:3], **options)
    traffic = Traffic(rng, rng.choice([0, 0.3]), folders)
    pause_s = rng.choice([0.002, 0.02, 0.2])
    for number in range(NUM_ACTIONS):
        hurry_policy(replica.core.cache, number)
        act(rng, replica, store, traffic)
        if folders and rng.random() < 0.15:
            change_adapters(rng, replica)
        replica.run_for(rng.expovariate(1 / pause_s))
        for request_id in list(replica.replies)[-3:]:  # Some have not ended, and some have been told of already.
            replica.send(TurnEnded(request_id, "tool_calls" if number % 2 else "stop"))
        if number % 8 == 0:
            replica.check_holds()
            check_policy(replica.core.cache)
            check_shares(replica.core)

    machine.faults = Faults()
    replica.settle()
    replica.generate(random_tokens(rng, replica.info.context_length - 1))  # It needs every page.
    return replica, replica.settle()


def change_adapters(rng, replica):
    if (loaded := list(+replica.loaded)) and rng.random() < 0.4:
        replica.unload(rng.choice(loaded), wait=False)
    else:
        replica.call(LoadAdapter, rng.choice(FOLDERS), wait=False)


def act(rng, replica, store, traffic):
    kind = rng.choices(["request", "abort", "faults", "flush", "store", "probe"], [70, 14, 6, 7, 3, 6])[0]
    if kind == "request":
        sampling = rng.choice([{}, {}, {"repetition_penalty": 2}])
        traffic.submit(replica, constraint=rng.choice([None, None, REGEX]), sampling=sampling)
    elif kind == "abort" and replica.replies:
        replica.send(Abort(rng.choice(list(replica.replies)[-5:] + list(replica.probes)[-1:])))
    elif kind == "faults":
        replica.machine.faults = random_faults(rng)
        replica.machine.draft_accuracy = rng.choice([0.3, 0.9, 1])
        replica.machine.draft_knows = rng.random() < 0.5
        if rng.random() < 0.1:
            replica.machine.objects.clear()
    elif kind == "flush":
        replica.call(Flush, device_only=rng.random() < 0.5, wait=False)
    elif kind == "store":
        call = rng.choice([(SetStore, store), (SetStore, store), (SetStore, None), (ClearStore,), (ClearStore, "")])
        replica.call(*call, wait=False)
    elif kind == "probe":  # Unlike a real one, it may share its pages with requests and with other probes.
        tokens, _, tenant, _ = rng.choice(traffic.history)
        prompt = (tokens + random_tokens(rng, 2))[: replica.info.context_length]
        num_pages = (len(prompt) - 2) // replica.info.page_size
        replica.probe(prompt, num_pages, rng.choice(["device", "host", "storage", None]), wait=False, tenant=tenant)
