"""A threshold with a guarantee: exact binomial tests in a fixed sequence, as in Learn then Test.

Each test asks whether the error among the k most confident answers is within the rate. The sequence of k is fixed
before any label is read, and it stops at the first failure, so the whole has the 5% level of a single test.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from jev_dataset.errors import setting

SIGNIFICANCE = 0.05
_FIRST_MISTAKES = 3
_MOST_TESTS = 1000


class Safe(NamedTuple):
    """With no threshold, `needed` is about how many answers would give one; None if more of the same would not."""

    threshold: float | None
    coverage: float
    needed: int | None


def check_error_rate(rate: float, name: str = "error_rate") -> None:
    if not 0 <= rate <= 1:
        raise ValueError(f"{setting(name)} must be between 0 and 1, not {rate}")


def _sequence(answers: int, rate: float) -> np.ndarray:
    """Return the sizes to test: for 0, 1, 2... mistakes, the fewest answers that pass with as many.

    A test is strongest there.

    The first test would fail on one unlucky mistake. So, where there are enough answers, it allows up to three.
    """
    allowed = np.arange(int(answers * rate) + 1)
    allowed = allowed[:: 1 + len(allowed) // _MOST_TESTS]
    failing = allowed
    sizes = np.full(len(allowed), answers)
    for _ in range(answers.bit_length()):
        middle = (failing + sizes + 1) // 2
        passes = bdtr(allowed, middle, rate) <= SIGNIFICANCE
        failing = np.where(passes, failing, middle)
        sizes = np.where(passes, middle, sizes)
    first = max(0, int(((sizes <= answers / 4) & (allowed <= _FIRST_MISTAKES)).sum()) - 1)
    return np.append(sizes[first:][sizes[first:] < answers], answers)


def _needed(taken: np.ndarray, wrong: np.ndarray, rate: float) -> int | None:
    """Return how many answers would pass, if the mistakes kept their share among the most confident tenth or more."""
    total = int(taken[-1])
    wide = taken >= min(total, max(10, total / 10))
    for factor in 1.1 ** np.arange(1, 100):
        if (
            bdtr(np.ceil(wrong[wide] * factor), np.floor(taken[wide] * factor).astype(int), rate) <= SIGNIFICANCE
        ).any():
            return max(math.ceil(total * factor), math.ceil(math.log(SIGNIFICANCE) / math.log1p(-rate)))
    return None


def safe_threshold(confidence: np.ndarray, correct: np.ndarray, rate: float) -> Safe:
    """Find a safe threshold for independent answers, each with its top probability and whether it was right."""
    thresholds, which = np.unique(-confidence, return_inverse=True)
    taken = np.bincount(which).cumsum()
    wrong = np.bincount(which, ~correct).cumsum()
    thresholds = -thresholds
    coverage = taken / len(confidence)
    if rate in (0, 1):
        return Safe(float(thresholds[-1]), 1.0, None) if rate else Safe(None, 0.0, None)
    tested = np.searchsorted(taken, _sequence(len(confidence), rate))  # equal confidences go together
    if passed := int(np.cumprod(bdtr(wrong[tested], taken[tested], rate) <= SIGNIFICANCE).sum()):
        return Safe(float(thresholds[tested[passed - 1]]), float(coverage[tested[passed - 1]]), None)
    return Safe(None, 0.0, _needed(taken, wrong, rate))


def safe_among(
    confidence: np.ndarray, correct: np.ndarray, covered: np.ndarray, counted: np.ndarray, rate: float
) -> Safe:
    """Return the threshold for the `covered` answers, tested on those that are `counted`.

    Its coverage is a share of all.
    """
    if not (tested := covered & counted).any():
        return Safe(None, 0.0, math.ceil(math.log(SIGNIFICANCE) / math.log1p(-rate)) if 0 < rate < 1 else None)
    threshold, _, needed = safe_threshold(confidence[tested], correct[tested], rate)
    if threshold is None:
        return Safe(None, 0.0, needed and math.ceil(needed / tested.mean()))
    return Safe(threshold, float((covered & (confidence >= threshold)).mean()), None)
