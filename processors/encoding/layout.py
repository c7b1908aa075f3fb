"""A layout decides each token's position and who sees it."""

import re
import string
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jev_dataset.records.questions import KINDS, Question
from jev_dataset.records.values import MAX_OPTIONS, loads

from .. import ragged
from ..backbones import Kind
from ..options import Hub, ModelArguments
from .prompts import Prompt, is_empty
from .spans import SCORE, Frame, Spans

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_COUNTING = re.compile(r"(\D*?)(\d+|[A-Za-z])([).:\]]{0,2})")
MAX_STATE = 3072
MAX_OPTION = 128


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


class Arranged(NamedTuple):
    """The arrays that the model reads, one entry a token, and where the parts are in them."""

    arrays: dict[str, np.ndarray]
    spans: Spans


class Layout:
    """The state is read once, and each question behind it sees the state and itself.

    Attributes:
        isolates_options: Whether a question's options see neither each other nor their order.
        padding: What fills the arrays that the layout adds to a batch, where that is not 0.
        reads_markers: Whether the markers reach the backbone, which then needs embeddings for them.
        most_options: By type, the widest question that fits.
        keeps_long_questions: Whether a question fits that passes `max_len` alone.
        zero_shot: What to know of an untrained backbone's answers; empty if it can give none.
        untrained_temperatures: Those of an untrained backbone's answers, by type of question, where they are not 1.
        bias_shares: How much of a question's scores on neutral states is subtracted, until the model has learnt it.
        frame: The ids that take the markers' place around a state, if they do not.
    """

    isolates_options = False
    reads_markers = True
    frame = Frame()
    padding: Mapping[str, int] = {}
    most_options = np.full(len(KINDS), MAX_OPTIONS)
    keeps_long_questions = False
    zero_shot = ""
    untrained_temperatures: Mapping[str, float] = {}
    bias_shares: BiasShares | None = None
    too_long_advice = "isolate the options"
    poor_advice = "another learning rate, or another layout"

    def __init__(self, tokenizer: "PreTrainedTokenizerBase" = None, prompt: Prompt | None = None) -> None:
        self.prompt = prompt or Prompt()

    @classmethod
    def settings_for(
        cls, name: str, tokenizer: "PreTrainedTokenizerBase", positions: int | None, hub: Hub
    ) -> dict[str, Any]:
        """Return the processor's defaults on the backbone `name`."""
        return {"max_state": min(MAX_STATE, positions * 3 // 4)} if positions else {}

    @classmethod
    def untrained_settings(cls, name: str, hub: Hub) -> dict[str, Any]:
        """Return the defaults that differ where the backbone `name` is to answer as it is."""
        return {}

    @classmethod
    def is_made_for(cls, name: str, hub: Hub) -> bool:
        """Tell whether the backbone `name` has a head for just this layout, so that it is the processor's default."""
        return False

    @classmethod
    def suits_untrained(cls, name: str, kind: Kind, model_args: ModelArguments) -> bool:
        """Tell whether the untrained backbone `name` should answer in this layout when the user names none."""
        return cls.is_made_for(name, model_args.hub)

    def reorders(self, kinds: np.ndarray) -> np.ndarray:
        """Tell which questions may have their options in another order."""
        return kinds != SCORE

    def _side_by_side(self, kinds: np.ndarray) -> np.ndarray:
        """Tell which questions have options that see no other option. A score's levels keep their order."""
        return (kinds != SCORE) & self.isolates_options

    def place_options(self, sizes: np.ndarray, counts: np.ndarray, kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return where each option starts, from its question's first option; and the positions that each question's
        take.

        Args:
            sizes: Each option's tokens, with its two markers.
            counts, kinds: Each question's number of options, and its type.
        """
        apart = self._side_by_side(kinds)
        running = ragged.offsets_of(sizes)
        in_turn = running[:-1] - np.repeat(running[ragged.offsets_of(counts)[:-1]], counts)
        starts = np.where(np.repeat(apart, counts), 0, in_turn)
        return starts, ragged.maxima(starts + sizes, counts)

    def positions_needed(
        self, states: np.ndarray, instructions: np.ndarray, options: np.ndarray, counts: np.ndarray, kinds: np.ndarray
    ) -> np.ndarray:
        """Return the positions that each question takes, with its state. Sizes count tokens, markers included."""
        return states + instructions + self.place_options(options, counts, kinds)[1]

    def option_tokens(self, arrays: dict[str, np.ndarray], start: int, stop: int) -> list[int]:
        """Return the tokens that are read or scored for the option at these places of the arranged arrays."""
        return arrays["input_ids"][start:stop].tolist()

    def arrange(self, ids: np.ndarray, spans: Spans, kinds: np.ndarray) -> Arranged:
        """Return `input_ids`, `position_ids`, and the three arrays that `rule.sees` reads, for a sequence or a pack.

        A part is a state or a question. Where options stand apart, a question's instructions, each option and its
        `<decide>` are parts of their own.
        """
        index = np.arange(len(ids))
        record_sizes = np.diff(spans.records, append=len(ids))
        part_start = np.repeat(spans.records, record_sizes)
        last_viewer = part_start + np.repeat(record_sizes, record_sizes) - 1
        positions = index - part_start
        decide_index = index.copy()

        record_start = part_start[spans.questions]
        state_size = spans.questions[np.searchsorted(spans.questions, record_start)] - record_start
        sizes = spans.decides - spans.questions + 1
        inside = ragged.ranges(spans.questions, sizes)
        part_start[inside] = np.repeat(spans.questions, sizes)
        last_viewer[inside] = decide_index[inside] = np.repeat(spans.decides, sizes)
        positions[inside] = inside + np.repeat(state_size - spans.questions, sizes)

        counts = spans.option_counts
        sizes = spans.option_ends - spans.options + 1
        starts, widths = self.place_options(sizes, counts, kinds)
        first_position = positions[spans.options[ragged.offsets_of(counts)[:-1]]]
        positions[ragged.ranges(spans.options, sizes)] = ragged.ranges(
            np.repeat(first_position, counts) + starts, sizes
        )
        positions[spans.decides] = first_position + widths

        apart = self._side_by_side(kinds)
        chosen = np.repeat(apart, counts)
        inside = ragged.ranges(spans.options[chosen], sizes[chosen])
        part_start[inside] = np.repeat(spans.options[chosen], sizes[chosen])
        last_viewer[inside] = np.repeat(spans.option_ends[chosen], sizes[chosen])
        part_start[spans.decides[apart]] = spans.decides[apart]
        arrays = {
            "input_ids": ids,
            "position_ids": positions,
            "part_start": part_start,
            "last_viewer": last_viewer,
            "decide_index": decide_index,
        }
        return Arranged(arrays, spans)
