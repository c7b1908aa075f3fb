"""How much of a model's bias comes out of each kind of question."""

import string
from typing import NamedTuple

from jev_dataset.records.questions import Question
from jev_dataset.records.values import loads

from .rendering import is_empty


def merely_count(names: list[str]) -> bool:
    """Tell whether the names are A, B, C or 1, 2, 3 or the like, in any order."""
    numbers = list(map(str, range(len(names) + 1)))
    series = (string.ascii_uppercase, string.ascii_lowercase, numbers, numbers[1:])
    return any(set(names) == set(labels[: len(names)]) for labels in series)


class BiasShares(NamedTuple):
    """These are the shares of a question's scores on neutral states that are subtracted.

    A model's liking for a bare answer is partly knowledge, so less of it comes out. Its liking for a long text is
    mostly an accident of the wording. Thresholds are measured under these shares, and would not hold under others.

    Attributes:
        bare: For a choice whose options are names alone, or are texts that the names merely count.
        described: For any other choice.
        score: For a score.
        noul: For a noul.
    """

    bare: float
    described: float
    score: float
    noul: float

    def of(self, question: Question) -> float:
        if question.type == "noul":
            return self.noul
        if question.type == "score":
            return self.score
        has_descriptions = any(not is_empty(loads(text or "null")) for text in question.descriptions)
        return self.described if has_descriptions and not merely_count(question.options) else self.bare
