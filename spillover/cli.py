"""The `spillover` command: runs what the flags ask for, and ends with one line and no traceback if it cannot."""

import signal
import sys
from collections.abc import Sequence

from spillover.errors import ConfigError, SpilloverError


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _run(sys.argv[1:] if argv is None else argv)
    except SpilloverError as error:
        print(f"spillover: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _run(argv: Sequence[str]) -> None:
    """Imports as it goes, so that Ctrl-C is quiet from the start and a mistake in the options is reported at once."""
    from spillover.flags import serve_options

    config = serve_options(argv).server_config()

    from spillover.cluster.serve import serve

    serve(config)
