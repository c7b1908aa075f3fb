"""Printing. Every cell is plain text, so nothing in users' data is taken for markup or a terminal command."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jev_dataset.markdown import printable

from ..evaluation.metrics import HEADINGS


def console() -> Console:
    found = Console(markup=False, highlight=False, emoji=False)
    if not found.is_terminal:
        found.width = 200
    return found


def say(text: str, style: str = "") -> None:
    console().print(Text(printable(text, keep="\n"), style), soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))


def report_counts(counts: dict[str, int], place: str, as_json: bool) -> None:
    if as_json:
        print_json({"records": sum(counts.values()), "splits": counts, "output": place})
    else:
        detail = f" ({', '.join(f'{split} {count:,}' for split, count in counts.items())})" if len(counts) > 1 else ""
        say(f"Wrote {sum(counts.values()):,} records{detail} to {place}")


def cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in header:
        table.add_column(Text(printable(HEADINGS.get(name, name))), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell(value), keep="\n")) for value in row))
    say(title, "bold")
    console().print(table)


def print_beside_baseline(title: str, label: str, groups: dict[str, dict[str, Any]], names: Sequence[str]) -> None:
    names = [name for name in names if any(row[name] is not None for row in groups.values())]
    rows = [
        [
            group,
            row["questions"],
            *("-" if row[name] is None else f"{row[name]:.3f} ({row['baseline'][name]:.3f})" for name in names),
        ]
        for group, row in groups.items()
    ]
    print_table(f"{title} (label-frequency baseline in brackets)", [label, "questions", *names], rows)
