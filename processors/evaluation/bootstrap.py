"""95% intervals that resample records, since a record's questions are not independent."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .metrics import Outcomes

METRICS = ("accuracy", "nll", "brier", "ece", "f1", "mae", "rps", "coverage")


def _resamples(records: np.ndarray, count: int, seed: int) -> Iterator[np.ndarray]:
    distinct, record_of = np.unique(records, return_inverse=True)
    rng = np.random.default_rng(seed)
    for _ in range(count):
        yield np.bincount(rng.integers(len(distinct), size=len(distinct)), minlength=len(distinct))[record_of]


def _bounds(samples: list[dict[str, Any]]) -> dict[str, list[float]]:
    values = {name: [sample[name] for sample in samples if sample.get(name) is not None] for name in METRICS}
    return {name: np.percentile(found, [2.5, 97.5]).tolist() for name, found in values.items() if found}


def intervals(
    outcomes: Outcomes, records: np.ndarray, error_rate: float, count: int, seed: int
) -> dict[str, list[float]]:
    return _bounds([outcomes.summary(error_rate, weights) for weights in _resamples(records, count, seed)])


def paired(
    first: Outcomes, second: Outcomes, records: np.ndarray, error_rate: float, count: int, seed: int
) -> dict[str, Any]:
    """`first` minus `second`, with both scored on the same resampled records."""

    def difference(weights: np.ndarray | None) -> dict[str, float]:
        one, other = first.summary(error_rate, weights), second.summary(error_rate, weights)
        return {name: one[name] - other[name] for name in METRICS if one[name] is not None}

    return {**difference(None), "intervals": _bounds(list(map(difference, _resamples(records, count, seed))))}
