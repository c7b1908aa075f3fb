"""Split records into train, validation and test.

A seeded hash decides, so records keep their side when the file grows. No state and no group is ever on two sides.
"""

import argparse
import contextlib
import warnings
from collections import Counter
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("-o", "--output", "--output-dir", required=True, metavar="DIR", help="a new or empty folder")
    add("--validation", type=flags.share, default=0.1, metavar="SHARE", help="default: 0.1")
    add("--test", type=flags.share, metavar="SHARE", help="default: 0.1, or 0 with --hold-out")
    add("--seed", type=int, default=0, help="default: 0")
    add(
        "--group-by",
        metavar="FIELD",
        help="keep records with the same value together, as in _meta.user (default: group_id)",
    )
    add("--hold-out", action="append", default=[], metavar="SOURCE", help="put a whole source in test; repeatable")
    add("--format", choices=("jsonl", "jsonl.gz", "parquet"), default="jsonl", help="default: jsonl")
    flags.add_json(parser)
    flags.add_reading(parser, "train")


def run(args: argparse.Namespace) -> None:
    from jev_dataset import JevWarning
    from jev_dataset.outputs import staged_folder
    from jev_dataset.splits import Splitter
    from jev_dataset.writing import record_writer

    from .inputs import one_split, progress
    from .terminal import report_counts

    test = args.test if args.test is not None else 0.0 if args.hold_out else 0.1
    splitter = Splitter(args.validation, test, args.seed, args.group_by, args.hold_out)
    counts: Counter[str] = Counter()
    writers: dict[str, Any] = {}
    with staged_folder(args.output) as folder, contextlib.ExitStack() as stack:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", JevWarning)  # the second pass repeats them
            splitter.survey(entry.record for entry in progress(one_split(args, "train"), "Grouping"))
        for entry in progress(one_split(args, "train"), "Writing"):
            side = splitter.side(entry.record)
            if side not in writers:
                writers[side] = stack.enter_context(record_writer(folder / f"{side}.{args.format}"))
            writers[side](entry.record, len(entry.text))
            counts[side] += 1
    wanted = {"train": True, "validation": args.validation, "test": test or args.hold_out}
    if empty := [side for side, share in wanted.items() if share and not counts[side]]:
        warnings.warn(
            f"No record fell to {' or '.join(empty)}: there are too few distinct states or groups.",
            JevWarning,
            stacklevel=2,
        )
    report_counts({side: counts[side] for side in wanted if counts[side]}, args.output, args.json)
