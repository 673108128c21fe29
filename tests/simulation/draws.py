"""What a seed draws: settings, faults and prompts."""

from typing import NamedTuple

from spillover.hicache.config import Allowance, Hold, StoreConfig, StoreTuning
from tests.simulation.adapters import digest_of_folder
from tests.simulation.groups import LAYOUTS
from tests.simulation.machine import Faults, Speeds
from tests.simulation.model import PLACEHOLDER, VOCAB_SIZE, image_at

IMAGE_GRIDS = [(1, 1), (1, 3), (2, 2), (2, 3), (3, 3)]  # Pages have 4 tokens.


def random_speeds(rng):
    return Speeds(
        copy=rng.choice([0.0005, 0.005, 0.05]),
        store_call=rng.choice([0.0005, 0.005, 0.05]),
        store_page=rng.choice([0.0001, 0.01]),
        adapter_read=rng.choice([0.005, 0.2]),
    )


def random_faults(rng):
    names = "error", "hang", "withhold", "damage", "partial_put", "spoilt", "bad_adapter_read"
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
        "adapter_slots": rng.choice([1, 2, 3]),
        "draft_tokens": rng.choice([0, 2, 9]),
        "draft_model_context": rng.choice([0, 0, 21, 1000]),
        "enabled": enabled,
        "store": store if enabled and rng.random() > 0.1 else None,
        "host_ratio": rng.choice([0, 2, 2, 2]),
        "write_policy": rng.choice(["write_through", "write_through_selective", "write_back"]),
        "prefetch_policy": rng.choice(["auto", "best_effort", "wait_complete", "timeout"]),
        "eviction_policy": rng.choice(["learned", "learned", "lru"]),
        "max_held_share": rng.choice([0, 0.25, 0.25, 1]),
    }


def with_groups(rng, options):
    """The same options, for a model with windows or a state."""
    layout, size = rng.choice(LAYOUTS), 4
    num_pages = options["device_pages"]
    return options | {
        "layout": layout,
        "device_pages": layout.num_pages(num_pages * size, size) + rng.choice([0, 0, num_pages]),
        "host_pages": options["host_pages"] * rng.choice([1, 3]),
        "checkpoint_interval": rng.choice([4, 12, 1000]),
        "draft_tokens": 0 if layout.has_state else options["draft_tokens"],
    }


def random_tokens(rng, length):
    return [rng.randrange(VOCAB_SIZE) for _ in range(length)]


def random_holds(rng, num_tokens):
    """Some end while the seed runs, and some outlast it."""
    ends = [None, rng.randint(0, num_tokens)]
    return [Hold(rng.choice(ends), rng.choice([0.05, 1.0, 300.0])) for _ in range(rng.choice([0, 0, 1, 2]))]


def random_allowance(rng):
    """Each request may bring its tenant another, as after an update."""
    return Allowance(rng.choice([1, 1, 0.1, 5]), rng.choice([None, None, 1, 3]), rng.choice([None, None, 0, 8]))


class Conversation(NamedTuple):
    tokens: list
    images: list
    tenant: str
    adapter: str

    def cut(self, length):
        """The placeholders of an image that is cut through stay, as text."""
        return self._replace(tokens=self.tokens[:length], images=[each for each in self.images if each.end <= length])

    def then(self, tokens, *images):
        return self._replace(tokens=self.tokens + tokens, images=[*self.images, *images])


class Traffic:
    """Each request repeats, shortens or continues an earlier conversation, usually with its tenant and adapter."""

    def __init__(self, rng, image_share=0.0, adapter_folders=()):
        self.history = [Conversation([], [], "", "")]
        self._rng = rng
        self._image_share = image_share
        self._adapters = ["", *map(digest_of_folder, adapter_folders)]

    def submit(self, server, **fields):
        """To a replica or a router. Later requests may go on from its prompt, or from what it has soon answered."""
        rng, context_length = self._rng, server.info.context_length
        said = self._next_prompt().cut(context_length - 1)
        reply = server.submit(
            said.tokens,
            max_tokens=min(rng.choice([1, 3, 12, 24]), context_length - len(said.tokens)),
            ignore_eos=rng.random() < 0.5,
            images=said.images,
            tenant=said.tenant,
            adapter=said.adapter,
            no_store=rng.random() < 0.05,
            holds=random_holds(rng, len(said.tokens)),
            allowance=random_allowance(rng),
            **fields,
        )
        self.history.append(said)
        server.timeline.at(server.timeline.now + 0.2, lambda: self.history.append(said.then(reply.tokens)))

    def _next_prompt(self):
        rng = self._rng
        said = rng.choice(self.history)
        if rng.random() < 0.3:
            said = said.cut(rng.randint(0, len(said.tokens)))
        if rng.random() < 0.25:
            said = said._replace(tenant=rng.choice(["", "other", "third"]))
        if rng.random() < 0.3:
            said = said._replace(adapter=rng.choice(self._adapters))
        if said.images and rng.random() < 0.5:  # Another question about an image, or about another of its size.
            image = rng.choice(said.images)
            image = rng.choice([image, image, image_at(image.start, image.tile_grid, rng.randrange(3))])
            said = said.cut(image.start).then(said.tokens[image.start : image.end], image)
        while rng.random() < self._image_share:
            image = image_at(len(said.tokens), rng.choice(IMAGE_GRIDS), rng.randrange(3))
            said = said.then([PLACEHOLDER] * (image.end - image.start), image)
        said = said.then(random_tokens(rng, rng.choice([0, 1, 4, 17])))
        return said if said.tokens else said.then([1])
