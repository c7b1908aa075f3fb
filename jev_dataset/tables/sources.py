"""Any kind of table as numbered rows of plain values, which can be read twice."""

import datetime
import decimal
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import datasets
import pandas as pd
import pyarrow as pa

from ..errors import JevError, show
from ..io.files import read_items
from ..io.outputs import PathLike
from ..io.sources import is_data_file
from ..records.schema import Split
from ..records.values import Json, JsonObject
from .sheets import read_sheet

TableSource: TypeAlias = PathLike | pd.DataFrame | pa.Table | Split | Iterable[Mapping[str, Json]]


def plain(cell: Any) -> Json:
    """A cell as JSON: a missing value is None, and dates and decimals are their text."""
    if isinstance(cell, str):
        return str(cell)
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, dict):
        return {key: plain(item) for key, item in cell.items()}
    if isinstance(cell, list | tuple):
        return [plain(item) for item in cell]
    if cell is pd.NA or cell is pd.NaT or (isinstance(cell, float) and math.isnan(cell)):
        return None
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    return str(cell) if isinstance(cell, decimal.Decimal) else cell


class Table:
    """`categories` holds the declared options of a column, and `ordered` the columns whose options are a scale."""

    def __init__(self, source: TableSource, wanted: list[str], name: str = "table") -> None:
        self.wanted, self.name = wanted, name
        self.categories: dict[str, list[str]] = {}
        self.ordered: set[str] = set()
        self._class_labels: set[str] = set()
        if isinstance(source, str | os.PathLike):
            self.name = source = os.fspath(source)
            if source.lower().endswith((".xlsx", ".xls", ".ods")):
                raise JevError("unsupported file", "export the sheet as 'CSV UTF-8'", source)
            if source.lower().endswith(".parquet"):
                source = datasets.Dataset.from_parquet(source)
        if isinstance(source, datasets.Dataset | datasets.IterableDataset):
            source = source.with_format(None)
            for column, feature in (source.features or {}).items():
                if isinstance(feature := getattr(feature, "feature", feature), datasets.ClassLabel):
                    self.categories[column] = list(feature.names)
                    self._class_labels.add(column)
        elif isinstance(source, pd.DataFrame):
            if source.columns.has_duplicates:
                raise JevError("column named twice", show(source.columns[source.columns.duplicated()][0]), name)
            for column, kind in source.dtypes.items():
                if isinstance(kind, pd.CategoricalDtype):
                    self.categories[str(column)] = [str(category) for category in kind.categories]
                    self.ordered |= {str(column)} if kind.ordered else set()
        elif hasattr(source, "to_pylist"):
            source = source.to_pylist()
        elif isinstance(source, Iterator):
            source = list(source)
        self.source = source

    def _class_name(self, column: str, index: int | list[int] | None) -> Json:
        if isinstance(index, list):
            return [self._class_name(column, item) for item in index]
        return None if index is None or index < 0 else self.categories[column][index]

    def _numbered(self) -> Iterator[tuple[int, Any]]:
        if isinstance(self.source, pd.DataFrame):
            rows = self.source.itertuples(index=False, name=None)
            yield from enumerate((dict(zip(map(str, self.source.columns), row)) for row in rows), 1)
        elif not isinstance(self.source, str):
            yield from enumerate(self.source, 1)
        elif is_data_file(self.source):
            with open(self.source, "rb") as file:
                yield from ((item.line, item.value) for item in read_items(file))
        else:
            yield from read_sheet(self.source, self.wanted)

    def __iter__(self) -> Iterator[tuple[int, JsonObject]]:
        columns: dict[str, None] = {}
        for line, row in self._numbered():
            if not isinstance(row, Mapping):
                raise (row if isinstance(row, JevError) else JevError("row is not an object", show(row))).at(
                    self.name, line
                )
            columns.update(dict.fromkeys(row))
            yield (
                line,
                {
                    key: self._class_name(key, cell) if key in self._class_labels else plain(cell)
                    for key, cell in row.items()
                },
            )
        if not columns:
            raise JevError("no records", file=self.name)
        if missing := [name for name in self.wanted if name not in columns]:
            raise JevError("no such column", f"{show(missing)}; the columns are {show(list(columns))}", self.name)
