"""Dialects that keep their labels beside the questions: `gold`, `expected`, `answers` and their other names."""

from collections.abc import Callable
from typing import Any

from ...errors import JevError, show
from ...records.labels import as_text, distribution, position, spread
from ...records.questions import as_question, kind_of, options_of
from ...records.values import Json, JsonObject, parse_json
from .kev import by_key

_ANSWER_FIELDS = ("type", "noul", "choice", "score", "confidence", "legend", "probabilities")


def _check_type(kind: str, entry: JsonObject) -> None:
    if entry.get("type") is not None and kind_of(entry) != kind:
        raise JevError("answer of another type", f"{show(entry['type'])} for a {kind} question")


def _is_distribution(question: JsonObject, entry: Json) -> bool:
    kind = kind_of(question)
    if not isinstance(entry, dict):
        return isinstance(entry, list) or (kind == "noul" and isinstance(entry, float) and 0 < entry < 1)
    if not all(type(weight) in (int, float) for weight in entry.values()):
        return False
    options, _ = options_of(kind, question.get("criteria"))
    known = {*options, *(map(str, range(len(options))) if kind == "score" else ("no", "yes") if kind == "noul" else ())}
    named = entry.keys() & known or {key.casefold() for key in entry} & {name.casefold() for name in known}
    return bool(named) and ("label" not in entry or "label" in known)


def _gold(question: JsonObject, entry: Json) -> JsonObject:
    kind = kind_of(question)
    if _is_distribution(question, entry):
        return {"soft": entry}
    if not isinstance(entry, dict):
        entry = {"label": entry}
    _check_type(kind, entry)
    label = entry.get("label")
    if kind == "score" and isinstance(label, str) and label.isascii() and label.isdigit() and len(label) < 10:
        label = int(label)
    others = {key: value for key, value in entry.items() if key not in ("type", "label", "probabilities")}
    return {"label": label, "soft": entry.get("probabilities"), "gold": others or None}


def _expected(question: JsonObject, entry: Json) -> JsonObject:
    return {"label": entry}


def _completed(kind: str, given: Any, options: list[str]) -> Json:
    """Complete an answer's probabilities.

    Options that an answer does not list share what is left. Scaling the listed ones up could invert it.
    """
    if not isinstance(given, dict) or not 0 < len(given) < len(options):
        return given
    listed = distribution(kind, dict.fromkeys(given, 1), options, "probabilities")
    if not all(type(share) in (int, float) for share in given.values()) or (rest := 1 - sum(given.values())) < 1e-6:
        return given
    names = [str(number) if kind == "score" else name for number, name in enumerate(options) if not listed[number]]
    return given | dict.fromkeys(names, rest / len(names))


def answer_distribution(question: JsonObject, answer: JsonObject) -> Json:
    """Return the distribution in a System One answer, in a spelling that `soft` and `teacher` take."""
    kind = kind_of(question)
    _check_type(kind, answer)
    if (given := answer.get("probabilities")) is not None:
        return _completed(kind, given, options_of(kind, question.get("criteria"))[0])
    if kind == "noul" and answer.get(kind) is None and answer.get("probability") is not None:
        return answer["probability"]
    if answer.get(kind) is None:
        raise JevError("answer without probabilities", show(answer))
    if kind == "noul":
        return answer[kind]
    options, _ = options_of(kind, question.get("criteria"))
    return spread(position(kind, answer[kind], options, "answer"), len(options))


def _answers(question: JsonObject, entry: Json) -> JsonObject:
    if not isinstance(entry, dict):
        return {"label": entry}
    others = {key: value for key, value in entry.items() if key not in _ANSWER_FIELDS}
    return {"teacher": answer_distribution(question, entry), "answer": others or None}


SIDE_MAPS: dict[str, tuple[str, Callable[[JsonObject, Json], JsonObject]]] = {
    "gold": ("gold", _gold),
    "expected": ("expected", _expected),
    "labels": ("expected", _expected),
    "answers": ("answers", _answers),
}
_FIELDS = frozenset([*SIDE_MAPS, "targets", "_meta"])


def _meaning(question: JsonObject, field: str, value: Json) -> Json:
    kind = kind_of(question)
    options, _ = options_of(kind, question.get("criteria"))
    if field == "label":
        return position(kind, value, options)
    return distribution(kind, value, options, field) if field in ("soft", "teacher") else value


def _merge(question: JsonObject, fields: JsonObject, source: str) -> JsonObject:
    merged = dict(question)
    for field, value in fields.items():
        if value is None:
            continue
        present = question.get(field)
        if present is None:
            merged[field] = value
        elif _meaning(question, field, present) != _meaning(question, field, value):
            raise JevError(f"two different values for {field}", f"{show(present)}, but {show(value)} in {source!r}")
    return merged


def _unpack_text(record: JsonObject) -> JsonObject:
    """Parse the fields that are JSON text.

    A `questions` that is JSON text tells that the state and the side maps are too.
    """
    record = dict(record)
    for field in ("questions", "state", *SIDE_MAPS):
        text = record.get(field)
        if isinstance(text, str) and (field in ("questions", "state", "gold") or text.startswith("{")):
            try:
                record[field] = parse_json(text)
            except JevError as error:
                why = f"in {field!r}, which is read as JSON text because 'questions' is text"
                raise JevError(error.cause, f"{error.detail} ({why})") from None
    return record


def _with_map(
    questions: JsonObject, side_map: JsonObject, convert: Callable[[JsonObject, Json], JsonObject], field: str
) -> JsonObject:
    questions = dict(questions)
    for name, entry in side_map.items():
        if name not in questions:
            raise JevError(f"{field} names no question", f"the record asks {show(list(questions))}", question=name)
        try:
            question = as_question(questions[name])
            kind_of(question)
            if entry is not None:
                questions[name] = _merge(question, convert(question, entry), field)
        except JevError as error:
            raise error.at(question=name) from None
    return questions


def _with_likely_map(questions: JsonObject, side_map: Json, field: str) -> JsonObject | None:
    """Do as `_with_map`, for a field that has other uses too.

    Return None if it does not name questions, or they are labelled already.
    """
    if not isinstance(side_map, dict) or not side_map or not side_map.keys() <= questions.keys():
        return None
    in_question = (as_question(questions[name]).get(key) for name in side_map for key in ("label", "soft", "target"))
    labelled = [value is not None for value in in_question]
    try:
        return None if any(labelled[2::3]) else _with_map(questions, side_map, _gold, field)
    except JevError:
        if any(labelled):
            return None
        raise


def read(record: JsonObject, dialect: str | None) -> JsonObject:
    """Move the side maps of `dialect` (of every dialect, if None) onto the questions."""
    if isinstance(record.get("questions"), str) and dialect not in ("jev", "kev"):
        record = _unpack_text(record)
    if _FIELDS.isdisjoint(record) or not isinstance(asked := record.get("questions"), dict):
        return record
    record = dict(record)
    questions = dict(asked)
    for field, (owner, convert) in SIDE_MAPS.items():
        if dialect not in (None, owner):
            continue
        side_map = record.get(field)
        if field == "gold" and isinstance(side_map, str) and side_map.startswith("{"):
            side_map = parse_json(side_map)
        if not isinstance(side_map, dict):
            if dialect and side_map is not None:
                raise JevError(f"{field} is not an object", show(side_map))
            continue
        del record[field]
        questions = _with_map(questions, side_map, convert, field)
    if dialect in (None, "gold") and (merged := _with_likely_map(questions, record.get("targets"), "targets")):
        questions = merged
        del record["targets"]
    meta = record.get("_meta") if dialect in (None, "kev", "gold") else None
    if isinstance(meta, dict) and (merged := _with_likely_map(questions, meta.get("gold"), "_meta.gold")):
        questions = merged
        record["_meta"] = {key: value for key, value in meta.items() if key != "gold"}
    return {**record, "questions": questions}


def write_gold(record: dict[str, Any]) -> JsonObject:
    if record.get("gold") is not None:
        raise JevError("the gold dialect cannot hold a field named 'gold'", show(record["gold"]))
    questions = {}
    gold = {}
    for name, question in record["questions"].items():
        questions[name] = {key: value for key, value in question.items() if key not in ("label", "soft")}
        entry = {"type": question["type"]}
        if question.get("label") is not None:
            entry["label"] = as_text(question["label"])
        if question.get("soft") is not None:
            entry["probabilities"] = by_key(question["type"], question["soft"])
        if len(entry) > 1:
            gold[name] = entry
    return {**record, "questions": questions, "gold": gold}
