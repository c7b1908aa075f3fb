"""One question a row. Neighbouring rows with the same `group_id` and state are one record."""

from ...errors import JevError, show
from ...records.labels import as_text
from ...records.questions import OTHER_NAMES
from ...records.values import Json, JsonObject, checked_dumps

_FIELDS = ("state", "question", "kind", "options", "target", "group_id", "question_id")


def is_row(value: Json) -> bool:
    return isinstance(value, dict) and value.get("questions") is None and "kind" in value and "question" in value


def group_of(row: JsonObject) -> str | None:
    """Return what rows of one record share. A row without a `group_id` stands alone."""
    return None if row.get("group_id") is None else checked_dumps([row["group_id"], row.get("state")], 1)


def _question(row: JsonObject) -> JsonObject:
    kind = row.get("kind")
    options = row.get("options")
    target = row.get("target")
    question = {"type": kind}
    if row.get("question") is not None:
        question["instructions"] = row["question"]
    if isinstance(kind, str) and kind.strip().lower() in ("noul", *OTHER_NAMES):
        if options and isinstance(options, list) and isinstance(target, list) and len(options) == len(target):
            target = {as_text(option): weight for option, weight in zip(options, target)}
        elif options:
            question["criteria"] = options
        elif isinstance(target, list) and len(target) == 1:
            target = target[0]
    else:
        question["criteria"] = options
    if target not in (None, []):
        question["soft"] = target
    for key, value in row.items():
        if key not in _FIELDS and not (key in question and value is None):
            if key in question:
                raise JevError("field given twice", f"{show(key)} repeats what the row's own columns say")
            question[key] = value
    return question


def name_of(row: JsonObject, index: int) -> str:
    return f"q{index + 1}" if row.get("question_id") is None else as_text(row["question_id"])


def read(rows: list[JsonObject]) -> JsonObject:
    """Return the record that `rows` make. A row's other fields stay with its question."""
    questions = {}
    for index, row in enumerate(rows):
        name = name_of(row, index)
        if name in questions:
            raise JevError("question asked twice", f"in group {show(row.get('group_id'))}", question=name)
        questions[name] = _question(row)
    group = {} if rows[0].get("group_id") is None else {"group_id": rows[0]["group_id"]}
    return {**group, "state": rows[0].get("state"), "questions": questions}
