"""Reads a row's structure from its markers: positions, and who may see each token."""

from typing import NamedTuple

import numpy as np

from .. import ragged
from ..markers import SCORE, Markers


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
        raise ValueError("these rows were not encoded by the collator's processor: their markers do not match")
    return Spans(
        states - has_bos, questions, decides, options, ends, np.diff(np.searchsorted(ends, decides), prepend=0)
    )


def structure(length: int, spans: Spans, kinds: np.ndarray, isolated: bool) -> dict[str, np.ndarray]:
    """`position_ids`, and the three arrays that `attention.rule` reads, for one row of one or more records.

    A part is a state, or a question; with isolated options, a question's instructions, each option and its
    `<decide>` are parts of their own.
    """
    index = np.arange(length)
    record_sizes = np.diff(spans.records, append=length)
    part_start = np.repeat(spans.records, record_sizes)
    last_viewer = part_start + np.repeat(record_sizes, record_sizes) - 1
    positions = index - part_start
    decide_index = index.copy()

    record_start = part_start[spans.questions]
    state_size = spans.questions[np.searchsorted(spans.questions, record_start)] - record_start
    sizes = spans.decides - spans.questions + 1
    inside = ragged.ranges(spans.questions, sizes)
    part_start[inside] = np.repeat(spans.questions, sizes)
    last_viewer[inside] = decide_index[inside] = np.repeat(spans.decides, sizes)
    positions[inside] = inside + np.repeat(state_size - spans.questions, sizes)

    apart = (kinds != SCORE) & isolated
    if apart.any():
        chosen, counts = np.repeat(apart, spans.option_counts), spans.option_counts[apart]
        starts, ends = spans.options[chosen], spans.option_ends[chosen]
        sizes = ends - starts + 1
        first_position = positions[starts[ragged.offsets_of(counts)[:-1]]]
        inside = ragged.ranges(starts, sizes)
        part_start[inside], last_viewer[inside] = np.repeat(starts, sizes), np.repeat(ends, sizes)
        positions[inside] = inside + np.repeat(np.repeat(first_position, counts) - starts, sizes)
        decides = spans.decides[apart]
        part_start[decides], positions[decides] = decides, first_position + ragged.maxima(sizes, counts)
    return {
        "position_ids": positions,
        "part_start": part_start,
        "last_viewer": last_viewer,
        "decide_index": decide_index,
    }
