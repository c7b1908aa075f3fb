"""Answer records or a table's rows, in their order.

A .csv, .tsv, .xlsx or .parquet FILE gets the data's own columns, and for each question its answer, its probability and
whether it needs review. Any other gets one System One response a line.
"""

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
