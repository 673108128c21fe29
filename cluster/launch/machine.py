"""What runs once on a machine, however many replicas it has: the services of its stores."""

import threading
from contextlib import ExitStack

from spillover.hicache.attach import store_services
from spillover.hicache.config import StoreConfig


class Machine:
    """Two stores are open at once while one replaces the other. Calls block, and may come from any thread."""

    def __init__(self) -> None:
        self._stores: dict[str, tuple[ExitStack, StoreConfig]] = {}
        self._lock = threading.Lock()

    def open_store(self, handle: str, config: StoreConfig) -> StoreConfig:
        """Unless it is open. Returns the settings with which this machine's replicas reach the store."""
        with self._lock:
            if handle not in self._stores:
                services = ExitStack()
                self._stores[handle] = services, services.enter_context(store_services(config)) or config
            return self._stores[handle][1]

    def close_store(self, handle: str) -> None:
        with self._lock:
            if handle in self._stores:
                self._stores.pop(handle)[0].close()

    def close(self) -> None:
        for handle in list(self._stores):
            self.close_store(handle)
