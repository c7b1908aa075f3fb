"""The five tokens that give a sequence its structure, and the numbers of the question types."""

from typing import NamedTuple

from jev_dataset.records.questions import KINDS

CHOICE, SCORE, NOUL = map(KINDS.index, ("choice", "score", "noul"))
IGNORE = -100
MARKER_NAMES = ("<state>", "<q>", "<opt>", "</opt>", "<decide>")


class Markers(NamedTuple):
    state: int
    question: int
    option: int
    end_option: int
    decide: int
