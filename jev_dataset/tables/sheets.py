"""Reads CSV files and workbooks as spreadsheets save them."""

import csv
import io
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from ..errors import JevError, show
from ..records.values import MAX_OPTIONS, MAX_RECORD_BYTES
from .cells import roots_of
from .settings import Format

Rows = Iterator[tuple[int, dict[str, Any]]]
Names = dict[str, str]  # from each column's key in a row to its name in the file
_DELIMITERS = ",;\t|"
_TITLE_LINES = 30
_AS_TEXT = "if quotes are ordinary text in this file, set `quoting: none`"
_ENCODING = "save the file as 'CSV UTF-8', or set `encoding` in the questions file"


class Wanted(NamedTuple):
    """The columns that a header must have; those that hold labels, which it may have; and the file's format.

    With `as_typed`, rows keep the header's own spelling of these columns, and nothing is added to them.
    """

    needed: Sequence[str] = ()
    labels: Sequence[str] = ()
    format: Format = Format()
    as_typed: bool = False


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str = ""


def _fold(name: str) -> str:
    return " ".join(name.split()).casefold()


def _spelled(cells: Iterable[Any], wanted: Wanted) -> list[str]:
    """Return a header's names, where one that differs from a wanted name only in case or spaces takes that name."""
    names = [str(cell).strip() for cell in cells]
    known = [*wanted.needed, *wanted.labels]
    by_fold = {_fold(name): name for name in known if name not in names}
    return [name if name in known else by_fold.get(_fold(name), name) for name in names]


def _width(names: list[str]) -> int:
    """Count a header's names. pandas leaves the name of its index out."""
    return len(names) if len(names) > 2 and all(names[1:]) else sum(map(bool, names))


def unique_names(names: Iterable[str]) -> list[str]:
    """Return a key for each column, even if its name is empty or repeats an earlier one."""
    names = list(names)
    keys = dict[str, None]()
    for place, name in enumerate(names, 1):
        key = name or f"column {place}"
        while key in keys or (key != name and key in names):
            key += f" ({place})"
        keys[key] = None
    return list(keys)


def refuse_repeats(names: Iterable[str], wanted: Wanted, path: str, line: int | None = None) -> None:
    """Refuse a column that is named twice. Only a column that is read must have a name of its own."""
    used = {root for name in (*wanted.needed, *wanted.labels) for root, _ in roots_of(name)}
    if twice := [name for name, count in Counter(names).items() if count > 1 and name in used]:
        raise JevError("column named twice", show(twice[0]), path, line)


def _find_header(candidates: Iterable[_Header], wanted: Wanted, path: str) -> _Header:
    """Return the first line that names every needed column. If none is needed, it is the first of the widest."""
    closest: tuple[int, int, list[str], list[str]] = (-1, 0, [], list(wanted.needed))
    if not wanted.needed:
        candidates = sorted(candidates, key=lambda header: -_width(header.names))
    for header in candidates:
        names = _spelled(header.names, wanted)
        missing = [name for name in wanted.needed if not any(root in names for root, _ in roots_of(name))]
        if not missing and any(names):
            refuse_repeats(names, wanted, path, header.line)
            return header._replace(names=[str(name).strip() for name in header.names] if wanted.as_typed else names)
        closest = max(closest, (len(wanted.needed) - len(missing), len(names) - 100 * header.line, names, missing))
    if not any(closest[2]):
        raise JevError("no records", file=path)
    detail = f"the nearest to a header is {show(closest[2])}. If the file has none, list its columns under `header`"
    raise JevError("no such column", f"{show(closest[3])}; {detail}", path)


def _named(rows: Iterable[tuple[int, list[Any]]], header: _Header, path: str, typed: Names) -> Rows:
    """Yield each row as a dict.

    Empty rows are not rows. Nor are repeats of a header, unless it is so narrow that a row may equal it.
    """
    names = header.names
    folded = list(map(_fold, header.names))
    keys = unique_names(header.names)
    typed.update(zip(keys, names))
    width = max(place for place, name in enumerate(names, 1) if name)
    for line, cells in rows:
        texts = [str(cell).strip() for cell in cells]
        if not any(texts) or (width > 1 and _fold(texts[0]) == folded[0] and list(map(_fold, texts)) == folded):
            continue
        if len(cells) < width or any(texts[len(names) :]):
            parted = f", split at {header.delimiter!r}" if header.delimiter else ""
            quotes = f"; {_AS_TEXT}" if header.delimiter and any("\n" in text for text in texts) else ""
            detail = f"{len(cells)} cells under {len(names)} columns{parted}: {show(cells)}{quotes}"
            raise JevError("row does not match the header", detail, path, line)
        yield line, {key: cell for key, name, cell in zip(keys, names, cells) if name or cell != ""}


def lines_of(path: str, encoding: str | None) -> Iterator[str]:
    """Yield each line with its own line end. A name that ends in .gz or .zst is decompressed."""
    cause = f"bytes that are not {encoding or 'UTF-8'}"
    number = 0
    stream: Any = pa.input_stream(path)
    with io.TextIOWrapper(stream, encoding or "utf-8", "surrogateescape", newline="") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_BYTES + 1), ""), 1):
                if len(line) > MAX_RECORD_BYTES:
                    raise JevError("record too large", f"the limit is {MAX_RECORD_BYTES >> 20} MiB", path, number)
                if b"\0" in line.encode():
                    raise JevError(cause, f"the file has NUL bytes; {_ENCODING}", path, number)
                yield line.removeprefix("\ufeff") if number == 1 else line
        except UnicodeError as error:
            raise JevError(cause, _ENCODING, path, number + (not isinstance(error, UnicodeEncodeError))) from None


class _Swallowing:
    """Finds a stray quote that joins rows: the lines inside a quoted cell look like rows of their own."""

    def __init__(self, header: _Header, labels: Sequence[str]) -> None:
        self.header = header
        self._seen: dict[int, set[str]] = {header.names.index(name): set() for name in labels if name in header.names}
        self._suspects: list[tuple[int, int, list[list[str]]]] = []

    def watch(self, line: int, cells: list[str], lines: list[str]) -> None:
        for place, seen in self._seen.items():
            if place < len(cells) and len(seen) < MAX_OPTIONS and cells[place].strip():
                seen.add(cells[place].strip())
        if len(lines) > 1 and len(self._suspects) < 10_000:
            parted = (text.split(self.header.delimiter) for text in lines[:20])
            rows = [[cell.strip()[:200] for cell in row] for row in parted if len(row) == len(self.header.names)]
            if len(rows) > 1:
                self._suspects.append((line, len(lines), rows))

    def check(self, path: str) -> None:
        for line, count, rows in self._suspects:
            labelled = sum(any(row[place] in seen for place, seen in self._seen.items()) for row in rows)
            if labelled > 1 or (self.header.delimiter == "\t" and len(rows) == min(count, 20)):
                detail = f"one cell runs over {count} lines that look like rows; {_AS_TEXT}, or else `quoting: minimal`"
                raise JevError("a quote swallows rows", detail, path, line)


def _csv_header(head: list[str], wanted: Wanted, path: str, quoting: dict[str, Any]) -> _Header:
    """Find the header of a CSV file. The header also settles the delimiter."""
    marks = "\t" + _DELIMITERS if ".tsv" in os.path.basename(path).lower() else _DELIMITERS
    candidates = []
    for number, line in enumerate(head, 1):
        readers = {mark: csv.reader([line], delimiter=mark, skipinitialspace=True, **quoting) for mark in marks}
        parted = [_Header(number, next(reader, []), mark) for mark, reader in readers.items()]
        candidates += sorted(parted, key=lambda header: -len(header.names))
    if names := wanted.format.header:
        fitting = Counter(header.delimiter for header in candidates if len(header.names) == len(names))
        first_line = [
            header for header in candidates if header.line == 1 and wanted.needed
        ]  # a later file may have one
        candidates = [*first_line, _Header(0, list(names), max(marks, key=fitting.__getitem__))]
    return _find_header(candidates, wanted, path)


def read_csv(path: str, wanted: Wanted, typed: Names) -> Rows:
    """Yield each row with its line. Every cell stays the text that was typed."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    style = csv.QUOTE_NONE if wanted.format.quoting == "none" else csv.QUOTE_MINIMAL
    quoting: dict[str, Any] = {"quoting": style, "quotechar": wanted.format.quote or '"'}
    lines = lines_of(path, wanted.format.encoding)
    head = list(itertools.islice(lines, _TITLE_LINES))
    header = _csv_header(head, wanted, path, quoting)
    first = head[max(header.line - 1, 0) :][:1]
    mark = header.delimiter
    swallowing = _Swallowing(header, wanted.labels)
    spaced = any(line.count(mark) == line.count(mark + " ") > 0 for line in first)
    taken: list[str] = []

    def body() -> Iterator[str]:
        for text in itertools.chain(head[header.line :], lines):
            taken.append(text)
            yield text

    def rows() -> Iterator[tuple[int, list[str]]]:
        line = header.line + 1
        try:
            for cells in csv.reader(body(), strict=True, delimiter=mark, skipinitialspace=spaced, **quoting):
                swallowing.watch(line, cells, taken)
                yield line, cells
                line += len(taken)
                taken.clear()
        except csv.Error as error:
            raise JevError("broken CSV", f"{error}; check the quotes, or {_AS_TEXT}", path, line) from None

    yield from _named(rows(), header, path, typed)
    if wanted.format.quoting is None:
        swallowing.check(path)


def _sheet_names(book: CalamineWorkbook, asked: str | int | None, path: str) -> list[str]:
    """Return the sheets to try. A hidden sheet is read only by its name. Numbers count the tabs that the user sees."""
    names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    if asked is None:
        return names or book.sheet_names
    if str(asked) in book.sheet_names:
        return [str(asked)]
    if str(asked).isdecimal() and 1 <= int(asked) <= len(names):
        return [names[int(asked) - 1]]
    raise JevError("no such sheet", f"{show(asked)} is not one of {show(names)}, nor a number from 1", path)


def _rows_of(sheet: CalamineSheet) -> Iterator[list[Any]]:
    """Read a sheet row by row, since one stray cell can put a million empty ones above itself."""
    margin = [""] * sheet.start[1] if sheet.start else []
    empty = [""] * sheet.width
    return (margin + row if row != empty else [] for row in sheet.iter_rows()) if sheet.start else iter(())


def read_workbook(path: str, wanted: Wanted, typed: Names) -> Rows:
    """Yield the rows of the chosen sheet, or else of the only one that has the needed columns.

    Cells keep their types.
    """
    fitting = {}
    refusals = []
    try:
        with CalamineWorkbook.from_path(path) as book:
            for name in _sheet_names(book, wanted.format.sheet, path):
                rows = _rows_of(book.get_sheet_by_name(name))
                first = list(itertools.islice(rows, _TITLE_LINES))
                heads = [_Header(number, row) for number, row in enumerate(first, 1)]
                given = [_Header(0, list(wanted.format.header or ()))]
                try:
                    header = _find_header(given if wanted.format.header and first else heads, wanted, path)
                    fitting[name] = itertools.chain(first[header.line :], rows), header
                except JevError as error:
                    refusals.append(error)
    except CalamineError as error:
        raise JevError("unreadable file", str(error), path) from None
    if not fitting:
        raise min(refusals, key=lambda error: error.cause == "no records")
    if len(fitting) > 1 and wanted.needed:
        raise JevError("several sheets fit", f"choose one of {show(list(fitting))} with `sheet`", path)
    body, header = next(iter(fitting.values()))
    for line, row in _named((pair for pair in enumerate(body, header.line + 1) if pair[1]), header, path, typed):
        yield line, {name: int(cell) if _is_whole(cell) else cell for name, cell in row.items()}


def _is_whole(cell: Any) -> bool:
    """Tell whether a cell is a whole number. A workbook stores every number as a float."""
    return isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16
