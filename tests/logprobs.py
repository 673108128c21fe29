"""Log-probabilities as a rank packs them, for tests that stand in for one."""

import struct


def packed(chosen, top=()):
    return struct.pack("<f", chosen) + b"".join(struct.pack("<if", *candidate) for candidate in top)
