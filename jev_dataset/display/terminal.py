"""What a job says while it runs. All of it goes to standard error."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm.auto import tqdm

_Item = TypeVar("_Item")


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
    yield from tqdm(items, label, total, unit=f" {unit}", delay=2, disable=None)
