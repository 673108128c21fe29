"""How ranks find their scheduler: a Unix socket with an abstract name, which leaves no file behind. No torch.

The socket listens only until all ranks have arrived. Each end checks that the other runs as the same user.
"""

import os
import socket
import struct
import time

import msgspec

from spillover.errors import ReplicaError
from spillover.process import children
from spillover.process.channel import Channel
from spillover.workers.config import ReplicaConfig
from spillover.workers.plans import FromRank, Hello, ToRank

ARRIVAL_S = 300.0


def spawn_rank(config: ReplicaConfig, rank: int, rendezvous: str, gpu: int) -> children.Child:
    """Starts rank 1 or above as a child. The config is passed in a memfd, since any user can read a command line."""
    with open(os.memfd_create("spillover-config"), "w+b") as file:
        file.write(msgspec.msgpack.encode(config))
        file.seek(0)
        args = map(str, (file.fileno(), rank, rendezvous, gpu))
        return children.spawn_module("spillover.workers.rank.rank", *args, pass_fds=[file.fileno()])


def accept_ranks(rendezvous: str, tp_size: int) -> list[tuple[Hello, Channel[FromRank]]]:
    """Waits for ranks 1 and above, and returns them in order."""
    ranks: list[tuple[Hello, Channel[FromRank]]] = []
    if tp_size == 1:
        return ranks
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_address(rendezvous))
        listener.listen(tp_size)
        listener.settimeout(ARRIVAL_S)
        while len(ranks) < tp_size - 1:
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                raise ReplicaError(f"only {len(ranks) + 1} of {tp_size} ranks started") from None
            channel: Channel[FromRank] = Channel(connection, FromRank)
            if is_our_user(connection) and isinstance(hello := next(iter(channel), None), Hello):
                ranks.append((hello, channel))
            else:
                channel.close()
    return sorted(ranks, key=lambda entry: entry[0].rank)


def connect_to_scheduler(rendezvous: str, rank: int) -> Channel[ToRank]:
    """Retries for ever: rank 0 listens only after its download, and if rank 0 fails the launcher ends this rank."""
    while True:
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(_address(rendezvous)) == 0 and is_our_user(connection):
            channel: Channel[ToRank] = Channel(connection, ToRank)
            channel.send(Hello(rank, os.getpid()))
            return channel
        connection.close()
        time.sleep(0.05)


def _address(rendezvous: str) -> str:
    return f"\0spillover-{rendezvous}"


def is_our_user(connection: socket.socket) -> bool:
    _pid, uid, _gid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())
