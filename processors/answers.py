"""Probabilities as System One answers."""

from collections.abc import Mapping, Sequence
from typing import Any

from jev_dataset.values import loads

from .render import render


def _legend_entry(text: str | None) -> Any:
    """The API's legend holds text, objects and lists; any other level appears as the model read it."""
    level = None if text is None else loads(text)
    return level if isinstance(level, str | dict | list) else render(level)


def to_answer(question: Mapping[str, Any], probabilities: Sequence[float]) -> dict[str, Any]:
    """The answer to a stored question, unrounded."""
    if question["type"] == "noul":
        return {"type": "noul", "noul": probabilities[1]}
    count, by_option = len(probabilities), dict(zip(question["options"], probabilities))
    best = max(range(count), key=probabilities.__getitem__)
    if question["type"] == "choice":
        confidence = max(0.0, (probabilities[best] * count - 1) / (count - 1)) if count > 1 else 1.0
        return {
            "type": "choice",
            "choice": question["options"][best],
            "confidence": confidence,
            "probabilities": by_option,
        }
    spread = sum(share * abs(level - best) for level, share in enumerate(probabilities))
    widest = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return {
        "type": "score",
        "score": sum(level * share for level, share in enumerate(probabilities)),
        "confidence": max(0.0, 1 - spread / widest) if count > 1 else 1.0,
        "legend": dict(zip(question["options"], map(_legend_entry, question["descriptions"]))),
        "probabilities": by_option,
    }
