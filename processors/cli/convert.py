"""Write records in another dialect or as Parquet, or make them from a table.

The extension of OUT picks the form: .parquet, or .jsonl or .json with an optional .gz or .zst.
"""

import argparse
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=flags.DATA_HELP)
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="for several splits, put {split} in the name"
    )
    parser.add_argument("--to", choices=("jev", "kev", "gold"), help="the dialect to write (default: jev)")
    flags.add_json(parser)
    flags.add_reading(parser, "all")


def run(**options: Any) -> flags.Printable:
    import jev_dataset

    return jev_dataset.save(**options)
