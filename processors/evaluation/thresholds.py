"""A threshold with a guarantee: exact binomial tests in a fixed sequence, as in Learn then Test.

Each test asks whether the error among the k most confident answers is within the rate. The sequence of k is fixed
before any label is read, and it stops at the first failure, so the whole has the 5% level of a single test.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from jev_dataset.errors import setting

from ..modeling.configuration import Thresholds
from .metrics import Outcomes
from .scored import Scored

DOUBT = 0.05
_FIRST_MISTAKES, _MOST_TESTS = 3, 1000


class Safe(NamedTuple):
    """With no threshold, `needed` is about how many answers would give one; None if more of the same would not."""

    threshold: float | None
    coverage: float
    needed: int | None


def check_error_rate(rate: float) -> None:
    if not 0 <= rate <= 1:
        raise ValueError(f"{setting('error_rate')} must be between 0 and 1, not {rate}")


def _sequence(answers: int, rate: float) -> np.ndarray:
    """For 0, 1, 2... mistakes, the fewest answers that pass with as many: a test is strongest there.

    The first test would fail on one unlucky mistake. So, where there are enough answers, it allows up to three.
    """
    allowed = np.arange(int(answers * rate) + 1)
    allowed = allowed[:: 1 + len(allowed) // _MOST_TESTS]
    failing, sizes = allowed, np.full(len(allowed), answers)
    for _ in range(answers.bit_length()):
        middle = (failing + sizes + 1) // 2
        passes = bdtr(allowed, middle, rate) <= DOUBT
        failing, sizes = np.where(passes, failing, middle), np.where(passes, middle, sizes)
    first = max(0, int(((sizes <= answers / 4) & (allowed <= _FIRST_MISTAKES)).sum()) - 1)
    return np.append(sizes[first:][sizes[first:] < answers], answers)


def _needed(taken: np.ndarray, wrong: np.ndarray, rate: float) -> int | None:
    """How many answers would pass, if the mistakes kept their share among the most confident tenth or more."""
    total = int(taken[-1])
    wide = taken >= min(total, max(10, total / 10))
    for factor in 1.1 ** np.arange(1, 100):
        if (bdtr(np.ceil(wrong[wide] * factor), np.floor(taken[wide] * factor).astype(int), rate) <= DOUBT).any():
            return max(math.ceil(total * factor), math.ceil(math.log(DOUBT) / math.log1p(-rate)))
    return None


def safe_threshold(outcomes: Outcomes, rate: float) -> Safe:
    thresholds, coverage, risk = outcomes.risk_coverage(np.ones(len(outcomes.kinds)))
    if rate in (0, 1):
        return Safe(float(thresholds[-1]), 1.0, None) if rate else Safe(None, 0.0, None)
    taken = np.rint(coverage * len(outcomes.kinds)).astype(np.int64)
    wrong = np.rint(risk * taken)
    tested = np.searchsorted(taken, _sequence(len(outcomes.kinds), rate))  # equal confidences go together
    if passed := int(np.cumprod(bdtr(wrong[tested], taken[tested], rate) <= DOUBT).sum()):
        return Safe(float(thresholds[tested[passed - 1]]), float(coverage[tested[passed - 1]]), None)
    return Safe(None, 0.0, _needed(taken, wrong, rate))


def fit_thresholds(tempered: Scored, rate: float) -> tuple[Thresholds, dict[str, Safe]]:
    """Each question's threshold, as a model stores them and with their coverage."""
    found = {name: safe_threshold(Outcomes(tempered.select(at)), rate) for name, at in tempered.by("question").items()}
    return {"error_rate": rate, "questions": {name: safe.threshold for name, safe in found.items()}}, found
