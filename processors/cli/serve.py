"""Answer System One requests at /v1/systemone, through `transformers serve`."""

import argparse
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub id")
    add("--host", help="default: localhost")
    add("--port", type=flags.positive, help="default: 8000")
    add("--device", help="default: cuda if there is one, else cpu")
    add("--trust-remote-code", action="store_true", default=None, help="run the backbone's own code")


def run(**options: Any) -> None:
    from .. import serve

    serve(**options)
