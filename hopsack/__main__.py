"""`python -m hopsack`, which is the same as the `hopsack` command."""

import sys

from hopsack.compiler.commands.main import main

if __name__ == "__main__":
    sys.exit(main())
