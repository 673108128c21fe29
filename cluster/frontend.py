"""A router's life, the same in the launching process as in a Ray actor: load, announce, serve, drain, stop.

HTTP and gRPC answer from the start, as unavailable until the tokenizer and every replica have loaded.
"""

import asyncio
import gc
import socket
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from spillover import heap
from spillover.cluster.api.app import HttpServer
from spillover.cluster.banner import banner
from spillover.cluster.config import ServerConfig
from spillover.cluster.listener import url
from spillover.cluster.roster import Control
from spillover.cluster.router import Router
from spillover.cluster.service import Service
from spillover.cluster.shutdown import Shutdown
from spillover.cluster.tasks import first_of

Say = Callable[[str], None]


async def run_frontend(
    config: ServerConfig,
    control: Control,
    listener: socket.socket,
    say: Say,
    shutdown: Shutdown,
    *,
    on_ready: Callable[[Service, str], None] | None = None,
    before_exit: Callable[[], Awaitable[object]] | None = None,
) -> None:
    """Returns after a shutdown, once its requests have ended. Raises if the model's files cannot be read.

    `on_ready` gets the banner in place of `say`. While `before_exit` runs, HTTP goes on answering with 503.
    """
    heap.collect_only_on_growth()
    router = Router(config, control)
    service = Service(config, router, control)
    http = HttpServer(service, listener)
    answering = asyncio.create_task(http.serve([listener]))
    grpc = AsyncExitStack()

    async def answer() -> None:
        await asyncio.shield(answering)

    async def serve() -> None:
        await _load(service)
        text = banner(service, url(listener))
        if on_ready:
            on_ready(service, text)
        else:
            say(text)
        await asyncio.Future()

    try:
        if config.grpc_port is not None:
            from spillover.cluster.grpc.server import serving_grpc  # Others are spared its threads.

            address = await grpc.enter_async_context(serving_grpc(service, listener.getsockname()[0], config.grpc_port))
            say(f"gRPC listens at {address}")
        await first_of(answer(), serve(), shutdown.asked.wait())
        await first_of(router.drain(), asyncio.sleep(config.timeouts.drain_s), shutdown.hurried.wait())
        if before_exit:
            router.close()
            await before_exit()
    finally:
        router.close()
        http.should_exit = True
        await asyncio.gather(answering, grpc.aclose())
        service.close()


async def _load(service: Service) -> None:
    replicas = service.router.replicas
    await service.read_model()
    info = await replicas.started()
    await replicas.refresh(timeout_s=5)
    # What the imports left never dies, and each full collection over them would pause every stream.
    gc.freeze()
    service.start(info)
