"""Finds the parts of a sequence, or of a pack of sequences, by their markers."""

from typing import NamedTuple

import numpy as np

from .markers import Markers


class Spans(NamedTuple):
    """Where each record, question and option starts, and where each question's `<decide>` and option's `</opt>` is."""

    records: np.ndarray
    questions: np.ndarray
    decides: np.ndarray
    options: np.ndarray
    option_ends: np.ndarray
    option_counts: np.ndarray


def find_spans(ids: np.ndarray, markers: Markers, has_bos: bool) -> Spans:
    states, questions, options, ends, decides = (np.flatnonzero(ids == marker) for marker in markers)
    if not len(states) or states[0] != has_bos or len(questions) != len(decides) or len(options) != len(ends):
        raise ValueError("these sequences were not encoded by the collator's processor: their markers do not match")
    return Spans(
        states - has_bos, questions, decides, options, ends, np.diff(np.searchsorted(ends, decides), prepend=0)
    )
