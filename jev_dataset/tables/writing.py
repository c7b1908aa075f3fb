"""Writes rows as a CSV file, a workbook or Parquet. Text stays text in each."""

import csv
import datetime
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from ..errors import JevError, show, warn
from ..io.outputs import PathLike, staged_file
from ..records.labels import as_text
from .cells import plain

Rows = Callable[[], Iterator[Mapping[str, Any]]]  # it may be called more than once
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SIGNED = re.compile(r"\s*[+-][0-9.,]*([eE][+-]?[0-9]+)?%?\s*")
_EXCEL_ROWS, _EXCEL_COLUMNS, _EXCEL_TEXT = 1 << 20, 1 << 14, 32_767
_ARROW: dict[type, pa.DataType] = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), datetime.date: pa.date32()}


def _text(cell: Any) -> str:
    return "" if (value := plain(cell)) is None else as_text(value)


def _write_csv(path: Path, columns: Sequence[str], rows: Rows, _: pa.Schema | None) -> None:
    guarded = 0

    def safe(text: str) -> str:
        nonlocal guarded
        runs = bool(_FORMULA.match(text)) and not _SIGNED.fullmatch(text)
        guarded += runs
        return "'" * runs + text

    with open(path, "w", encoding="utf-8", newline="") as file:
        sheet = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        sheet.writerow(map(safe, columns))
        sheet.writerows([safe(_text(row.get(name))) for name in columns] for row in rows())
    if guarded:
        warn(f"{guarded:,} cells would run as a formula, so each got a leading '. An .xlsx file needs none.")


def _write_workbook(path: Path, columns: Sequence[str], rows: Rows, _: pa.Schema | None) -> None:
    def write(line: int, place: int, cell: Any) -> None:
        if line >= _EXCEL_ROWS or place >= _EXCEL_COLUMNS or len(text := _text(cell)) > _EXCEL_TEXT:
            limits = f"{_EXCEL_ROWS:,} rows, {_EXCEL_COLUMNS:,} columns and {_EXCEL_TEXT:,} characters in a cell"
            raise JevError("too large for Excel", f"it takes {limits}; write CSV or Parquet", path.name, line + 1)
        if isinstance(cell, bool):
            sheet.write_boolean(line, place, cell)
        elif isinstance(cell, int | float) and abs(cell) < (1e15 if isinstance(cell, int) else math.inf):
            sheet.write_number(line, place, cell)
        elif type(cell) in dates and getattr(cell, "tzinfo", None) is None and cell.year > 1900:
            sheet.write_datetime(line, place, cell, dates[type(cell)])
        elif text:
            sheet.write_string(line, place, text)

    try:
        with xlsxwriter.Workbook(str(path), {"constant_memory": True}) as book:
            forms = {datetime.date: "yyyy-mm-dd", datetime.datetime: "yyyy-mm-dd hh:mm:ss"}
            sheet, dates = book.add_worksheet(), {kind: book.add_format({"num_format": forms[kind]}) for kind in forms}
            for place, name in enumerate(columns):
                write(0, place, name)
            for line, row in enumerate(rows(), 1):
                for place, name in enumerate(columns):
                    write(line, place, row.get(name))
    except FileCreateError as error:
        raise OSError(str(error)) from error


def _types(rows: Rows) -> dict[str, pa.DataType]:
    """The columns whose cells all have one simple type. Any other is written as text."""
    seen: dict[str, set[type]] = defaultdict(set)
    for row in rows():
        for name, cell in row.items():
            if cell is not None:
                seen[name].add(str if type(cell) is int and abs(cell) > 1 << 53 else type(cell))
    kinds = {name: {float} if found == {int, float} else found for name, found in seen.items()}
    return {name: _ARROW[kind] for name, found in kinds.items() for kind in found if len(found) == 1 and kind in _ARROW}


def _write_parquet(path: Path, columns: Sequence[str], rows: Rows, known: pa.Schema | None) -> None:
    types = _types(rows) | {field.name: field.type for field in known or ()}
    schema, remaining = pa.schema([(name, types.get(name, pa.string())) for name in columns]), rows()

    def cell(row: Mapping[str, Any], name: str) -> Any:
        return row.get(name) if name in types or row.get(name) is None else _text(row[name])

    with pq.ParquetWriter(path, schema, compression="zstd") as parquet:
        while batch := list(islice(remaining, 1000)):
            parquet.write_table(pa.table({name: [cell(row, name) for row in batch] for name in columns}, schema))


_WRITERS = {".csv": _write_csv, ".tsv": _write_csv, ".xlsx": _write_workbook, ".parquet": _write_parquet}


def is_table_name(output: PathLike) -> bool:
    """Whether a name asks for a table. One that asks for a kind that we only read is an error."""
    suffixes = [suffix.lower() for suffix in Path(output).suffixes[-2:]]
    if suffixes[-1:] in ([".xls"], [".ods"], [".xlsm"], [".xlsb"]) or suffixes in ([".csv", ".gz"], [".tsv", ".gz"]):
        raise ValueError(f"{output}: a table is written as one of {show(list(_WRITERS))}")
    return Path(output).suffix.lower() in _WRITERS


def write_table(output: PathLike, columns: Sequence[str], rows: Rows, types: pa.Schema | None = None) -> None:
    """The extension picks the form. `types` are those of some of the columns, for Parquet."""
    with staged_file(output) as path:
        _WRITERS[Path(output).suffix.lower()](path, columns, rows, types)
