"""`python -m postbayes`."""

import sys

from postbayes._cli import main

if __name__ == "__main__":
    sys.exit(main())
