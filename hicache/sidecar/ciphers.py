"""Signs or encrypts the objects of a store that has a secret. docs/internals/format.md specifies them, as format 2.

An object's nonce comes at its end, so it is verified only once it has been read whole.
"""

import hmac
import os
import struct
import threading

import xxhash
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from spillover.hicache.config import Secret
from spillover.hicache.memory.layout import MAGIC, TRAILER_BYTES
from spillover.hicache.sidecar.protection import Protection

_FORMAT_VERSION = 2
_TRAILER = struct.Struct("<4sIQ16s12s16s4x")  # magic, version, payload size, kind, nonce, tag
_NONCE_BYTES = 12
_TAG_BYTES = 16


class _WithSecret(Protection):
    kind: bytes

    def __init__(self, secret: Secret) -> None:
        self._secret = secret

    def _cipher(self, key: str) -> AESGCM:
        """Each object has an AES key of its own, so no amount of traffic nears GCM's limit on nonces under one key."""
        return AESGCM(blake3(b"object " + key.encode(), key=self._secret.key).digest())

    def _trailer(self, page: memoryview, nonce: bytes, tag: bytes) -> bytes:
        return _TRAILER.pack(MAGIC, _FORMAT_VERSION, len(page) - TRAILER_BYTES, self.kind, nonce, tag)


class Signature(_WithSecret):
    """The payload stays in the clear, so it is put straight from the host pool."""

    kind = b"sign"

    def seal(self, key: str, page: memoryview, staging: memoryview) -> memoryview:
        # Derive the nonce from the payload: with a random one, a second put could change a trailer that is being sent.
        nonce = xxhash.xxh3_128_digest(page[:-TRAILER_BYTES])[:_NONCE_BYTES]
        page[-TRAILER_BYTES:] = self._signed(key, page, nonce)
        return page

    def open(self, key: str, page: memoryview) -> bool:
        *_, nonce, _ = _TRAILER.unpack(page[-TRAILER_BYTES:])
        return hmac.compare_digest(page[-TRAILER_BYTES:], self._signed(key, page, nonce))

    def _signed(self, key: str, page: memoryview, nonce: bytes) -> bytes:
        return self._trailer(page, nonce, self._cipher(key).encrypt(nonce, b"", page[:-TRAILER_BYTES]))


class Encryption(_WithSecret):
    kind = b"encrypt"
    needs_staging = True

    def __init__(self, secret: Secret) -> None:
        super().__init__(secret)
        self._thread = threading.local()

    def seal(self, key: str, page: memoryview, staging: memoryview) -> memoryview:
        size, nonce = len(page) - TRAILER_BYTES, os.urandom(_NONCE_BYTES)
        self._cipher(key).encrypt_into(nonce, page[:size], None, staging[: size + _TAG_BYTES])
        staging[size : len(page)] = self._trailer(page, nonce, bytes(staging[size : size + _TAG_BYTES]))
        return staging[: len(page)]

    def open(self, key: str, page: memoryview) -> bool:
        size = len(page) - TRAILER_BYTES
        *_, nonce, tag = _TRAILER.unpack(page[size:])
        if page[size:] != self._trailer(page, nonce, tag):
            return False
        page[size : size + _TAG_BYTES] = tag  # `decrypt_into` wants the tag right behind the ciphertext.
        payload = self._scratch(size)
        try:
            self._cipher(key).decrypt_into(nonce, page[: size + _TAG_BYTES], None, payload)
        except InvalidTag:
            return False
        page[:size] = payload
        return True

    def _scratch(self, size: int) -> bytearray:
        """`cryptography` will not decrypt a buffer onto itself, so each thread decrypts into one of these."""
        if len(getattr(self._thread, "scratch", b"")) != size:
            self._thread.scratch = bytearray(size)
        scratch: bytearray = self._thread.scratch
        return scratch
