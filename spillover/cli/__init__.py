"""The `spillover` command: dispatches to a subcommand, and reports a SpilloverError as one line with no traceback."""

import errno
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from spillover.errors import ConfigError, SpilloverError


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except SpilloverError as error:
        print(f"spillover: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # What is still buffered would fail again at exit.
        if error.errno == errno.EPIPE:  # The reader closed the pipe, as `head` does.
            return 128 + signal.SIGPIPE
        print(f"spillover: {error}", file=sys.stderr)
        return 1


def _run(argv: Sequence[str]) -> int:
    """Imports late, so that an early Ctrl-C prints no traceback and a mistake in the options is reported at once."""
    from spillover.options.flags import benchmark_name, serve_options
    from spillover.process import logs

    logs.configure_command()
    if argv and argv[0] == "bench":
        return import_module(f"spillover.bench.{benchmark_name(argv)}.command").main(argv[2:]) or 0
    if argv and argv[0] in ("status", "stop"):
        from spillover.cli import operate

        return operate.status(argv[1:]) if argv[0] == "status" else operate.stop(argv[1:])
    if argv and argv[0] in ("plan", "verify"):
        return import_module(f"spillover.{argv[0]}.command").main(argv[1:]) or 0
    config = serve_options(argv).server_config()

    from spillover.cluster.serve import serve

    serve(config)
    return 0
