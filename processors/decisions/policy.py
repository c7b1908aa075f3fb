"""`Policy`: how logits become an answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TypedDict

import numpy as np

from jev_dataset.records.questions import KINDS, Question

from .. import ragged
from .answers import Answer, to_answer


class Thresholds(TypedDict):
    """A question's threshold is None if none could be guaranteed, so that all its answers need review."""

    error_rate: float
    questions: dict[str, float | None]


def is_temperature(value: float) -> bool:
    return isinstance(value, Real) and 0 < value < math.inf


def check_temperatures(temperatures: dict[str, float]) -> None:
    for kind, value in temperatures.items():
        if not is_temperature(value):
            raise ValueError(
                f"the model's temperature for {kind} is {value!r}, and must be a number above 0; calibrate it"
            )


@dataclass(frozen=True)
class Policy:
    temperatures: dict[str, float] = field(default_factory=dict)
    thresholds: Thresholds | None = None

    def temperature_of(self, kinds: np.ndarray) -> np.ndarray:
        check_temperatures(self.temperatures)
        return np.array([self.temperatures.get(kind, 1.0) for kind in KINDS])[kinds]

    def log_probs(self, logits: np.ndarray, counts: np.ndarray, kinds: np.ndarray) -> np.ndarray:
        return ragged.log_softmax(logits / np.repeat(self.temperature_of(kinds), counts), counts)

    def answer(self, question: Question, probabilities: Sequence[float]) -> Answer:
        answer = to_answer(question, probabilities)
        if self.thresholds:
            lowest = self.thresholds["questions"].get(question.name)
            answer["needs_review"] = lowest is None or max(probabilities) < lowest
        return answer
