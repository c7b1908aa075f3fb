"""How commands open DATA."""

import argparse
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm.auto import tqdm

from jev_dataset import JevError, load
from jev_dataset.loading import scan
from jev_dataset.outputs import refuse_overwrite
from jev_dataset.reading import Entry, noting_repeats
from jev_dataset.skips import Skips
from jev_dataset.sources import resolve

from . import flags


def pick_split(names: Iterable[str], args: argparse.Namespace, preferred: str) -> str:
    """The split that was asked for, the only one, or the preferred one."""
    names = list(names)
    chosen = getattr(args, "split", None) or (names[0] if len(names) == 1 else preferred)
    if chosen not in names:
        raise JevError("no such split", f"{chosen!r} is not one of {names}; choose with --split", args.data)
    if len(names) > 1 and not args.split:
        print(f"Reading the {chosen} split; --split chooses among {', '.join(names)}.", file=sys.stderr)
    args.split = chosen
    return chosen


def load_split(args: argparse.Namespace, preferred: str) -> Any:
    return load(
        args.data, split=pick_split(scan(args.data, **flags.reading(args)), args, preferred), **flags.loading(args)
    )


def progress(items: Iterable[Any], label: str) -> Iterator[Any]:
    yield from tqdm(items, label, unit=" records", delay=2, disable=None)


def checked(entries: Iterator[Entry], args: argparse.Namespace) -> Iterator[Entry]:
    skips, empty, entries = Skips(), True, noting_repeats(entries)
    for entry in skips.filter(entries) if args.on_error == "skip" else entries:
        if isinstance(entry.result, JevError):
            raise entry.result
        empty = False
        yield entry
    skips.warn()
    if empty:
        raise JevError("no records", file=args.data)


def good_entries(args: argparse.Namespace) -> dict[str, Iterator[Entry]]:
    """Each split's records, in one pass and without the cache. A bad one is raised, or skipped on request."""
    splits = scan(args.data, split=getattr(args, "split", None), **flags.reading(args))
    return {name: checked(entries, args) for name, entries in splits.items()}


def one_split(args: argparse.Namespace, preferred: str) -> Iterator[Entry]:
    splits = good_entries(args)
    return splits[pick_split(splits, args, preferred)]


def processor_for(args: argparse.Namespace, **overrides: Any) -> Any:
    from ..training.tiny import make_processor

    fitted = [load(args.data, **flags.loading(args))] if (args.tokenizer or "").startswith("bpe") else []
    return make_processor(
        args.backbone, args.tokenizer, fitted, {**flags.processor(args), **overrides}, flags.model(args)
    )


def protect_inputs(output: str, args: argparse.Namespace, *others: str | None) -> None:
    inputs = [args.data, *filter(None, others)]
    if os.path.isfile(output):
        inputs += [os.path.join(path, name) for path in inputs[1:] if os.path.isdir(path) for name in os.listdir(path)]
        if not os.path.isfile(args.data) and not getattr(args, "questions", None):
            inputs += itertools.chain(*resolve(args.data, args.config, args.data_revision).values())
    refuse_overwrite(output, inputs)


def locate(error: Any, args: argparse.Namespace) -> None:
    """Rows in Arrow do not know their lines. For an error that knows its record's number, read the file again."""
    if not getattr(args, "data", None) or getattr(args, "source", None):
        return
    try:
        splits = scan(args.data, **flags.reading(args))
        entries = splits[error.split or getattr(args, "split", None) or next(iter(splits))]
        entry = next(
            itertools.islice((entry for entry in entries if not isinstance(entry.result, JevError)), error.record, None)
        )
    except (ValueError, OSError, KeyError, StopIteration):
        return
    error.file, error.line = entry.file, entry.line
