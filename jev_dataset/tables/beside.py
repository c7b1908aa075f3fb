"""Columns that stand in files of their own beside a table, with one line for each row."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import JevError, show
from ..io.names import split_word
from ..io.sources import display_name

Rows = Iterator[tuple[int, Any]]


def paths_beside(table: str, beside: Mapping[str, str]) -> dict[str, str]:
    """Return each column's file. `{split}` in its name stands for the word that names the split in the table's."""
    word = split_word(table) or "{split}"
    folder = os.path.dirname(table)
    return {column: os.path.join(folder, name.replace("{split}", word)) for column, name in beside.items()}


def with_column(rows: Rows, column: str, path: str, encoding: str | None) -> Rows:
    """Yield the rows with one more cell. Blank lines at the end of the file belong to no row."""
    name = display_name(path)
    count = 0
    try:
        with open(path, encoding=encoding or "utf-8-sig") as file:
            for count, (line, row) in enumerate(rows, 1):
                if not (text := file.readline()):
                    total = count + sum(1 for _ in rows)
                    raise JevError("file of another length", f"{count - 1:,} lines for {total:,} rows", name)
                if isinstance(row, Mapping) and column in row:
                    raise JevError("column named twice", f"the table has {show(column)} already", name)
                yield line, {**row, column: text.rstrip("\n")} if isinstance(row, Mapping) else row
            if more := sum(1 for text in file if text.strip()):
                raise JevError("file of another length", f"{count + more:,} lines for {count:,} rows", name)
    except UnicodeError:
        raise JevError("bytes that are not UTF-8", "save the file as UTF-8, or set `encoding`", name) from None
