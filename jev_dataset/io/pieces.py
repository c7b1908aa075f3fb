"""Divides files into pieces that processes and machines can read side by side, each fetching only its own bytes."""

import bisect
import io
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import JevError
from ..records.record import edited_extra
from ..records.schema import SCHEMA
from ..records.values import loads
from .columnar import batches_of, stored_entries
from .dialects import rows
from .files import Item, from_batches, is_plain_lines, read_items
from .reading import Asking, Entry, read_entries

_READ_BYTES = 2 << 20
_PROBE_BYTES = 1 << 16
_LONGEST_LINE = 1 << 20  # a file is never cut at a longer one
_UNEVENNESS = 0.2  # how much of a share may be given up for it to end where a file does


class Piece(NamedTuple):
    """A part of a file. Pieces that meet hold each of its records once.

    Attributes:
        name: What messages call the file.
        start, stop: Where the piece lies, as shares of the file.
        is_coarse: A row group, or a file that can be read only from its start, goes whole to the piece where it
            starts. Nothing is then read twice, but the pieces can be very uneven.
        source: What its records take as their source, if they name none.
    """

    name: str
    path: str
    start: float = 0.0
    stop: float = 1.0
    is_coarse: bool = False
    source: str | None = None

    @property
    def is_whole(self) -> bool:
        return (self.start, self.stop) == (0, 1)

    def among(self, count: int) -> range:
        """Return which of a file's rows or bytes lie in the piece."""
        return range(round(self.start * count), round(self.stop * count))


def divide(files: Sequence[Piece], sizes: Sequence[int], count: int) -> list[list[Piece]]:
    """Return `count` shares of whole files, in order and of about equal bytes. No file is opened."""
    edges = list(itertools.accumulate((max(1, size) for size in sizes), initial=0))
    even = edges[-1] / count

    def cut(index: int) -> float:
        after = min(bisect.bisect_left(edges, index * even), len(files))
        nearest = min(edges[max(0, after - 1) : after + 1], key=lambda edge: abs(edge - index * even))
        return nearest if abs(nearest - index * even) <= _UNEVENNESS * even else index * even

    def piece(number: int, start: float, stop: float) -> Piece:
        first, last = edges[number : number + 2]
        return files[number]._replace(
            start=max(0.0, (start - first) / (last - first)), stop=min(1.0, (stop - first) / (last - first))
        )

    return [
        [piece(n, start, stop) for n in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop))]
        for start, stop in itertools.pairwise(map(cut, range(count + 1)))
    ]


class _Window(io.RawIOBase):
    """A run of a file's bytes, as a file of their own. Reading ahead stops at its end."""

    def __init__(self, file: IO[bytes], start: int, stop: int) -> None:
        self._file = file
        self._start = start
        self._stop = stop
        file.seek(start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: self._start, os.SEEK_CUR: self._file.tell(), os.SEEK_END: self._stop}[whence]
        return self._file.seek(origin + offset) - self._start

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._file.read(max(0, min(len(buffer), self._stop - self._file.tell())))
        buffer[: len(data)] = data
        return len(data)


def _window(file: IO[bytes], start: int, stop: int, ahead: int = _READ_BYTES) -> IO[bytes]:
    return io.BufferedReader(_Window(file, start, stop), max(1, min(ahead, stop - start)))


def footer_of(file: IO[bytes]) -> pq.FileMetaData | None:
    """Return a Parquet file's footer, or None for any other file and for a damaged one."""
    try:
        return pq.read_metadata(file) if file.read(4) == b"PAR1" else None
    except (OSError, pa.ArrowException) as error:
        if isinstance(error, pa.ArrowException) or (type(error) is OSError and error.errno is None):
            return None
        raise  # the disk or the network failed, which says nothing of the file
    finally:
        file.seek(0)


def is_stored(footer: pq.FileMetaData | None) -> bool:
    """Tell whether a file is Parquet with exactly our columns."""
    return footer is not None and footer.schema.to_arrow_schema().equals(SCHEMA)


def _end_of(group: pq.RowGroupMetaData) -> int:
    columns = map(group.column, range(group.num_columns))
    return max(
        (column.dictionary_page_offset or column.data_page_offset) + column.total_compressed_size for column in columns
    )


def parquet_batches(file: IO[bytes], footer: pq.FileMetaData, piece: Piece) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield a piece's rows in batches, each with the number of the file's rows that come before it."""
    groups = list(map(footer.row_group, range(footer.num_row_groups)))
    starts = list(itertools.accumulate((group.num_rows for group in groups), initial=0))
    wanted = piece.among(footer.num_rows)
    if piece.is_coarse:
        wanted = range(*(starts[bisect.bisect_left(starts, row)] for row in (wanted.start, wanted.stop)))
    if not wanted:
        return
    numbers = range(bisect.bisect_right(starts, wanted.start) - 1, bisect.bisect_left(starts, wanted.stop))
    before = starts[numbers[0]]
    try:
        needed = _window(file, 0, max(_end_of(groups[number]) for number in numbers))
        parquet = pq.ParquetFile(needed, metadata=footer, buffer_size=_READ_BYTES, pre_buffer=False)
        for batch in batches_of(parquet, numbers):
            first = max(before, wanted.start)
            last = min(before + len(batch), wanted.stop)
            if first < last:
                yield first, batch.slice(first - before, last - first)
            before += len(batch)
            if before >= wanted.stop:
                return
    except (OSError, ValueError, pa.ArrowException) as error:
        raise JevError("unreadable file", str(error), piece.name, fatal=True) from None


def _starts_a_record(line: bytes) -> bool:
    try:
        value = loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and not rows.is_row(value)


def _record_after(file: IO[bytes], place: int, stop: int) -> int:
    """Return where the first line after `place` starts that cannot belong to the record before it, or else `stop`."""
    lines = _window(file, place, stop, _PROBE_BYTES)
    after_line_end = False
    while line := lines.readline(_LONGEST_LINE):
        if after_line_end and _starts_a_record(line):
            break
        place += len(line)
        after_line_end = line.endswith(b"\n")
    return place


def _has_a_record_a_line(file: IO[bytes], size: int) -> bool:
    searched = min(size, 4 * _LONGEST_LINE)
    is_plain = is_plain_lines(_window(file, 0, size, _PROBE_BYTES).read(_PROBE_BYTES))
    return is_plain and _record_after(file, 0, searched) < searched


def _lines_before(file: IO[bytes], start: int) -> int:
    resumed = file.tell()
    text = io.TextIOWrapper(_window(file, 0, start), encoding="latin-1")
    count = sum(chunk.count("\n") for chunk in iter(lambda: text.read(_READ_BYTES), ""))
    file.seek(resumed)
    return count


_Parser = Callable[[Iterator[Item]], Iterator[Entry]]


def _of_lines(file: IO[bytes], size: int, piece: Piece, parse: _Parser, all_lines: bool) -> Iterator[Entry]:
    wanted = piece.among(size)
    start, stop = (place and _record_after(file, place, size) for place in (wanted.start, wanted.stop))
    before = cache(lambda: _lines_before(file, start))
    for entry in parse(read_items(_window(file, start, stop), midway=start > 0)):
        if start and (all_lines or entry.repeated_keys or entry.rounded or isinstance(entry.result, JevError)):
            entry = entry._replace(line=entry.line + before())
            for error in (entry.result, *entry.result.others) if isinstance(entry.result, JevError) else ():
                error.line = error.line and error.line + before()
        elif start:
            entry = entry._replace(line=0)
        yield entry


def _entries(file: IO[bytes], piece: Piece, parse: _Parser, by_column: bool, all_lines: bool) -> Iterator[Entry]:
    footer = footer_of(file)
    if footer and by_column and is_stored(footer):
        return stored_entries(parquet_batches(file, footer, piece), piece.name)
    if piece.is_whole:
        return parse(read_items(file))
    size = file.seek(0, os.SEEK_END)
    if footer and "kind" not in (schema := footer.schema.to_arrow_schema()).names:  # or a record may be several rows
        numbered = (
            item._replace(line=before + item.line)
            for before, batch in parquet_batches(file, footer, piece)
            for item in from_batches(schema, [batch])
        )
        return parse(numbered)
    if _has_a_record_a_line(file, size):
        return _of_lines(file, size, piece, parse, all_lines)
    if piece.is_coarse:
        return iter(()) if piece.start else parse(read_items(_window(file, 0, size)))
    wanted = piece.among(sum(1 for _ in parse(read_items(_window(file, 0, size)))))
    return itertools.islice(parse(read_items(_window(file, 0, size))), wanted.start, wanted.stop)


def read_piece(
    file: IO[bytes],
    piece: Piece,
    dialect: str | None = None,
    asking: Asking | None = None,
    by_column: bool = True,
    all_lines: bool = False,
) -> Iterator[Entry]:
    """Yield a piece's entries.

    Args:
        by_column: Parquet in our own schema may be taken as it is, without `asking`.
        all_lines: Give every entry its line. That means reading all the lines before the piece, so by default an
            entry of a later piece has the line 0 unless a message will name it.
    """

    def parse(items: Iterator[Item]) -> Iterator[Entry]:
        return read_entries(items, piece.name, dialect, asking)

    try:
        for entry in _entries(file, piece, parse, by_column and dialect != "rows", all_lines):
            if piece.source and not isinstance(record := entry.result, JevError) and not record.source:
                extra = edited_extra(record.extra, record.questions[0].extra, {"source": piece.source})
                entry = entry._replace(text="", result=record._replace(extra=extra), stored_size=entry.size)
            yield entry
    except JevError as error:
        yield Entry(piece.name, 0, "", error)
