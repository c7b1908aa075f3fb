"""Write records in another dialect or as Parquet, or make them from a table.

The extension of OUT picks the form: .parquet, or .jsonl or .json with an optional .gz or .zst.
"""

import argparse
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=f"{flags.DATA_HELP}; with --questions, a table such as a CSV file")
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="for several splits, put {split} in the name"
    )
    parser.add_argument("--to", choices=("jev", "kev", "gold"), help="the dialect to write (default: jev)")
    parser.add_argument(
        "--questions", metavar="YAML", help="which of a table's columns are the state and the questions"
    )
    parser.add_argument(
        "--state", action="append", metavar="COLUMN", help="the state's column, if YAML does not say; repeatable"
    )
    flags.add_json(parser)
    flags.add_reading(parser, "all")


def run(state: list[str] | None = None, **options: Any) -> flags.Printable:
    import jev_dataset

    return jev_dataset.save(state=state[0] if state and len(state) == 1 else state, **options)
