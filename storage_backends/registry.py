"""Finds a backend by name: one of ours, or another package's by its entry point."""

from pkgutil import resolve_name

from spillover.errors import ConfigError
from spillover.storage_backends.interface import StorageBackend
from spillover.storage_backends.settings import suggest

ENTRY_POINT_GROUP = "spillover.storage_backends"

_BUILT_IN = {
    "file": "spillover.storage_backends.file:FileBackend",
    "mooncake": "spillover.storage_backends.mooncake:MooncakeBackend",
    "valkey": "spillover.storage_backends.valkey:ValkeyBackend",
    "redis": "spillover.storage_backends.valkey:ValkeyBackend",
    "s3": "spillover.storage_backends.s3:S3Backend",
}


def backend_class(name: str) -> type[StorageBackend]:
    """A built-in name wins over a plug-in's, and spares the search through the installed packages."""
    if name in _BUILT_IN:
        found = resolve_name(_BUILT_IN[name])
    else:
        from importlib.metadata import entry_points

        plug_ins = entry_points(group=ENTRY_POINT_GROUP)
        if name not in plug_ins.names:
            raise ConfigError(f"unknown storage backend {name!r}; {suggest(name, [*_BUILT_IN, *plug_ins.names])}")
        try:
            found = plug_ins[name].load()
        except Exception as error:
            raise ConfigError(f"storage backend {name!r}: cannot load {plug_ins[name].value}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, StorageBackend)):
        raise ConfigError(f"storage backend {name!r}: {found!r} is not a subclass of StorageBackend")
    return found
