"""Takes a model's bias out of its answers.

A small model favours some options whatever the state. Its logits on empty and on everyday states measure that bias,
so they are subtracted. Only a share of them is, since some options are rightly unlikely on such states. They depend on
the question alone, and never on the other records of a batch.
"""

from collections.abc import Sequence

import numpy as np

from jev_dataset.records.questions import Question
from jev_dataset.records.record import Record
from jev_dataset.records.schema import to_table
from jev_dataset.records.values import dumps

from ..artifacts.folder import Artifacts
from ..encoding.identity import as_asked
from ..layouts.bias import BiasShares
from .base import Logits, Scorer

NEUTRAL_STATES = (
    "N/A",
    "Hello.",
    "Please find the details below.",
    "The meeting was moved to Tuesday, and the notes are in the shared folder.",
    "I have a question about something that came up last week. Could you get back to me?",
    "The river runs through the old town, past the market and the station.",
)
_CACHED = 8192  # questions
_AT_ONCE = 64


def neutral_logits(scorer: Scorer, questions: Sequence[Question], reverse: bool) -> list[np.ndarray]:
    """Return each question's mean logits over the neutral states. Each is asked apart, since names may repeat."""
    records = [Record(dumps(state), [question], None) for state in NEUTRAL_STATES for question in questions]
    logits = scorer.for_new_states().score(to_table(records), 0, reverse).as_asked()
    means = logits.values.reshape(len(NEUTRAL_STATES), -1).mean(0)
    return np.split(means, np.cumsum([len(question.options) for question in questions])[:-1])


class NeutralScores:
    """It works out each distinct question's bias once, and keeps that for as long as the weights are the same."""

    def __init__(self) -> None:
        self._known: dict[str, np.ndarray] = {}

    def bias(
        self, logits: Logits, scorer: Scorer, shares: BiasShares, artifacts: Artifacts, reverse: bool
    ) -> np.ndarray:
        """Return what to subtract from each option's logit.

        It is 0, and no neutral state is read, for a question that the model has learnt or whose share is 0.
        """
        which, questions = logits.columns.distinct_questions
        is_answered = np.bincount(which, logits.answered, len(questions)) > 0
        is_biased = [shares.of(question) and not artifacts.has_learnt(question) for question in questions]
        keys = [f"{scorer.updates} {reverse} {as_asked([question])}" for question in questions]
        if len(self._known) > _CACHED:
            self._known = {}
        known = self._known  # another thread may replace it
        chosen = [place for place in range(len(questions)) if is_answered[place] and is_biased[place]]
        waiting = [place for place in chosen if keys[place] not in known]
        for start in range(0, len(waiting), _AT_ONCE):
            places = waiting[start : start + _AT_ONCE]
            measured = neutral_logits(scorer, [questions[place] for place in places], reverse)
            for place, means in zip(places, measured):
                known[keys[place]] = shares.of(questions[place]) * means
        biases = [np.zeros(len(question.options)) for question in questions]
        for place in chosen:
            biases[place] = known[keys[place]]
        return np.concatenate([np.zeros(0), *biases])[logits.columns.option_places]
