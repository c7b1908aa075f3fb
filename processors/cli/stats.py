"""Count a data set's types, options, labels and teachers.

With --backbone it also shows token lengths, what the limits would cut or split, and limits that would fit.
"""

import argparse
import itertools
from typing import Any

from ..markers import KINDS
from . import flags

_COUNTS = ("records", "questions", "labelled", "soft", "teacher")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=flags.DATA_HELP)
    parser.add_argument("--backbone", metavar="NAME", help="a backbone, a trained model, or `tiny`")
    parser.add_argument("--completions", action="store_true", help="DATA is a file of context/completion pairs")
    flags.add_json(parser)
    flags.add_processor(parser)
    flags.add_model(parser, weights=False)
    flags.add_reading(parser, "all")


def _commonest(labels: dict[str, int]) -> str:
    total = sum(labels.values())
    shown = ", ".join(f"{name} {count / total:.1%}" for name, count in itertools.islice(labels.items(), 6))
    return shown + (
        f", and {len(labels) - 6:,} more, down to {min(labels.values()) / total:.1%}" if len(labels) > 6 else ""
    )


def _print_tokens(found: dict[str, Any]) -> None:
    from .terminal import print_table

    for name, lengths in found.get("lengths", {}).items():
        most = max(lengths["up_to"].values())
        title = (
            f"Tokens in each {name}: mean {lengths['mean']:.1f}, median {lengths['median']:,}, 99% within "
            f"{lengths['p99']:,}, longest {lengths['max']:,}"
        )
        print_table(
            title,
            ["up to", "count", ""],
            [[edge, count, "█" * round(40 * count / most)] for edge, count in lengths["up_to"].items()],
        )
    print_table("Token statistics under the present limits", ["counter", "total"], found["token_stats"].items())
    if "limits" in found:
        rows = [[name, found["limits"][name], needed] for name, needed in found["limits_that_fit"].items()]
        print_table("Limits", ["limit", "now", "would fit everything"], rows)


def _print(found: dict[str, Any]) -> None:
    from .terminal import print_table, say

    for title, groups in (("split", found["splits"]), ("source", found["sources"])):
        if groups:
            rows = [
                [name, *(group[count] for count in _COUNTS), *(group["types"].get(kind, 0) for kind in KINDS)]
                for name, group in groups.items()
            ]
            print_table(f"By {title}", [title, *_COUNTS, *KINDS], rows)
    print_table("Option counts", ["options", "questions"], found["option_counts"].items())
    for source, group in (found["sources"] or {"": found}).items():
        if labels := group["labels"]:
            rows = [
                [name, sum(counts.values()), _commonest(counts)]
                for name, counts in itertools.islice(labels.items(), 50)
            ]
            print_table(f"Label balance {source}", ["question", "labelled", "labels"], rows)
            if len(labels) > 50:
                say(f"and {len(labels) - 50:,} more questions; --json has them")


def _completions(args: argparse.Namespace) -> dict[str, Any]:
    from jev_dataset import JevError
    from jev_dataset.tables.sources import Table

    from ..encoding.completion import CompletionProcessor
    from ..encoding.mapped import load_tokenizer
    from ..encoding.stats import TokenStats
    from ..tokenization.byte import ByteTokenizer

    tokenizer = (
        ByteTokenizer()
        if args.backbone == "tiny"
        else args.backbone and load_tokenizer(args.backbone, **flags.model(args))
    )
    processor, stats = CompletionProcessor(tokenizer, args.max_len or 1024), TokenStats()
    for line, row in Table(args.data, ["context", "completion"]):
        try:
            stats += processor.encode(row.get("context"), row.get("completion"))[1]
        except JevError as error:
            raise error.at(args.data, line) from None
    return {"token_stats": vars(stats)}


def _records(args: argparse.Namespace) -> dict[str, Any]:
    from jev_dataset.census import Census
    from jev_dataset.schema import to_table

    from .inputs import good_entries, processor_for, progress

    lengths = None
    if args.backbone:
        from ..encoding.lengths import Lengths

        lengths = Lengths(processor_for(args, on_overflow="skip"))
    whole, splits = Census(), {}
    for split, entries in good_entries(args).items():
        own, remaining = Census(), iter(progress(entries, split))
        while records := [entry.record for entry in itertools.islice(remaining, 256)]:
            whole.add(records)
            own.add(records)
            if lengths:
                lengths.add(to_table(records))
        splits[split] = own.summary()
    return {**whole.summary(), "splits": splits, **(lengths.summary() if lengths else {})}


def run(args: argparse.Namespace) -> None:
    from .terminal import print_json

    found = _completions(args) if args.completions else _records(args)
    if args.json:
        print_json(found)
        return
    if not args.completions:
        _print(found)
    if "token_stats" in found:
        _print_tokens(found)
