"""Publish records on the Hub, as Parquet shards and a card.

Plain load_dataset opens the result. A later push replaces the shards and the card, in one commit.
"""

import argparse
import tempfile
from pathlib import Path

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


def run(args: argparse.Namespace) -> None:
    from jev_dataset.hub import upload, write_repository
    from jev_dataset.outputs import staged_folder

    from .inputs import good_entries, progress
    from .terminal import report_counts

    splits = {split: progress(entries, split) for split, entries in good_entries(args).items()}
    with staged_folder(args.dry_run) if args.dry_run else tempfile.TemporaryDirectory() as folder:
        counts = write_repository(splits, args.repo, Path(folder))
        place = args.dry_run or upload(Path(folder), args.repo, args.private)
    report_counts(counts, place, args.json)
