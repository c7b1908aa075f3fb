"""Finds the states of one split that nearly copy a state of another. Their words wait in a scratch file."""

import itertools
import tempfile
from collections.abc import Iterator

import numpy as np

from .copies import NONE, CopyIndex
from .words import Words, words_of

_STATES = 1000
_CHARACTERS = 1 << 20


class _Spool:
    """One split's words, part by part."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.count = 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (`SplitCopies.pairs` closes it)
        self._parts = 0
        self._waiting: list[str] = []
        self._size = 0

    def add(self, state: str) -> None:
        self.count += 1
        self._waiting.append(state)
        self._size += len(state)
        if len(self._waiting) >= _STATES or self._size >= _CHARACTERS:
            for array in words_of(self._waiting):
                np.save(self._file, array)
            self._parts += 1
            self._waiting = []
            self._size = 0

    def parts(self) -> Iterator[Words]:
        self._file.seek(0)
        for _ in range(self._parts):
            yield Words(np.load(self._file), np.load(self._file))
        yield words_of(self._waiting)

    def close(self) -> None:
        self._file.close()


class SplitCopies:
    """Give it every state, split after split. States are numbered in that order, from 0."""

    def __init__(self) -> None:
        self._splits: dict[str, _Spool] = {}

    def add(self, split: str, state: str) -> None:
        if split not in self._splits:
            self._splits[split] = _Spool(sum(spool.count for spool in self._splits.values()))
        self._splits[split].add(state)

    def pairs(self) -> Iterator[tuple[int, int]]:
        """Yield the numbers of two states in different splits that are near copies, the earlier one first."""
        for one, other in itertools.combinations(self._splits.values(), 2):
            smaller, larger = sorted([other, one], key=lambda spool: spool.count)
            originals = CopyIndex(Words.join(list(smaller.parts()))).search(larger.parts())
            for copy in np.flatnonzero(originals != NONE).tolist():
                numbers = (larger.first + copy, smaller.first + int(originals[copy]))
                yield min(numbers), max(numbers)
        for spool in self._splits.values():
            spool.close()
