"""Fit a temperature on held-out data, and store it with the model."""

import argparse
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model's folder")
    parser.add_argument("data", metavar="DATA", help=flags.DATA_HELP)
    parser.add_argument("--by-type", action="store_true", help="one temperature for each question type")
    parser.add_argument(
        "--error-rate", type=flags.share, metavar="RATE", help="also store each question's safe threshold at this rate"
    )
    flags.add_json(parser)
    flags.add_predictor(parser)
    flags.add_reading(parser, "the only one, or validation")


def run(**options: Any) -> flags.Printable:
    from .. import calibrate

    return calibrate(**options)
