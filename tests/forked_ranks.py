"""Forks an engine's ranks 1 and above from a process that has imported torch and transformers once.

A rank that starts as a new program spends about four seconds on those imports, and then a test of what a tiny model
computes takes a fraction of one. Tests of how ranks start, die or read their environment keep the real start.
"""

import multiprocessing
import os
import subprocess
import threading

_FORK_SERVER = multiprocessing.get_context("forkserver")
_IMPORTS = [
    "spillover.workers.rank.rank",
    "spillover.kernels.cpu.backend",
    "transformers.models.llama.configuration_llama",
]


def start_fork_server():
    """Returns while the server is still importing. It ends with this process."""
    from multiprocessing import forkserver

    _FORK_SERVER.set_forkserver_preload(_IMPORTS)
    forkserver.ensure_running()


class ForkedRank:
    """Takes the arguments of `spawn_rank`, and has the methods of `Popen` that an engine calls."""

    def __init__(self, config, rank, rendezvous, gpu):
        self._process = _FORK_SERVER.Process(target=_run, args=(config, rank, rendezvous, gpu), daemon=True)
        self._process.start()
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self._process.is_alive():
            raise subprocess.TimeoutExpired("a forked rank", timeout)


def _run(*args):
    from spillover.workers.rank.rank import run_rank

    threading.Thread(target=_end_with_the_test, daemon=True).start()
    run_rank(*args)
    os._exit(0)


def _end_with_the_test():
    multiprocessing.parent_process().join()
    os._exit(1)
