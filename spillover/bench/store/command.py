"""`spillover bench store`: its flags and its report."""

import argparse
import json
import math
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import product
from typing import Any

from msgspec.structs import replace

from spillover.bench.store.advice import recommend
from spillover.bench.store.sweep import StoreCase, StoreSweep, can_remove, is_private
from spillover.errors import ConfigError
from spillover.hicache.config import StoreConfig
from spillover.hicache.memory.machine import host_memory
from spillover.hicache.store.attach import public_settings
from spillover.options import config_file
from spillover.options.flag_types import listed, whole_number
from spillover.options.flags import add_flag, as_flag, command_parser
from spillover.options.table import ServeOptions
from spillover.terminal import formatted, printable, table
from spillover.units import format_size, parse_size

_OPTIONS = (
    *("hicache_storage_backend", "hicache_storage_backend_extra_config"),
    *("model", "revision", "device", "dtype", "kv_cache_dtype", "page_size", "tp_size"),
)
_NO_MODEL = "\0"
_OBJECT_SIZES = [64 << 10, 1 << 20, 4 << 20]
_BATCH_SIZES = [1, 4, 16, 64]
_THREADS = [1, 2, 4, 8]
_MAX_CASES = 500
_MAX_DURATION_S = 3600

# Each figure's heading and format.
_COLUMNS = {
    "batch_size": ("batch", "d"),
    "threads": ("threads", "d"),
    "put_mib_per_s": ("put MiB/s", ",.1f"),
    "put_p50_ms": ("put p50 ms", ",.2f"),
    "put_p99_ms": ("put p99 ms", ",.2f"),
    "fetch_mib_per_s": ("fetch MiB/s", ",.1f"),
    "fetch_p50_ms": ("fetch p50 ms", ",.2f"),
    "fetch_p99_ms": ("fetch p99 ms", ",.2f"),
    "lookup_p50_ms": ("lookup p50 ms", ",.2f"),
    "skipped": ("skipped", "s"),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    options = _options(arguments)
    if (store := options.store_config()) is None:
        raise ConfigError("these options have no store to measure; choose one with --hicache-storage-backend")
    cases = _cases(arguments, options, store)
    max_bytes = arguments.max_bytes
    if store.backend != "file" and store.capacity_bytes:  # A store may start to evict well before it is full.
        max_bytes = min(max_bytes, store.capacity_bytes // 2)
    sweep = StoreSweep(store, cases, max_bytes, arguments.duration)
    if 2 * sweep.pool_bytes > host_memory().limit_bytes:
        raise ConfigError(f"{format_size(sweep.pool_bytes)} is over half of this machine's memory; lower --max-bytes")

    print(_warning(store, max_bytes), file=sys.stderr)
    try:
        with _stopping_on_signal(sweep):
            sweep.run()
    except BaseException:
        _report_left(sweep, store)
        raise
    if sweep.stop_signal:
        _report_left(sweep, store)
        return 128 + sweep.stop_signal
    report = _report(sweep, cases, store, options)
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_text(report)))
    return 0


def _options(arguments: argparse.Namespace) -> ServeOptions:
    flags = {name: value for name, value in vars(arguments).items() if name in _OPTIONS}
    if arguments.MODEL is not None and flags.setdefault("model", arguments.MODEL) != arguments.MODEL:
        raise ConfigError(f"two models given: {arguments.MODEL!r} and {flags['model']!r}")
    from_file = {} if arguments.config is None else config_file.read_file(arguments.config)
    options = ServeOptions.compose({"model": _NO_MODEL}, from_file, flags)
    if options.model == _NO_MODEL and (idle := [name for name in _OPTIONS[2:] if name in flags]):
        raise ConfigError(f"{as_flag(idle[0])} needs a model, whose objects it sizes")
    return options


def _cases(arguments: argparse.Namespace, options: ServeOptions, store: StoreConfig) -> list[StoreCase]:
    sizes, num_heads = _OBJECT_SIZES, 1
    if options.model != _NO_MODEL:
        from spillover.workers.setup import Setup

        setup = Setup.resolve(replace(options.replica_config(), load_format="dummy"), gpu=0)  # Needs no weights.
        sizes, num_heads = [setup.kv_shape.size_bytes], len(setup.kv_heads(0))
    lists = (
        arguments.object_size or sizes,
        arguments.batch_size or list({*_BATCH_SIZES, store.tuning.batch_size}),
        arguments.threads or list({*_THREADS, store.tuning.threads}),
    )
    if (number := math.prod(map(len, lists))) > _MAX_CASES:
        raise ConfigError(f"the lists make {number:,} cases; the limit is {_MAX_CASES}")
    return [StoreCase(size, num_heads, batch, threads) for size, batch, threads in product(*map(sorted, lists))]


def _warning(store: StoreConfig, max_bytes: int) -> str:
    """Tells the user what the run will write, and what that may evict."""
    size = format_size(max_bytes)
    if store.backend == "file":
        return f"writing to a folder of its own in {store.settings['path']!r}, up to {size} at a time; evicts nothing"
    if is_private(store):
        return "starting a Mooncake master and owner of its own, which end with it"
    held = f"up to {size} at a time" if can_remove(store) else f"up to {size}, which this backend cannot remove"
    owners = "; it starts no owner, so one must be running" if store.backend == "mooncake" else ""
    return f"writing {held}; a full store may evict as much of its other pages{owners}"


@contextmanager
def _stopping_on_signal(sweep: StoreSweep) -> Iterator[None]:
    """Stops the sweep at the first signal, so that it can remove its pages. A second signal has its usual effect."""

    def stop(number: int, _: object) -> None:
        sweep.stop_signal = number
        restore.close()

    with ExitStack() as restore:
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) != signal.SIG_IGN:
                restore.callback(signal.signal, number, signal.signal(number, stop))
        yield


def _report_left(sweep: StoreSweep, store: StoreConfig) -> None:
    if sweep.written_bytes:
        print(_what_is_left(sweep, store), file=sys.stderr)


def _what_is_left(sweep: StoreSweep, store: StoreConfig) -> str:
    wrote = f"Wrote {format_size(sweep.written_bytes)}, at most {format_size(sweep.peak_bytes)} at a time"
    if is_private(store) or not sweep.left_bytes:
        return f"{wrote}, and removed it all."
    return f"{wrote}. Up to {format_size(sweep.left_bytes)} is left, in keys that have {sweep.key_prefix}/ in them."


def _report(sweep: StoreSweep, cases: list[StoreCase], store: StoreConfig, options: ServeOptions) -> dict[str, Any]:
    own = store.tuning
    tuning = recommend(cases, own)
    # The flag replaces the whole extra config, so it repeats what the user gave.
    given = {key.replace("-", "_") for key in options.hicache_storage_backend_extra_config}
    extra = {key: value for key, value in public_settings(store).items() if key in given}
    notes = [_what_is_left(sweep, store)]
    if store.backend == "file":
        notes.append("The files were new, so the page cache served the fetches, and puts did not wait for the disk.")
    if not tuning:
        notes.append("The config's own batch_size and threads were skipped, so no change is recommended.")
    elif any(len(case.speeds["fetch"]) == 1 for case in cases if not case.skipped) and can_remove(store):
        notes.append("Some cases had only one turn; a longer --duration gives a surer recommendation.")
    if not any((case.batch_size, case.threads) == (own.batch_size, own.threads) for case in cases):
        pair = f"batch_size {own.batch_size} with threads {own.threads}"
        notes.append(f"The lists leave out the config's own {pair}, which may be better.")
    if "***" in json.dumps(extra):
        notes.append("Put your secret back in place of ***.")
    return {
        "backend": store.backend,
        "protection": store.protection,
        "objects_per_page": cases[0].num_heads,
        "rows": [_row(case) for case in cases],
        "written_bytes": sweep.written_bytes,
        "left_bytes": sweep.left_bytes,
        "notes": notes,
        "recommended": {
            "hicache-storage-backend": store.backend,
            "hicache-storage-backend-extra-config": extra | tuning,
        },
    }


def _row(case: StoreCase) -> dict[str, Any]:
    row: dict[str, Any] = {"object_bytes": case.payload_bytes, "batch_size": case.batch_size, "threads": case.threads}
    if case.skipped:
        return row | {"skipped": f"raise {case.skipped}"}
    for kind in "put", "fetch", "lookup":
        if kind != "lookup":
            row[f"{kind}_mib_per_s"] = case.bytes_per_s(kind) / 2**20
        row |= {f"{kind}_p{percent}_ms": 1e3 * case.latency_s(kind, percent / 100) for percent in (50, 99)}
    return row


def _text(report: dict[str, Any]) -> Iterator[str]:
    backend, extra = report["recommended"].values()
    num_objects = report["objects_per_page"]
    yield printable(
        f"{backend}, as one rank uses it. A batch is in pages of {num_objects} object{'s' * (num_objects > 1)}."
    )
    yield ""
    rows = [{"object": format_size(row["object_bytes"])} | formatted(row, _COLUMNS) for row in report["rows"]]
    headings, *lines = table(rows)
    yield headings
    for row, line in zip(report["rows"], lines, strict=True):
        is_chosen = (row["batch_size"], row["threads"]) == (extra.get("batch_size"), extra.get("threads"))
        yield f"{line}  <" if is_chosen and "skipped" not in row else line
    yield from ("", *report["notes"])
    yield "Recommended for spillover serve:"
    flags = ["--hicache-storage-backend", backend, "--hicache-storage-backend-extra-config", json.dumps(extra)]
    yield f"  {shlex.join(flags)}"


def _parser() -> argparse.ArgumentParser:
    description = "Times puts, lookups and fetches as a rank makes them, and recommends a config. Comma lists sweep."
    parser = command_parser("bench store", "[MODEL] [options]", description, "--config server.yaml")
    add = parser.add_argument
    add("MODEL", nargs="?", help="whose config gives the size of an object, and how many make a page")
    add("--config", metavar="FILE", help="a config file of spillover serve; flags win over it")
    text = "default: the model's, or 64KiB,1MiB,4MiB"
    add("--object-size", type=listed(_size), metavar="SIZE,...", help=text)
    for flag, most, defaults, text in [
        ("--batch-size", 1024, _BATCH_SIZES, "pages in a call"),
        ("--threads", 64, _THREADS, "calls under way at once"),
    ]:
        text += f" (default: {','.join(map(str, defaults))} and the config's)"
        add(flag, type=listed(whole_number, most=most), metavar="N,...", help=text)
    text = "about how long to measure, at most (default: 60)"
    add("--duration", type=partial(whole_number, most=_MAX_DURATION_S), default=60, metavar="SECONDS", help=text)
    text = "the most that it keeps in the store, and in memory, at one time (default: 1GiB)"
    add("--max-bytes", type=_size, default="1GiB", metavar="SIZE", help=text)
    for name in _OPTIONS:
        add_flag(parser, name)
    return parser


def _size(text: str) -> int:
    """Parses a size of at least 1KB. The minimum also catches a missing unit, and a number split by a comma."""
    with suppress(ConfigError):
        if (size_bytes := parse_size(text, "")) >= 1000:
            return size_bytes
    raise argparse.ArgumentTypeError(f"{text!r} is not a size from 1KB; write it like 512KiB or 2GB")
