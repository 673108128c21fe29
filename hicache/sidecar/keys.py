"""Derives the store's keys for one model's objects. docs/internals/format.md has the full specification.

    MODEL/NAME/HEAD          a head of a page in format 1, whose key does not tell its tenant
    MODEL/NAME/TENANT        that page's label, by which an erasure finds it
    MODEL/TENANT/NAME/HEAD   a head of a page that is stored with a secret, or after an erasure that left a marker
    erased/.../generation    the markers of the store, of a model and of a tenant

Stored pages are found by these keys, so any change here makes them unreachable.
"""

import json
import struct
from collections.abc import Sequence
from functools import lru_cache

from blake3 import blake3

from spillover.hicache.config import ProtectionKind, Secret
from spillover.hicache.names import page_key

MarkerGenerations = tuple[int, ...]  # of the store, the model and the tenant; 0 where there is no marker

STORE_MARKER = "erased/generation"
_RECENT_TENANTS = 256


def is_format_1(page: str) -> bool:
    """Whether a page's key, given without its head or label, is in format 1."""
    return page.count("/") == 1


class Keys:
    def __init__(self, root: bytes, protection: ProtectionKind = "none", secret: Secret | None = None) -> None:
        self.is_secret = secret is not None
        self._protection = protection.encode()
        self._key = root if secret is None else blake3(b"names " + root, key=secret.key).digest()
        self.model = (self._digest(b"model") if self.is_secret else root)[:16].hex()
        self.model_marker = f"erased/{self.model}/generation"
        self.tenant = lru_cache(_RECENT_TENANTS)(self._tenant)

    def _tenant(self, tenant: str) -> str:
        return self._digest(b"tenant " + json.dumps(tenant).encode())[:16].hex()

    def tenant_marker(self, tenant: str) -> str:
        return f"erased/{self.model}/{self.tenant(tenant)}/generation"

    def markers(self, tenant: str) -> list[str]:
        """The keys of the markers that apply to a tenant, in the order of `MarkerGenerations`."""
        return [STORE_MARKER, self.model_marker, self.tenant_marker(tenant)]

    def pages(self, names: Sequence[bytes], tenant: str, generation: MarkerGenerations) -> list[str]:
        """Each page's key, without the final head or label."""
        if not self.is_secret and not any(generation):
            return [page_key(self._key, name) for name in names]
        folder, scope = f"{self.model}/{self.tenant(tenant)}", self._protection + struct.pack("<3Q", *generation)
        return [f"{folder}/{self._digest(scope + name).hex()}" for name in names]

    def _digest(self, data: bytes) -> bytes:
        return blake3(data, key=self._key).digest()
