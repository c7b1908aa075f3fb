"""Any kind of table as numbered rows of plain values, which can be read twice."""

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import JevError, show
from ..io.files import is_json_or_parquet, is_workbook, read_items
from ..io.outputs import PathLike, is_address
from ..io.sources import display_name
from ..records.record import Split
from ..records.values import Json, JsonObject
from .cells import ABSENT, cell_at, label_text, plain
from .sheets import Names, Wanted, read_csv, read_workbook, refuse_repeats, unique_names
from .tools import Lines, check_sharing, label_studio_controls, paths_beside, rows_under_key, tool_of, with_column

_BATCH = 1000
TableSource: TypeAlias = PathLike | pd.DataFrame | pa.Table | Split | Iterable[Mapping[str, Json]]


def _cells_of(column: pa.Array) -> list[Any]:
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):  # a time in nanoseconds, or a date that Python cannot hold
        return column.cast(pa.string()).to_pylist()


class Table:
    """`categories` holds the declared options of a column, and `ordered` the columns whose options are a scale."""

    def __init__(
        self, source: TableSource, wanted: Wanted, name: str = "table", beside: Mapping[str, str] = {}
    ) -> None:
        self.wanted = wanted
        self.beside = self._find_beside(source, beside)
        self.name = name
        self.columns: dict[str, None] = {}  # those seen so far, in their order
        self.categories: dict[str, list[str]] = {}
        self.ordered: set[str] = set()
        self._class_labels: set[str] = set()
        self.schema: pa.Schema | None = None
        self.typed: Names = {}
        self._sheet: list[tuple[int, dict[str, Any]]] = []  # a workbook is opened once
        self.named_classes: str | None = None  # a column of class names, even where they look like numbers
        self._textual: set[str] = set()  # a DataFrame's columns in which a missing value stands for an empty text
        if isinstance(source, str | os.PathLike):
            source = os.path.expanduser(source)
            self.name = display_name(source)
            if is_address(source):
                raise ValueError(f"{self.name} is a table, so download it, or give its repository's id with `state`")
            if not os.path.exists(source):
                raise FileNotFoundError(f"{source}: no such file")
            if source.lower().endswith(".parquet"):
                self._open_parquet(source)
        elif isinstance(source, datasets.Dataset | datasets.IterableDataset):
            source = source.with_format(None)
            self._note_class_labels(source.features or {})
        elif isinstance(source, pd.DataFrame):
            self._name_columns(list(map(str, source.columns)))
            for place, (column, kind) in enumerate(zip(self.typed, source.dtypes)):
                is_text = not pd.api.types.is_numeric_dtype(kind) or source.iloc[:, place].isna().all()
                self._textual |= {column} if is_text else set()
                if isinstance(kind, pd.CategoricalDtype):
                    self.categories[str(column)] = [label_text(plain(category)) for category in kind.categories]
                    self.ordered |= {str(column)} if kind.ordered else set()
        elif isinstance(source, pa.Table | pa.RecordBatch):
            self.schema = source.schema
            self._name_columns(source.schema.names)
        elif isinstance(source, Iterator):
            source = list(source)
        self.source: Any = source

    def _find_beside(self, source: TableSource, beside: Mapping[str, str]) -> dict[str, Lines]:
        """Return the files of the columns that stand beside the table. One that no job needs may be missing."""
        paths = paths_beside(os.path.expanduser(source), beside) if isinstance(source, str | os.PathLike) else {}
        for column in beside:
            if column in self.wanted.needed and paths and not os.path.isfile(paths[column]):
                raise JevError("no such file", f"`beside` has {show(column)} in it", display_name(paths[column]))
        return {column: Lines(path) for column, path in paths.items() if os.path.isfile(path)}

    @property
    def _own(self) -> Wanted:
        """Return what is wanted of the table's own file."""
        return self.wanted._replace(needed=[name for name in self.wanted.needed if name not in self.beside])

    def _name_columns(self, names: list[str]) -> None:
        refuse_repeats(names, self.wanted, self.name)
        self.typed = dict(zip(unique_names(names), names))

    def _open_parquet(self, path: str) -> None:
        try:
            self.schema = pq.read_schema(path)
        except pa.ArrowException as error:
            raise JevError("unreadable file", str(error), self.name) from None
        self._name_columns(self.schema.names)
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

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the rows of a table that has a `schema`, as they are stored."""
        if not isinstance(self.source, str):
            yield from pa.table(self.source).to_batches(_BATCH)
            return
        try:
            with pq.ParquetFile(self.source) as parquet:
                yield from parquet.iter_batches(_BATCH)
        except (OSError, pa.ArrowException) as error:
            raise JevError("unreadable file", str(error), self.name, fatal=True) from None

    def _json_rows(self) -> Iterator[tuple[int, Any]]:
        with open(self.source, "rb") as file:
            is_lines = self.source.lower().endswith((".jsonl", ".ndjson"))  # in which a line may be a list
            items = read_items(file, midway=is_lines and bool(self.wanted.format.header))
            first = list(itertools.islice(items, 2))
            is_document = len(first) == 1 and isinstance(first[0].value, dict)
            if is_document and (rows := rows_under_key(first[0].value, self._own, self.name)) is not None:
                yield from enumerate(rows, 1)
                return
            for item in itertools.chain(first, items):
                is_python = isinstance(item.value, JevError) and item.value.cause == "number that is not finite"
                yield item.line, json.loads(item.text) if is_python else item.value

    def _numbered(self) -> Iterator[tuple[int, Any]]:
        if isinstance(self.source, pd.DataFrame):
            yield from enumerate((dict(zip(self.typed, row)) for row in self.source.itertuples(False, None)), 1)
        elif self.schema is not None:
            rows = (row for batch in self.batches() for row in zip(*map(_cells_of, batch.columns)))
            yield from enumerate((dict(zip(self.typed, row)) for row in rows), 1)
        elif not isinstance(self.source, str):
            yield from enumerate(self.source, 1)
        elif is_json_or_parquet(self.source) and not os.path.isdir(self.source):
            yield from self._json_rows()
        elif tool := tool_of(self.source):
            self.named_classes = tool.label
            yield from tool.read(self.source if os.path.isdir(self.source) else self.name, self.wanted)
        else:
            try:
                if is_workbook(self.source) and not self._sheet:
                    self._sheet = list(read_workbook(self.source, self._own, self.typed))
                yield from self._sheet or (
                    [] if is_workbook(self.source) else read_csv(self.source, self._own, self.typed)
                )
            except JevError as error:
                error.file = self.name
                raise

    def _with_header(self, rows: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        """Name the cells of the rows that are lists."""
        header = self.wanted.format.header
        for line, row in rows:
            if isinstance(row, list) and len(row) != len(header or ()):
                advice = f"`header` names {len(header)}" if header else "name them with `header`"
                raise JevError("row is not an object", f"it is a list of {len(row)} cells; {advice}", self.name, line)
            yield line, dict(zip(header, row)) if header and isinstance(row, list) else row

    def as_stored(self) -> Iterator[tuple[int, Mapping[str, Any]]]:
        """Yield each row with its line, and with cells of the types that the table holds."""
        missing = [] if self.wanted.as_typed else list(self.wanted.needed)
        rows = self._with_header(self._numbered())
        for column, lines in self.beside.items():
            rows = with_column(rows, column, lines, self.wanted.format.encoding)
        for line, row in rows:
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

    def place_of(self, line: int, row: Mapping[str, object]) -> tuple[str, int]:
        """Return the file and the line of a row. In a folder of classes, each row is a file of its own."""
        is_folder = isinstance(self.source, str) and os.path.isdir(self.source)
        return (os.path.join(self.name, str(row["id"])), 1) if is_folder else (self.name, line)

    def cells(self, row: Mapping[str, Any]) -> JsonObject:
        """Return a row's cells as JSON values.

        A workbook's cells become text, so that it reads as its CSV export does.
        """
        if isinstance(self.source, str) and is_workbook(self.source):
            return {key: cell if isinstance(cell, str) else label_text(plain(cell)) for key, cell in row.items()}
        cells = {
            key: self._class_name(key, cell) if key in self._class_labels else plain(cell) for key, cell in row.items()
        }
        cells.update((key, "") for key in self._textual if cells[key] is None)
        for name, cell in label_studio_controls(cells).items() if "annotations" in cells else ():
            if name in self.wanted.labels or not self.wanted.needed:
                cells.setdefault(name, cell)
        return cells

    def __iter__(self) -> Iterator[tuple[int, JsonObject]]:
        return ((line, self.cells(row)) for line, row in self.as_stored())


def share_lines(tables: Mapping[str, list[Table]]) -> None:
    """Where one file stands beside several tables, give each table the next of its lines."""
    sharing = defaultdict(list)
    for split, table in ((split, table) for split, parts in tables.items() for table in parts):
        for column, lines in table.beside.items():
            sharing[column, os.path.realpath(lines.path)].append((split, table))
    for (column, path), members in sharing.items():
        if len({table.name for _, table in members}) > 1:
            check_sharing(path, {split for split, _ in members}, [table.name for _, table in members])
            stops = list(itertools.accumulate(sum(1 for _ in table._numbered()) for _, table in members))
            for (_, table), start, stop in zip(members, [0, *stops], stops):
                table.beside[column] = Lines(path, start, stops[-1] - stop)
