"""Kev: a question's `target`, an object by key, is its `soft`."""

from typing import Any

from ...records.values import Json, JsonObject


def read_question(question: Json) -> Json:
    if isinstance(question, dict) and isinstance(question.get("target"), dict) and question.get("soft") is None:
        return {("soft" if key == "target" else key): value for key, value in question.items() if key != "soft"}
    return question


def by_key(kind: str, weights: Any) -> JsonObject:
    """Return a canonical distribution as an object keyed by option."""
    if kind == "noul":
        return {"false": 1 - weights, "true": weights}
    return weights if kind == "choice" else {str(index): weight for index, weight in enumerate(weights)}


def write(record: dict[str, Any]) -> JsonObject:
    questions = {}
    for name, question in record["questions"].items():
        if question.get("soft") is not None and "target" not in question:
            question = {("target" if key == "soft" else key): value for key, value in question.items()}
            question["target"] = by_key(question["type"], question["target"])
        questions[name] = question
    return {**record, "questions": questions}
