"""Any kind of table as numbered rows of plain values, which can be read twice."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import JevError, show
from ..io.files import read_items
from ..io.names import is_json_or_parquet, is_workbook
from ..io.outputs import PathLike
from ..io.sources import display_name
from ..records.schema import Split
from ..records.values import Json, JsonObject
from .cells import ABSENT, cell_at, label_text, plain
from .sheets import Wanted, read_csv, read_workbook

TableSource: TypeAlias = PathLike | pd.DataFrame | pa.Table | Split | Iterable[Mapping[str, Json]]


class Table:
    """`categories` holds the declared options of a column, and `ordered` the columns whose options are a scale."""

    def __init__(self, source: TableSource, wanted: Wanted, name: str = "table") -> None:
        self.wanted, self.name = wanted, name
        self.columns: dict[str, None] = {}  # those seen so far, in their order
        self.categories: dict[str, list[str]] = {}
        self.ordered: set[str] = set()
        self._class_labels: set[str] = set()
        self.schema: pa.Schema | None = None
        if isinstance(source, str | os.PathLike):
            source = os.path.expanduser(source)
            self.name = display_name(source)
            if not os.path.isfile(source):
                raise FileNotFoundError(f"{source}: no such file")
            if source.lower().endswith(".parquet"):
                self._open_parquet(source)
        elif isinstance(source, datasets.Dataset | datasets.IterableDataset):
            source = source.with_format(None)
            self._note_class_labels(source.features or {})
        elif isinstance(source, pd.DataFrame):
            if source.columns.has_duplicates:
                raise JevError("column named twice", show(source.columns[source.columns.duplicated()][0]), name)
            for column, kind in source.dtypes.items():
                if isinstance(kind, pd.CategoricalDtype):
                    self.categories[str(column)] = [label_text(plain(category)) for category in kind.categories]
                    self.ordered |= {str(column)} if kind.ordered else set()
        elif hasattr(source, "to_pylist"):
            source = source.to_pylist()
        elif isinstance(source, Iterator):
            source = list(source)
        self.source = source

    def _open_parquet(self, path: str) -> None:
        try:
            self.schema = pq.read_schema(path)
        except pa.ArrowException as error:
            raise JevError("unreadable file", str(error), self.name) from None
        if b"huggingface" in (self.schema.metadata or {}):
            self._note_class_labels(datasets.Features.from_arrow_schema(self.schema))

    def _note_class_labels(self, features: Mapping[str, Any]) -> None:
        for column, feature in features.items():
            if isinstance(feature := getattr(feature, "feature", feature), datasets.ClassLabel):
                self.categories[column] = list(feature.names)
                self._class_labels.add(column)

    def _class_name(self, column: str, index: int | list[int] | None) -> Json:
        if isinstance(index, list):
            return [self._class_name(column, item) for item in index]
        names = self.categories[column]
        return None if index is None or index < 0 else names[index] if index < len(names) else index

    def _numbered(self) -> Iterator[tuple[int, Any]]:
        if isinstance(self.source, pd.DataFrame):
            rows = self.source.itertuples(index=False, name=None)
            yield from enumerate((dict(zip(map(str, self.source.columns), row)) for row in rows), 1)
        elif not isinstance(self.source, str):
            yield from enumerate(self.source, 1)
        elif self.schema is not None:
            with pq.ParquetFile(self.source) as parquet:
                yield from enumerate((row for batch in parquet.iter_batches(256) for row in batch.to_pylist()), 1)
        elif is_json_or_parquet(self.source):
            with open(self.source, "rb") as file:
                yield from ((item.line, item.value) for item in read_items(file))
        else:
            try:
                yield from (read_workbook if is_workbook(self.source) else read_csv)(self.source, self.wanted)
            except JevError as error:
                error.file = self.name
                raise

    def as_stored(self) -> Iterator[tuple[int, Mapping[str, Any]]]:
        """Each row with its line, and with cells of the types that the table holds."""
        missing = [] if self.wanted.as_typed else list(self.wanted.needed)
        for line, row in self._numbered():
            if not isinstance(row, Mapping):
                problem = row if isinstance(row, JevError) else JevError("row is not an object", show(row))
                raise problem.at(self.name, line)
            self.columns.update(dict.fromkeys(row))
            if missing:
                missing = [path for path in missing if cell_at(self.cells(row), path, ABSENT) is ABSENT]
            yield line, row
        if not self.columns:
            raise JevError("no records", file=self.name)
        if missing:
            raise JevError("no such column", f"{show(missing)}; the columns are {show(list(self.columns))}", self.name)

    def cells(self, row: Mapping[str, Any]) -> JsonObject:
        """A workbook's cells become text, so that it reads as its CSV export does."""
        if isinstance(self.source, str) and is_workbook(self.source):
            return {key: cell if isinstance(cell, str) else label_text(plain(cell)) for key, cell in row.items()}
        return {
            key: self._class_name(key, cell) if key in self._class_labels else plain(cell) for key, cell in row.items()
        }

    def __iter__(self) -> Iterator[tuple[int, JsonObject]]:
        return ((line, self.cells(row)) for line, row in self.as_stored())
