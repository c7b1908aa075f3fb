"""Cuts one large JSON Lines file into pieces that processes can read side by side."""

import io
import os
from collections.abc import Iterator
from functools import cache
from typing import IO, NamedTuple

from ..errors import JevError
from ..records.values import loads
from .dialects import rows
from .files import is_plain_lines, read_items
from .reading import Entry, read_entries

_MIN_BYTES = 1 << 20
_LINES_TRIED = 32


class Piece(NamedTuple):
    name: str  # what messages call the file
    path: str
    start: int = 0
    stop: int | None = None


class _Window(io.RawIOBase):
    """The bytes of one piece, as a file of their own."""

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
        data = self._file.read(min(len(buffer), self._stop - self._file.tell()))
        buffer[: len(data)] = data
        return len(data)


def _starts_a_record(line: bytes) -> bool:
    try:
        value = loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and "questions" in value and not rows.is_row(value)


def _next_record(file: IO[bytes]) -> int | None:
    """Return where a record starts within the next few lines, some of which may be blank, comments or broken."""
    line = b""
    for _ in range(_LINES_TRIED):
        at = file.tell()
        after_line_end = line.endswith(b"\n")
        line = file.readline(_MIN_BYTES)
        if after_line_end and _starts_a_record(line):
            return at
    return None


def cut(whole: Piece, count: int) -> list[Piece]:
    """Return up to `count` pieces of a local file, each starting at a line that cannot belong to the record
    before it.
    """
    size = os.path.getsize(whole.path)
    count = min(count, size // _MIN_BYTES)
    pieces = []
    start = 0
    with open(whole.path, "rb") as file:
        if count < 2 or not is_plain_lines(file.read(1 << 18)):
            return [whole]
        for index in range(1, count):
            file.seek(max(start, size * index // count))
            if stop := _next_record(file):
                pieces.append(whole._replace(start=start, stop=stop))
                start = stop
    return [*pieces, whole._replace(start=start, stop=size)]


def _lines_before(piece: Piece) -> int:
    with open(piece.path, "rb") as file:
        text = io.TextIOWrapper(io.BufferedReader(_Window(file, 0, piece.start)), encoding="latin-1")
        return sum(chunk.count("\n") for chunk in iter(lambda: text.read(1 << 20), ""))


def read_piece(file: IO[bytes], piece: Piece, dialect: str | None) -> Iterator[Entry]:
    """Yield a piece's entries.

    Those that a message will name get their line in the file; the others' counts from the piece.

    Counting the lines before a piece means reading them, which a file without faults is spared.
    """
    part = file if piece.stop is None else io.BufferedReader(_Window(file, piece.start, piece.stop), 1 << 16)
    before = cache(lambda: _lines_before(piece))
    for entry in read_entries(read_items(part, midway=piece.start > 0), piece.name, dialect):
        if piece.start and (entry.repeated_keys or entry.rounded or isinstance(entry.result, JevError)):
            entry = entry._replace(line=entry.line + before())
            for error in (entry.result, *entry.result.others) if isinstance(entry.result, JevError) else ():
                error.line = error.line and error.line + before()
        yield entry
