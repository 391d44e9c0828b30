"""`python -m outsan`, the same as the `outsan` command."""

import sys

from outsan.cli import main

if __name__ == "__main__":
    sys.exit(main())
