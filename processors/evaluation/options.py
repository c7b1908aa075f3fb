"""Precision, recall and F1 for each option of a question."""

from collections import Counter
from typing import TypedDict

import numpy as np

from .. import ragged
from .scored import Scored

Confusion = Counter[tuple[str, str]]  # how often each pair of the right and the given option came up


class OptionMetrics(TypedDict):
    precision: float
    recall: float
    f1: float
    support: int


def confusions(scored: Scored, expected: np.ndarray, predicted: np.ndarray) -> dict[str, Confusion]:
    """Return each question's confusion counts."""
    by_question: dict[str, Confusion] = {}
    if scored.names is not None:
        starts = ragged.offsets_of(scored.counts)[:-1]
        right = scored.names[starts + expected]
        given = scored.names[starts + predicted]
        for (question, *pair), count in Counter(zip(scored.tags["question"], right, given)).items():
            by_question.setdefault(question, Counter())[pair[0], pair[1]] = count
    return by_question


def by_option(confusion: Confusion) -> dict[str, OptionMetrics]:
    """Return the metrics of each option that was right or was given. A share of nothing counts as 0."""
    right = Counter[str]()
    given = Counter[str]()
    for (one, other), count in confusion.items():
        right[one] += count
        given[other] += count
    return {
        name: {
            "precision": confusion[name, name] / max(1, given[name]),
            "recall": confusion[name, name] / max(1, right[name]),
            "f1": 2 * confusion[name, name] / (right[name] + given[name]),
            "support": right[name],
        }
        for name in sorted(right | given)
    }


def macro_f1(by_question: dict[str, Confusion]) -> float:
    """Return the mean over each question's options, and then over the questions."""
    return float(
        np.mean([np.mean([metrics["f1"] for metrics in by_option(one).values()]) for one in by_question.values()])
    )
