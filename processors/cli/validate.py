"""List every problem in a data set, in one pass.

Problems are grouped by cause. The exit status is 1 if any record is bad; warnings alone leave it at 0.
"""

import argparse
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=flags.DATA_HELP)
    parser.add_argument("--rejects", metavar="FILE", help="save the bad records' lines, as they were written")
    parser.add_argument(
        "--limit", type=flags.positive, metavar="N", help="list N of each cause (default: all errors, 10 warnings)"
    )
    flags.add_json(parser)
    flags.add_reading(parser, "all", skip=False)


def run(**options: Any) -> flags.Printable:
    import jev_dataset

    return jev_dataset.validate(**options)
