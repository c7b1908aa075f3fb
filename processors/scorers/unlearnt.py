"""Questions that a model has not learnt: it warns of them, and takes its bias out of their answers.

A small model favours some options whatever the state. Its logits on empty and on everyday states measure that bias,
so they are subtracted. Only a share of them is, since some options are rightly unlikely on such states. They depend on
the question alone, and never on the other records of a batch.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jev_dataset.errors import show, warn
from jev_dataset.records.questions import Question
from jev_dataset.records.record import Record, is_blank, to_table
from jev_dataset.records.values import dumps, loads

from .. import ragged
from ..artifacts.folder import Artifacts
from ..artifacts.questions import QuestionSet
from ..encoding.columns import Columns
from ..encoding.identity import as_asked, warn_of_twins, wording_of
from ..encoding.layout import BiasShares
from .base import Logits, Scorer

_WARNINGS = 5
_NAMED = 3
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


class QuestionWarnings:
    """It remembers what it has warned of, so that a stream of requests gets each warning once."""

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._has_warned_of_twins = False
        self._miswritten: set[str] = set()

    def warn_of_twins(self, columns: Columns) -> None:
        """Warn once, if a record asks the same under two names."""
        count = int(columns.question_counts[0])
        if not self._has_warned_of_twins and len(set(columns.keys[:count])) < count:
            self._has_warned_of_twins = True
            warn_of_twins(columns.questions.field("name")[:count].to_pylist(), columns.keys[:count])

    def warn_of_wording(self, known: QuestionSet, logits: Logits) -> None:
        """Warn of a noul that asks nothing, and of a `{}` that is not filled in, unless the model has learnt them."""
        prompt = logits.assembly and logits.assembly.layout.prompt
        for question in logits.columns.distinct_questions[1]:
            if question.name in self._miswritten or wording_of(question) in (known.wordings or ()):
                continue
            texts = [loads(text or "null") for text in (question.instructions, *question.descriptions[:2])]
            if question.type == "noul" and is_blank(texts):
                problem = "asks nothing, since a model never reads a question's name. Give it `instructions`."
            elif prompt and isinstance(texts[0], str) and "{}" in prompt.question(question):
                problem = "has `{}` in its instructions, which is read as two braces here. No option takes their place."
            else:
                continue
            if len(self._miswritten) < _WARNINGS:
                self._miswritten.add(question.name)
                warn(f"The question {show(question.name)} {problem}")

    def warn_of_new(self, known: QuestionSet, columns: Columns, untrained: np.ndarray | None) -> None:
        """Warn of a question or an option that the model was not trained on.

        `untrained` marks the options that a readout has no weights for. Without it, the wordings tell.
        """
        knows_few = known.wordings and not known.is_general
        if len(self._warned) >= _WARNINGS or not (knows_few if untrained is None else untrained.any()):
            return
        (which, questions) = columns.distinct_questions
        starts = ragged.offsets_of(columns.option_counts)
        for question, start in zip(questions, starts[np.unique(which, return_index=True)[1]]):
            if untrained is None:
                new = question.options * (wording_of(question) not in (known.wordings or ()))
            else:
                new = list(itertools.compress(question.options, untrained[start:]))
            if new and question.name not in self._warned and len(self._warned) < _WARNINGS:
                self._warned.add(question.name)
                listed = ", ".join(map(show, new[:_NAMED])) + ", ..." * (len(new) > _NAMED)
                what = "this wording" if new == question.options else f"the option{'s' * (len(new) > 1)} {listed}"
                warn(
                    f"The model was not trained on the question {show(question.name)} with {what}, so it may answer "
                    "poorly. If you reworded something, restore its wording to get back what was learnt for it."
                )


def warn_of_fewer_options(known: QuestionSet, columns: Columns) -> None:
    for question in columns.distinct_questions[1] if known.defaults.questions else ():
        learnt: Any = (known.defaults.questions or {}).get(question.name, {})
        if question.type == learnt.get("type") == "choice" and set(question.options) < set(learnt["criteria"]):
            return warn(
                f"Question {show(question.name)} offers {len(question.options):,} of the model's "
                f"{len(learnt['criteria']):,} options, so it is easier here than in use. Give the table itself, and "
                "not records made from it, to have it read with the model's options."
            )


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
