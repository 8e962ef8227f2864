"""`python -m jaxlik`."""

import sys

from jaxlik.cli import main

if __name__ == "__main__":
    sys.exit(main())
