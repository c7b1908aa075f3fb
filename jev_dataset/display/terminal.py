"""What a job says while it runs. All of it goes to standard error."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import pyarrow as pa
from tqdm.auto import tqdm

_Item = TypeVar("_Item")
_SECONDS_A_BATCH = 5
_LARGEST_BATCH = 256
_BATCH_CHARACTERS = 16 << 20


def printable(text: str, keep: str = "") -> str:
    """Escape control characters and direction overrides, so that they cannot act on a page or a terminal."""
    if text.isprintable():
        return text
    keep += "\xa0\u200c\u200d\u3000"  # spaces and joiners that ordinary text needs
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def note(text: str) -> None:
    """Print one line about a choice that was made for the user."""
    tqdm.write(printable(text), file=sys.stderr)


def progress(items: Iterable[_Item], label: str, total: int | None = None, unit: str = "records") -> Iterator[_Item]:
    """Yield the same items, with a bar if they take long and a terminal is there to show it."""
    yield from tqdm(items, label, total, unit=f" {unit}", miniters=1, delay=2, disable=None)


def paced(tables: Iterable[pa.Table], label: str = "", total: int | None = None) -> Iterator[pa.Table]:
    """Yield the same rows in tables whose work takes a few seconds at most. With a `label`, a bar counts the rows."""
    pace = Pace()
    with tqdm(desc=label, total=total, unit=" records", miniters=1, delay=2, disable=None if label else True) as bar:
        for table in tables:
            for rows in pace.batches(range(len(table)), lambda _: 0):
                yield table.slice(rows[0], len(rows))
                pace.adjust()
                bar.update(len(rows))


class Pace:
    """Chooses batches that take a few seconds at most, so that a slow model's progress shows and is saved."""

    def __init__(self, size: int = 1) -> None:
        self.size = size
        self._began = 0.0

    def batches(self, items: Iterable[_Item], characters: Callable[[_Item], int]) -> Iterator[list[_Item]]:
        """Yield batches of the present size. Call `adjust` when the work on one is done."""
        batch: list[_Item] = []
        held = 0
        for item in items:
            batch.append(item)
            held += characters(item)
            if len(batch) >= self.size or held >= _BATCH_CHARACTERS:
                self._began = time.monotonic()
                yield batch
                batch = []
                held = 0
        if batch:
            self._began = time.monotonic()
            yield batch

    def adjust(self) -> int:
        """Set the next batch's size by how long the last took, and return it."""
        seconds = time.monotonic() - self._began
        if seconds > 2 * _SECONDS_A_BATCH:
            self.size = max(1, int(self.size * _SECONDS_A_BATCH / seconds))
        elif seconds < _SECONDS_A_BATCH / 2:
            self.size = min(_LARGEST_BATCH, 2 * self.size)
        return self.size
