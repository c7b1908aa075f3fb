"""System One answers and responses."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from jev_dataset.records.questions import Question
from jev_dataset.records.values import Json, loads

from ..layouts.rendering import render

Reason = Literal["empty", "cut", "uncalibrated", "unfamiliar", "unsure"]
_TIE = 1e-5  # levels that read the same differ by rounding, which must not move a score's confidence


class _OfObject(TypedDict, total=False):
    field: str


class Evidence(_OfObject):
    """A passage, as `state[start:end]`. In an object, the offsets are into the text of its `field`."""

    text: str
    start: int
    end: int
    weight: float


class Answer(TypedDict, total=False):
    """Which of these an answer has depends on its `type`. docs/format.md lists them."""

    type: str
    noul: float
    choice: str
    score: float
    confidence: float
    legend: dict[str, Json]
    probabilities: dict[str, float]
    needs_review: bool
    review_reason: Reason | None
    evidence: list[Evidence]


class Example(TypedDict):
    """A labelled row that is like the state. One with no `id` has its number, from 1, in its place."""

    id: Json
    state: Json
    labels: dict[str, Json]
    similarity: float


class _Extras(TypedDict, total=False):
    id: Json
    skipped: str
    cut: bool
    familiarity: float
    examples: list[Example]


class Response(_Extras):
    model: str
    answers: dict[str, Answer]
    usage: dict[str, int]


def _legend_entry(text: str | None) -> Json:
    """Return a level as the legend shows it.

    The API's legend holds text, objects and lists; any other level appears as the model read it.
    """
    level = None if text is None else loads(text)
    return level if isinstance(level, str | dict | list) else render(level)


def to_answer(question: Question, probabilities: Sequence[float]) -> Answer:
    """Return the answer to a stored question, unrounded."""
    if question.type == "noul":
        return {"type": "noul", "noul": probabilities[1]}
    count = len(probabilities)
    by_option = dict(zip(question.options, probabilities))
    best = max(range(count), key=probabilities.__getitem__)
    if question.type == "choice":
        confidence = max(0.0, (probabilities[best] * count - 1) / (count - 1)) if count > 1 else 1.0
        return {
            "type": "choice",
            "choice": question.options[best],
            "confidence": confidence,
            "probabilities": by_option,
        }
    mode = next((level for level, share in enumerate(probabilities) if share >= probabilities[best] - _TIE), best)
    spread = sum(share * abs(level - mode) for level, share in enumerate(probabilities))
    widest = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return {
        "type": "score",
        "score": sum(level * share for level, share in enumerate(probabilities)),
        "confidence": max(0.0, 1 - spread / widest) if count > 1 else 1.0,
        "legend": dict(zip(question.options, map(_legend_entry, question.descriptions))),
        "probabilities": by_option,
    }


def best_of(answer: Answer) -> tuple[Json, float]:
    """Return the likeliest answer as a table shows it, and its probability."""
    if "noul" in answer:
        return answer["noul"] > 0.5, max(answer["noul"], 1 - answer["noul"])
    best = max(answer["probabilities"], key=answer["probabilities"].__getitem__)
    return render(answer["legend"][best]) if "legend" in answer else best, answer["probabilities"][best]
