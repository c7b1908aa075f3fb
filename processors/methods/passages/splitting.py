"""Splits a long state into passages that each fit an encoder. The passages of a text, end to end, are that text."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import sentencex

from jev_dataset.records.values import Json

_SHORTEST = 16  # bytes; a shorter piece, such as a clause's number, joins the next one
_WINDOW = 2000  # characters in one call of sentencex, whose time grows with the square of a Chinese text's length
_LINE = re.compile(r"[^\n\r\v\f\x85\u2028\u2029]+")


class Passage(NamedTuple):
    """`source[start:end]`, where `source` is the state, or the text of its `field`."""

    field: str | None
    source: str
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source[self.start : self.end]

    def stripped(self) -> "Passage":
        start = self.end - len(self.text.lstrip())
        return self._replace(start=start, end=start + len(self.text.strip()))


def fields(state: Json, path: str | None = None) -> Iterator[Passage]:
    """Yield each value of a state as one passage. A nested one has a path such as `messages[2].body`."""
    if isinstance(state, dict):
        for key, value in state.items():
            yield from fields(value, key if path is None else f"{path}.{key}")
    elif isinstance(state, list):
        for number, value in enumerate(state):
            yield from fields(value, f"{path or ''}[{number}]")
    elif state is not None:
        yield Passage(path, str(state), 0, len(str(state)))


def _starts(whole: Passage) -> Iterator[int]:
    """Yield where each line and each sentence starts."""
    for line in _LINE.finditer(whole.source, whole.start, whole.end):
        at, end = line.span()
        yield at
        while at < end:
            stop = min(end, at + _WINDOW)
            boundaries = sentencex.get_sentence_boundaries("en", whole.source[at:stop])
            starts = [at + boundary["start_index"] for boundary in boundaries if boundary["start_index"]]
            yield from starts
            at = starts[-1] if starts and stop < end else stop


def sentences(whole: Passage) -> list[Passage]:
    def is_short(start: int, end: int) -> bool:
        return end - start < _WINDOW and len(whole.source[start:end].strip().encode()) < _SHORTEST

    edges = [whole.start]
    for start in _starts(whole):
        if not is_short(edges[-1], start):
            edges.append(start)
    if len(edges) > 1 and is_short(edges[-1], whole.end):
        edges.pop()
    return [whole._replace(start=start, end=end) for start, end in pairwise([*edges, whole.end])]


def _divided(passage: Passage, count: int) -> list[Passage]:
    """Divide a passage into about equal parts, each of which ends at a space if one is near."""
    step = max(1, (passage.end - passage.start) // count)
    places = range(passage.start + step, passage.end - step // 2, step)
    inner = [passage.source.rfind(" ", at - step // 2, at) + 1 or at for at in places]
    return [passage._replace(start=start, end=end) for start, end in pairwise([passage.start, *inner, passage.end])]


def fitted(passages: list[Passage], measure: Callable[[list[Passage]], np.ndarray], most: int) -> list[Passage]:
    """Divide every passage that measures more than `most`, until it fits or is one character."""
    fitting = []
    for passage, size in zip(passages, measure(passages).tolist()):
        fits = size <= most or passage.end - passage.start <= 1
        fitting += [passage] if fits else fitted(_divided(passage, size // most + 1), measure, most)
    return fitting
