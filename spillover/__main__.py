"""`python -m spillover`."""

import sys

from spillover.cli import main

if __name__ == "__main__":
    sys.exit(main())
