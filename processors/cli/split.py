"""Split records into train, validation and test.

A seeded hash decides, so records keep their side when the file grows. No state and no group is ever on two sides.
"""

import argparse
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("-o", "--output", "--output-dir", required=True, metavar="DIR", help="a new or empty folder")
    add("--validation", type=flags.share, metavar="SHARE", help="default: 0.1")
    add("--test", type=flags.share, metavar="SHARE", help="default: 0.1, or 0 with --hold-out")
    add("--seed", type=int, help="default: 0")
    add(
        "--group-by",
        metavar="FIELD",
        help="keep records with the same value together, as in _meta.user (default: group_id or _meta.group_id)",
    )
    add("--hold-out", action="append", metavar="SOURCE", help="put a whole source in test; repeatable")
    add("--format", choices=("jsonl", "jsonl.gz", "parquet"), help="default: jsonl")
    flags.add_json(parser)
    flags.add_reading(parser, "train")


def run(**options: Any) -> flags.Printable:
    import jev_dataset

    return jev_dataset.split(**options)
