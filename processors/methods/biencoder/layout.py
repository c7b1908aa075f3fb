"""The bi-encoder's layout."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Regex
from tokenizers.normalizers import Lowercase, Normalizer, Replace
from transformers import PreTrainedTokenizerBase

from jev_dataset.records.values import Json

from ... import ragged
from ...backbones.kinds import Kind
from ...layouts.layout import MAX_OPTION, MAX_STATE, Arranged, Layout
from ...layouts.markers import Frame
from ...layouts.prompts import Prompt
from ...layouts.rendering import render
from ...layouts.spans import Spans
from ...options import Hub, ModelArguments
from .. import FOR_NEW_QUESTIONS
from .roles import DECIDE, EMPTY, INSTRUCTIONS, OPTION, STATE
from .sentences import read_sentence_encoder

_UNLIMITED = 1 << 20  # where texts are read apart, a long sequence costs no attention


@dataclass
class SentencePrompt(Prompt):
    """Each text as a sentence encoder expects it. A noul's option has a text only if it has a description."""

    name = "sentence"
    starts_with_bos = False

    state_prefix: str = ""
    option_prefix: str = ""
    lower_case: bool = False

    def _cased(self, text: str) -> str:
        return text.lower() if self.lower_case else text

    def _prefixed(self, text: str) -> str:
        return text and self._cased(self.option_prefix + text)

    def state(self, value: Json) -> str:
        return self._cased(self.state_prefix + render(value))

    def normalizers(self) -> list[Normalizer]:
        final_sigma = Replace(Regex(r"(?<=\p{Cased})Σ(?!\p{Cased})"), "ς")  # as Python lowers it
        return [final_sigma, Lowercase()] * self.lower_case

    def instructions(self, value: Json) -> str:
        return "" if value is None else self._prefixed(render(value))

    def option(self, kind: str, name: str, description: Json) -> str:
        if kind == "noul":
            return self._prefixed(render(description or ""))
        return self._prefixed(super().option(kind, name, description))


class BiEncoder(Layout):
    """The state, the instructions and each option see only themselves, and each starts at position 0.

    The tokenizer's own frame replaces the markers. An empty text or a `<decide>` becomes one slot that is not read.
    """

    isolates_options = True
    reads_markers = False
    zero_shot = f"its probabilities are uncalibrated, and on nouls and scores {FOR_NEW_QUESTIONS} does far better"
    # A cosine says next to nothing of whether a statement holds, so it must not outvote a model that can tell.
    untrained_temperatures = {"noul": 20.0}
    too_long_advice = "shorten the instructions"
    poor_advice = "another learning rate, or another encoder"

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: Prompt | None = None) -> None:
        self.prompt = prompt or SentencePrompt()
        self.frame = Frame.of(tokenizer)

    @classmethod
    def settings_for(
        cls, name: str, tokenizer: PreTrainedTokenizerBase, positions: int | None, hub: Hub
    ) -> dict[str, Any]:
        """Return the processor's defaults. Each text gets the tokens that sentence-transformers would give it."""
        encoder = read_sentence_encoder(name, hub)
        lengths = (min(length or tokenizer.model_max_length, positions or MAX_STATE) for length in encoder.lengths)
        state, option = (length - Frame.of(tokenizer).size for length in lengths)
        prompt = SentencePrompt(*encoder.prefixes, encoder.lower_case)
        limits = {"max_len": _UNLIMITED, "max_state": state, "max_option": min(option, MAX_OPTION)}
        return {**limits, "prompt": prompt, "truncate": "head" if tokenizer.truncation_side == "left" else "tail"}

    @classmethod
    def suits_untrained(cls, name: str, kind: Kind, model_args: ModelArguments) -> bool:
        return kind is Kind.SENTENCE_ENCODER

    def positions_needed(
        self, states: np.ndarray, instructions: np.ndarray, options: np.ndarray, counts: np.ndarray, kinds: np.ndarray
    ) -> np.ndarray:
        longest = np.maximum(instructions, ragged.maxima(options, counts)) - 2
        return np.maximum(states - 1, longest) + self.frame.size

    def arrange(self, ids: np.ndarray, spans: Spans, kinds: np.ndarray) -> Arranged:
        """Return the arrays of the other layouts, and `roles`, which tells the head what each text is."""
        groups = [spans.records, spans.questions, spans.options, spans.decides]
        marked = np.concatenate(groups)
        order = np.argsort(marked, kind="stable")
        marked = marked[order]
        roles = np.repeat([STATE, INSTRUCTIONS, OPTION, DECIDE], list(map(len, groups)))[order]
        lengths = np.diff(marked, append=len(ids)) - 1 - (roles == OPTION)
        read = (lengths > 0) | (roles == STATE)
        sizes = np.maximum(1, (lengths + self.frame.size) * read)
        starts = ragged.offsets_of(sizes)[:-1]
        ends = starts + sizes - 1

        tokens = np.full(sizes.sum(), self.frame.filler, np.int64)
        tokens[ragged.ranges(starts + len(self.frame.before), lengths)] = ids[ragged.ranges(marked + 1, lengths)]
        tokens[starts[read, None] + np.arange(len(self.frame.before))] = self.frame.before
        tokens[ends[read, None] - np.arange(len(self.frame.after))] = self.frame.after[::-1]

        decides = starts[roles == DECIDE]
        is_option = roles == OPTION
        placed = Spans(
            starts[roles == STATE],
            starts[roles == INSTRUCTIONS],
            decides,
            starts[is_option],
            ends[is_option],
            spans.option_counts,
        )
        index = np.arange(len(tokens))
        part_start = np.repeat(starts, sizes)
        decide_index = index.copy()
        question_sizes = decides - placed.questions + 1
        decide_index[ragged.ranges(placed.questions, question_sizes)] = np.repeat(decides, question_sizes)
        token_roles = np.repeat(np.where(read, roles, EMPTY), sizes)
        token_roles[decides] = DECIDE + kinds
        arrays = {
            "input_ids": tokens,
            "position_ids": index - part_start,
            "part_start": part_start,
            "last_viewer": np.repeat(ends, sizes),
            "decide_index": decide_index,
            "roles": token_roles,
        }
        return Arranged(arrays, placed)
