"""OpenAI's `/v1/decisions`: its requests as records and back, and its answers as System One's and back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import JevError, show
from ..records.questions import NOUL_OPTIONS, Question, as_text, kind_of
from ..records.values import Json, JsonObject, loads

_CONTENTS = {"input_text": "text", "output_text": "text", "refusal": "refusal", "input_json": "data"}


def is_request(value: JsonObject) -> bool:
    return value.get("state") is None and value.get("input") is not None and isinstance(value.get("questions"), list)


def _objects(values: Json, field: str, key: str | None = None) -> list[dict[str, Any]]:
    """Return a list of objects, each of which must have `key`."""
    if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
        raise JevError(f"{field} of the wrong shape", f"{show(values)} is not a list of objects")
    objects: list[Any] = values
    if key and any(value.get(key) is None for value in objects):
        raise JevError(f"{field} of the wrong shape", f"each needs its {key!r}, in {show(values)}")
    return objects


def _is_parts(content: Json) -> bool:
    parts = content if isinstance(content, list) else []
    kinds = (part.get("type") if isinstance(part, dict) else None for part in parts)
    return any(str(kind) in _CONTENTS or str(kind).startswith(("input_", "image_")) for kind in kinds)


def _content(content: Json) -> Json:
    """Return what parts hold. Texts are joined as lines, and a mixture of texts and JSON stays a list."""
    if not _is_parts(content):
        return content
    parts = _objects(content, "content", "type")
    if other := [part["type"] for part in parts if part.get(_CONTENTS.get(str(part["type"]), "")) is None]:
        raise JevError("unsupported part", f"a part of the type {show(other[0])} has no text and no JSON")
    values = [part[_CONTENTS[part["type"]]] for part in parts]
    are_texts = all(isinstance(value, str) for value in values)
    return "\n".join(values) if are_texts else values[0] if len(values) == 1 else values


def _state(given: Json) -> Json:
    """Return an input as a state. One message of a user is its content alone, and a conversation is a list."""
    if not isinstance(given, list) or not all(isinstance(item, dict) for item in given):
        return given
    if _is_parts(given):
        return _content(given)
    items = [
        {
            key: _content(value)
            for key, value in item.items()
            if value is not None and (key, value) != ("type", "message")
        }
        for item in _objects(given, "input")
    ]
    return items[0].get("content") if len(items) == 1 and items[0].get("role") == "user" else items


def _level(question: JsonObject, label: Json) -> Json:
    """Return the index of the level that a label names. Any other label stays as it is."""
    names = [level["label"] for level in _objects(question.get("levels") or [], "levels", "label")]
    return names.index(label) if isinstance(label, str) and label in names else label


def _criteria(kind: str, question: JsonObject) -> JsonObject:
    """Return the fields that take the place of `levels` or `choices`. A choice of true and false is a noul."""
    if kind == "score":
        levels = _objects(question.get("levels"), "levels", "label")
        labels = [level["label"] for level in levels]
        texts = [
            f"{as_text(label)}: {as_text(level['description'])}" if level.get("description") else label
            for label, level in zip(labels, levels)
        ]
        return {"criteria": texts, **({"label": _level(question, question["label"])} if "label" in question else {})}
    choices = _objects(question.get("choices"), "choices", "value")
    criteria: JsonObject = {}
    for choice in choices:
        if (name := as_text(choice["value"])) in criteria or isinstance(choice["value"], dict | list):
            raise JevError("option listed twice" if name in criteria else "option name is not text", show(name))
        criteria[name] = choice.get("description")
    is_noul = len(choices) == 2 and all(isinstance(choice["value"], bool) for choice in choices)
    return {"type": "noul" if is_noul else kind, "criteria": criteria}


def _question(given: JsonObject) -> JsonObject:
    kind = kind_of(given)
    if given.get("criteria") and (given.get("choices") or given.get("levels")):
        raise JevError("options given twice", "give `criteria`, or else `choices` or `levels`")
    question = {key: value for key, value in given.items() if key not in ("name", "choices", "levels")}
    question |= {"instructions": _content(given["instructions"])} if "instructions" in given else {}
    return question if kind == "noul" or given.get("criteria") else question | _criteria(kind, given)


def read(request: JsonObject) -> JsonObject:
    """Return a request as a record, with the questions in order. A list of `answers` beside it is kept by name."""
    listed = _objects(request["questions"], "questions")
    names = {as_text(question["name"]) for question in listed if question.get("name") is not None}
    questions: JsonObject = {}
    for number, question in enumerate(listed, 1):
        name = f"q{number}" if question.get("name") is None else as_text(question["name"])
        while question.get("name") is None and name in names:
            name += "_"
        if name in questions:
            raise JevError("question asked twice", "in the list of questions", question=name)
        try:
            questions[name] = _question(question)
        except JevError as error:
            raise error.at(question=name) from None
    record = {"state" if key == "input" else key: value for key, value in request.items() if key != "state"}
    record |= {"state": _state(request["input"]), "questions": questions}
    by_name = dict(zip(questions, listed))
    for field in ("expected", "labels", "answers"):
        if isinstance(labels := request.get(field), dict):
            record[field] = {name: _level(by_name.get(name, {}), label) for name, label in labels.items()}
    if isinstance(request.get("answers"), list):
        record["answers"] = dict(zip(questions, read_answers(request["answers"], list(questions))))
    return record


def read_answers(answers: Json, names: Sequence[str]) -> list[Json]:
    """Return each answer as System One gives it, or None for a refusal."""
    if len(listed := _objects(answers, "answers", "type")) != len(names):
        raise JevError("answers do not match the questions", f"{len(listed):,} answers to {len(names):,} questions")
    translated: list[Json] = []
    for name, answer in zip(names, listed):
        if answer.get("name") is not None and as_text(answer["name"]) != name:
            raise JevError("answers do not match the questions", f"{show(answer['name'])} answers it", question=name)
        if answer["type"] in ("choice", "score"):
            shares = _objects(answer.get("probabilities"), "probabilities", "value")
            translated.append({"probabilities": {as_text(each["value"]): each.get("probability") for each in shares}})
        else:
            translated.append(None if answer["type"] == "refusal" else answer)
    return translated


def write(state: Json, questions: Sequence[Question], render: Callable[[Json], str] = as_text) -> JsonObject:
    """Return a request without its `model`. A predicate takes no descriptions, so a noul with some is a choice.

    Every value goes as the text that `render` gives, since not every server takes parts of JSON.
    """
    listed: list[Json] = []
    for question in questions:
        texts = ["" if text is None else render(loads(text)) for text in question.descriptions]
        instructions = render(loads(question.instructions or '""'))
        asked: JsonObject = {"type": "predicate", "name": question.name, "instructions": instructions}
        if question.type == "score":
            asked |= {"type": "score", "levels": [{"label": text} for text in texts]}
        elif question.type == "choice" or any(texts):
            values: Sequence[Json] = question.options if question.type == "choice" else [False, True]
            choices = zip(values, ({"description": text} if text else {} for text in texts))
            asked |= {"type": "choice", "choices": [{"value": value, **described} for value, described in choices]}
        listed.append(asked)
    return {"input": render(state), "questions": listed}


def _answer(asked: Mapping[str, Any], answer: Mapping[str, Any]) -> JsonObject:
    kind = kind_of(dict(asked))
    if kind == "noul":
        return {"type": "predicate", "probability": answer["noul"]}
    if kind == "score":
        labels = [level["label"] for level in asked.get("levels", ())] or answer["legend"].values()
        shares = enumerate(zip(map(as_text, labels), answer["probabilities"].values()))
        levels: Json = [{"value": level, "label": label, "probability": share} for level, (label, share) in shares]
        return {"type": kind, "score": answer["score"], "confidence": answer["confidence"], "probabilities": levels}
    by_name = answer.get("probabilities") or dict(zip(NOUL_OPTIONS, (1 - answer["noul"], answer["noul"])))
    values = [choice["value"] for choice in asked.get("choices", ())] or list(by_name)
    return {
        "type": kind,
        "choice": max(values, key=lambda value: by_name[as_text(value)]),
        "confidence": answer["confidence"] if "confidence" in answer else abs(2 * answer["noul"] - 1),
        "probabilities": [{"value": value, "probability": by_name[as_text(value)]} for value in values],
    }


def write_response(request: Mapping[str, Any], response: Mapping[str, Any]) -> JsonObject:
    """Return the System One response to `read(request)` as a decision. Our own fields, such as `needs_review`, stay."""
    answers: list[Json] = []
    for asked, answer in zip(request["questions"], response["answers"].values(), strict=True):
        ours = {key: value for key, value in answer.items() if key not in ("noul", "legend")}
        answers.append({"name": asked.get("name"), **ours, **_answer(asked, answer)})
    usage = {**response["usage"], "total_tokens": sum(response["usage"].values())}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    return {**response, "answers": answers, "usage": usage}
