"""Writes records as JSON Lines in a dialect, or as Parquet in our schema."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import JevError, setting, warn
from ..records.questions import Question, canonical_question
from ..records.record import SCHEMA, Record, TableBuffer
from ..records.values import MAX_RECORD_BYTES, JsonObject, encode, loads
from . import dialects
from .reading import Entry

WRITERS: dict[str, Callable[[JsonObject], JsonObject]] = {
    "jev": dict,
    "kev": dialects.write_kev,
    "gold": dialects.write_gold,
}
_LARGE = 1 << 14  # a smaller record cannot grow past the limit by being spelled out
_REMEMBERED = 4096
_CODECS = {"gz": "gzip", "zst": "zstd"}
_EXTENSION = re.compile(r"\.(?:(parquet)|(jsonl|ndjson|json)(?:\.(gz|zst))?)$", re.IGNORECASE)


def check_target(path: str | Path, dialect: str = "jev") -> re.Match[str]:
    if dialect not in WRITERS:
        raise ValueError(f"{setting('to')} must be one of {', '.join(WRITERS)}, not {dialect!r}")
    extension = _EXTENSION.search(str(path))
    if extension is None:
        raise ValueError(f"{path}: the name must end in .parquet, or in .jsonl or .json with an optional .gz or .zst")
    if extension[1] and dialect != "jev":
        raise ValueError(f"Parquet is written in our schema; the {dialect} dialect needs a .jsonl file")
    return extension


@contextmanager
def json_writer(path: Path, lines_only: bool = False) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield a function that writes values as lines, or as one array if the file ends in .json."""
    extension = _EXTENSION.search(path.name)
    codec: Any = _CODECS.get((extension[3] or "").lower()) if extension else None
    is_array = bool(not lines_only and extension and (extension[2] or "").lower() == "json")
    count = 0
    with pa.output_stream(str(path), compression=codec, buffer_size=1 << 16) as file:

        def write(value: Mapping[str, Any]) -> None:
            nonlocal count
            file.write((b",\n" if count else b"[\n") + encode(value) if is_array else encode(value) + b"\n")
            count += 1

        yield write
        if is_array:
            file.write(b"\n]\n" if count else b"[]\n")


def _check_size(record: JsonObject) -> None:
    if len(encode(record)) > MAX_RECORD_BYTES:
        raise JevError("record too large", f"written out, it would pass the limit of {MAX_RECORD_BYTES >> 20} MiB")


def _misfits_of_fields(record: dict[str, Any], dialect: str) -> Iterator[str]:
    for field in (*dialects.SIDE_MAPS, "targets"):
        if isinstance(present := record.get(field), dict) and (
            field != "targets" or present.keys() & record["questions"]
        ):
            yield (
                f"a record's own field {field!r} looks like a map of labels, so read the file back with "
                f"{setting('dialect', dialect)}"
            )


def _misfits(record: dict[str, Any], dialect: str) -> Iterator[str]:
    yield from _misfits_of_fields(record, dialect)
    for question in record["questions"].values():
        if dialect != "jev" and question.get("teacher") is not None:
            yield f"the {dialect} dialect has no teacher; it is written as an extra field, which other tools ignore"
        if isinstance(question.get("target"), dict):
            yield "a question's own field 'target' looks like Kev's soft labels, and other tools will read it as such"


@contextmanager
def parquet_writer(path: Path, footer: dict[bytes, bytes]) -> Iterator[Callable[[Record, int], None]]:
    """Yield a function that takes each record with its size as text. The file gets what `footer` holds at the end."""
    with pq.ParquetWriter(path, SCHEMA, compression="zstd") as parquet:
        buffer = TableBuffer()

        def write(record: Record, size: int) -> None:
            if size > _LARGE:
                _check_size(record.canonical())
            if buffer.add(record, size):
                parquet.write_table(buffer.take())

        yield write
        if buffer.records:
            parquet.write_table(buffer.take())
        parquet.add_key_value_metadata(footer)  # type: ignore[arg-type]


@contextmanager
def record_writer(path: Path, dialect: str = "jev") -> Iterator[Callable[[Record, int], None]]:
    """Yield a function that takes each record with its size as text.

    At the end, warns of what the dialect cannot hold.
    """
    if check_target(path, dialect)[1]:
        with parquet_writer(path, {}) as write_row:
            yield write_row
        return
    misfits: Counter[str] = Counter()
    with json_writer(path) as write:
        # A reader gives equal questions as one object, so each is written out, and looked over, only once.
        known: dict[int, tuple[Question, msgspec.Raw, list[str]]] = {}

        def spelled(question: Question) -> msgspec.Raw:
            if id(question) not in known:
                canonical = canonical_question(question)
                unfit = list(_misfits({"questions": {"": canonical}}, dialect))
                known[id(question)] = question, msgspec.Raw(encode(canonical)), unfit
            _, text, unfit = known[id(question)]
            if unfit:
                misfits.update(unfit)
            return text

        def write_line(record: Record, size: int) -> None:
            if dialect == "jev":
                if len(known) > _REMEMBERED:
                    known.clear()
                written = loads(record.extra or "{}") | {"state": msgspec.Raw(record.state)}
                written["questions"] = {question.name: spelled(question) for question in record.questions}
                misfits.update(_misfits_of_fields(written, dialect) if record.extra else ())
            else:
                misfits.update(_misfits(canonical := record.canonical(), dialect))
                written = WRITERS[dialect](canonical)
            if size > _LARGE:
                _check_size(written)
            write(written)

        yield write_line
    for misfit, count in misfits.items():
        warn(f"{count:,} times: {misfit}")


def write_entries(entries: Iterable[Entry], path: Path, dialect: str = "jev") -> int:
    """Write the entries, and return the number of records. A bad entry is raised."""
    count = 0
    with record_writer(path, dialect) as write:
        for entry in entries:
            try:
                write(entry.record, entry.size)
            except JevError as error:
                raise error.at(entry.file, entry.line) from None
            count += 1
    return count
