"""Reads files in pieces that processes and machines can fetch side by side. Our own Parquet is read by column.

A batch is passed on only if reading it row by row would change nothing. Any other batch is read row by row, which is
where every error comes from.
"""

import bisect
import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..errors import JevError
from ..records.questions import Question, canonical_question, parse_question
from ..records.record import FORMAT_VERSION, KEY_COLUMNS, SCHEMA, Record, edited_extra, keys_of
from ..records.values import MAX_QUESTIONS, MAX_RECORD_BYTES, checked_dumps, loads
from . import dialects
from .edited import first_extras
from .files import Item, from_batches, is_plain_lines, read_items
from .reading import Asking, Entry, read_entries

_ROWS = 2000
_BATCH_BYTES = 16 << 20
_MEMO_BYTES = 4 << 20
_SAFE_BYTES = MAX_RECORD_BYTES // 20  # escapes and repeated option names cannot grow a record past the limit
_READ_BYTES = 2 << 20
_PROBE_BYTES = 1 << 16
_LONGEST_LINE = 1 << 20  # a file is never cut at a longer one
_UNEVENNESS = 0.2  # how much of a share may be given up for it to end where a file does


def _halved(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    if len(batch) > 1 and batch.nbytes > _SAFE_BYTES:
        yield from _halved(batch.slice(0, len(batch) // 2))
        yield from _halved(batch.slice(len(batch) // 2))
    else:
        yield batch


def batches_of(parquet: pq.ParquetFile, row_groups: range) -> Iterator[pa.RecordBatch]:
    groups = map(parquet.metadata.row_group, row_groups)
    row_bytes = max(group.total_byte_size // max(1, group.num_rows) for group in groups)
    rows = max(1, min(_ROWS, _BATCH_BYTES // (row_bytes + 1)))
    for batch in parquet.iter_batches(rows, list(row_groups), use_threads=False):
        yield from _halved(batch)


def _lengths(lists: Any) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _keys(questions: Any) -> Any:
    """Return a key for each question, which is equal for those that differ at most in their weights.

    No UTF-8 text holds the bytes that part its fields.
    """
    join: Any = pc.binary_join_element_wise  # its stub takes no plain separator
    parts = [questions.field(name).cast(pa.binary()) for name in ("name", "type", "instructions", "extra")]
    for name in ("options", "descriptions"):
        lists = questions.field(name)
        texts = lists.values.cast(pa.binary()).fill_null(b"\xfd")
        parts.append(pc.binary_join(pa.ListArray.from_arrays(lists.offsets, texts), pa.scalar(b"\xfe")))
    label = questions.field("label")
    flags = [label.is_null(), questions.field("soft").is_null(), questions.field("teacher").is_null()]
    code = label.fill_null(0).to_numpy().astype(np.int64) * 8
    code += sum(flag.to_numpy(zero_copy_only=False).astype(np.int64) << bit for bit, flag in enumerate(flags))
    parts.append(pa.array(code).view(pa.binary(8)).cast(pa.binary()))
    return join(*parts, pa.scalar(b"\xff"), null_handling="replace", null_replacement="\0")


def _weights_fit(questions: Any, field: str) -> bool:
    given = questions.field(field).is_valid()
    lists = questions.field(field).filter(given)
    if not len(lists):
        return True
    counts = _lengths(lists)
    weights = lists.flatten().to_numpy(zero_copy_only=False)
    if (counts != _lengths(questions.field("options").filter(given))).any() or not counts.all():
        return False
    starts = np.cumsum(counts) - counts
    nouls = starts[pc.equal(questions.field("type").filter(given), pa.scalar("noul")).to_numpy(zero_copy_only=False)]
    in_range = ((weights >= 0) & (weights < 1e300)).all() and np.add.reduceat(weights, starts).all()
    return bool(in_range and (weights[nouls] == 1 - weights[nouls + 1]).all())


def _is_canonical_extra(text: str) -> bool:
    fields = loads(text)
    has_places = fields["state"] is None and fields["questions"] is None and len(fields) > 2
    return has_places and not fields.get("assets") and checked_dumps(fields, 1) == text


def _with_weights(questions: Any, which: np.ndarray, known: list[Question]) -> tuple[np.ndarray, list[Question]]:
    """Return the distinct questions, now told apart by their weights too."""
    for field in ("soft", "teacher"):
        if (lists := questions.field(field)).null_count < len(lists):
            texts = pa.ListArray.from_arrays(lists.offsets, lists.values.view(pa.binary(8)).cast(pa.binary()))
            joined: Any = pc.binary_join(texts, pa.scalar(b""))
            weights = joined.dictionary_encode().indices.to_numpy()
            _, first, both = np.unique(
                which.astype(np.int64) * len(which) + weights, return_index=True, return_inverse=True
            )
            given = zip(which[first].tolist(), lists.take(first).to_pylist())
            which = both
            known = [known[number]._replace(**{field: weights}) for number, weights in given]
    return which, known


class ColumnCheck:
    """Without `keeps_weights`, a record has the weights of each question's first appearance."""

    def __init__(self, keeps_weights: bool = False) -> None:
        self._keeps_weights = keeps_weights
        self._known: dict[bytes, Question] = {}
        self._known_bytes = 0

    def _distinct(self, questions: Any) -> tuple[np.ndarray, list[Question]] | None:
        encoded = _keys(questions).dictionary_encode()
        which = encoded.indices.to_numpy()
        keys = encoded.dictionary.to_pylist()
        if self._known_bytes > _MEMO_BYTES:
            self._known = {}
            self._known_bytes = 0
        if new := [index for index, key in enumerate(keys) if key not in self._known]:
            for index, fields in zip(new, questions.take(np.unique(which, return_index=True)[1][new]).to_pylist()):
                stored = Question(**fields)
                if (
                    not isinstance(stored.name, str)
                    or parse_question(stored.name, canonical_question(stored)) != stored
                ):
                    return None
                self._known[keys[index]] = stored
                self._known_bytes += len(keys[index])
        return which, [self._known[key] for key in keys]

    def _records(self, batch: pa.RecordBatch) -> list[Record] | None:
        batch.validate(full=True)
        asked: Any = batch["questions"]
        counts = _lengths(asked)
        questions = asked.flatten()
        has_nulls = questions.null_count or any(
            questions.field(name).null_count for name in ("options", "descriptions")
        )
        if has_nulls or counts.min() < 1 or counts.max() > MAX_QUESTIONS or batch.nbytes > _SAFE_BYTES:
            return None
        names = questions.field("name").dictionary_encode()
        places = np.sort(np.repeat(np.arange(len(counts)), counts) * len(names.dictionary) + names.indices.to_numpy())
        if batch["jev_format"].unique().to_pylist() != [FORMAT_VERSION] or (places[1:] == places[:-1]).any():
            return None
        states: list[Any] = batch["state"].to_pylist()
        extras: list[Any] = batch["extra"].to_pylist()
        if any(state == "null" or checked_dumps(loads(state), 2) != state for state in states):
            return None
        if not all(map(_is_canonical_extra, set(extras) - {None})):
            return None
        keys = list(zip(*(batch[name].to_pylist() for name in KEY_COLUMNS)))
        if keys != list(map(keys_of, extras, first_extras(batch))):
            return None
        if not (_weights_fit(questions, "soft") and _weights_fit(questions, "teacher")):
            return None
        if (distinct := self._distinct(questions)) is None:
            return None
        which, known = _with_weights(questions, *distinct) if self._keeps_weights else distinct
        flat = list(map(known.__getitem__, which.tolist()))
        spelled_weights = (flat[start:stop] for start, stop in pairwise([0, *np.cumsum(counts).tolist()]))
        return list(map(Record, states, spelled_weights, extras))

    def records(self, batch: pa.RecordBatch) -> list[Record] | None:
        """Return the batch's records, if it is sound."""
        try:
            return self._records(batch)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return None


def row_by_row(batch: pa.RecordBatch, name: str, before: int) -> Iterator[Entry]:
    return read_entries((item._replace(line=before + item.line) for item in from_batches(batch.schema, [batch])), name)


def stored_entries(batches: Iterable[tuple[int, pa.RecordBatch]], name: str) -> Iterator[Entry]:
    """Yield an entry for each row. Each batch comes with the number of rows before it. A good entry has no `text`."""
    check = ColumnCheck(keeps_weights=True)
    for before, batch in batches:
        if (records := check.records(batch)) is None:
            yield from row_by_row(batch, name, before)
        else:
            size = batch.nbytes // len(batch)
            yield from (Entry(name, line, "", record, (), (), size) for line, record in enumerate(records, before + 1))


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
    return isinstance(value, dict) and not dialects.is_row(value)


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
