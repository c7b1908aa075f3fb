"""Reads one split entry by entry: all of it, a slice or a shard. Files, tables and rows in memory each have a case."""

import gzip
import itertools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import IO, Any, NamedTuple

import pandas as pd
import pyarrow as pa
from datasets import Dataset, DownloadConfig, IterableDataset, ReadInstruction
from datasets.utils.file_utils import xopen

from ..errors import JevError, show
from ..io.edited import holds_rows, in_arrow
from ..io.files import Item, from_batches, from_objects, read_items
from ..io.outputs import is_address
from ..io.pieces import Piece, divide, footer_of, read_piece
from ..io.reading import Asking, Entry, read_entries
from ..io.remote import Token, open_for_ranges, size_of
from ..io.sources import display_name
from ..records.record import SCHEMA
from ..tables.convert import Conversion
from ..tables.sheets import Wanted
from ..tables.sources import Table
from .parts import Part

_TRIED = 100
_REMOTE_CUTS = 4  # of a row group, each of which fetches it again
_BLOCK_BYTES = 4 << 20
_COUNTED_BYTES = {".jsonl": 1 << 30, ".jsonl.gz": 1 << 25}  # whose lines are counted in a few seconds
_SMALLEST_BLOCK = 1 << 9
Block = Callable[[], Iterator[Entry]]


class Shard(NamedTuple):
    """One of several runs of a split's entries. `is_coarse` and `has_all_lines` are as for `read_piece`."""

    number: int
    total: int
    is_coarse: bool = False
    has_all_lines: bool = False

    def of(self, numbers: range) -> range:
        return numbers[len(numbers) * self.number // self.total : len(numbers) * (self.number + 1) // self.total]

    @property
    def is_whole(self) -> bool:
        return self.total == 1


WHOLE = Shard(0, 1)


class Scanner(ABC):
    """`is_divisible` says whether a shard can be read without reading what comes before it."""

    is_divisible = False

    @abstractmethod
    def entries(self) -> Iterator[Entry]:
        """Yield all the entries, good and bad."""

    @cached_property
    def count(self) -> int:
        return sum(1 for _ in self.entries())

    @property
    def known_count(self) -> int | None:
        """Return the number of entries, if that is cheap to know."""
        return None

    @property
    def lacks_questions(self) -> bool:
        """Tell whether one of the first records brings no questions of its own."""
        return False

    def between(self, numbers: range) -> Iterator[Entry]:
        """Yield the entries of these numbers. A fault that hides them is yielded in their place."""
        for number, entry in zip(range(numbers.stop), self.entries()):
            if number >= numbers.start or (isinstance(entry.result, JevError) and entry.result.fatal):
                yield entry

    def shard(self, shard: Shard) -> Iterator[Entry]:
        return self.entries() if shard.is_whole else self.between(shard.of(range(self.count)))

    def blocks(self, wanted: int) -> list[Block]:
        """Return all the entries as runs that can be read in any order: about so many, or more if they are large."""
        return [self.entries]


class TableScanner(Scanner):
    def __init__(self, conversion: Conversion, split: str) -> None:
        self._conversion = conversion
        self._split = split

    def entries(self) -> Iterator[Entry]:
        return self._conversion.entries(self._split)

    @cached_property
    def count(self) -> int:
        return sum(1 for table in self._conversion.tables[self._split] for _ in table)

    @property
    def known_count(self) -> int:
        return self.count


class RowScanner(Scanner):
    def __init__(self, rows: Any, name: str, dialect: str | None, asking: Asking | None) -> None:
        self._rows = rows
        self._name = name
        self._dialect = dialect
        self._asking = asking
        self.is_divisible = isinstance(rows, Dataset) and holds_rows(rows)

    def _parsed(self, rows: Any, before: int = 0) -> Iterator[Entry]:
        if isinstance(rows, Dataset):
            items = from_batches(rows.features.arrow_schema, rows.with_format("arrow").iter(256))
        elif isinstance(rows, IterableDataset) and holds_rows(rows):
            items = from_batches(SCHEMA, in_arrow(rows).iter(256))
        elif isinstance(rows, pd.DataFrame | pa.Table):
            items = from_objects(row for _, row in Table(rows, Wanted()))
        else:
            items = from_objects(rows)
        numbered: Iterable[Item] = (item._replace(line=before + item.line) for item in items) if before else items
        return read_entries(numbered, self._name, self._dialect, self._asking)

    def entries(self) -> Iterator[Entry]:
        return self._parsed(self._rows)

    @cached_property
    def count(self) -> int:
        return len(self._rows) if self.is_divisible else super().count

    @property
    def known_count(self) -> int | None:
        return len(self._rows) if isinstance(self._rows, Dataset | list | pd.DataFrame) else None

    def between(self, numbers: range) -> Iterator[Entry]:
        if not self.is_divisible:
            return super().between(numbers)
        chosen = range(len(self._rows))[numbers.start : numbers.stop]
        return self._parsed(self._rows.select(chosen), chosen.start) if chosen else iter(())

    def blocks(self, wanted: int) -> list[Block]:
        if not isinstance(self._rows, IterableDataset):
            return super().blocks(wanted)
        count = self._rows.num_shards
        return [partial(self._parsed, self._rows.shard(count, index)) for index in range(count)]


class FileScanner(Scanner):
    is_divisible = True

    def __init__(self, part: Part, dialect: str | None, asking: Asking | None, token: Token, by_column: bool) -> None:
        self.files = [Piece(display_name(path), path, source=part.configs.get(path)) for path in part.files]
        self._dialect = dialect
        self._asking = asking
        self._token = token
        self._by_column = by_column

    def _open(self, piece: Piece) -> IO[bytes]:
        if piece.is_whole and is_address(piece.path):
            return xopen(piece.path, "rb", download_config=DownloadConfig(token=self._token))
        return open_for_ranges(piece.path, self._token)

    def read(self, pieces: Iterable[Piece], all_lines: bool = False) -> Iterator[Entry]:
        for piece in pieces:
            with self._open(piece) as file:
                yield from read_piece(file, piece, self._dialect, self._asking, self._by_column, all_lines)

    def entries(self) -> Iterator[Entry]:
        return self.read(self.files)

    def _rows_in(self, piece: Piece) -> int | None:
        """Return the records of a Parquet file, which its footer knows unless a record may be several rows."""
        if not piece.path.lower().endswith(".parquet"):
            return None
        with open_for_ranges(piece.path, self._token) as file:
            footer = footer_of(file)
        return footer.num_rows if footer and "kind" not in footer.schema.to_arrow_schema().names else None

    @cached_property
    def count(self) -> int:
        counts = map(self._rows_in, self.files)
        return sum(sum(1 for _ in self.read([file])) if n is None else n for file, n in zip(self.files, counts))

    def _lines_in(self, piece: Piece) -> int | None:
        if not any(piece.path.endswith(end) and sum(self.sizes) <= most for end, most in _COUNTED_BYTES.items()):
            return None
        with gzip.open(piece.path) if piece.path.endswith(".gz") else open(piece.path, "rb") as file:
            return sum(not line.isspace() for line in file)

    @cached_property
    def known_count(self) -> int | None:
        counts = [None if is_address(file.path) else self._rows_in(file) or self._lines_in(file) for file in self.files]
        return None if None in counts else sum(filter(None, counts))

    @cached_property
    def sizes(self) -> list[int]:
        return [size_of(piece.path, self._token) for piece in self.files]

    @property
    def lacks_questions(self) -> bool:
        with self._open(self.files[0]) as file:
            values = (item.value for item in itertools.islice(read_items(file), _TRIED))
            return any(isinstance(value, dict) and not value.get("questions") for value in values)

    def between(self, numbers: range) -> Iterator[Entry]:
        before = 0
        for piece in self.files:
            if before >= numbers.stop:
                return
            if rows := self._rows_in(piece):
                start, stop = (min(1, max(0, (number - before) / rows)) for number in (numbers.start, numbers.stop))
                yield from self.read([piece._replace(start=start, stop=stop)] * (start < stop))
                before += rows
                continue
            for _, entry in zip(range(before, numbers.stop), self.read([piece])):
                if before >= numbers.start or (isinstance(entry.result, JevError) and entry.result.fatal):
                    yield entry
                before += 1

    def shard(self, shard: Shard) -> Iterator[Entry]:
        if shard.is_whole:
            return self.entries()
        files = [piece._replace(is_coarse=shard.is_coarse) for piece in self.files]
        return self.read(divide(files, self.sizes, shard.total)[shard.number], shard.has_all_lines)

    def _group_bytes(self) -> float:
        """Return the size of a row group in the first Parquet file, which stands for those of all."""
        for piece, size in zip(self.files, self.sizes):
            if piece.path.lower().endswith(".parquet"):
                with open_for_ranges(piece.path, self._token) as file:
                    return size / max(1, footer.num_row_groups if (footer := footer_of(file)) else 1)
        return 1

    def blocks(self, wanted: int) -> list[Block]:
        """Return the blocks. A row group is read from its start, so it is cut only where there are too few to mix."""
        total = sum(self.sizes)
        size = max(_SMALLEST_BLOCK, min(_BLOCK_BYTES, total / wanted))
        group = self._group_bytes()
        cuts_groups = total / group < wanted
        pieces = []
        for file, file_bytes in zip(self.files, self.sizes):
            count = math.ceil(file_bytes / size) if file.path.lower().endswith((".jsonl", ".ndjson")) else 1
            is_parquet = file.path.lower().endswith(".parquet")
            if is_parquet and cuts_groups:
                count = math.ceil(file_bytes / max(size, group / _REMOTE_CUTS * is_address(file.path)))
            elif is_parquet:
                count = int(file_bytes / max(size, group))
            pieces += divide([file._replace(is_coarse=not (is_parquet and cuts_groups))], [file_bytes], max(1, count))
        return [partial(self.read, share) for share in pieces]


class Slice(NamedTuple):
    """A split with bounds as `datasets` writes them, such as "train[:100]" or "train[-10%:]"."""

    split: str
    bounds: str

    def among(self, scanner: Scanner) -> range:
        """Return the numbers of the entries. They are counted only where the bounds need that."""
        count = scanner.count if {"%", "-"} & set(self.bounds) else sys.maxsize
        (chosen,) = ReadInstruction.from_spec(self.split + self.bounds).to_absolute({self.split: count})
        return range(chosen.from_, chosen.to)


def parse_split(asked: str | None) -> tuple[str | None, Slice | None]:
    """Return the name of the split that was asked for, and its slice if it has one."""
    split, bracket, bounds = str(asked).partition("[")
    if not bracket:
        return asked and split, None
    try:
        (_,) = ReadInstruction.from_spec(asked).to_absolute({split: 100})
    except ValueError:
        raise ValueError(f"{show(asked)} is not one slice of a split, such as 'train[:100]' or 'train[90%:]'") from None
    return split, Slice(split, bracket + bounds)
