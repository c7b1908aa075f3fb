"""One question with its label, from any spelling to the stored form and back to the canonical one."""

import math
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple, TypeGuard

from ..errors import JevError, show
from .values import MAX_OPTIONS, Json, JsonObject, checked_dumps, dumps, encode, loads

NOUL_OPTIONS = ["false", "true"]
_TRUTH = {"false": 0, "no": 0, "0": 0, "true": 1, "yes": 1, "1": 1}
KINDS = ("choice", "score", "noul")
OTHER_NAMES = {"boolean": "noul", "predicate": "noul"}  # as gateways call a noul
MAX_WEIGHT = 1_000_000
FIELDS = ("type", "instructions", "criteria", "label", "soft", "teacher")


def truth(value: Json) -> int | None:
    """Return 0 or 1 for a spelling of no or yes, else None."""
    if isinstance(value, str):
        return _TRUTH.get(value.strip().lower())
    return int(value) if isinstance(value, int | float) and value in (0, 1) else None


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else dumps(value)


class _Indexed(list[str]):
    """Names that are looked up many times."""

    @cached_property
    def by_folded(self) -> dict[str, list[int]]:
        by_folded = defaultdict(list)
        for index, name in enumerate(self):
            by_folded[name.strip().casefold()].append(index)
        return by_folded


def _matches(text: str, names: list[str]) -> list[int]:
    folded = text.strip().casefold()
    if isinstance(names, _Indexed):
        alike = names.by_folded.get(folded, [])
        return [index for index in alike if names[index] == text] or alike
    exact = [index for index, name in enumerate(names) if name == text]
    return exact or [index for index, name in enumerate(names) if name.strip().casefold() == folded]


def _choice(value: Json, names: list[str], field: str) -> int:
    matches = [] if isinstance(value, dict | list) else _matches(as_text(value), names)
    if len(matches) > 1:
        raise JevError(f"ambiguous {field}", f"{show(value)} matches {show([names[index] for index in matches])}")
    if not matches:
        raise JevError(f"{field} names no option", f"{show(value)} is not one of {show(names)}")
    return matches[0]


def _number(text: str) -> float | None:
    try:
        return float(text) if text.isascii() and "_" not in text else None
    except ValueError:
        return None


def _is_number(value: Json) -> TypeGuard[float]:
    return type(value) in (int, float)  # and so not a boolean


def _score(value: Json, levels: list[str], field: str) -> float:
    number = value if _is_number(value) else _number(value) if isinstance(value, str) else None
    if number is not None and not 0 <= number <= len(levels) - 1:
        number = None
    named = _matches(value, levels) if isinstance(value, str) else []
    if len(named) > 1 or (named and number is not None and number != named[0]):
        other = named[1] if len(named) > 1 else f"{number:g}"
        raise JevError(
            f"ambiguous {field}", f"{show(value)} could be level {named[0]} or {other}; write the index as a number"
        )
    if named:
        return named[0]
    if number is None:
        detail = f"{show(value)} is neither an index from 0 to {len(levels) - 1} nor one of {show(levels)}"
        raise JevError(f"{field} names no level", detail)
    return number


def position(kind: str, value: Json, options: list[str], field: str = "label") -> float:
    """Return the index that a label names.

    Only a score's can be fractional. A score's `options` are its levels as text.
    """
    if kind == "choice":
        return _choice(value, options, field)
    if kind == "score":
        return _score(value, options, field)
    index = truth(value)
    if index is None:
        raise JevError(f"{field} is not yes or no", f"{show(value)}; a probability belongs in 'soft'")
    return index


def spread(index: float, count: int) -> list[float]:
    """Return the distribution whose mean is `index`, on the one or two nearest levels."""
    low = math.floor(index)
    weights = [0.0] * count
    weights[low] = 1.0 - (index - low)
    if index > low:
        weights[low + 1] = index - low
    return weights


def _weight(value: Json, field: str) -> float:
    if not _is_number(value):
        raise JevError(f"{field} holds something that is not a number", show(value))
    if value < 0:
        raise JevError(f"{field} is negative", show(value))
    if not value < 1e300:  # so that 4,096 of them still have a finite sum
        raise JevError(f"{field} is not finite", show(value))
    return float(value)


def _by_key(kind: str, value: JsonObject, options: list[str], field: str) -> list[float]:
    exact = {str(index) if kind == "score" else name: index for index, name in enumerate(options)}
    weights: dict[int, float] = {}
    options = _Indexed(options)
    for key, weight in value.items():
        index = exact[key] if key in exact else position(kind, key, options, f"{field} key")
        if index != int(index):
            raise JevError(f"{field} key names no level", show(key))
        if int(index) in weights:
            raise JevError(f"{field} names an option twice", show(key))
        weights[int(index)] = _weight(weight, field)
    return [weights.get(index, 0.0) for index in range(len(options))]


def distribution(kind: str, value: Json, options: list[str], field: str) -> list[float]:
    """Return one weight an option, in option order.

    Only a noul's are normalised, since its canonical form is P(true).
    """
    if isinstance(value, dict):
        weights = _by_key(kind, value, options, field)
    elif kind == "noul":
        if isinstance(value, list | tuple):
            raise JevError(f"ambiguous {field}", f"{show(value)}: tools order a noul's options both ways; give P(true)")
        if (true := _weight(value, field)) > 1:
            raise JevError(f"{field} is above 1", f"{show(value)} is not a probability")
        return [1.0 - true, true]
    elif not isinstance(value, list | tuple):
        raise JevError(f"{field} is not a list or an object", show(value))
    elif len(value) != len(options):
        raise JevError(f"{field} has the wrong length", f"{show(value)} for {len(options)} options")
    else:
        weights = [_weight(weight, field) for weight in value]
    total = sum(weights)
    if not total:
        raise JevError(f"{field} is all zero", show(value))
    if kind == "noul":
        true = weights[1] if abs(total - 1) < 1e-15 else weights[1] / total
        return [1.0 - true, true]
    return weights


class Question(NamedTuple):
    """A question as Arrow stores it. docs/records.md describes each field."""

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
