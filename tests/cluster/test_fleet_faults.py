"""The fleet, its autoscaler and its links, in this process. The replicas are sockets that only report how they are."""

import asyncio
import errno
import os
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from spillover.cluster import wire
from spillover.cluster.autoscaler import Autoscaler
from spillover.cluster.config import Autoscaling, ServerConfig
from spillover.cluster.fleet import Fleet
from spillover.cluster.link import Link
from spillover.cluster.replica_server import ReplicaServer
from spillover.errors import ConfigError
from spillover.workers.config import ReplicaConfig
from spillover.workers.messages import Drain, Generate, Inspect, Output, Outputs, Reply, Sampling, Stopped
from tests.simulation.replica import SimulatedReplica

DEADLINE_S = 20
EAGER_TO_SHRINK = Autoscaling(min_replicas=1, max_replicas=4, down_delay_s=0.1)


@pytest.fixture(scope="module")
def idle():
    """The description and the status of a replica with nothing to do."""
    replica = SimulatedReplica()
    (reply,) = replica.core.turn(0.0, [Inspect("")]).events
    return replica.info, reply.status


class Stub:
    """A placement and its replica, which answers a request with three tokens."""

    def __init__(self, info, status):
        self.info, self._status = info, status
        listener, self.address = wire.reserve("127.0.0.1", wire.Key.generate())
        self.server = ReplicaServer(listener, self.address)

    def send(self, command):
        if isinstance(command, Inspect):
            self.server.tell(Reply(command.call_id, self._status))
        elif isinstance(command, Drain):
            self.server.tell(Stopped("it was drained", is_drained=True))
        elif isinstance(command, Generate):
            for token in range(3):
                self.server.tell(Outputs([Output(request_id=command.request_id, token=token)]))

    async def start(self, config=None):
        self.server.serve(self)

    async def exited(self):
        await asyncio.Future()

    async def stop(self):
        pass


class Launcher:
    def __init__(self, place):
        self.place = place

    async def check(self, count):
        pass


@asynccontextmanager
async def running(place, **settings):
    """Yields a fleet, which raises into the block if it fails."""
    config = ServerConfig(replica=ReplicaConfig(model=""), served_model_name="", **settings)
    fleet = Fleet(config, Launcher(place), print, print)
    try:
        async with asyncio.timeout(DEADLINE_S), asyncio.TaskGroup() as tasks:
            life = tasks.create_task(fleet.run())
            yield fleet
            life.cancel()
    finally:
        await fleet.close(asyncio.Event())


async def roster_where(fleet, condition):
    roster = await fleet.roster(-1)
    while not condition(roster):
        roster = await fleet.roster(roster.version)
    return roster


def test_the_autoscaler_leaves_a_fleet_alone_until_it_has_started(idle):
    async def place(replica_id, count):
        await asyncio.sleep(2.5 * replica_id)  # Its machine is slow to come.
        return Stub(*idle)

    async def check():
        async with running(place, dp_size=2, autoscaling=EAGER_TO_SHRINK) as fleet:
            assert (await roster_where(fleet, lambda roster: roster.info)).count == 2
            await roster_where(fleet, lambda roster: len(roster.members) == 1)

    asyncio.run(check())


def test_the_autoscaler_counts_only_on_replicas_that_would_remain(idle):
    def after_a_while(count, ready):
        autoscaler = Autoscaler(EAGER_TO_SHRINK)
        return [autoscaler.wanted(now, count, ready) for now in (0, 1)][-1]

    busy = replace(idle[1], utilization=0.4)
    assert after_a_while(2, {0: idle[1]}) == 1
    assert after_a_while(2, {1: idle[1]}) == 2
    assert after_a_while(3, {0: busy, 1: busy}) == 2
    assert after_a_while(3, {1: busy, 2: busy}) == 3


def test_replicas_that_start_with_different_weights_are_refused(idle):
    async def place(replica_id, count):
        return Stub(replace(idle[0], root=bytes([replica_id]) * 32), idle[1])

    async def check():
        async with running(place, dp_size=2) as fleet:
            await roster_where(fleet, lambda roster: roster.info)

    with pytest.raises(ExceptionGroup) as raised:
        asyncio.run(check())
    assert raised.group_contains(ConfigError, match="weights or configuration differ")


def test_a_replacement_that_cannot_be_launched_is_tried_again(idle):
    lives = [Stub(*idle), OSError(errno.EMFILE, os.strerror(errno.EMFILE)), Stub(*idle)]

    async def place(replica_id, count):
        if isinstance(life := lives.pop(0), OSError):
            raise life
        return life

    async def check():
        async with running(place) as fleet:
            await roster_where(fleet, lambda roster: roster.info)
            await fleet.drain(0)
            roster = await roster_where(fleet, lambda roster: not lives and roster.members[0].state == "ready")
            assert "Too many open files" in roster.members[0].error

    asyncio.run(check())


def test_a_link_whose_listener_fails_ends_rather_than_skip_a_token(idle):
    heard = []

    def hear(link, message):
        if isinstance(message, wire.Ready):
            link.send(Generate(request_id="a", prompt=[1], sampling=Sampling(max_tokens=3, seed=0)))
        elif isinstance(message, Outputs):
            if message.outputs[0].token == 1:
                raise MemoryError
            heard.append(message.outputs[0].token)

    async def check():
        await (stub := Stub(*idle)).start()
        link = Link(0, stub.address, DEADLINE_S, hear)
        async with asyncio.timeout(DEADLINE_S):
            while 2 not in heard and not link.stopped:
                await asyncio.sleep(0.01)
        link.close(Stopped("the test is over"))
        return link.stopped

    assert "MemoryError" in asyncio.run(check()).reason
    assert heard == [0]
