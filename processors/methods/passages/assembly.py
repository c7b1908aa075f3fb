"""Lays out a state that outruns the encoder as passages, with a `<state>` marker between each two."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from jev_dataset.records.values import Json, loads

from ... import ragged
from ...encoding.assembly import Assembly
from ...layouts.prompts import Prompt
from .layout import PassagePrompt
from .splitting import Passage, fields, fitted, sentences

_CHARACTERS = 16  # that are looked at for each token of `max_state`


def _clipped(wholes: list[Passage], front: int, back: int) -> Iterator[Passage]:
    """Yield the parts that lie within the first `front` characters of them all, or within the last `back`."""
    offsets = ragged.offsets_of(np.array([whole.end for whole in wholes], np.int64)).tolist()
    windows = [(0, offsets[-1])] if front + back >= offsets[-1] else [(0, front), (offsets[-1] - back, offsets[-1])]
    for low, high in windows:
        for whole, first in zip(wholes, offsets):
            if (start := max(0, low - first)) < (end := min(whole.end, high - first)):
                yield whole._replace(start=start, end=end)


class PassageAssembly(Assembly):
    """A passage that a state repeats is there once. Past `max_state`, whole passages are left out."""

    passages: dict[int, list[Passage]]  # by record, of each state that was split

    def _tokens(self, passages: list[Passage]) -> tuple[np.ndarray, np.ndarray]:
        """Tokenize passages.

        A field that is one passage keeps its name, since a value such as "3" says nothing alone.
        """
        named = (passage.field is not None and len(passage.text) == len(passage.source) for passage in passages)
        texts = [f"{passage.field}: " * is_named + passage.text.strip() for passage, is_named in zip(passages, named)]
        return self._tokenize(list(map(self._prompt.state, texts)))

    def _split(self, state: Json) -> tuple[list[Passage], list[np.ndarray], int]:
        """Return the passages that are read, their tokens, and about how many tokens are lost."""
        most = self.settings.max_state
        wholes = list(fields(state))
        front = {"tail": most, "head": 0, "middle": (most + 1) // 2}[self.settings.truncate]
        parts = list(_clipped(wholes, front * _CHARACTERS, (most - front) * _CHARACTERS))
        unread = sum(whole.end for whole in wholes) - sum(part.end - part.start for part in parts)
        prefix = int(self._tokenize([self._prefix.rstrip()])[1][0])
        passages = [passage for part in parts for passage in sentences(part) if passage.text.strip()]
        longest = max(1, self._prompt.longest_passage - prefix)
        passages = fitted(passages, lambda pieces: self._tokens(pieces)[1] - prefix, longest) if passages else []
        ids, sizes = self._tokens(passages) if passages else (self.pool[:0], np.zeros(0, np.int64))
        distinct: dict[bytes, tuple[Passage, np.ndarray]] = {}
        for passage, tokens in zip(passages, np.split(ids, np.cumsum(sizes))):
            if len(tokens) > prefix:
                distinct.setdefault(tokens.tobytes(), (passage, tokens))
        distinct_passages = list(distinct.values())
        sizes = np.array([len(tokens) + 1 for _, tokens in distinct_passages], np.int64)
        kept = (sizes.cumsum() <= front) | (sizes[::-1].cumsum()[::-1] <= most - front) | (sizes.sum() <= most)
        read = [pair for pair, is_kept in zip(distinct_passages, kept) if is_kept]
        return (
            [passage for passage, _ in read],
            [tokens for _, tokens in read],
            int(sizes[~kept].sum()) + -(-unread // 4),
        )

    def _read_states(self, prompt: Prompt) -> None:
        self._prompt = cast(PassagePrompt, prompt)
        pools = [self.pool]
        self.passages = {}
        if self.settings.max_state <= self._prompt.longest_whole:
            return
        added = list[tuple[int, ...]]()
        at = len(self.pool)
        states = self.columns.states
        for record in np.flatnonzero(self.whole_lengths[self.states] > self._prompt.longest_whole).tolist():
            self.passages[record], tokens, lost = self._split(loads(states[record]))
            marker = np.array([self.markers.state], self.pool.dtype)
            pools.append(
                ids := np.concatenate([marker, *(part for passage in tokens for part in (passage, marker))])[1:-1]
            )
            added.append((at, len(ids), len(ids) + lost, int((ids == self._tokenize.unknown_id).sum())))
            self.texts.append(self.texts[self.states[record]])
            self.states[record] = len(self.texts) - 1
            at = at + len(ids)
        if added:
            columns = zip((self.starts, self.lengths, self.whole_lengths, self._unknown), zip(*added))
            self.starts, self.lengths, self.whole_lengths, self._unknown = (np.append(*column) for column in columns)
            self.pool = np.concatenate(pools)
