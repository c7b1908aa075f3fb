"""Takes a model's bias out of its answers.

A small model favours some options whatever the state. Its logits on states that say nothing measure that bias, so
they are subtracted. They depend on the question alone, and never on the other records of a batch.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from jev_dataset.records.questions import Question
from jev_dataset.records.record import Record
from jev_dataset.records.schema import to_table
from jev_dataset.records.values import dumps

from .. import ragged
from .base import Logits

NEUTRAL_STATES = ("N/A", "Hello.", "Please find the details below.", "Thank you.", "This is a text.", "Okay.")
_CACHED = 8192  # questions
_AT_ONCE = 64
Score = Callable[[pa.Table], Logits]


def neutral_logits(score: Score, questions: Sequence[Question]) -> list[np.ndarray]:
    """Return each question's mean logits over the neutral states. Each is asked apart, since names may repeat."""
    records = [Record(dumps(state), [question], None) for state in NEUTRAL_STATES for question in questions]
    means = score(to_table(records)).values.reshape(len(NEUTRAL_STATES), -1).mean(0)
    return np.split(means, np.cumsum([len(question.options) for question in questions])[:-1])


class NeutralScores:
    """It works out each distinct question's bias once, and keeps that for as long as the weights are the same."""

    def __init__(self) -> None:
        self._known: dict[str, np.ndarray] = {}

    def bias(self, logits: Logits, applies: Callable[[Question], bool], score: Score, version: object) -> np.ndarray:
        """Return each option's bias, which is 0 unless it `applies`. `version` changes whenever `score` does."""
        which, questions = logits.columns.distinct_questions
        is_answered = np.bincount(which, logits.answered, len(questions)) > 0
        keys = [repr((version, question[:5])) for question in questions]
        if len(self._known) > _CACHED:
            self._known = {}
        known = self._known  # another thread may replace it
        chosen = [place for place, question in enumerate(questions) if is_answered[place] and applies(question)]
        new = [place for place in chosen if keys[place] not in known]
        for start in range(0, len(new), _AT_ONCE):
            places = new[start : start + _AT_ONCE]
            measured = neutral_logits(score, [questions[place] for place in places])
            known.update(zip([keys[place] for place in places], measured))
        biases = [np.zeros(len(question.options)) for question in questions]
        for place in chosen:
            biases[place] = known[keys[place]]
        starts = ragged.offsets_of(np.array(list(map(len, biases)), np.int64))
        return np.concatenate([np.zeros(0), *biases])[ragged.ranges(starts[which], logits.columns.option_counts)]
