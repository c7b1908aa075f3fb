"""The questions that a model was trained on, and how its table was read."""

import itertools
import json
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar, cast

from jev_dataset.records.questions import Question, bare_question, parse_question
from jev_dataset.records.record import Split, in_parts
from jev_dataset.records.values import JsonObject
from jev_dataset.tables.asking import DefaultQuestions
from jev_dataset.tables.convert import columns_of
from jev_dataset.tables.settings import TableSettings, settings_of

from ..encoding.columns import Columns
from ..encoding.identity import DIGEST_BYTES, Wording, asked_digest, question_key, unspelled, wording_of

Key = TypeVar("Key", bound=Hashable)
QUESTIONS_VERSION = 3
ORIGIN_FIELD = "jev_table"  # in a record that `label` made from a table: the settings of that, without the questions
_RECORDS = 1000
_FEW = 1024
_SEQUENCES = 250
_MOST_COUNTED = 100_000  # distinct questions
_UNSPELLED = "unspelled"  # the type of a question whose text never came
_Part = tuple[int, list[Question], list[list[int]]]  # how many were asked, the distinct ones, and their `extremes`


class Repeats(Generic[Key]):
    """The set of the keys that have come with more than one state. Only those may be saved with a model."""

    def __init__(self) -> None:
        self._only_state: dict[Key, int | None] = {}  # None once there has been another

    def add(self, key: Key, states: Iterable[int | None]) -> None:
        for state in states:
            if self._only_state.setdefault(key, state) != state:
                self.mark(key)

    def mark(self, key: Key) -> None:
        self._only_state[key] = None

    def update(self, other: "Repeats[Key]") -> None:
        for key, state in other._only_state.items():
            self.add(key, [state])

    def __contains__(self, key: Key) -> bool:
        return self._only_state.get(key, 0) is None

    @property
    def distinct(self) -> int:
        """Return the count of the keys that have come at all."""
        return len(self._only_state)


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
        return cls.repeated_among(
            ((len(part.kinds), part.distinct_questions[1], part.states_asked()) for part in parts), table, known
        )

    @classmethod
    def repeated_among(
        cls, parts: Iterable[_Part], table: TableSettings | None, known: Collection[str]
    ) -> "QuestionSet":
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


class QuestionCounts:
    """Collects the `asked` of encoded sequences, where most questions are only a digest.

    Attributes:
        spelled: By its digest, each question whose text has come.
    """

    def __init__(self) -> None:
        self.spelled: dict[bytes, bytes] = {}
        self._states: dict[bytes, set[int]] = {}  # up to two of each question's
        self._count = 0
        self._extended: tuple[int, QuestionSet, QuestionSet] | None = None

    def add(self, asked: Sequence[bytes | None], states: Sequence[int]) -> None:
        """Note a sequence's questions, with its state's digest or each question's. Format 1 knows no question."""
        for value, state in zip(filter(None, asked), itertools.cycle(states)):
            digest = asked_digest(value)
            if digest not in self._states and len(self._states) >= _MOST_COUNTED:
                continue
            self._count += 1
            if len(seen := self._states.setdefault(digest, set())) < 2:
                seen.add(state)
            if len(value) > DIGEST_BYTES:
                self.spelled[digest] = value

    def add_sequences(self, encoded: Split, most: int) -> None:
        batches = encoded.select_columns(["asked", "state_digests"]).with_format(None).iter(_SEQUENCES)
        for batch in itertools.islice(batches, -(-most // _SEQUENCES)):
            for asked, states in zip(batch["asked"], batch["state_digests"]):
                self.add(asked, states)

    def question_set(self, known: Collection[str] = ()) -> QuestionSet:
        """Return the questions that repeat. They count as unknown if the text of one has never come."""
        texts = {digest: unspelled(spelled) for digest, spelled in self.spelled.items()}
        wordings = {digest[:4]: wording_of(question) for digest, question in texts.items()}

        def stand_in(digest: bytes) -> Question:
            kind, instructions = wordings.get(digest[:4], (_UNSPELLED, digest[:4].hex()))
            return Question(digest.hex(), kind, instructions, [], [], None, None, None, None)

        lacks_texts = any(len(states) > 1 for digest, states in self._states.items() if digest not in texts)
        if lacks_texts and len({digest[:4] for digest in self._states}) <= _FEW:
            return QuestionSet()
        questions = [texts.get(digest) or stand_in(digest) for digest in self._states]
        found = QuestionSet.repeated_among(
            [(self._count, questions, list(map(list, self._states.values())))], None, known
        )
        spelled = {wording for wording in found.wordings or () if wording[0] != _UNSPELLED}
        return replace(found, wordings=spelled or None if found.is_general or spelled == found.wordings else None)

    def extending(self, earlier: QuestionSet) -> QuestionSet:
        """Return a model's questions after it was also trained on these."""
        if self._count and (self._extended is None or self._extended[:2] != (self._count, earlier)):
            self._extended = (self._count, earlier, earlier.extended(self.question_set(earlier.by_name())))
        return self._extended[2] if self._extended else earlier
