"""Each module but `harness` is a command: `python -m benchmarks.NAME --help`. docs/results.md holds the figures."""

import sys

from .harness import use_one_core

if sys.argv[0] == "-m":  # Python is about to run a command, and has not yet imported the libraries
    use_one_core()
