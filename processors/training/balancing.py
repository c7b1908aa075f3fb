"""`class_weight="balanced"`: each class of a question counts alike in the loss, however rare it is."""

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jev_dataset.records.schema import Split

from .. import ragged
from ..artifacts.frequencies import Asked, Frequencies
from ..encoding.columns import distinct, unspelled

_FEWEST_LABELS = 10  # a question with fewer has no frequencies to speak of
Counts = dict[Asked, dict[str, float]]


def _weights_of(spelled: bytes | None, counts: Counts) -> np.ndarray:
    """Return scikit-learn's balanced weights for a question's options. One that is never the label gets 1."""
    if spelled is None:
        raise ValueError("this data was encoded without its questions, so its classes are unknown; encode it again")
    question = unspelled(spelled)
    known = counts.get(Asked.of(question), {})
    seen = np.array([known.get(option, 0) for option in question.options], np.float64)
    if seen.sum() < _FEWEST_LABELS:
        return np.ones(len(seen))
    return np.where(seen > 0, seen.sum() / np.count_nonzero(seen) / np.maximum(seen, 1), 1)


def _append_weights(sequences: pa.Table, counts: Counts) -> pa.Table:
    which, spelled = distinct(pc.list_flatten(sequences["asked"].combine_chunks()))
    by_question = [_weights_of(question, counts) for question in spelled]
    weights = np.concatenate([np.zeros(0), *map(by_question.__getitem__, which)]).astype(np.float32)
    return sequences.append_column("class_weights", ragged.as_lists(weights, ragged.lengths_of(sequences["gold"])))


def with_class_weights(sequences: Split, frequencies: Frequencies) -> Split:
    """Add the column `class_weights`, with a weight for each option."""
    features = datasets.Features({**sequences.features, "class_weights": datasets.List(datasets.Value("float32"))})
    options = {"batched": True, "features": features, "fn_kwargs": {"counts": dict(frequencies.counts)}}
    return sequences.with_format("arrow").map(_append_weights, **options).with_format(None)
