"""The markers that give a sequence its structure, and finding, replacing and hashing the spans between them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jev_dataset.records.questions import KINDS

from .. import ragged

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CHOICE, SCORE, NOUL = map(KINDS.index, ("choice", "score", "noul"))
IGNORE = -100
MARKER_NAMES = ("<state>", "<q>", "<opt>", "</opt>", "<decide>")


class Markers(NamedTuple):
    state: int
    question: int
    option: int
    end_option: int
    decide: int


class Frame(NamedTuple):
    """The ids that a tokenizer puts before and after a text, such as [CLS] and [SEP]; and an id that is never read."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    filler: int = 0

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase") -> "Frame":
        bare = tokenizer.encode("a", add_special_tokens=False)
        framed = tokenizer.encode("a")
        start = next(at for at in range(len(framed)) if framed[at : at + len(bare)] == bare)
        return cls(tuple(framed[:start]), tuple(framed[start + len(bare) :]), tokenizer.pad_token_id or 0)

    @property
    def size(self) -> int:
        return len(self.before) + len(self.after)


class Spans(NamedTuple):
    """Where each record, question and option starts, and where each question's `<decide>` and option's `</opt>` is."""

    records: np.ndarray
    questions: np.ndarray
    decides: np.ndarray
    options: np.ndarray
    option_ends: np.ndarray
    option_counts: np.ndarray


def find_spans(ids: np.ndarray, markers: Markers, has_bos: bool) -> Spans:
    states, questions, options, ends, decides = (np.flatnonzero(ids == marker) for marker in markers)
    if not len(states) or states[0] != has_bos or len(questions) != len(decides) or len(options) != len(ends):
        raise ValueError("these sequences were not encoded by the collator's processor: their markers do not match")
    return Spans(
        states - has_bos, questions, decides, options, ends, np.diff(np.searchsorted(ends, decides), prepend=0)
    )


class Splice:
    """Replaces single ids of a sequence with runs of any length."""

    def __init__(self, ids: np.ndarray) -> None:
        self._ids = ids
        self._sizes = np.ones(len(ids), np.int64)
        self._runs: list[tuple[np.ndarray, np.ndarray]] = []

    def drop(self, places: np.ndarray) -> None:
        self._sizes[places] = 0

    def replace(self, places: np.ndarray, runs: Sequence[Sequence[int]] | np.ndarray) -> None:
        self._sizes[places] = list(map(len, runs))
        self._runs.append((places, np.array([token for run in runs for token in run], np.int64)))

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the new ids, and for each old place where its run starts among them."""
        ids = np.repeat(self._ids, self._sizes)
        starts = ragged.offsets_of(self._sizes)
        for places, tokens in self._runs:
            ids[ragged.ranges(starts[places], self._sizes[places])] = tokens
        return ids, starts


def splitmix(values: np.ndarray) -> np.ndarray:
    """Mix 64-bit values with splitMix64's finaliser.

    Saved heads hold keys that were made with it, so it can never change.
    """
    values = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def keys_of(ids: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return a key for each run of `ids`. No run may be empty."""
    mixed = splitmix(ids[ragged.ranges(starts, sizes)].astype(np.int64) << 32 | ragged.ranges(sizes * 0, sizes))
    return np.add.reduceat(mixed, ragged.offsets_of(sizes)[:-1])
