"""`spillover serve`: takes the port, launches the replicas and the router, and stops them on a signal.

The heavy imports come after the port is bound and the replicas are started, so that they overlap with loading.
"""

import asyncio
import signal
import socket
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from importlib import import_module

import uvloop

from spillover.cluster.config import ServerConfig
from spillover.cluster.fleet.fleet import Fleet
from spillover.cluster.launch.processes import ProcessLauncher
from spillover.cluster.launch.ray.session import ray_session
from spillover.cluster.launch.signals import STOP_SIGNALS, interrupt_on_signal, on_signal, report_ignored_signals
from spillover.cluster.listener import listen
from spillover.cluster.shutdown import Shutdown
from spillover.cluster.tasks import first_of
from spillover.cluster.telemetry.stderr import Stderr
from spillover.errors import ConfigError
from spillover.process.children import IGNORED_SIGNALS


def serve(config: ServerConfig) -> None:
    """Blocks until SIGINT or SIGTERM, so it needs the main thread. Whatever it started has ended when it returns.

    A detached deployment is the exception: this returns once it serves.
    """
    began, stderr = time.monotonic(), Stderr()

    def say(text: str) -> None:
        stamp = "" if "\n" in text else f"[{time.monotonic() - began:5.1f} s] "
        stderr.write(stamp + text)

    handlers = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, *IGNORED_SIGNALS)}
    try:
        interrupt_on_signal()
        report_ignored_signals(say)
        if config.ray_address is None:
            with listen(config.host, config.port) as listener:
                say(f"loading {config.replica.model}")
                _serve_as_processes(config, listener, say)
        elif _serve_on_ray(config, config.ray_address, say):
            say(f"it keeps running until `spillover stop --ray-address {config.ray_address}`")
            return
    except KeyboardInterrupt:
        pass
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        stderr.flush()
    say("stopped")
    stderr.flush()


def _serve_as_processes(config: ServerConfig, listener: socket.socket, say: Callable[[str], None]) -> None:
    async def route(fleet: Fleet, shutdown: Shutdown) -> None:
        frontend = await asyncio.to_thread(import_module, "spillover.cluster.frontend")

        async def stop_the_rest() -> None:
            await fleet.close(shutdown.hurried)
            await asyncio.to_thread(launcher.close)

        await frontend.run_frontend(config, fleet, listener, say, shutdown, before_exit=stop_the_rest)

    async def run() -> None:
        loop, shutdown = asyncio.get_running_loop(), Shutdown()
        fleet = Fleet(config, launcher, say, shutdown.gently)
        with on_signal(*(partial(loop.call_soon_threadsafe, stop) for stop in (shutdown.gently, shutdown.now))):
            try:
                await first_of(fleet.run(), route(fleet, shutdown))
            finally:
                await fleet.close(shutdown.hurried)

    with closing(ProcessLauncher(config)) as launcher:
        uvloop.run(run())


def _serve_on_ray(config: ServerConfig, address: str, say: Callable[[str], None]) -> bool:
    """Says whether the deployment was left running."""
    if config.port and config.grpc_port and abs(config.port - config.grpc_port) < config.num_routers:
        raise ConfigError(
            f"--port and --grpc-port must be at least {config.num_routers} apart, "
            "since routers on one machine take consecutive ports"
        )
    if (highest := max(config.port, config.grpc_port or 0)) + config.num_routers - 1 > 65535:
        raise ConfigError(f"{config.num_routers} routers need consecutive ports, and there are too few from {highest}")
    if address == "local":
        listen(config.host, config.port).close()  # The router would find it taken only after Ray's long start.
    say("starting Ray" if address == "local" else f"joining Ray at {address}")
    most_replicas = config.autoscaling.max_replicas if config.autoscaling else config.dp_size
    with ray_session(address, num_ranks=most_replicas * config.replica.tp_size):
        from spillover.cluster.launch.ray.driver import deploy

        say(f"loading {config.replica.model}")
        return asyncio.run(deploy(config, say))
