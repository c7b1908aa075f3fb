"""The collator's steps: it moves options as spans of tokens, and tags each question with its record and source."""

import json
from collections.abc import Sequence

import numpy as np

from .. import ragged
from .spans import CHOICE, Spans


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


def spelled_sources(sources: str | Sequence[str | None] | None, questions: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a row's distinct sources as bytes, and each question's place among them. A pack has one a question."""
    of_questions = [sources] * questions if sources is None or isinstance(sources, str) else list(sources)
    names: dict[str | None, int] = {}
    places = np.array([names.setdefault(name, len(names)) for name in of_questions], np.int64)
    return np.frombuffer(json.dumps(list(names)).encode(), np.uint8), places


def read_sources(rows: Sequence[np.ndarray], row_of: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return each question's source from what `spelled_sources` gave for each row. It is empty where there is none."""
    names = [json.loads(row.astype(np.uint8).tobytes()) for row in rows]
    every = np.array([name or "" for of_row in names for name in of_row], "O")
    return every[ragged.offsets_of(np.array(list(map(len, names)), np.int64))[row_of] + places]
