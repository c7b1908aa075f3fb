"""The bi-encoder's layout for long states: `<state> passage <state> passage … | <q> …`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from ...backbones.kinds import Kind
from ...layouts.layout import Arranged
from ...layouts.prompts import Prompt
from ...layouts.spans import Spans
from ...options import Hub, ModelArguments
from ..biencoder.layout import BiEncoder, SentencePrompt
from ..biencoder.roles import PASSAGE

MAX_STATE = 1 << 18


@dataclass
class PassagePrompt(SentencePrompt):
    """A state of up to `longest_whole` tokens is one passage. A longer one is split into `longest_passage` or fewer."""

    name = "passages"

    longest_whole: int = 254
    longest_passage: int = 80  # on contracts, it found the evidence more often than whole sentences did


class Passages(BiEncoder):
    """Each passage is a text of its own. `roles` marks those that go on from the one before."""

    prompt: PassagePrompt

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: Prompt | None = None) -> None:
        super().__init__(tokenizer, prompt or PassagePrompt())
        if not isinstance(self.prompt, PassagePrompt):
            raise ValueError("a model keeps its layout, and this one was not made to read passages")

    @classmethod
    def settings_for(
        cls, name: str, tokenizer: PreTrainedTokenizerBase, positions: int | None, hub: Hub
    ) -> dict[str, Any]:
        settings = super().settings_for(name, tokenizer, positions, hub)
        lengths = {
            "longest_whole": (most := settings["max_state"]),
            "longest_passage": min(most, PassagePrompt.longest_passage),
        }
        return {**settings, "max_state": MAX_STATE, "prompt": PassagePrompt(**vars(settings["prompt"]), **lengths)}

    @classmethod
    def suits_untrained(cls, name: str, kind: Kind, model_args: ModelArguments) -> bool:
        """Tell whether this is a sentence encoder, and the options do not say how to cut a state.

        A sentence encoder reads a long state as passages, unless the options say how to cut it.
        """
        return kind is Kind.SENTENCE_ENCODER and not model_args.encoding.keys() & {"max_state", "truncate"}

    def positions_needed(
        self, states: np.ndarray, instructions: np.ndarray, options: np.ndarray, counts: np.ndarray, kinds: np.ndarray
    ) -> np.ndarray:
        longest = np.minimum(states, self.prompt.longest_whole + 1)
        return super().positions_needed(longest, instructions, options, counts, kinds)

    def arrange(self, ids: np.ndarray, spans: Spans, kinds: np.ndarray) -> Arranged:
        """Arrange a sequence, and mark the passages that go on from another.

        A record whose questions were all skipped is an empty state, and nothing goes on from that.
        """
        arranged = super().arrange(ids, spans, kinds)
        goes_on = (np.diff(np.searchsorted(spans.questions, spans.records)) == 0) & (np.diff(spans.records) > 1)
        arrays = arranged.arrays
        arrays["roles"][np.isin(arrays["part_start"], arranged.spans.records[1:][goes_on])] = PASSAGE
        return arranged
