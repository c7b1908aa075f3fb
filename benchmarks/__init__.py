"""Each module is a command: `python -m benchmarks.NAME --help`. docs/performance.md holds the results."""
