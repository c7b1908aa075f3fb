"""Finds the labelled rows that are most like a state. They are read anew for each job, and never stored in a model."""

import numpy as np
from datasets import Dataset

from jev_dataset.errors import JevError
from jev_dataset.records.questions import Question
from jev_dataset.records.record import id_of
from jev_dataset.records.schema import in_parts
from jev_dataset.records.values import Json, loads

from ..encoding.columns import Columns
from ..policy.answers import Example
from .base import Scorer

_SHOWN = 3
_RECORDS = 1000
_SIMILARITIES = 1 << 24


def _label(question: Question) -> Json:
    right = question.right_option or 0
    if question.type == "score":
        return loads(question.descriptions[right] or "null")
    return bool(right) if question.type == "noul" else question.options[right]


class Examples:
    def __init__(self, scorer: Scorer, records: Dataset) -> None:
        numbers = []
        states = list[str]()
        first = 0
        for columns in map(Columns, in_parts(records.with_format("arrow").iter(_RECORDS))):
            labelled = np.flatnonzero(columns.has_label)
            numbers += (first + labelled).tolist()
            states += map(str, columns.table["state"].take(labelled).to_pylist())
            first += len(columns.table)
        if not numbers:
            raise JevError("no labelled rows", "the examples need labels")
        self._records = records
        self._numbers = numbers
        self._vectors = scorer.state_vectors(states)

    def _example(self, at: int, similarity: float) -> Example:
        record = self._records[self._numbers[at]]
        questions = [Question(**question) for question in record["questions"]]
        own_id = id_of(record["extra"])
        labels = {question.name: _label(question) for question in questions if question.right_option is not None}
        known_as = self._numbers[at] + 1 if own_id is None else own_id
        return Example(id=known_as, state=loads(record["state"]), labels=labels, similarity=similarity)

    def nearest(self, vectors: np.ndarray) -> list[list[Example]]:
        examples = []
        count = min(_SHOWN, len(self._numbers))
        for part in np.array_split(vectors, 1 + len(vectors) * len(self._numbers) // _SIMILARITIES):
            for row in part @ self._vectors.T:
                best = np.argpartition(-row, count - 1)[:count]
                examples.append([self._example(at, float(row[at])) for at in best[np.argsort(-row[best])].tolist()])
        return examples
