"""Other tools' ways of writing a record, each recognised by its fields and converted by key."""

from collections.abc import Callable
from typing import Any

from ..errors import JevError, show
from ..records.questions import OTHER_NAMES, as_question, as_text, distribution, kind_of, options_of, position, spread
from ..records.values import Json, JsonObject, checked_dumps, parse_json
from . import decisions

DIALECTS = ("jev", "kev", "gold", "expected", "answers", "rows")
_ROW_FIELDS = ("state", "question", "kind", "options", "target", "group_id", "question_id")
_NAMES = ("id", "name", "key", "question_id")
_OWN = ("type", "instructions", "criteria")
_TARGETS = ("label", "soft", "target", "teacher")
_ANSWER_FIELDS = ("type", "noul", "choice", "score", "confidence", "legend", "probabilities")


def read_kev_question(question: Json) -> Json:
    if isinstance(question, dict) and isinstance(question.get("target"), dict) and question.get("soft") is None:
        return {("soft" if key == "target" else key): value for key, value in question.items() if key != "soft"}
    return question


def by_key(kind: str, weights: Any) -> JsonObject:
    """Return a canonical distribution as an object keyed by option."""
    if kind == "noul":
        return {"false": 1 - weights, "true": weights}
    return weights if kind == "choice" else {str(index): weight for index, weight in enumerate(weights)}


def write_kev(record: dict[str, Any]) -> JsonObject:
    questions = {}
    for name, question in record["questions"].items():
        if question.get("soft") is not None and "target" not in question:
            question = {("target" if key == "soft" else key): value for key, value in question.items()}
            question["target"] = by_key(question["type"], question["target"])
        questions[name] = question
    return {**record, "questions": questions}


def is_row(value: Json) -> bool:
    return isinstance(value, dict) and value.get("questions") is None and "kind" in value and "question" in value


def row_group(row: JsonObject) -> str | None:
    """Return what rows of one record share. A row without a `group_id` stands alone."""
    return None if row.get("group_id") is None else checked_dumps([row["group_id"], row.get("state")], 1)


def _row_question(row: JsonObject) -> JsonObject:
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
        if key not in _ROW_FIELDS and not (key in question and value is None):
            if key in question:
                raise JevError("field given twice", f"{show(key)} repeats what the row's own columns say")
            question[key] = value
    return question


def row_name(row: JsonObject, index: int) -> str:
    return f"q{index + 1}" if row.get("question_id") is None else as_text(row["question_id"])


def read_rows(rows: list[JsonObject]) -> JsonObject:
    """Return the record that `rows` make. A row's other fields stay with its question."""
    questions = {}
    for index, row in enumerate(rows):
        name = row_name(row, index)
        if name in questions:
            raise JevError("question asked twice", f"in group {show(row.get('group_id'))}", question=name)
        questions[name] = _row_question(row)
    group = {} if rows[0].get("group_id") is None else {"group_id": rows[0]["group_id"]}
    return {**group, "state": rows[0].get("state"), "questions": questions}


def _from_log(line: JsonObject) -> JsonObject:
    """Read a `request` inside a log line. A logged `response` gives the teacher."""
    request = line.get("request")
    if isinstance(request, str) and request.startswith("{"):
        request = parse_json(request)
    if line.get("state") is not None or not isinstance(request, dict):
        return line
    if "state" not in request and not decisions.is_request(request):
        return line
    record = {key: value for key, value in line.items() if key != "request"}
    clashing = {key: value for key, value in request.items() if record.get(key) not in (None, value)}
    record |= {key: value for key, value in request.items() if key not in clashing}
    response = record.get("response")
    if isinstance(response, dict) and isinstance(response.get("answers"), dict | list) and "answers" not in record:
        record["answers"] = response["answers"]
        record["response"] = {key: value for key, value in response.items() if key != "answers"}
    return record | ({"request": clashing} if clashing else {})


def with_request(line: JsonObject) -> JsonObject:
    """Read a request under `input`. The `target` and the `distribution` under `reference` answer its one question."""
    request = line.get("input")
    if line.get("state") is not None or not (isinstance(request, dict) and {"state", "questions"} <= request.keys()):
        return line
    record = {**{key: value for key, value in line.items() if key != "input"}, "request": request}
    reference = line.get("reference")
    asked = request["questions"]
    if isinstance(reference, dict) and isinstance(asked, dict) and reference.keys() & {"target", "distribution"}:
        if len(asked) != 1:
            raise JevError("one reference for several questions", show(list(asked)))
        gold = {"label": reference.get("target"), "probabilities": reference.get("distribution")}
        record["gold"] = dict.fromkeys(asked, gold)
        record["reference"] = {key: reference[key] for key in reference if key not in ("target", "distribution")}
    return record


def _named(question: JsonObject, fallback: str) -> tuple[str, JsonObject]:
    field = next((field for field in _NAMES if question.get(field) is not None), None)
    rest = {key: value for key, value in question.items() if key != field}
    return as_text(question[field]) if field else fallback, rest


def by_name(questions: Json) -> Json:
    """Key a list of questions by the name that each has inside it."""
    if not isinstance(questions, list) or not all(isinstance(question, dict) for question in questions):
        return questions
    keyed: JsonObject = {}
    for number, listed in enumerate(questions, 1):
        name, question = _named(listed, f"q{number}")
        if keyed.setdefault(name, question) is not question:
            raise JevError("question asked twice", "in the list of questions", question=name)
    return keyed


def _from_flat(row: JsonObject) -> JsonObject:
    """Read one question whose fields stand beside the state."""
    if row.get("type") is None or isinstance(row.get("question"), dict):
        return row
    aliases = {"instructions": "question", "criteria": "options"}
    sources = {field: field if row.get(field) is not None else aliases.get(field, field) for field in _OWN}
    question = {field: row[key] for field, key in sources.items() if row.get(key) is not None}
    return {**{key: value for key, value in row.items() if key not in sources.values()}, "question": question}


def _option_at(place: int, options: list[Json]) -> Json:
    """Return the option at a place. A number that is also the name of another option could mean either."""
    names = list(map(as_text, options))
    if not 0 <= place < len(options):
        return place
    if str(place) in names and names[place] != str(place):
        raise JevError("ambiguous label", f"{place} could be that option, or the place of {show(names[place])}")
    return names[place]


def _from_single(line: JsonObject) -> JsonObject:
    """Read one `question` a line, with its label beside it."""
    given = line.get("question")
    if not isinstance(given, dict):
        return line
    name, question = _named(given, as_text(line.get("question_id") or "question"))
    record = {key: value for key, value in line.items() if key != "question"}
    if not question.get("criteria") and isinstance(options := question.get("options"), list):
        question["criteria"] = question.pop("options")
        if type(place := record.get("expected")) is int and str(question.get("type")).strip().lower() == "choice":
            record["expected"] = _option_at(place, options)
    for field in _TARGETS:
        if (value := record.pop(field, None)) is not None and question.setdefault(field, value) != value:
            raise JevError(f"two different values for {field}", show([question[field], value]), question=name)
    if question.get("target") is not None and not isinstance(question["target"], dict) and "gold" not in record:
        record["gold"] = question.pop("target")
    if record.get("answer") is not None and record.get("gold") is None:
        record["gold"] = record.pop("answer")
    for field in ("gold", "expected"):
        if (value := record.get(field)) is not None and not (isinstance(value, dict) and list(value) == [name]):
            record[field] = {name: value}
    return {**record, "questions": {name: question}}


def reshape(record: JsonObject) -> JsonObject:
    record = _from_log(with_request(record))
    if decisions.is_request(record):
        return decisions.read(record)
    if record.get("questions") is None:
        return _from_single(_from_flat(record))
    return {**record, "questions": by_name(record["questions"])}


def with_questions(record: JsonObject, shared: JsonObject, labelled: bool = True) -> JsonObject:
    """Return a record under questions that are kept elsewhere.

    Its own entries add to them, and a field of a question's name is that question's label, if labels are read.
    """
    asked = record.get("questions") or {}
    if not isinstance(asked, dict):
        return record
    labels = {
        name: record[name]
        for name in shared
        if labelled and name != "state" and isinstance(record.get(name), str | int | float)
    }
    criteria = record.get("criteria")
    if isinstance(criteria, dict) and criteria and criteria.keys() <= shared.keys():  # this record's own options
        asked = {**{name: {"criteria": options} for name, options in criteria.items() if options}, **asked}
        record = {key: value for key, value in record.items() if key != "criteria"}
    questions = {**shared, **asked}
    for name, question in shared.items():
        if isinstance(question, dict) and isinstance(added := asked.get(name, {}), dict) and (added or name in labels):
            questions[name] = {**question, **({"label": labels[name]} if name in labels else {}), **added}
    return {**{key: value for key, value in record.items() if key not in labels}, "questions": questions}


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
_SIDE_FIELDS = frozenset([*SIDE_MAPS, "targets", "_meta"])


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


def read_side_maps(record: JsonObject, dialect: str | None) -> JsonObject:
    """Move the side maps of `dialect` (of every dialect, if None) onto the questions."""
    if isinstance(record.get("questions"), str) and dialect not in ("jev", "kev"):
        record = _unpack_text(record)
    if _SIDE_FIELDS.isdisjoint(record) or not isinstance(asked := record.get("questions"), dict):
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
