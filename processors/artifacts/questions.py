"""The questions that a model was trained on, and how its table was read."""

import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from jev_dataset.records.questions import Question, bare_question, parse_question
from jev_dataset.records.schema import Split, in_parts
from jev_dataset.records.values import JsonObject
from jev_dataset.tables.asking import DefaultQuestions
from jev_dataset.tables.convert import columns_of
from jev_dataset.tables.settings import TableSettings, settings_of

from .. import ragged
from ..encoding.columns import Columns, distinct, extremes, unspelled
from ..policy.policy import question_key
from .repeats import Repeats

QUESTIONS_VERSION = 3
ORIGIN_FIELD = "jev_table"  # in a record that `label` made from a table: the settings of that, without the questions
_RECORDS = 1000
_FEW = 1024
_SEQUENCES = 250
_Part = tuple[int, list[Question], list[list[int]]]  # how many were asked, the distinct ones, and their `extremes`
Wording = tuple[str, str]  # a question's type, and its instructions as JSON text


def wording_of(question: Question) -> Wording:
    return question.type, question.instructions or '""'


@dataclass(frozen=True)
class QuestionSet:
    """These are the questions that a model was trained on.

    Attributes:
        wordings: Those that repeat. It is None if they are unknown, or if most questions were a record's own.
        is_general: Whether the model saw so many wordings that it may well answer a new one.
    """

    defaults: DefaultQuestions = field(default_factory=DefaultQuestions)
    wordings: set[Wording] | None = None
    is_general: bool = False

    @classmethod
    def of(
        cls,
        datasets: Iterable[Split],
        table: TableSettings | None,
        most: int | None = None,
        known: Collection[str] = (),
    ) -> "QuestionSet":
        """Collect the questions of all the records, or of the first `most` of each data set."""
        batches = (
            itertools.islice(data.with_format("arrow").iter(_RECORDS), most and most // _RECORDS) for data in datasets
        )
        parts = map(Columns, in_parts(itertools.chain.from_iterable(batches)))
        return cls._repeated(
            ((len(part.kinds), part.distinct_questions[1], part.states_asked()) for part in parts), table, known
        )

    @classmethod
    def of_sequences(cls, encoded: Split, most: int, known: Collection[str] = ()) -> "QuestionSet":
        """Collect the questions of the first `most` encoded sequences or packs."""

        def parts() -> Iterator[_Part]:
            columns = encoded.select_columns(["asked", "state_digests"]).with_format("arrow")
            for table in itertools.islice(columns.iter(_SEQUENCES), most // _SEQUENCES):
                spelled = table["asked"].combine_chunks().flatten()
                which, questions = distinct(spelled.drop_null())
                if questions:
                    digests = ragged.values_of(table["state_digests"])[np.asarray(spelled.is_valid())]
                    yield len(which), list(map(unspelled, questions)), extremes(which, digests)

        return cls._repeated(parts(), None, known)

    @classmethod
    def _repeated(cls, parts: Iterable[_Part], table: TableSettings | None, known: Collection[str]) -> "QuestionSet":
        """Keep the questions that repeat. They are a stable set if each name always asks the same.

        A question that is asked of only one state is that record's own text, unless it comes from the table's settings
        or has one of the `known` names.
        """
        by_name: dict[str, Question] = {}
        wordings = set[Wording]()
        names = Repeats[str]()
        hashes = Repeats[int]()  # of the wordings, so that memory holds no record's own text
        asked = 0
        is_stable = True
        for count, questions, states_asked in parts:
            asked += count
            for question, states in zip(questions, states_asked):
                wording = wording_of(question)
                hashes.add(hash(wording), states)
                if hash(wording) in hashes:
                    wordings.add(wording)
                if is_stable:
                    names.add(question.name, states)
                    first = by_name.setdefault(question.name, question)
                    is_stable = question_key(first) == question_key(question) and len(by_name) <= _FEW
        is_general = hashes.distinct > _FEW
        are_own = asked < 2 * hashes.distinct
        if not asked or (are_own and (is_general or (table is None and not known))):
            return cls(DefaultQuestions(None, table))
        is_fixed = table is not None and not any(column.varies for column in columns_of(table.questions))
        kept = {name: by_name[name] for name in by_name if is_fixed or name in known or name in names}
        wordings.update(map(wording_of, kept.values()) if is_stable else ())
        stable: JsonObject = {name: bare_question(question) for name, question in kept.items() if is_stable}
        return cls(DefaultQuestions(stable or None, table), wordings or None, is_general)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "QuestionSet":
        """Raise a `TypeError` unless the content is whole."""
        try:
            defaults = DefaultQuestions(saved["questions"], saved["table"] and settings_of(dict(saved["table"])))
            wordings = saved["wordings"] and {(kind, text) for kind, text in saved["wordings"]}
            questions = cls(defaults, wordings, bool(saved.get("is_general")))
            questions.by_name()
            if defaults.table and not all(column.kind for column in columns_of(defaults.table.questions)):
                raise TypeError("a question of its table has no type")
        except ValueError as error:
            raise TypeError(error) from None
        return questions

    @property
    def is_empty(self) -> bool:
        return not (self.wordings or self.defaults.questions or self.defaults.table)

    def by_name(self) -> dict[str, Question]:
        return {name: parse_question(name, question) for name, question in (self.defaults.questions or {}).items()}

    def new_tags(self, names: Iterable[str]) -> set[str]:
        """Return those of the names that are new labels of a multi-label question, as `topics.jobs` is of `topics`."""
        known = self.by_name()
        table = self.defaults.table
        stems = [f"{column.name}." for column in columns_of(table.questions) if column.kind == "multi"] if table else []
        stems += [name[: name.index(".") + 1] for name in known if "." in name and known[name].type == "noul"]
        return {name for name in names if name not in known and name.startswith(tuple(stems))}

    def to_json(self, is_untrained: bool = False) -> str:
        table = self.defaults.table
        saved = {
            "format_version": QUESTIONS_VERSION,
            "questions": self.defaults.questions,
            "table": table and table.to_dict(),
            "wordings": self.wordings and sorted(self.wordings),
            "is_general": self.is_general,
            "is_untrained": is_untrained,
        }
        return json.dumps(saved, indent=2, ensure_ascii=False) + "\n"

    def extended(self, later: "QuestionSet") -> "QuestionSet":
        """Return the set with the questions of further training.

        A choice that is asked as before keeps its earlier options too.
        """
        if self.is_empty:
            return later
        asked: dict[str, Any] = dict(self.defaults.questions or {})
        before = self.by_name()
        for name, question in later.by_name().items():
            is_same = name in before and wording_of(before[name]) == wording_of(question) and question.type == "choice"
            new: dict[str, Any] = bare_question(question)
            asked[name] = {**new, "criteria": asked[name]["criteria"] | new["criteria"]} if is_same else new
        table = later.defaults.table or self.defaults.table
        if table and (earlier_table := self.defaults.as_table()):
            columns: dict[str, Any] = {**cast(JsonObject, earlier_table.questions), **cast(JsonObject, table.questions)}
            for name in (
                name
                for name in columns
                if name in asked and asked[name]["type"] == "choice" and not columns[name].get("one_hot")
            ):
                columns[name] = {**columns[name], "criteria": asked[name]["criteria"]}
            table = replace(table, questions=columns)
        wordings = self.wordings and later.wordings and self.wordings | later.wordings
        return QuestionSet(DefaultQuestions(asked or None, table), wordings, self.is_general or later.is_general)
