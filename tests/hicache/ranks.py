"""A rank's side of a store, in the test's own process and with no model."""

import mmap
import random

from spillover.hicache.memory.layout import TRAILER_BYTES, HeadShare, HostLayout
from spillover.hicache.sidecar.page_store import PageStore, staging_bytes
from spillover.hicache.store.secret import parse_secret

NUM_PAGES = 6
PAGES = list(range(NUM_PAGES))
RANK_BYTES = 16384
SECRET = "a secret that is long enough"


def names(prompt):
    rng = random.Random(prompt)
    return [rng.randbytes(32) for _ in PAGES]


def new_memory(num_ranks=1):
    return memoryview(mmap.mmap(-1, num_ranks * RANK_BYTES))


class Rank:
    """`connect` takes the memory and gives the backend. The staging area holds fewer pages than a prompt has."""

    def __init__(self, connect, protection="none", *, secret=SECRET, model=b"a", seed=0, memory=None):
        heads = [HeadShare(0), HeadShare(1)]
        self.layout = HostLayout(root=model * 32, heads=heads, num_pages=NUM_PAGES, payload_bytes=512)
        size = self.layout.size_bytes
        self.memory = (memory or new_memory())[: size + staging_bytes(self.layout, protection, batch_size=4)]
        self.memory[:size] = random.Random(seed).randbytes(size)
        self.backend = connect(self.memory)
        key = None if protection == "none" else parse_secret(secret, "the secret")
        self.store = PageStore(self.backend, self.layout, self.memory, [self.memory[size:]], protection, key)

    def payloads(self):
        objects = [self.layout.object(self.memory, head, page) for page in PAGES for head in (0, 1)]
        return [bytes(each[:-TRAILER_BYTES]) for each in objects]

    def put(self, tenant="", prompt=""):
        assert self.store.batch_set(names(tenant + prompt), PAGES, [tenant] * NUM_PAGES) == NUM_PAGES

    def hits(self, tenant="", prompt=""):
        found = names(tenant + prompt)[: self.store.exists(names(tenant + prompt), tenant)]
        return self.store.batch_get(found, PAGES, tenant)[0]

    def clear(self, tenant=None, every_model=False):
        return self.store.eraser.clear(tenant, every_model)
