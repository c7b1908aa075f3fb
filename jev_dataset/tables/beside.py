"""Columns that stand in files of their own beside a table, with one line for each row."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..errors import JevError, show
from ..io.names import split_word
from ..io.sources import display_name
from .sheets import Rows


class Lines(NamedTuple):
    """A column's file, and how many of its lines belong to the tables before and after this one."""

    path: str
    before: int = 0
    after: int = 0


def paths_beside(table: str, beside: Mapping[str, str]) -> dict[str, str]:
    """Return each column's file. `{split}` in its name stands for the word that names the split in the table's."""
    word = split_word(table) or "{split}"
    folder = os.path.dirname(table)
    return {column: os.path.join(folder, name.replace("{split}", word)) for column, name in beside.items()}


def check_sharing(path: str, splits: set[str], tables: Sequence[str]) -> None:
    """Refuse one file for several tables, unless they are of one split and their order is plain."""
    by_number = sorted(tables, key=lambda table: re.sub(r"\d+", lambda number: number[0].zfill(20), table))
    if len(splits) > 1:
        detail = f"it would serve {show(sorted(splits))}; give each its own, with {{split}} in the name under `beside`"
        raise JevError("one file for several splits", detail, display_name(path))
    if list(tables) == sorted(tables) != by_number:
        detail = (
            f"`beside` would give its lines to {show(list(map(display_name, tables)))}; pad their numbers with zeros"
        )
        raise JevError("tables in no clear order", detail, display_name(path))


def with_column(rows: Rows, column: str, lines: Lines, encoding: str | None) -> Rows:
    """Yield the rows with one more cell. Blank lines at the end of the file belong to no row."""
    name = display_name(lines.path)
    count = lines.before
    try:
        with open(lines.path, encoding=encoding or "utf-8-sig") as file:
            texts = itertools.islice(file, lines.before, None)
            for count, (line, row) in enumerate(rows, lines.before + 1):
                if not (text := next(texts, "")):
                    total = count + sum(1 for _ in rows) + lines.after
                    raise JevError("file of another length", f"{count - 1:,} lines for {total:,} rows", name)
                if isinstance(row, Mapping) and column in row:
                    raise JevError("column named twice", f"the table has {show(column)} already", name)
                yield line, {**row, column: text.rstrip("\n")} if isinstance(row, Mapping) else row
            if not lines.after and (more := sum(1 for text in texts if text.strip())):
                raise JevError("file of another length", f"{count + more:,} lines for {count:,} rows", name)
    except UnicodeError:
        raise JevError("bytes that are not UTF-8", "save the file as UTF-8, or set `encoding`", name) from None
