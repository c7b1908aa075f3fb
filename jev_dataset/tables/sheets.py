"""Reads a CSV file as spreadsheets export it. Every cell stays the text that was typed."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from ..errors import JevError, show
from ..records.values import MAX_RECORD_BYTES

_DELIMITERS = ",;\t|"
_TITLE_LINES = 30


def _lines(file: IO[str], path: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_BYTES + 1), ""), 1):
        if len(line) > MAX_RECORD_BYTES:
            raise JevError("record too large", f"the limit is {MAX_RECORD_BYTES >> 20} MiB", path, number)
        try:
            line.encode()
        except UnicodeEncodeError:
            raise JevError("bytes that are not UTF-8", "save the file as 'CSV UTF-8'", path, number) from None
        if "\0" in line:
            raise JevError("bytes that are not UTF-8", "the file has NUL bytes; save it as 'CSV UTF-8'", path, number)
        yield line


def _fold(name: str) -> str:
    return " ".join(name.split()).casefold()


def _header(lines: Iterator[str], wanted: list[str], path: str) -> tuple[int, dict[str, Any], list[str]]:
    """The first line that names every wanted column is the header. That also settles how cells are parted."""
    closest: tuple[int, int, list[str]] = (-1, 0, [])
    for number, line in enumerate(itertools.islice(lines, _TITLE_LINES), 1):
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in _DELIMITERS}
        for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            names = [cell.strip() for cell in cells]
            spelled = {_fold(name): name for name in wanted if name not in names}
            names = [name if name in wanted else spelled.get(_fold(name), name) for name in names]
            if set(wanted) <= set(names):
                spaced = line.count(delimiter) == line.count(delimiter + " ") > 0
                return number, {"delimiter": delimiter, "skipinitialspace": spaced}, names
            closest = max(closest, (len(set(wanted) & set(names)), len(names) - 100 * number, names))
    missing = [name for name in wanted if name not in closest[2]]
    raise JevError("no such column", f"{show(missing)}; the nearest to a header is {show(closest[2])}", path)


def read_sheet(path: str, wanted: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with its line. Lines above the header, empty rows and repeats of the header are not rows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        lines = _lines(file, path)
        above, parting, names = _header(lines, wanted, path)
        if twice := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
            raise JevError("column named twice", show(twice[0]), path, above)
        width = max(place for place, name in enumerate(names, 1) if name)
        reader, line = csv.reader(lines, strict=True, **parting), above + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells) and list(map(_fold, cells)) != list(map(_fold, names)):
                    if len(cells) < width or any(cell.strip() for cell in cells[len(names) :]):
                        detail = (
                            f"{len(cells)} cells under {len(names)} columns, split at "
                            f"{parting['delimiter']!r}: {show(cells)}"
                        )
                        raise JevError("row does not match the header", detail, path, line)
                    named = zip(names, cells)
                    yield (
                        line,
                        {
                            name or f"column {place}": cell
                            for place, (name, cell) in enumerate(named, 1)
                            if name or cell
                        },
                    )
                line = above + reader.line_num + 1
        except csv.Error as error:
            raise JevError("broken CSV", f"{error}; check the quotes", path, line) from None
