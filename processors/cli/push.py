"""Publish records on the Hub, as Parquet shards and a card.

Plain load_dataset opens the result. A later push replaces the shards and the card, in one commit.
"""

import argparse
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=flags.DATA_HELP)
    parser.add_argument("repo", metavar="ORG/NAME", help="the data set's id on the Hub")
    parser.add_argument(
        "--private", action="store_true", default=None, help="if the repository is new, make it private"
    )
    parser.add_argument("--dry-run", metavar="DIR", help="write the same files to a new folder, and send nothing")
    flags.add_json(parser)
    flags.add_reading(parser)


def run(**options: Any) -> flags.Printable:
    import jev_dataset

    return jev_dataset.push(**options)
