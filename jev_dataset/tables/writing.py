"""Writes rows as a CSV file, a workbook or Parquet. Text stays text in each."""

import csv
import datetime
import functools
import itertools
import math
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import xlsxwriter
from datasets import Dataset
from xlsxwriter.exceptions import FileCreateError

from ..errors import JevError, show, warn
from ..io.outputs import PathLike, staged_file
from ..records.questions import as_text
from .cells import plain
from .sheets import Names
from .sources import Table

Rows = Callable[[], Iterator[Mapping[str, Any]]]  # it may be called more than once
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SIGNED = re.compile(r"\s*[+-][0-9.,]*([eE][+-]?[0-9]+)?%?\s*")
_EXCEL_ROWS = 1 << 20
_EXCEL_COLUMNS = 1 << 14
_EXCEL_TEXT = 32_767
_ARROW: dict[type, pa.DataType] = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), datetime.date: pa.date32()}
_JOINED_ESCAPES = re.compile(r"(_x[0-9a-fA-F]{4}){2}_")  # xlsxwriter protects only the first


def _text(cell: Any) -> str:
    return "" if (value := plain(cell)) is None else as_text(value)


def _write_csv(path: Path, columns: Names, rows: Rows) -> None:
    guarded = 0
    is_ascii = True

    def safe(text: str) -> str:
        nonlocal guarded, is_ascii
        runs = bool(_FORMULA.match(text)) and not _SIGNED.fullmatch(text)
        guarded = guarded + runs
        is_ascii = is_ascii and text.isascii()
        return "'" * runs + text

    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="", dir=path.parent) as body:
        sheet = csv.writer(body, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        sheet.writerow(map(safe, columns.values()))
        sheet.writerows([safe(_text(row.get(name))) for name in columns] for row in rows())
        body.seek(0)
        # Without a byte-order mark, Excel reads a file in the machine's own encoding.
        with open(path, "w", encoding="utf-8" if is_ascii else "utf-8-sig", newline="") as file:
            shutil.copyfileobj(body, file)
    if guarded:
        warn(f"{guarded:,} cells would run as a formula, so each got a leading '. An .xlsx file needs none.")


def _write_workbook(path: Path, columns: Names, rows: Rows) -> None:
    def write(line: int, place: int, cell: Any) -> None:
        if (
            line >= _EXCEL_ROWS
            or place >= _EXCEL_COLUMNS
            or len((text := _text(cell)).encode("utf-16-le")) > 2 * _EXCEL_TEXT
        ):
            limits = f"{_EXCEL_ROWS:,} rows, {_EXCEL_COLUMNS:,} columns and {_EXCEL_TEXT:,} UTF-16 units in a cell"
            raise JevError("too large for Excel", f"it takes {limits}; write CSV or Parquet", path.name, line + 1)
        if isinstance(cell, bool):
            sheet.write_boolean(line, place, cell)
        elif isinstance(cell, int | float) and abs(cell) < (1e15 if isinstance(cell, int) else math.inf):
            sheet.write_number(line, place, cell)
        elif type(cell) in dates and getattr(cell, "tzinfo", None) is None and cell.year > 1900:
            sheet.write_datetime(line, place, cell, dates[type(cell)])
        elif _JOINED_ESCAPES.search(text):
            detail = "a workbook would read its _x0000_ codes as characters; write CSV or Parquet"
            raise JevError("text cannot be stored", detail, path.name, line + 1)
        elif text:
            sheet.write_string(line, place, text)

    try:
        with xlsxwriter.Workbook(str(path), {"constant_memory": True}) as book:
            forms = {datetime.date: "yyyy-mm-dd", datetime.datetime: "yyyy-mm-dd hh:mm:ss"}
            sheet = book.add_worksheet()
            dates = {kind: book.add_format({"num_format": forms[kind]}) for kind in forms}
            for place, name in enumerate(columns.values()):
                write(0, place, name)
            for line, row in enumerate(rows(), 1):
                for place, name in enumerate(columns):
                    write(line, place, row.get(name))
    except FileCreateError as error:
        raise OSError(str(error)) from error


def types_of(rows: Iterable[Mapping[str, Any]]) -> dict[str, pa.DataType]:
    """Return the columns whose cells all have one simple type. Any other is written as text."""
    seen: dict[str, set[type]] = defaultdict(set)
    for row in rows:
        for name, cell in row.items():
            if cell is not None:
                seen[name].add(str if type(cell) is int and abs(cell) > 1 << 53 else type(cell))
    kinds = {name: {float} if cell_types == {int, float} else cell_types for name, cell_types in seen.items()}
    return {
        name: _ARROW[kind]
        for name, cell_types in kinds.items()
        for kind in cell_types
        if len(cell_types) == 1 and kind in _ARROW
    }


def _write_parquet(path: Path, columns: Names, rows: Rows, types: Mapping[str, pa.DataType] | None = None) -> None:
    types = types or types_of(rows())
    schema = pa.schema([(name, types.get(name, pa.string())) for name in columns])
    remaining = rows()

    def cell(row: Mapping[str, Any], name: str) -> Any:
        return (
            row.get(name) if types.get(name, pa.string()) != pa.string() or row.get(name) is None else _text(row[name])
        )

    with pq.ParquetWriter(path, schema, compression="zstd") as parquet:
        while batch := list(islice(remaining, 1000)):
            parquet.write_table(pa.table({name: [cell(row, name) for row in batch] for name in columns}, schema))


_WRITERS = {".csv": _write_csv, ".tsv": _write_csv, ".xlsx": _write_workbook, ".parquet": _write_parquet}


def is_table_name(output: PathLike) -> bool:
    """Tell whether a name asks for a table. One that asks for a kind that we only read is an error."""
    suffixes = [suffix.lower() for suffix in Path(output).suffixes[-2:]]
    if suffixes[-1:] in ([".xls"], [".ods"], [".xlsm"], [".xlsb"]) or suffixes in ([".csv", ".gz"], [".tsv", ".gz"]):
        raise ValueError(f"{output}: a table is written as one of {show(list(_WRITERS))}")
    return Path(output).suffix.lower() in _WRITERS


def write_table(output: PathLike, columns: Names, rows: Rows, types: Mapping[str, pa.DataType] | None = None) -> None:
    """Write rows to a file. The extension picks the form. `types` are for Parquet, and by default follow the cells."""
    with staged_file(output) as path:
        if types:
            _write_parquet(path, columns, rows, types)
        else:
            _WRITERS[Path(output).suffix.lower()](path, columns, rows)


def as_arrow(tables: Sequence[Table]) -> tuple[pa.Schema, Iterator[pa.Table]] | None:
    """Return the tables' columns with their own types, if they all have types.

    Of several, each gets the columns of all.
    """
    sources = [table.source for table in tables]
    try:
        if len(sources) == 1 and isinstance(sources[0], pd.DataFrame):
            return (whole := pa.Table.from_pandas(sources[0])).schema, iter([whole])
    except (ValueError, TypeError, pa.ArrowException):  # a column of mixed objects
        return None
    if len(sources) == 1 and isinstance(sources[0], Dataset):
        return sources[0].features.arrow_schema, sources[0].with_format("arrow").iter(1000)
    schemas = [table.schema for table in tables if table.schema is not None]
    if not schemas or len(schemas) < len(tables):
        return None
    parts = (pa.Table.from_batches([batch]) for table in tables for batch in table.batches())
    if all(schema.equals(schemas[0]) for schema in schemas):
        return schemas[0], parts
    try:
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        return schema, (pa.concat_tables([schema.empty_table(), part], promote_options="permissive") for part in parts)
    except pa.ArrowException as error:
        raise JevError("the files' columns do not agree", f"{error}; answer them one by one") from None


def append_columns(
    output: PathLike, schema: pa.Schema, parts: Iterator[pa.Table], added: pa.Schema, rows: Iterator[Mapping[str, Any]]
) -> None:
    """Write Arrow tables to Parquet as they are, with more columns from `rows`."""
    whole = functools.reduce(pa.Schema.append, added, schema)
    with staged_file(output) as path, pq.ParquetWriter(path, whole, compression="zstd") as parquet:
        for part in parts:
            new = pa.Table.from_pylist(list(itertools.islice(rows, len(part))), added)
            parquet.write_table(pa.Table.from_arrays([*part.columns, *new.columns], schema=whole))
