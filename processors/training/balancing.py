"""`class_weight="balanced"`: each class of a question counts alike in the loss, however rare it is."""

from collections.abc import Sequence

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jev_dataset.records.schema import Split

from .. import ragged
from ..artifacts.frequencies import Asked, Frequencies
from ..encoding.columns import distinct, unspelled
from ..policy.policy import Offsets
from ..scorers.base import Logits

_FEWEST_LABELS = 10  # a question with fewer has no frequencies to speak of
_TEMPERATURES = np.geomspace(0.25, 4, 17)
_AS_GOOD = 1.005  # a temperature can make up for a share, so of those that are as good, the largest is taken
Counts = dict[Asked, dict[str, float]]


def _balanced(seen: np.ndarray) -> np.ndarray:
    """Return scikit-learn's balanced weights for the counts of a question's labels. One that never came gets 1."""
    if seen.sum() < _FEWEST_LABELS:
        return np.ones(len(seen))
    return np.where(seen > 0, seen.sum() / np.count_nonzero(seen) / np.maximum(seen, 1), 1)


def _weights_of(spelled: bytes | None, counts: Counts) -> np.ndarray:
    if spelled is None:
        raise ValueError("this data was encoded without its questions, so its classes are unknown; encode it again")
    question = unspelled(spelled)
    known = counts.get(Asked.of(question), {})
    return _balanced(np.array([known.get(option, 0) for option in question.options], np.float64))


def append_weights(sequences: pa.Table, counts: Counts) -> pa.Table:
    which, spelled = distinct(pc.list_flatten(sequences["asked"].combine_chunks()))
    by_question = [_weights_of(question, counts) for question in spelled]
    weights = np.concatenate([np.zeros(0), *map(by_question.__getitem__, which)]).astype(np.float32)
    return sequences.append_column("class_weights", ragged.as_lists(weights, ragged.lengths_of(sequences["gold"])))


def with_class_weights(sequences: Split, frequencies: Frequencies) -> Split:
    """Add the column `class_weights`, with a weight for each option."""
    features = datasets.Features({**sequences.features, "class_weights": datasets.List(datasets.Value("float32"))})
    options = {"batched": True, "features": features, "fn_kwargs": {"counts": dict(frequencies.counts)}}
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
