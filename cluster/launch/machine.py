"""What runs once on a machine, however many replicas it has: the services of its stores."""

import threading
from contextlib import ExitStack

from spillover.hicache.attach import store_services
from spillover.hicache.config import StoreConfig


class Machine:
    """Two stores are open at once while one replaces the other. Calls block, and may come from any thread."""

    def __init__(self) -> None:
        self._services: dict[str, ExitStack] = {}
        self._lock = threading.Lock()

    def open_store(self, handle: str, config: StoreConfig) -> StoreConfig:
        """Returns the settings with which this machine's replicas reach the store."""
        with self._lock:
            services = ExitStack()
            reachable = services.enter_context(store_services(config))
            self._services[handle] = services
            return reachable or config

    def close_store(self, handle: str) -> None:
        with self._lock:
            if services := self._services.pop(handle, None):
                services.close()

    def close(self) -> None:
        for handle in list(self._services):
            self.close_store(handle)
