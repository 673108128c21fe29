"""What a seed draws: settings, faults and prompts."""

from spillover.hicache.config import StoreConfig, StoreTuning
from tests.simulation.machine import VOCAB_SIZE, Faults, Speeds


def random_speeds(rng):
    return Speeds(
        copy=rng.choice([0.0005, 0.005, 0.05]),
        store_call=rng.choice([0.0005, 0.005, 0.05]),
        store_page=rng.choice([0.0001, 0.01]),
    )


def random_faults(rng):
    names = "error", "hang", "withhold", "damage", "partial_put", "spoilt"
    chances = {name: rng.choice([0, 0, 0.03, 0.3]) for name in names}
    return Faults(**chances, non_finite=rng.choice([0, 0, 0.01, 0.1]), down=rng.random() < 0.15)


def random_store(rng):
    tuning = StoreTuning(
        batch_size=rng.choice([1, 3, 16]),
        threads=rng.choice([1, 2, 4]),
        timeout_s=rng.choice([0.3, 5.0]),
        max_queued_reads=rng.choice([2, 1024]),
        max_queued_writes=rng.choice([4, 1024, 1024]),
        max_write_rate=rng.choice([0, 0, 1 << 34]),
        prefetch_threshold=rng.choice([0, 0, 8]),
        prefetch_timeout_base=rng.choice([0.01, 1.0]),
    )
    return StoreConfig(backend="simulated", tuning=tuning)


def random_options(rng, store):
    """Of a `SimulatedReplica`."""
    enabled = rng.random() > 0.03
    return {
        "tp_size": rng.choice([1, 2, 3]),
        "one_head": rng.random() < 0.3,
        "device_pages": rng.choice([2, 6, 12, 40]),
        "host_pages": rng.choice([1, 4, 16, 80]) if enabled else 0,
        "page_bytes": rng.choice([1 << 20, 100 << 20]),  # loads overlap the step, or park their request
        "step_tokens": rng.choice([3, 16, 64]),
        "running_requests": rng.choice([1, 4, 16]),
        "plans_in_flight": rng.choice([1, 2, 2]),
        "intake_tokens": rng.choice([1, 1 << 16]),
        "enabled": enabled,
        "store": store if enabled and rng.random() > 0.1 else None,
        "host_ratio": rng.choice([0, 2, 2, 2]),
        "write_policy": rng.choice(["write_through", "write_through_selective", "write_back"]),
        "prefetch_policy": rng.choice(["auto", "best_effort", "wait_complete", "timeout"]),
        "eviction_policy": rng.choice(["learned", "learned", "lru"]),
    }


def random_tokens(rng, length):
    return [rng.randrange(VOCAB_SIZE) for _ in range(length)]


def random_request(rng, history, context_length):
    """Repeats, shortens or continues an earlier conversation, usually as the same tenant."""
    tokens, tenant = rng.choice(history)
    if rng.random() < 0.3:
        tokens = tokens[: rng.randint(0, len(tokens))]
    if rng.random() < 0.1:
        tenant = rng.choice(["", "other"])
    prompt = (tokens + random_tokens(rng, rng.choice([0, 1, 4, 17])))[: context_length - 1] or [1]
    return {
        "prompt": prompt,
        "max_tokens": min(rng.choice([1, 3, 12]), context_length - len(prompt)),
        "ignore_eos": rng.random() < 0.5,
        "tenant": tenant,
        "no_store": rng.random() < 0.05,
    }


def submit_random(rng, server, history, **fields):
    """To a replica or a router. Later requests may go on from its prompt, or from what it has soon answered."""
    request = random_request(rng, history, server.info.context_length)
    reply, prompt, tenant = server.submit(**request, **fields), request["prompt"], request["tenant"]
    history.append((prompt, tenant))
    server.timeline.at(server.timeline.now + 0.2, lambda: history.append((prompt + reply.tokens, tenant)))
