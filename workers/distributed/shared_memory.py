"""Collectives through shared memory, for ranks on a CPU and for ranks that share a GPU.

In a *round*, each rank writes to its own slot, tells every other rank so over a socket, and reads all the slots once it
has heard from them all. Rounds alternate between two sets of slots, so a rank that is one round ahead overwrites
nothing that is still being read. The sockets order the writes before the reads on any CPU, and close when a rank dies.
"""

import mmap
import os
import socket
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from spillover.workers.distributed.collectives import LostRankError, add_in_order
from spillover.workers.distributed.rendezvous import ARRIVAL_S, is_our_user

SLOT_BYTES = 1 << 20
_PATIENT_YIELDS = 200  # A rank in step is microseconds away, which is less than it takes to sleep and be woken.


class SharedMemoryCollectives:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        """`store` is a torch store that the ranks share."""
        self._rank = rank
        self._size = size
        self._peers: list[socket.socket] = []
        weakref.finalize(self, _close, self._peers)
        self._connect(store)
        memory = torch.frombuffer(self._map(store, 2 * size * SLOT_BYTES), dtype=torch.uint8)
        self._slots = cycle(memory.view(2, size, SLOT_BYTES).unbind())

    def sum(self, x: Tensor) -> None:
        for piece, parts in self._rounds(x):
            add_in_order(parts, piece)

    def broadcast(self, x: Tensor) -> None:
        for piece, parts in self._rounds(x):
            piece.copy_(parts[0])

    def gather(self, x: Tensor) -> Tensor:
        gathered, start = x.new_empty(self._size, x.numel()), 0
        for piece, parts in self._rounds(x):
            torch.stack(parts, out=gathered[:, start : start + len(piece)])
            start += len(piece)
        return gathered.view(self._size, *x.shape)

    def abort(self) -> None:
        for peer in self._peers:
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)

    def _rounds(self, x: Tensor) -> Iterator[tuple[Tensor, tuple[Tensor, ...]]]:
        """Each piece of `x` that fits a slot, and all ranks' values of it, which last until the next piece."""
        flat, capacity = x.view(-1), SLOT_BYTES // x.element_size()
        for start in range(0, len(flat), capacity):
            piece = flat[start : start + capacity]
            slots = next(self._slots)[:, : piece.nbytes].view(x.dtype)
            slots[self._rank].copy_(piece)
            self._meet(x.nbytes)
            yield piece, slots.to(x.device).unbind()

    def _meet(self, size_bytes: int) -> None:
        """Waits for all other ranks. The message is a size, so that ranks which have diverged do not go on."""
        message = size_bytes.to_bytes(8)
        try:
            for peer in self._peers:
                peer.sendall(message, socket.MSG_NOSIGNAL)
            answers = [_receive(peer, len(message)) for peer in self._peers]
        except OSError as error:
            raise LostRankError(error.strerror) from error
        if not all(answers):
            raise LostRankError("its socket has closed")
        if any(answer != message for answer in answers):
            raise RuntimeError("the ranks have passed tensors of different sizes to a collective")

    def _connect(self, store: Any) -> None:
        """Each rank calls those below it. The listener has an abstract name, and closes once all have arrived."""
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("")
            listener.listen(self._size)
            listener.settimeout(ARRIVAL_S)
            store.set(f"address {self._rank}", listener.getsockname())
            for lower in range(self._rank):
                self._peers.append(peer := socket.socket(socket.AF_UNIX))
                if peer.connect_ex(store.get(f"address {lower}")) or not is_our_user(peer):
                    raise LostRankError(f"rank {lower} no longer listens")
            while len(self._peers) < self._size - 1:
                try:
                    peer, _ = listener.accept()
                except TimeoutError:
                    raise LostRankError("it did not join the group") from None
                if is_our_user(peer):
                    self._peers.append(peer)
                else:
                    peer.close()

    def _map(self, store: Any, size_bytes: int) -> mmap.mmap:
        """Rank 0 makes the memory, and keeps its file open until the others have opened it."""
        if self._rank == 0:
            fd = os.memfd_create("spillover-collectives")
            os.ftruncate(fd, size_bytes)
            store.set("memory", f"/proc/{os.getpid()}/fd/{fd}")
        else:
            fd = os.open(store.get("memory"), os.O_RDWR)
        try:
            self._meet(size_bytes)
            return mmap.mmap(fd, size_bytes)
        finally:
            os.close(fd)


def _receive(peer: socket.socket, size_bytes: int) -> bytes:
    """A message this short arrives whole."""
    for _ in range(_PATIENT_YIELDS):
        try:
            return peer.recv(size_bytes, socket.MSG_DONTWAIT)
        except BlockingIOError:
            os.sched_yield()
    return peer.recv(size_bytes)


def _close(peers: Sequence[socket.socket]) -> None:
    for peer in peers:
        peer.close()
