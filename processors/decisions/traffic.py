"""What a model's answers to some states look like, with no labels and no texts. `drift` compares two of these."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import arrays

_SAMPLE = 2000


def _thinned(values: np.ndarray) -> dict[str, Any]:
    return arrays.to_json(np.random.default_rng(0).permutation(values)[:_SAMPLE], "<f4")


@dataclass
class Answers:
    """One question's: each one's top probability, how often each option was given, and how many needed review."""

    name: str
    confidence: np.ndarray
    options: Counter[str]
    reviewed: int


@dataclass
class Traffic:
    """`scores` are the familiarity scores of distinct states, and `questions` are by key."""

    scores: np.ndarray
    questions: dict[str, Answers] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        questions = {
            key: vars(each) | {"confidence": _thinned(each.confidence)} for key, each in self.questions.items()
        }
        return {"scores": _thinned(self.scores), "questions": questions}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Traffic":
        questions = {
            key: Answers(each["name"], arrays.from_json(each["confidence"]), Counter(each["options"]), each["reviewed"])
            for key, each in saved["questions"].items()
        }
        return cls(arrays.from_json(saved["scores"]), questions)
