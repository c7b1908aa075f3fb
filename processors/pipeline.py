"""`python -m processors.pipeline MODEL [flags]` is `transformers serve` with our models registered.

The server loads models in spawned processes, and those import the main module again.
"""

import sys

from .inference import pipeline  # noqa: F401

if __name__ == "__main__":
    from transformers.cli.transformers import main

    sys.argv.insert(1, "serve")
    main()
