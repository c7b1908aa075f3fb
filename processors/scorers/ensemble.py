"""Several models as one: an option's logit is the sum of the log-probabilities that they give it."""

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn, Protocol

import numpy as np
import pyarrow as pa

from jev_dataset.records.values import Json

from ..artifacts.folder import Artifacts, Files, ensemble_files, member_folder, write_files
from ..artifacts.policy import Policy
from ..artifacts.questions import QuestionSet
from ..artifacts.states import TrainedOn
from ..encoding.columns import State
from .base import HasNoModel, Logits, Scorer


class Member(Protocol):
    """What an ensemble needs of a `Predictor`."""

    name: str
    scorer: Scorer
    question_set: QuestionSet

    @property
    def policy(self) -> Policy: ...
    @property
    def trained_on(self) -> TrainedOn: ...
    def copy(self) -> "Member": ...
    def with_budget(self, budget: int) -> "Member": ...
    def with_debias(self, debias: bool) -> "Member": ...
    def save_pretrained(self, directory: Path) -> None: ...
    def logits(self, table: pa.Table, first_record: int, reverse: bool) -> Logits: ...


def _joined(states: Sequence[State]) -> State:
    """Return a state as the members read it. It counts as cut if any of them cut it."""
    return State(states[0].is_empty, ", ".join(state.cut for state in states if state.cut), states[0].tokens)


class Ensemble(Scorer):
    """Each member answers with its own bias taken out, and at its own temperature. No threshold of theirs holds."""

    poor_advice = "other models, or each of them alone"

    def __init__(self, members: Sequence[Member], stored: Artifacts | None = None, place: str = "") -> None:
        if not members:
            raise ValueError("the list of models is empty")
        self.members = [member.copy() for member in members]
        self.budget = None
        self.place = place or "+".join(member.name for member in members)
        self._stored = stored

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("model", "processor"):
            raise HasNoModel(f"{Path(self.place).name} is several models as one, and this needs a single model")
        raise AttributeError(name)

    @property
    def artifacts(self) -> Artifacts:
        trained_on = functools.reduce(operator.or_, (member.trained_on for member in self.members))
        if self._stored:
            return Artifacts(self._stored.policy, self._stored.questions, trained_on)
        defaults = (member.question_set.defaults for member in self.members)
        asked = (of_member for of_member in defaults if of_member.questions)
        return Artifacts(questions=QuestionSet(next(asked, QuestionSet().defaults)), trained_on=trained_on)

    @property
    def updates(self) -> int:
        return sum(member.scorer.updates for member in self.members)

    def fingerprint(self) -> Json:
        return [[member.scorer.fingerprint(), member.policy.to_json()] for member in self.members]

    def with_budget(self, budget: int) -> Scorer:
        return Ensemble([member.with_budget(budget) for member in self.members], self._stored, self.place)

    def with_debias(self, debias: bool) -> Scorer:
        return Ensemble([member.with_debias(debias) for member in self.members], self._stored, self.place)

    def save(self, folder: Path) -> None:
        for number, member in enumerate(self.members):
            member.save_pretrained(folder / member_folder(number))
        write_files(folder, ensemble_files(len(self.members)))

    def policy_files(self, folder: Path, policy: Policy) -> Files:
        return {}

    def interruptible(self, check: Callable[[], None]) -> ExitStack:
        hooks = ExitStack()
        for member in self.members:
            hooks.enter_context(member.scorer.interruptible(check))
        return hooks

    def score(self, table: pa.Table, first_record: int = 0, reverse: bool = False) -> Logits:
        parts = [member.logits(table, first_record, reverse) for member in self.members]
        columns = parts[0].columns
        log_probs = [
            member.policy.log_probs(part.values, columns.option_counts, columns.kinds, columns.keys)
            for member, part in zip(self.members, parts)
        ]
        return Logits(
            columns,
            values=np.sum(log_probs, 0),
            answered=np.all([part.answered for part in parts], 0),
            tokens=np.sum([part.tokens for part in parts], 0),
            stats=max((part.stats for part in parts), key=lambda stats: (stats.skipped_questions, stats.cut_tokens)),
            states=list(map(_joined, zip(*(part.states for part in parts)))),
        )
