"""Reorders and samples a sequence's options by moving token spans, so nothing is tokenized again."""

import numpy as np

from .. import ragged
from ..layouts.markers import CHOICE
from ..layouts.spans import Spans


def shuffled(counts: np.ndarray, movable: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random order of each question's options, if they are movable."""
    keys = rng.random(counts.sum()) * np.repeat(movable, counts)
    return np.lexsort((keys, ragged.owners(counts)))


def reversed_order(counts: np.ndarray, movable: np.ndarray) -> np.ndarray:
    keys = -np.arange(counts.sum()) * np.repeat(movable, counts)
    return np.lexsort((keys, ragged.owners(counts)))


def sampled(counts: np.ndarray, kinds: np.ndarray, targets: np.ndarray, limit: int, keys: np.ndarray) -> np.ndarray:
    """Return which options to show: of a choice, every one with some target probability, and up to `limit` the wrong
    ones with the lowest of the `keys`, which are not negative.
    """
    needed = (targets > 0) | np.repeat(kinds != CHOICE, counts)
    order = np.lexsort((np.where(needed, -1, keys), ragged.owners(counts)))
    rank = np.empty(len(targets), np.int64)
    rank[order] = ragged.ranges(np.zeros_like(counts), counts)
    return needed | (rank < limit)


def rearranged(ids: np.ndarray, spans: Spans, order: np.ndarray) -> np.ndarray:
    """Return the sequence with only the options that `order` lists, in that order.

    Options stay within their question.
    """
    if not len(order):
        return ids
    first_options = spans.options[ragged.offsets_of(spans.option_counts)[:-1]]
    between_starts = np.append(0, spans.decides)
    between_stops = np.append(first_options, len(ids))
    starts = np.concatenate([between_starts, spans.options[order]])
    stops = np.concatenate([between_stops, spans.option_ends[order] + 1])
    turn = np.concatenate([2 * np.arange(len(between_starts)), 2 * ragged.owners(spans.option_counts)[order] + 1])
    sequence = np.argsort(turn, kind="stable")
    return ids[ragged.ranges(starts[sequence], (stops - starts)[sequence])]
