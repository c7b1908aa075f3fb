"""`class_weight="balanced"`: each class of a question counts alike in the loss, however rare it is."""

from collections.abc import Sequence

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jev_dataset.records.record import Split

from .. import ragged
from ..artifacts.frequencies import Asked, Frequencies
from ..artifacts.policy import Offsets
from ..encoding.columns import distinct
from ..encoding.identity import DIGEST_BYTES, asked_digest, unspelled
from ..encoding.spans import Markers
from ..scorers.base import Logits

_SEQUENCES = 10_000
_FEWEST_LABELS = 10  # a question with fewer has no frequencies to speak of
_TEMPERATURES = np.geomspace(0.25, 4, 17)
_AS_GOOD = 1.005  # a temperature can make up for a share, so of those that are as good, the largest is taken
Counts = dict[Asked, dict[str, float]]
Weights = dict[bytes, np.ndarray]  # by a question's `asked_digest`


def _balanced(seen: np.ndarray) -> np.ndarray:
    """Return scikit-learn's balanced weights for the counts of a question's labels. One that never came gets 1."""
    if seen.sum() < _FEWEST_LABELS:
        return np.ones(len(seen))
    return np.where(seen > 0, seen.sum() / np.count_nonzero(seen) / np.maximum(seen, 1), 1)


def class_weights(sequences: pa.Table, counts: Counts) -> Weights:
    """Return the options' weights of each question that the sequences spell out and that has been counted."""
    weights = {}
    for spelled in pc.unique(pc.list_flatten(sequences["asked"])).to_pylist():
        if spelled is None:
            raise ValueError("this data was encoded without its questions, so its classes are unknown; encode it again")
        if len(spelled) > DIGEST_BYTES and (known := counts.get(Asked.of(question := unspelled(spelled)))):
            seen = np.array([known.get(option, 0) for option in question.options], np.float64)
            weights[asked_digest(spelled)] = _balanced(seen)
    return weights


def append_weights(sequences: pa.Table, weights: Weights, markers: Markers) -> pa.Table:
    """Add the column `class_weights`, with a weight for each option."""
    ids = ragged.values_of(sequences["input_ids"])
    option_counts = np.diff(np.cumsum(ids == markers.end_option)[ids == markers.decide], prepend=0)
    which, asked = distinct(pc.list_flatten(sequences["asked"].combine_chunks()))
    known = [weights.get(asked_digest(value)) for value in asked]
    parts = (np.ones(count) if known[place] is None else known[place] for place, count in zip(which, option_counts))
    column = np.concatenate([np.zeros(0), *parts]).astype(np.float32)
    return sequences.append_column("class_weights", ragged.as_lists(column, ragged.lengths_of(sequences["gold"])))


def with_class_weights(sequences: Split, counts: Counts, markers: Markers) -> Split:
    weights: Weights = {}
    for table in sequences.select_columns("asked").with_format("arrow").iter(_SEQUENCES):
        weights |= class_weights(table, counts)
    features = datasets.Features({**sequences.features, "class_weights": datasets.List(datasets.Value("float32"))})
    options = {"batched": True, "features": features, "fn_kwargs": {"weights": weights, "markers": markers}}
    return sequences.with_format("arrow").map(append_weights, **options).with_format(None)


def _offsets(frequencies: Frequencies, share: float) -> Offsets:
    offsets = {}
    for asked, counts in frequencies.counts.items():
        if sum(counts.values()) >= _FEWEST_LABELS:
            weights = _balanced(np.array(list(counts.values()), np.float64))
            offsets[asked.key] = dict(zip(counts, (-share * np.log(weights)).tolist()))
    return offsets


def fit_offsets(frequencies: Frequencies, held_out: Sequence[Logits]) -> Offsets:
    """Return the offsets that make a model which was trained with class weights true to the real frequencies.

    Weights raise each class's odds by its weight, unless the model fits its training data so well that they matter
    little. So the held-out answers choose how much of that to take away. Without any, all of it is.
    """

    def loss(share: float) -> float:
        offsets = _offsets(frequencies, share)
        totals = np.zeros(len(_TEMPERATURES))
        for logits in held_out:
            values = logits.with_offsets(offsets).values
            gold = logits.columns.gold * logits.scored
            totals -= [gold @ ragged.log_softmax(values / step, logits.columns.option_counts) for step in _TEMPERATURES]
        return float(totals.min())

    losses = {share: loss(share) for share in np.linspace(0, 1, 11).tolist()}
    return _offsets(frequencies, max(share for share in losses if losses[share] <= _AS_GOOD * min(losses.values())))
