"""`python -m processors.cli`, which is how `torchrun -m` and `accelerate launch -m` start the command."""

import sys

from .main import main

if __name__ == "__main__":
    sys.exit(main())
