"""Puts a backbone's own tokens in the place of the markers."""

from collections.abc import Sequence

import numpy as np

from .. import ragged


class Splice:
    """Replaces single ids of a sequence with runs of any length."""

    def __init__(self, ids: np.ndarray) -> None:
        self._ids = ids
        self._sizes = np.ones(len(ids), np.int64)
        self._runs: list[tuple[np.ndarray, np.ndarray]] = []

    def drop(self, places: np.ndarray) -> None:
        self._sizes[places] = 0

    def replace(self, places: np.ndarray, runs: Sequence[Sequence[int]] | np.ndarray) -> None:
        self._sizes[places] = list(map(len, runs))
        self._runs.append((places, np.array([token for run in runs for token in run], np.int64)))

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the new ids, and for each old place where its run starts among them."""
        ids = np.repeat(self._ids, self._sizes)
        starts = ragged.offsets_of(self._sizes)
        for places, tokens in self._runs:
            ids[ragged.ranges(starts[places], self._sizes[places])] = tokens
        return ids, starts
