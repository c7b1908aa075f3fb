"""Answer records: one System One response a line, in input order."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hub id")
    parser.add_argument("data", metavar="DATA", help=flags.DATA_HELP)
    parser.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    flags.add_predictor(parser)
    flags.add_reading(parser, "the only one, or test")


def run(**options: Any) -> None:
    from .. import predict

    found = predict(**options)
    for response in found if isinstance(found, Iterator) else ():
        print(json.dumps(response))
