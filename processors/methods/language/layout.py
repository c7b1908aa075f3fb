"""What the layouts share in which a language model's own head answers. No marker reaches the model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from ...layouts.layout import Layout
from ...layouts.prompts import Prompt
from ...layouts.spans import Spans
from ...options import Hub
from .. import FOR_NEW_QUESTIONS

ANCHOR = "a"  # a text that goes on from another is tokenized behind this, or it would get a start's tokens
_LONGEST_STATE = 16384
_QUESTION_ROOM = 2048


class LanguagePrompt(Prompt):
    """Its markers are ids past the vocabulary, so the tokenizer gains no token."""

    marker_tokens = ()
    starts_with_bos = False
    words_whole_questions = True


class LanguageLayout(Layout):
    reads_markers = False
    zero_shot = f"its probabilities are uncalibrated, and {FOR_NEW_QUESTIONS} does better than a small model"

    @classmethod
    def settings_for(
        cls, name: str, tokenizer: PreTrainedTokenizerBase, positions: int | None, hub: Hub
    ) -> dict[str, Any]:
        state = min(_LONGEST_STATE, positions * 3 // 4) if positions else _LONGEST_STATE
        return {"max_state": state, "max_len": state + _QUESTION_ROOM}

    def _openings(self, spans: Spans, size: int) -> list[Sequence[int]]:
        """Return what takes each state marker's place. A state with no token at all gets one."""
        is_empty = np.isin(spans.records + 1, np.concatenate([spans.records, spans.questions, [size]]))
        return [self.frame.before or [self.frame.filler] * needs_filler for needs_filler in is_empty.tolist()]
