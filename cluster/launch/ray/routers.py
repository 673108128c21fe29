"""Keeps a deployment's routers running: picks each one's machine and port, and replaces one that fails.

Router 0 runs on the machine of the command that started the deployment, its home. The others go to the machines with
the fewest routers if `--host` is every interface, and otherwise stay at home. A machine's first router takes `--port`,
its second the port after, and so on. A replacement keeps the machine and the port for as long as the machine lasts.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from msgspec.structs import replace

from spillover.cluster.config import ServerConfig
from spillover.cluster.launch.ray.calls import START_TIMEOUT_S, Actor, answer, on_node, start_actor
from spillover.cluster.launch.ray.nodes import Node, live_nodes
from spillover.cluster.launch.ray.router_actor import RouterActor
from spillover.cluster.tasks import first_of
from spillover.cluster.transport import wire
from spillover.cluster.transport.link import State
from spillover.errors import ConfigError, SpilloverError

_EVERY_INTERFACE = ("0.0.0.0", "::")
_PING_EVERY_S = 1.0
_PATIENCE = 6  # times that with a replica, whose streams would survive a false alarm
_MAX_RETRY_S = 30.0
_DRAIN_GRACE_S = 2.0
_INFO_TIMEOUT_S = 10.0

logger = logging.getLogger("spillover")


@dataclass
class _Post:
    id: int
    node: Node | None = None
    offset: int = 0  # from --port and --grpc-port
    port: int = 0
    state: State = "starting"
    actor: Actor | None = None
    pid: int | None = None
    retry_s: float = 0.0
    leave: asyncio.Event = field(default_factory=asyncio.Event)  # its machine is draining


class Routers:
    def __init__(self, config: ServerConfig, home_id: str, fleet: Actor, on_serving: Callable[[str], None]) -> None:
        """`on_serving` gets the banner, once every router is ready for the first time."""
        self.serving = asyncio.Event()  # all have been ready
        self._config = config
        self._home_id = home_id
        self._fleet = fleet
        self._on_serving = on_serving
        self._posts = [_Post(router_id) for router_id in range(config.num_routers)]
        self._banner = ""
        self._text_digest = ""  # of the first router to load

    async def run(self, *, insist: bool) -> None:
        """Until cancelled, which leaves them running. Unless it must `insist`, raises if one fails to start."""
        await first_of(*(self._keep(post, insist) for post in self._posts))

    async def drain(self, hurried: asyncio.Event) -> None:
        """Waits for their requests to end. They hold their ports until `close`."""

        async def hurry() -> None:
            await hurried.wait()
            for post in self._posts:
                if post.actor:
                    post.actor.hurry.remote()
            await asyncio.sleep(_DRAIN_GRACE_S)

        async def drain_all() -> None:
            await asyncio.gather(*map(self._drain, self._posts))

        await first_of(drain_all(), hurry())

    def close(self) -> None:
        for post in self._posts:
            self._kill(post)

    def follow(self, nodes: dict[str, Node]) -> None:
        for post in self._posts:
            if post.node and (node := nodes.get(post.node.id)) and node.is_draining:
                post.leave.set()

    def describe(self) -> list[dict[str, Any]]:
        return [{"id": post.id, "state": post.state, "url": self._url(post), "pid": post.pid} for post in self._posts]

    async def server_info(self) -> dict[str, Any] | None:
        """From the first router that answers."""
        for post in self._posts:
            if post.actor and post.state == "ready":
                with suppress(SpilloverError):
                    return dict(await answer(post.actor.server_info.remote(), f"router {post.id}", _INFO_TIMEOUT_S))
        return None

    async def _keep(self, post: _Post, insist: bool) -> None:
        while True:
            self._place(post, live_nodes())
            try:
                await first_of(self._serve(post), self._leave(post))
            except SpilloverError as error:
                if not (insist or self.serving.is_set()):
                    raise
                logger.error("router %d stopped: %s; replacing it", post.id, error)
            self._kill(post)
            await asyncio.sleep(post.retry_s)
            post.retry_s = min(_MAX_RETRY_S, max(1.0, 2 * post.retry_s))

    def _place(self, post: _Post, nodes: dict[str, Node]) -> None:
        usable = {node.id: node for node in nodes.values() if node.is_head or not node.is_draining}
        if post.node and post.node.id in usable:
            return
        home = usable.get(self._home_id) or next(node for node in usable.values() if node.is_head)
        choices = [home, *usable.values()] if self._config.host in _EVERY_INTERFACE else [home]

        def taken(node: Node) -> set[int]:
            return {each.offset for each in self._posts if each.node and each.node.ip == node.ip and each is not post}

        node = min(choices, key=lambda node: len(taken(node)))
        post.offset = next(offset for offset in itertools.count() if offset not in taken(node))
        post.node, post.port = node, self._config.port and self._config.port + post.offset
        post.leave.clear()

    async def _serve(self, post: _Post) -> None:
        assert post.node is not None
        whom, grpc_port = f"router {post.id}", self._config.grpc_port
        actor = post.actor = start_actor(RouterActor, self._fleet, **on_node(post.node.id))
        post.state = "starting"
        post.port, post.pid = await answer(actor.listen.remote(self._config.host, post.port), whom, START_TIMEOUT_S)
        config = replace(self._config, port=post.port, grpc_port=grpc_port and grpc_port + post.offset)

        async def watch() -> None:
            self._welcome(post, *await answer(actor.ready.remote(), whom, None))
            while True:
                await asyncio.sleep(_PING_EVERY_S)
                await answer(actor.ping.remote(), whom, _PATIENCE * config.timeouts.replica_s)

        await first_of(answer(actor.run.remote(config), whom, None), watch())

    def _welcome(self, post: _Post, banner: str, text_digest: str) -> None:
        self._text_digest = self._text_digest or text_digest
        if text_digest != self._text_digest:
            raise ConfigError(
                "a router's tokenizer, chat template or generation config differs from those that this deployment "
                "started with; give every machine the same files, or pin them with --revision"
            )
        post.state, post.retry_s = "ready", 0.0
        if self.serving.is_set() or len(self._posts) > 1:
            logger.info("router %d is ready at %s", post.id, self._url(post))
        if post.id == 0:
            self._banner = banner
        if not self.serving.is_set() and all(each.state == "ready" for each in self._posts):
            self._on_serving(self._banner)
            self.serving.set()

    async def _leave(self, post: _Post) -> None:
        await post.leave.wait()
        logger.info("router %d is draining, as its machine is", post.id)
        await self._drain(post)

    async def _drain(self, post: _Post) -> None:
        if post.actor and post.state in ("ready", "draining"):
            post.state = "draining"
            with suppress(SpilloverError):
                timeout_s = self._config.timeouts.drain_s + _DRAIN_GRACE_S
                await answer(post.actor.drain.remote(), f"router {post.id}", timeout_s)

    def _kill(self, post: _Post) -> None:
        if post.actor:
            ray.kill(post.actor)
        post.actor, post.pid, post.state = None, None, "dead"

    def _url(self, post: _Post) -> str | None:
        if not (post.node and post.port):
            return None
        host = post.node.ip if self._config.host in _EVERY_INTERFACE else self._config.host
        return f"{'https' if self._config.access.certfile else 'http'}://{wire.authority(host, post.port)}"
