"""95% intervals that resample records, since a record's questions are not independent."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .metrics import METRICS, Outcomes, headline

Intervals = dict[str, list[float]]


class Difference(NamedTuple):
    values: dict[str, float]
    intervals: Intervals


def _resamples(records: np.ndarray, count: int, seed: int) -> Iterator[np.ndarray]:
    distinct, record_of = np.unique(records, return_inverse=True)
    rng = np.random.default_rng(seed)
    for _ in range(count):
        yield np.bincount(rng.integers(len(distinct), size=len(distinct)), minlength=len(distinct))[record_of]


def _bounds(samples: list[dict[str, float]]) -> Intervals:
    values = {name: [sample[name] for sample in samples if name in sample] for name in METRICS}
    return {name: np.percentile(resampled, [2.5, 97.5]).tolist() for name, resampled in values.items() if resampled}


def intervals(outcomes: Outcomes, records: np.ndarray, error_rate: float, count: int, seed: int) -> Intervals:
    return _bounds([headline(outcomes.summary(error_rate, weights)) for weights in _resamples(records, count, seed)])


def paired(
    first: Outcomes, second: Outcomes, records: np.ndarray, error_rate: float, count: int, seed: int
) -> Difference:
    """Return `first` minus `second`, with both scored on the same resampled records."""

    def difference(weights: np.ndarray | None) -> dict[str, float]:
        one = headline(first.summary(error_rate, weights))
        other = headline(second.summary(error_rate, weights))
        return {name: one[name] - other[name] for name in one}

    return Difference(difference(None), _bounds(list(map(difference, _resamples(records, count, seed)))))
