"""List every problem in a data set, in one pass.

Problems are grouped by cause. The exit status is 1 if any record is bad; warnings alone leave it at 0.
"""

import argparse
import contextlib
import json
import sys
from typing import Any

from . import flags

_WARNINGS_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=flags.DATA_HELP)
    parser.add_argument("--rejects", metavar="FILE", help="save the bad records' lines, as they were written")
    parser.add_argument(
        "--limit", type=flags.positive, metavar="N", help="list N of each cause (default: all errors, 10 warnings)"
    )
    flags.add_json(parser)
    flags.add_reading(parser, "all", skip=False)


def _print_json(audit: Any, limit: int | None) -> None:
    """Piece by piece, since there can be a problem for each of millions of records."""
    write = sys.stdout.write
    write(json.dumps({"records": audit.valid + audit.invalid, "valid": audit.valid, "invalid": audit.invalid})[:-1])
    for kind, causes in (("errors", audit.errors), ("warnings", audit.warnings)):
        write(f', "{kind}": [')
        for number, (cause, count) in enumerate(causes.most_common()):
            write(", " * bool(number) + json.dumps({"cause": cause, "count": count})[:-1] + ', "places": [')
            for index, finding in enumerate(audit.findings(cause, limit)):
                write(", " * bool(index) + json.dumps(finding._asdict()))
            write("]}")
        write("]")
    write("}\n")


def _print(audit: Any, limit: int | None) -> None:
    from jev_dataset import JevError
    from jev_dataset.markdown import printable

    from .terminal import say

    for kind, causes, style, shown in (
        ("error", audit.errors, "bold red", limit),
        ("warning", audit.warnings, "bold yellow", limit or _WARNINGS_SHOWN),
    ):
        for cause, count in causes.most_common():
            say(f"{kind}: {cause} ({count:,})", style)
            for finding in audit.findings(cause, shown):
                print("  " + printable(str(JevError("", finding.detail, finding.file, finding.line, finding.question))))
            if shown and count > shown:
                say(f"  and {count - shown:,} more; --limit shows them")
    records = f"{audit.valid + audit.invalid:,} records: {audit.valid:,} valid, {audit.invalid:,} bad."
    say(f"{records} Errors: {audit.errors.total():,}. Warnings: {audit.warnings.total():,}.", "bold")


def run(args: argparse.Namespace) -> int:
    from jev_dataset import JevError
    from jev_dataset.audit import Audit
    from jev_dataset.loading import scan
    from jev_dataset.outputs import staged_file
    from jev_dataset.reading import Entry

    from .inputs import progress, protect_inputs

    audit, unsaved = Audit(), 0
    with contextlib.ExitStack() as stack:
        if args.rejects:
            protect_inputs(args.rejects, args)
            path = stack.enter_context(staged_file(args.rejects))
            rejects = stack.enter_context(open(path, "w", encoding="utf-8", errors="surrogateescape"))
        for split, entries in scan(args.data, split=args.split, **flags.reading(args)).items():
            before = audit.valid + audit.invalid
            for entry in progress(entries, split):
                audit.add(split, entry)
                if args.rejects and isinstance(entry.result, JevError):
                    rejects.write(entry.text and entry.text + "\n")
                    unsaved += not entry.text
            if audit.valid + audit.invalid == before:
                audit.add(split, Entry(args.data, 0, "", JevError("no records", f"in the {split} split", args.data)))
    audit.finish()
    (_print_json if args.json else _print)(audit, args.limit)
    if unsaved:
        print(
            f"warning: {unsaved:,} bad records are not in {args.rejects}, as their text could not be read",
            file=sys.stderr,
        )
    return int(audit.invalid > 0)
