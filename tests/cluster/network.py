"""Runs a test in a network namespace that has only loopback, so that nothing it starts can reach or be reached."""

import ctypes
import fcntl
import functools
import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

from tests.servers import require

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1


def at_home(test):
    """A namespace belongs to a thread and to what it starts, so the test gets a thread of its own."""

    def run(**fixtures):
        made = ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET) == 0
        require(made, f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        test(**fixtures)

    @functools.wraps(test)
    def isolated(**fixtures):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(run, **fixtures).result()

    return isolated
