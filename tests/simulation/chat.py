"""Conversations under one system prompt, as the clients of a simulated cluster."""

import random
from collections import Counter

from tests.simulation.draws import random_tokens


class Chat:
    """Each conversation sends a turn, waits for the answer, thinks, and goes on."""

    def __init__(self, cluster, seed=0, system_tokens=128, turn_tokens=12, answer_tokens=8, think_s=0.1):
        self.streams = []
        self.num_reusable = 0  # prompt tokens that some earlier request has computed
        self._cluster = cluster
        self._rng = random.Random(seed)
        self._system = random_tokens(self._rng, system_tokens)
        self._turn_tokens = turn_tokens
        self._answer_tokens = answer_tokens
        self._think_s = think_s
        self._num_talking = 0

    def start(self, num_conversations, num_turns):
        for _ in range(num_conversations):
            self._num_talking += 1
            self._think(self._system, num_turns)

    def finish(self):
        self._cluster.timeline.run_until(lambda: not self._num_talking)
        return self

    @property
    def hit_share(self):
        return sum(stream.cached.total for stream in self.streams) / self.num_reusable

    def shares(self, streams=None):
        """Of the requests, for each replica, as a multiple of the mean."""
        streams, replicas = streams or self.streams, self._cluster.replicas
        counts = Counter(stream.visits[0] for stream in streams)
        return [counts[replica_id] * len(replicas) / len(streams) for replica_id in replicas]

    def _think(self, history, num_turns):
        timeline = self._cluster.timeline
        timeline.at(timeline.now + self._think_s * self._rng.expovariate(1), lambda: self._say(history, num_turns))

    def _say(self, history, num_turns):
        def on_finish(stream):
            if num_turns > 1:
                self._think(prompt + stream.tokens, num_turns - 1)
            else:
                self._num_talking -= 1

        prompt = history + random_tokens(self._rng, self._turn_tokens)
        if self.streams:  # An answer's last token was never computed.
            self.num_reusable += len(history) - (history is not self._system)
        router = self._rng.choice(self._cluster.routers)
        self.streams.append(router.submit(prompt, self._answer_tokens, on_finish=on_finish))
