"""What a model's answers to some states look like, with no labels and no texts. `drift` compares two of these."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from . import arrays

_SAMPLE = 2000


def _thinned(values: np.ndarray) -> dict[str, Any]:
    return arrays.to_json(np.random.default_rng(0).permutation(values)[:_SAMPLE], "<f4")


@dataclass
class Answers:
    """One question's: each one's top probability, how often each option was given, and how many needed review.

    `less_familiar` counts the options again, for the less familiar half of the states.
    """

    name: str
    confidence: np.ndarray
    options: Counter[str]
    reviewed: int
    less_familiar: Counter[str]

    def renamed(self, names: Mapping[str, str]) -> "Answers":
        """Return the answers under new names. Merged options get the sum of their counts."""

        def recounted(counts: Counter[str]) -> Counter[str]:
            return Counter(names.get(option, option) for option in counts.elements())

        return replace(self, options=recounted(self.options), less_familiar=recounted(self.less_familiar))


class Volume(NamedTuple):
    """How many records there were, how many had an empty state, and how many had the commonest text."""

    records: int = 0
    empty: int = 0
    commonest: int = 0


@dataclass
class Traffic:
    """`scores` are the familiarity scores of distinct states, and `questions` are by key."""

    scores: np.ndarray
    questions: dict[str, Answers] = field(default_factory=dict)
    volume: Volume = Volume()

    def to_json(self) -> dict[str, Any]:
        questions = {
            key: vars(answers) | {"confidence": _thinned(answers.confidence)} for key, answers in self.questions.items()
        }
        return {"scores": _thinned(self.scores), "questions": questions, "volume": self.volume._asdict()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Traffic":
        questions = {}
        for key, answers in saved["questions"].items():
            confidence = arrays.from_json(answers["confidence"])
            half = Counter(answers["less_familiar"])
            questions[key] = Answers(
                answers["name"], confidence, Counter(answers["options"]), answers["reviewed"], half
            )
        return cls(arrays.from_json(saved["scores"]), questions, Volume(**saved["volume"]))
