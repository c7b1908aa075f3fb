"""Shows a job's progress on standard error, and its results in a terminal or a notebook. Text stays text."""

import html
import io
import json
import sys
import textwrap
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, TypeVar

import pyarrow as pa
from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text
from tqdm.auto import tqdm

_Item = TypeVar("_Item")
_SECONDS_A_BATCH = 5
_LARGEST_BATCH = 256
_BATCH_CHARACTERS = 16 << 20
Cell = str | int | float | None


def printable(text: str, keep: str = "") -> str:
    """Escape control characters and direction overrides, so that they cannot act on a page or a terminal."""
    if text.isprintable():
        return text
    keep += "\xa0\u200c\u200d\u3000"  # spaces and joiners that ordinary text needs
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def note(text: str) -> None:
    """Print one line about a choice that was made for the user."""
    tqdm.write(printable(text), file=sys.stderr)


def progress(items: Iterable[_Item], label: str, total: int | None = None, unit: str = "records") -> Iterator[_Item]:
    """Yield the same items, with a bar if they take long and a terminal is there to show it."""
    yield from tqdm(items, label, total, unit=f" {unit}", miniters=1, delay=2, disable=None)


def paced(tables: Iterable[pa.Table], label: str = "", total: int | None = None) -> Iterator[pa.Table]:
    """Yield the same rows in tables whose work takes a few seconds at most. With a `label`, a bar counts the rows."""
    pace = Pace()
    with tqdm(desc=label, total=total, unit=" records", miniters=1, delay=2, disable=None if label else True) as bar:
        for table in tables:
            for rows in pace.batches(range(len(table)), lambda _: 0):
                yield table.slice(rows[0], len(rows))
                pace.adjust()
                bar.update(len(rows))


class Pace:
    """Chooses batches that take a few seconds at most, so that a slow model's progress shows and is saved."""

    def __init__(self, size: int = 1) -> None:
        self.size = size
        self._began = 0.0

    def batches(self, items: Iterable[_Item], characters: Callable[[_Item], int]) -> Iterator[list[_Item]]:
        """Yield batches of the present size. Call `adjust` when the work on one is done."""
        batch: list[_Item] = []
        held = 0
        for item in items:
            batch.append(item)
            held += characters(item)
            if len(batch) >= self.size or held >= _BATCH_CHARACTERS:
                self._began = time.monotonic()
                yield batch
                batch = []
                held = 0
        if batch:
            self._began = time.monotonic()
            yield batch

    def adjust(self) -> int:
        """Set the next batch's size by how long the last took, and return it."""
        seconds = time.monotonic() - self._began
        if seconds > 2 * _SECONDS_A_BATCH:
            self.size = max(1, int(self.size * _SECONDS_A_BATCH / seconds))
        elif seconds < _SECONDS_A_BATCH / 2:
            self.size = min(_LARGEST_BATCH, 2 * self.size)
        return self.size


class Line(NamedTuple):
    text: str
    style: str = ""


def paragraph(text: str, style: str = "") -> Line:
    """Return sentences as a block that is broken to fit 80 columns."""
    return Line(textwrap.fill(printable(text), 79, break_long_words=False, break_on_hyphens=False), style)


class Grid(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]


Block = Line | Grid


def cell_text(value: Cell) -> str:
    if value is None:
        return "-"
    if isinstance(value, str):
        return printable(value, keep="\n")
    return f"{value:.3f}" if isinstance(value, float) else f"{value:,}"


def _print(block: Block, console: Console) -> None:
    if isinstance(block, Line) and not block.style:  # there can be millions of these, and rich is slow
        print(cell_text(block.text), file=console.file)
    elif isinstance(block, Line):
        console.print(Text(cell_text(block.text), block.style), soft_wrap=True)
    else:
        table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for name in block.header:
            table.add_column(Text(cell_text(name)), overflow="fold")
        for row in block.rows:
            table.add_row(*(Text(cell_text(value)) for value in row))
        _print(Line(block.title, "bold"), console)
        console.print(table)
        console.print()


def _html(block: Block) -> str:
    def tags(name: str, *cells: Cell) -> str:
        return "".join(f"<{name}>{html.escape(cell_text(value))}</{name}>" for value in cells)

    if isinstance(block, Line):
        return tags("pre", block.text)
    rows = [tags("th", *block.header), *(tags("td", *row) for row in block.rows)]
    return f"<table>{tags('caption', block.title)}{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


class Result(ABC):
    """What a function returns, and its command prints."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return what the command prints with `--json`."""

    @abstractmethod
    def _blocks(self) -> Iterator[Block]: ...

    def write_json(self, file: IO[str]) -> None:
        print(json.dumps(self.to_dict(), allow_nan=False), file=file)

    def show(self, file: IO[str] | None = None) -> None:
        console = Console(file=file, markup=False, highlight=False, emoji=False, force_jupyter=False)
        if not console.is_terminal:
            console.width = 200
        for block in self._blocks():
            _print(block, console)

    def __repr__(self) -> str:
        text = io.StringIO()
        self.show(text)
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        # The classes keep a notebook from typesetting the text between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_html, self._blocks()))}</div>'


@dataclass(repr=False)
class Written(Result):
    """How many records of each split were written, and where."""

    splits: dict[str, int]
    output: str

    @property
    def records(self) -> int:
        return sum(self.splits.values())

    def to_dict(self) -> dict[str, Any]:
        return {"records": self.records, "splits": self.splits, "output": self.output}

    def _blocks(self) -> Iterator[Block]:
        by_split = ", ".join(f"{split} {count:,}" for split, count in self.splits.items())
        detail = f" ({by_split})" if len(self.splits) > 1 else ""
        yield Line(f"Wrote {self.records:,} records{detail} to {self.output}")
