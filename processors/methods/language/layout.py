"""What the layouts share in which a language model's own head answers. No marker reaches the model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from ... import ragged
from ...layouts.layout import Layout
from ...layouts.prompts import Prompt
from ...layouts.spans import Spans
from ...options import Hub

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
    zero_shot = "its probabilities are uncalibrated"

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
