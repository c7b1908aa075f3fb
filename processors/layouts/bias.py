"""How much of a model's bias comes out of each kind of question."""

import re
import string
from typing import NamedTuple

from jev_dataset.records.questions import Question
from jev_dataset.records.values import loads

from .rendering import is_empty

_COUNTING = re.compile(r"(\D*?)(\d+|[A-Za-z])([).:\]]{0,2})")


def merely_count(names: list[str], with_stems: bool = True) -> bool:
    """Tell whether the names are A, B, C or 1, 2, 3 or the like, in any order.

    `with_stems`, they may share a word before that or a bracket behind it, as `sol1` and `sol2` or `(a)` and `(b)` do.
    """
    parts = [match.groups() for match in map(_COUNTING.fullmatch, names) if match]
    if with_stems and len(parts) == len(names) and len({(stem, closing) for stem, _, closing in parts}) == 1:
        names = [mark.lstrip("0") or "0" for _, mark, _ in parts]
    numbers = list(map(str, range(len(names) + 1)))
    series = (string.ascii_uppercase, string.ascii_lowercase, numbers, numbers[1:])
    return any(set(names) == set(labels[: len(names)]) for labels in series)


class BiasShares(NamedTuple):
    """These are the shares of a question's scores on neutral states that are subtracted.

    A model's liking for a bare answer is partly knowledge, so little or none of it comes out. Its liking for a long
    text is mostly an accident of the wording. Thresholds are measured under these shares, and hold under no others.

    Attributes:
        bare: For a choice whose options are names alone, or are texts that the names merely count.
        described: For any other choice.
        score: For a score.
        noul: For a noul.
        with_stems: As for `merely_count`.
    """

    bare: float
    described: float
    score: float
    noul: float
    with_stems: bool = True

    def of(self, question: Question) -> float:
        if question.type == "noul":
            return self.noul
        if question.type == "score":
            return self.score
        has_descriptions = any(not is_empty(loads(text or "null")) for text in question.descriptions)
        return self.bare if not has_descriptions or merely_count(question.options, self.with_stems) else self.described
