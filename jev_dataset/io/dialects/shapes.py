"""Records whose questions are not an object under `questions`. Each function rewrites one shape."""

from ...errors import JevError, show
from ...records.labels import as_text
from ...records.values import Json, JsonObject, parse_json
from . import decisions

_NAMES = ("id", "name", "key", "question_id")
_OWN = ("type", "instructions", "criteria")
_TARGETS = ("label", "soft", "target", "teacher")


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


def read(record: JsonObject) -> JsonObject:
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
