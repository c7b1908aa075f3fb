"""Questions that are kept apart from the states: in a questions file, or by a trained model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..errors import JevError, setting
from ..io import dialects
from ..records.questions import KINDS, OTHER_NAMES, parse_question
from ..records.values import Json, JsonObject
from .columns import UNOFFERED
from .convert import Unknown, columns_of
from .settings import Questions, TableSettings


def jev_questions(questions: Questions) -> JsonObject:
    """Return the questions of a file that names no `state`, each of which must then be whole."""
    keyed = dialects.by_name(questions)
    whole = isinstance(keyed, Mapping) and all(
        isinstance(question, dict) and str(question.get("type")).strip().lower() in (*KINDS, *OTHER_NAMES)
        for question in keyed.values()
    )
    if not whole or not isinstance(keyed, Mapping):
        advice = "or give each question its `type` and `criteria`, to ask it of records that hold only a state"
        raise ValueError(f"name the column of the state with `state` in the file or with {setting('state')}; {advice}")
    for name, question in keyed.items():
        try:
            parse_question(name, question)
        except JevError as error:
            raise error.at(question=name) from None
    return dict(keyed)


def with_unknown(record: JsonObject, add: bool) -> JsonObject:
    """Treat unknown labels as `Column.allow_unknown` does, in a record whose questions are a model's."""
    asked: Any = record.get("questions")
    for name, question in list(asked.items()) if isinstance(asked, dict) else ():
        is_open = (
            isinstance(question, dict)
            and question.get("type") == "choice"
            and isinstance(question.get("criteria"), dict)
        )
        if (
            is_open
            and isinstance(label := question.get("label"), str)
            and label.strip().casefold() not in (option.strip().casefold() for option in question["criteria"])
        ):
            changes = {"criteria": {**question["criteria"], label: None}} if add else {"label": None, UNOFFERED: label}
            asked = {**asked, name: question | changes}
    return {**record, "questions": asked}


@dataclass(frozen=True)
class DefaultQuestions:
    """What a model knows of its data: its questions if they are a stable set, and how its table was read."""

    questions: JsonObject | None = None
    table: TableSettings | None = None

    def ask(self, record: JsonObject, labelled: bool = True, unknown: Unknown = "raise") -> JsonObject:
        """Give a record the model's questions. Records that have questions of their own keep them."""
        if not self.questions or record.get("questions"):
            return record
        record = dialects.with_questions(record, self.questions, labelled)
        return record if unknown == "raise" else with_unknown(record, unknown == "add")

    def as_table(self) -> TableSettings | None:
        """Return how the model reads a table.

        A model that was trained on records reads a table with a `state` column, and a column for each question.
        """
        if self.table or not self.questions:
            return self.table
        asked: dict[str, Any] = self.questions
        return TableSettings("state", {name: {"instructions": "", **question} for name, question in asked.items()})

    def completed(self, given: TableSettings) -> TableSettings:
        """Return the user's settings, where a question without options takes the model's."""
        remembered = self.as_table()
        known = {column.name: column.settings() for column in columns_of(remembered.questions)} if remembered else {}
        questions: dict[str, Json] = {}
        for column in columns_of(given.questions):
            settings = column.settings()
            model = known.get(column.name, {})
            if not column.criteria and not (column.varies or column.votes) and column.kind in (None, model.get("type")):
                settings = {**model, **{key: value for key, value in settings.items() if value is not None}}
                if column.instructions == column.name:
                    settings["instructions"] = model.get("instructions")
            questions[column.name] = settings
        return replace(given, questions=questions)
