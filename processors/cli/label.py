"""Write a model's probabilities into records as their teacher.

All else stays as it is. It streams; after a kill, the same command goes on where it stopped.
"""

import argparse
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, a Hub id, a chat model, or a System One server's URL")
    parser.add_argument("data", metavar="DATA", help=flags.DATA_HELP)
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="a .jsonl, .jsonl.gz or .parquet file")
    flags.add_json(parser)
    flags.add_predictor(parser)
    flags.add_server(parser)
    flags.add_reading(parser, "the only one, or train")


def run(model: str, **options: Any) -> flags.Printable:
    from .. import label

    return label(model, **options)
