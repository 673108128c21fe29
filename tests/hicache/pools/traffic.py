"""Made-up traffic, with one token a page, and its replay through a real cache whose copies take no time."""

import random
from itertools import count, islice

from spillover.clock import Clock
from spillover.hicache.cache import Cache, MatchStatus
from spillover.hicache.config import CacheConfig
from spillover.hicache.names import Namespace
from spillover.hicache.transfers import Done


class Draw(random.Random):
    def __init__(self):
        super().__init__(0)
        self._ids = count(1)

    def pages(self, number):
        return list(islice(self._ids, number))

    def some_pages(self, log_median, spread):
        return self.pages(1 + min(200, int(self.lognormvariate(log_median, spread))))


def loop(num_requests):
    """The same documents in the same order, 3,000 pages in all."""
    draw = Draw()
    documents = [draw.pages(20) for _ in range(150)]
    return [documents[index % len(documents)] for index in range(num_requests)]


def scan(num_requests):
    """Questions about a few documents, broken by runs of prompts that never come again."""
    draw = Draw()
    hot = [draw.pages(10) for _ in range(120)]
    return [draw.pages(30) if index // 300 % 2 else draw.choice(hot) + draw.pages(1) for index in range(num_requests)]


def shift(num_requests):
    """A working set of 1,650 pages that is replaced whole now and then: the case that LRU is made for."""
    draw, prompts = Draw(), []
    while len(prompts) < num_requests:
        hot = [draw.pages(15) for _ in range(110)]
        prompts += [draw.choice(hot) + draw.pages(1) for _ in range(800)]
    return prompts


def documents(num_requests):
    """Questions about documents whose popularity follows Zipf's law."""
    draw = Draw()
    library = [draw.some_pages(2.5, 0.8) for _ in range(3000)]
    weights = [1 / rank**0.9 for rank in range(1, len(library) + 1)]
    return [document + draw.pages(draw.randrange(2)) for document in draw.choices(library, weights, k=num_requests)]


def chat(num_requests, agent_share=0.0):
    """Conversations under a few system prompts, most of one turn and a few of many. Agents take many, and quickly."""
    draw, turns, now = Draw(), [], 0.0
    system_prompts = [draw.pages(draw.randrange(1, 8)) for _ in range(10)]
    while len(turns) < num_requests:
        at = now = now + draw.expovariate(1)
        prompt, is_agent = draw.choice(system_prompts) + draw.some_pages(1.5, 1.1), draw.random() < agent_share
        for _ in range(draw.randrange(3, 20) if is_agent else min(30, int(draw.paretovariate(1.3)))):
            turns.append((at, prompt))
            at, prompt = at + draw.lognormvariate(4 if is_agent else 5.5, 1), prompt + draw.some_pages(0, 0.8)
    return [prompt for at, prompt in sorted(turns) if at < now]


def agents(num_requests):
    return chat(num_requests, agent_share=0.2)


WORKLOADS = {workload.__name__: workload for workload in (chat, agents, documents, loop, scan, shift)}


class Replay:
    def __init__(self, device_pages, host_pages=0, **config):
        config = CacheConfig(page_size=1, host_ratio=host_pages / device_pages, **config)
        self.cache = Cache(config, bytes(32), Clock(), device_pages=device_pages, host_pages=host_pages, page_bytes=1)

    def serve(self, prompt, **closing):
        """Returns how many of its pages were cached."""
        lease = self.cache.open([*prompt, 0], Namespace(), no_store=False)
        while self.cache.match(lease) is not MatchStatus.DONE or not self.cache.grow(lease, len(prompt)):
            self._copy()
        self.cache.confirm(lease, len(prompt))
        self._copy()
        self.cache.close(lease, **closing)
        return lease.cached.total

    def _copy(self):
        for transfer in self.cache.take_transfers():
            self.cache.report(Done(transfer.id))


def hit_rate(prompts, device_pages, eviction_policy, host_pages=0, after=(), **config):
    """`after` is earlier traffic, which shares no page with `prompts`."""
    replay = Replay(device_pages, host_pages, eviction_policy=eviction_policy, **config)
    for prompt in after:
        replay.serve([page + 10**7 for page in prompt])
    return sum(map(replay.serve, prompts)) / sum(map(len, prompts))
