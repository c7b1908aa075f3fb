"""Results that show themselves in a terminal and in a notebook. No cell is taken for markup or a terminal command."""

import html
import io
import json
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from .terminal import printable

Cell = str | int | float | None


class Line(NamedTuple):
    text: str
    style: str = ""


def paragraph(text: str, style: str = "") -> Line:
    """Return sentences as a block that is broken to fit 80 columns."""
    return Line(textwrap.fill(printable(text), 79, break_long_words=False, break_on_hyphens=False), style)


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]


Block = Line | Table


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
