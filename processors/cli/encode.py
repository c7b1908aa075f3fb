"""Encode records once, for `train` to take as they are.

Machines can share the work: give each the same DIR and --num-shards, and its own --shard-index.
"""

import argparse
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=flags.DATA_HELP)
    parser.add_argument("-o", "--output", "--output-dir", required=True, metavar="DIR", help="the folder of the shards")
    parser.add_argument("--backbone", required=True, metavar="NAME", help="a backbone, a trained model, or `tiny`")
    parser.add_argument("--num-shards", type=flags.positive, metavar="N", help="default: 1")
    parser.add_argument("--shard-index", type=int, metavar="I", help="from 0 to N-1 (default: all, one after another)")
    parser.add_argument("--num-proc", type=flags.positive, metavar="N", help="processes for loading and encoding")
    flags.add_json(parser)
    flags.add_processor(parser)
    flags.add_model(parser, weights=False)
    flags.add_reading(parser)


def run(**options: Any) -> flags.Printable:
    from .. import encode

    return encode(**options)
