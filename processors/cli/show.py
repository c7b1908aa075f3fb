"""Print a record as the model sees it: tokens by segment, their positions, and the mask."""

import argparse
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=flags.DATA_HELP)
    parser.add_argument("--index", type=int, metavar="N", help="which record, counting from 0")
    parser.add_argument(
        "--backbone",
        metavar="NAME",
        help="a backbone or a trained model (default: tiny, which reads bytes)",
    )
    flags.add_json(parser)
    flags.add_processor(parser)
    flags.add_model(parser, weights=False)
    flags.add_reading(parser, "train")


def run(**options: Any) -> flags.Printable:
    from .. import show

    return show(**options)
