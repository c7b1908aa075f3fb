"""The five tokens that give a row its structure, and the numbers of the question types."""

from typing import Any, NamedTuple

CHOICE, SCORE, NOUL = range(3)
KINDS = ("choice", "score", "noul")
IGNORE = -100

# K2-Type's names, so that its tokenizer's markers are reused.
MARKER_TOKENS = tuple(f"reserved_special_token_{number}" for number in range(100, 105))
MARKER_NAMES = ("<state>", "<q>", "<opt>", "</opt>", "<decide>")


class Markers(NamedTuple):
    state: int
    question: int
    option: int
    end_option: int
    decide: int


def add_markers(tokenizer: Any) -> tuple[Markers, list[int]]:
    """Give the tokenizer the markers that it lacks. Returns all their ids, and the ids that are new."""
    known = tokenizer.get_vocab()
    missing = [token for token in MARKER_TOKENS if token not in known]
    if missing:
        tokenizer.add_tokens(missing, special_tokens=True)
    return Markers(*tokenizer.convert_tokens_to_ids(list(MARKER_TOKENS))), tokenizer.convert_tokens_to_ids(missing)
