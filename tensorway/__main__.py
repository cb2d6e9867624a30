"""`python -m tensorway`."""

import sys

from tensorway.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
