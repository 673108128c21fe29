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


def start_fork_server(*more_imports):
    """Returns while the server is still importing. It ends with this process."""
    from multiprocessing import forkserver

    _FORK_SERVER.set_forkserver_preload([*_IMPORTS, *more_imports])
    forkserver.ensure_running()


class Forked:
    """Runs `main(*args)`, and has the parts of `Popen` that an engine or a launcher uses."""

    def __init__(self, main, *args):
        self._process = _FORK_SERVER.Process(target=_run, args=(main, *args), daemon=True)
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self._process.is_alive():
            raise subprocess.TimeoutExpired("a forked rank", timeout)


class ForkedRank(Forked):
    """Takes the arguments of `spawn_rank`."""

    def __init__(self, config, rank, rendezvous, gpu):
        super().__init__(_run_rank, config, rank, rendezvous, gpu)


def _run(main, *args):
    threading.Thread(target=_end_with_the_test, daemon=True).start()
    main(*args)
    os._exit(0)


def _run_rank(*args):
    from spillover.workers.rank.rank import run_rank

    run_rank(*args)


def _end_with_the_test():
    multiprocessing.parent_process().join()
    os._exit(1)
