"""Cuts one large JSON Lines file into pieces that processes can read side by side."""

import io
import os
from typing import IO, Any, NamedTuple

from .dialects import rows
from .files import is_plain_lines
from .values import loads

_MIN_BYTES = 1 << 20


class Piece(NamedTuple):
    name: str  # what messages call the file
    path: str
    start: int = 0
    stop: int | None = None
    first_line: int = 1


class Window(io.RawIOBase):
    """The bytes of one piece, as a file of their own."""

    def __init__(self, file: IO[bytes], start: int, stop: int) -> None:
        self._file, self._start, self._stop = file, start, stop
        file.seek(start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: self._start, os.SEEK_CUR: self._file.tell(), os.SEEK_END: self._stop}[whence]
        return self._file.seek(origin + offset) - self._start

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), self._stop - self._file.tell()))
        buffer[: len(data)] = data
        return len(data)


def _starts_a_record(line: bytes) -> bool:
    try:
        value = loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and "questions" in value and not rows.is_row(value)


def _count_lines(file: IO[bytes], start: int, stop: int) -> int:
    text = io.TextIOWrapper(io.BufferedReader(Window(file, start, stop)), encoding="latin-1")
    return sum(chunk.count("\n") for chunk in iter(lambda: text.read(1 << 20), ""))


def cut(whole: Piece, count: int) -> list[Piece]:
    """Up to `count` pieces of a local file, each starting at a line that cannot belong to the record before it."""
    size = os.path.getsize(whole.path)
    count = min(count, size // _MIN_BYTES)
    pieces, start, line = [], 0, 1
    with open(whole.path, "rb") as file:
        if count < 2 or not is_plain_lines(file.read(1 << 18)):
            return [whole]
        for index in range(1, count):
            file.seek(max(start, size * index // count))
            ended = file.readline(_MIN_BYTES).endswith(b"\n")
            stop = file.tell()
            if ended and _starts_a_record(file.readline(_MIN_BYTES)):
                pieces.append(whole._replace(start=start, stop=stop, first_line=line))
                start, line = stop, line + _count_lines(file, start, stop)
    return [*pieces, whole._replace(start=start, stop=size, first_line=line)]
