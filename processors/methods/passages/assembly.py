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
    """The parts that lie within the first `front` characters of them all, or within the last `back`."""
    offsets = ragged.offsets_of(np.array([each.end for each in wholes], np.int64)).tolist()
    windows = [(0, offsets[-1])] if front + back >= offsets[-1] else [(0, front), (offsets[-1] - back, offsets[-1])]
    for low, high in windows:
        for whole, first in zip(wholes, offsets):
            if (start := max(0, low - first)) < (end := min(whole.end, high - first)):
                yield whole._replace(start=start, end=end)


class PassageAssembly(Assembly):
    """A passage that a state repeats is there once. Past `max_state`, whole passages are left out."""

    passages: dict[int, list[Passage]]  # by record, of each state that was split

    def _tokens(self, passages: list[Passage]) -> tuple[np.ndarray, np.ndarray]:
        """A field that is one passage keeps its name, since a value such as "3" says nothing alone."""
        named = (each.field is not None and len(each.text) == len(each.source) for each in passages)
        texts = [f"{each.field}: " * is_named + each.text.strip() for each, is_named in zip(passages, named)]
        return self._tokenize(list(map(self._prompt.state, texts)))

    def _split(self, state: Json) -> tuple[list[Passage], list[np.ndarray], int]:
        """The passages that are read, their tokens, and about how many tokens are lost."""
        most = self.settings.max_state
        wholes = list(fields(state))
        front = {"tail": most, "head": 0, "middle": (most + 1) // 2}[self.settings.truncate]
        parts = list(_clipped(wholes, front * _CHARACTERS, (most - front) * _CHARACTERS))
        unread = sum(each.end for each in wholes) - sum(each.end - each.start for each in parts)
        prefix = int(self._tokenize([self._prefix.rstrip()])[1][0])
        passages = [passage for part in parts for passage in sentences(part) if passage.text.strip()]
        longest = max(1, self._prompt.longest_passage - prefix)
        passages = fitted(passages, lambda own: self._tokens(own)[1] - prefix, longest) if passages else []
        ids, sizes = self._tokens(passages) if passages else (self.pool[:0], np.zeros(0, np.int64))
        distinct: dict[bytes, tuple[Passage, np.ndarray]] = {}
        for passage, own in zip(passages, np.split(ids, np.cumsum(sizes))):
            if len(own) > prefix:
                distinct.setdefault(own.tobytes(), (passage, own))
        found = list(distinct.values())
        sizes = np.array([len(own) + 1 for _, own in found], np.int64)
        kept = (sizes.cumsum() <= front) | (sizes[::-1].cumsum()[::-1] <= most - front) | (sizes.sum() <= most)
        read = [each for each, is_kept in zip(found, kept) if is_kept]
        return [each for each, _ in read], [own for _, own in read], int(sizes[~kept].sum()) + -(-unread // 4)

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
            pools.append(ids := np.concatenate([marker, *(part for own in tokens for part in (own, marker))])[1:-1])
            added.append((at, len(ids), len(ids) + lost, int((ids == self._tokenize.unknown_id).sum())))
            self.texts.append(self.texts[self.states[record]])
            self.states[record] = len(self.texts) - 1
            at = at + len(ids)
        if added:
            columns = zip((self.starts, self.lengths, self.whole_lengths, self._unknown), zip(*added))
            self.starts, self.lengths, self.whole_lengths, self._unknown = (np.append(*each) for each in columns)
            self.pool = np.concatenate(pools)
