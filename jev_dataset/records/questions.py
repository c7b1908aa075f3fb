"""One question: from any spelling to the stored form, and back to the canonical one."""

import math
from typing import NamedTuple

from ..errors import JevError, show
from .labels import NOUL_OPTIONS, as_text, distribution, position, spread, truth
from .values import MAX_OPTIONS, Json, JsonObject, checked_dumps, dumps, encode, loads

KINDS = ("choice", "score", "noul")
OTHER_NAMES = {"boolean": "noul", "predicate": "noul"}  # as gateways call a noul
MAX_WEIGHT = 1_000_000
FIELDS = ("type", "instructions", "criteria", "label", "soft", "teacher")


class Question(NamedTuple):
    """A question as Arrow stores it. docs/format.md describes each field."""

    name: str
    type: str
    instructions: str | None
    options: list[str]
    descriptions: list[str | None]
    label: int | None
    soft: list[float] | None
    teacher: list[float] | None
    extra: str | None

    @property
    def right_option(self) -> int | None:
        """Return the gold answer. `soft` overrides `label`, which only breaks a tie."""
        if self.soft is None or (self.label is not None and self.soft[self.label] == max(self.soft)):
            return self.label
        return self.soft.index(max(self.soft))


def as_question(value: Json) -> JsonObject:
    if not isinstance(value, dict):
        raise JevError("question is not an object", show(value))
    return value


def kind_of(question: JsonObject) -> str:
    given = question.get("type")
    kind = given.strip().lower() if isinstance(given, str) else ""
    kind = OTHER_NAMES.get(kind, kind)
    if kind == "box":
        raise JevError("unsupported type", "'box' questions are not supported; use choice, score or noul")
    if kind not in KINDS:
        raise JevError("unknown type", f"{show(given)} is not choice, score or noul")
    return kind


def _noul_criteria(criteria: Json) -> JsonObject:
    if not isinstance(criteria, dict):
        raise JevError("noul criteria are not an object", f"{show(criteria)}; key them 'false' and 'true'")
    keyed = {}
    for key, description in criteria.items():
        index = truth(key)
        if index is None or NOUL_OPTIONS[index] in keyed:
            raise JevError("noul criteria are not keyed false and true", show(list(criteria)))
        keyed[NOUL_OPTIONS[index]] = description
    return keyed


def options_of(kind: str, criteria: Json) -> tuple[list[str], list[Json]]:
    """Return the text that a label may name each option by, and each option's description or level."""
    if kind == "noul":
        keyed = _noul_criteria(criteria) if criteria not in (None, []) else {}
        return NOUL_OPTIONS, [keyed.get(name) for name in NOUL_OPTIONS]
    if criteria in (None, [], {}):
        raise JevError("no options", f"a {kind} question needs 'criteria'")
    if not isinstance(criteria, list | tuple) and not (kind == "choice" and isinstance(criteria, dict)):
        wanted = "a list of levels, lowest first" if kind == "score" else "an object or a list of names"
        raise JevError("criteria of the wrong shape", f"{show(criteria)} is not {wanted}")
    if len(criteria) > MAX_OPTIONS:
        raise JevError("too many options", f"{len(criteria):,}; the limit is {MAX_OPTIONS:,}")
    if isinstance(criteria, dict):
        return list(criteria), list(criteria.values())
    names = [as_text(item) for item in criteria]
    if kind == "score":
        return names, list(criteria)
    seen = set()
    for name, item in zip(names, criteria):
        if item is None or isinstance(item, dict | list):
            raise JevError("option name is not text", show(item))
        if name in seen:
            raise JevError("option listed twice", show(name))
        seen.add(name)
    return names, [None] * len(names)


def parse_question(name: str, value: Json) -> Question:
    given = as_question(value)
    kind = kind_of(given)
    checked_dumps(given, 3)
    options, descriptions = options_of(kind, given.get("criteria"))
    soft, teacher = (
        None if given.get(field) is None else distribution(kind, given[field], options, field)
        for field in ("soft", "teacher")
    )
    label = None
    if given.get("label") is not None:
        index = position(kind, given["label"], options)
        if index == int(index):
            label = int(index)
        elif soft is None:
            soft = spread(index, len(options))
            given = {("soft" if key == "label" else key): value for key, value in given.items() if key != "soft"}
        else:
            raise JevError("fractional label beside soft", f"{show(given['label'])} is itself a soft; keep one")
    question = Question(
        name,
        kind,
        dumps(given["instructions"]) if "instructions" in given else None,
        [str(index) for index in range(len(options))] if kind == "score" else options,
        [None if description is None else dumps(description) for description in descriptions],
        label,
        soft,
        teacher,
        None,
    )
    return question._replace(extra=_remainder(given, _from_columns(question)))


def _remainder(given: JsonObject, rebuilt: JsonObject) -> str | None:
    """Return what the typed columns cannot say: other fields, the order of fields, and counts written as integers."""
    remainder = {key: None if key in FIELDS else value for key, value in given.items()}
    for field in ("soft", "teacher"):
        if field in rebuilt and given[field] == rebuilt[field] and encode(given[field]) != encode(rebuilt[field]):
            remainder[field] = given[field]
    if rebuilt["type"] == "noul" and isinstance(given.get("criteria"), dict):
        criteria = _noul_criteria(given["criteria"])
        if encode(criteria) != encode(rebuilt.get("criteria")):
            remainder["criteria"] = criteria
    if list(remainder) == list(rebuilt) and all(value is None for value in remainder.values()):
        return None
    return dumps(remainder)


def _from_columns(stored: Question) -> JsonObject:
    kind = stored.type
    options = stored.options
    descriptions = [None if text is None else loads(text) for text in stored.descriptions]
    question: JsonObject = {"type": kind}
    if stored.instructions is not None:
        question["instructions"] = loads(stored.instructions)
    if kind == "score":
        question["criteria"] = descriptions
    elif kind == "choice":
        question["criteria"] = dict(zip(options, descriptions, strict=True))
    elif described := {name: text for name, text in zip(options, descriptions) if text is not None}:
        question["criteria"] = described
    if (label := stored.label) is not None:
        if not 0 <= label < len(options):
            raise JevError("label names no option", f"index {label} of {len(options)}", question=stored.name)
        question["label"] = options[label] if kind == "choice" else label if kind == "score" else bool(label)
    for field in ("soft", "teacher"):
        if (weights := getattr(stored, field)) is not None:
            named = dict(zip(options, weights, strict=True))
            question[field] = named if kind == "choice" else list(weights) if kind == "score" else named["true"]
    return question


def canonical_question(stored: Question) -> JsonObject:
    """Return the canonical question. Where a column was edited after loading, the column wins over `extra`."""
    rebuilt = _from_columns(stored)
    if stored.extra is None:
        return rebuilt
    question = loads(stored.extra)
    for field in FIELDS:
        written = question.get(field)
        value = rebuilt.get(field)
        if field == "criteria" and isinstance(written, dict):
            same = {key: item for key, item in written.items() if item is not None} == (value or {})
        else:
            same = written is not None and written == value
        if not same and (field in rebuilt or field in question):
            question[field] = value
    return question


def bare_question(stored: Question) -> JsonObject:
    """Return only what is asked: the canonical question with no label, teacher or other field."""
    return canonical_question(stored._replace(label=None, soft=None, teacher=None, extra=None))


def weight_of(extra: str | None) -> float:
    """Return the `weight` in a question's `extra`. It is 1 if there is none, and NaN if it is no fit number."""
    weight = loads(extra).get("weight") if extra and '"weight"' in extra else None
    if weight is None:
        return 1.0
    return float(weight) if type(weight) in (int, float) and 0 <= weight <= MAX_WEIGHT else math.nan


def bad_weight(weight: Json) -> JevError:
    return JevError("weight is not a fit number", f"{show(weight)}; it multiplies the loss, from 0 to {MAX_WEIGHT:,}")
