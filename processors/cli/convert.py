"""Write records in another dialect or as Parquet, or make them from a table.

The extension of OUT picks the form: .parquet, or .jsonl or .json with an optional .gz or .zst.
"""

import argparse
import contextlib
import os
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=f"{flags.DATA_HELP}; with --questions, a table such as a CSV file")
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="for several splits, put {split} in the name"
    )
    parser.add_argument(
        "--to", choices=("jev", "kev", "gold"), default="jev", help="the dialect to write (default: jev)"
    )
    parser.add_argument(
        "--questions", metavar="YAML", help="which of a table's columns are the state and the questions"
    )
    parser.add_argument(
        "--state", action="append", metavar="COLUMN", help="the state's column, if YAML does not say; repeatable"
    )
    flags.add_json(parser)
    flags.add_reading(parser, "all")


def _from_table(args: argparse.Namespace) -> dict[str, Any]:
    import datasets

    from jev_dataset.tables.convert import read_questions, table_entries

    from .inputs import checked

    state, questions = read_questions(args.questions)
    if args.state:
        state = args.state[0] if len(args.state) == 1 else args.state
    if os.path.isfile(args.data) or (
        os.path.splitext(args.data)[1] in (".csv", ".tsv") and not os.path.exists(args.data)
    ):
        tables = {args.split or "train": args.data}
    elif os.path.isdir(args.data):
        raise ValueError(f"{args.data} is a folder; convert one table at a time, or use jev_dataset.from_table")
    else:
        loaded = datasets.load_dataset(args.data, args.config, revision=args.data_revision, split=args.split)
        tables = {args.split: loaded} if args.split else loaded
    return {split: checked(entries, args) for split, entries in table_entries(tables, state, questions).items()}


def run(args: argparse.Namespace) -> None:
    from jev_dataset.outputs import staged_file
    from jev_dataset.writing import check_target, write_entries

    from .inputs import good_entries, progress, protect_inputs
    from .terminal import report_counts

    check_target(args.output, args.to)
    if not args.questions and args.data.lower().endswith((".csv", ".tsv")):
        raise ValueError(f"{args.data} is a table; say what its columns mean with --questions questions.yaml")
    splits = _from_table(args) if args.questions else good_entries(args)
    if len(splits) > 1 and "{split}" not in args.output:
        raise ValueError(
            f"{args.data} has the splits {', '.join(splits)}; choose one with --split, or put {{split}} in OUT"
        )
    counts = {}
    with contextlib.ExitStack() as stack:
        for split, entries in splits.items():
            output = args.output.replace("{split}", split)
            protect_inputs(output, args, args.questions)
            counts[split] = write_entries(progress(entries, split), stack.enter_context(staged_file(output)), args.to)
    report_counts(counts, args.output, args.json)
