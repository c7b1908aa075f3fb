"""Rank labels that are probably wrong, or records that are worth labelling next."""

import argparse
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("--backbone", metavar="NAME", help="an encoder, to check each label against the other records")
    add("--model", metavar="MODEL", help="a trained model, to rank the unlabelled records")
    add("-o", "--output", metavar="FILE", help="a .csv, .xlsx, .parquet or .jsonl file")
    add("--limit", type=flags.positive, metavar="N", help="the most rows to keep (default: 10000)")
    flags.add_json(parser)
    flags.add_predictor(parser)
    flags.add_reading(parser, "the only one, or train")


def run(**options: Any) -> flags.Printable:
    from .. import review

    return review(**options)
