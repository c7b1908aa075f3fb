"""The bi-encoder's layout for long states: `<state> passage <state> passage … | <q> …`."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import sentencex
from transformers import PreTrainedTokenizerBase

from jev_dataset.records.values import Json, loads

from ... import ragged
from ...backbones import Kind
from ...encoding.assembly import Assembly
from ...encoding.layout import Arranged
from ...encoding.prompts import Prompt
from ...encoding.spans import Spans
from ...options import Hub, ModelArguments
from ..biencoder.layout import PASSAGE, BiEncoder, SentencePrompt

_SHORTEST = 16  # bytes; a shorter piece, such as a clause's number, joins the next one
_WINDOW = 2000  # characters in one call of sentencex, whose time grows with the square of a Chinese text's length
_LINE = re.compile(r"[^\n\r\v\f\x85\u2028\u2029]+")
MAX_STATE = 1 << 18
_CHARACTERS = 16  # that are looked at for each token of `max_state`


class Passage(NamedTuple):
    """`source[start:end]`, where `source` is the state, or the text of its `field`."""

    field: str | None
    source: str
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source[self.start : self.end]

    def stripped(self) -> "Passage":
        start = self.end - len(self.text.lstrip())
        return self._replace(start=start, end=start + len(self.text.strip()))


def fields(state: Json, path: str | None = None) -> Iterator[Passage]:
    """Yield each value of a state as one passage. A nested one has a path such as `messages[2].body`."""
    if isinstance(state, dict):
        for key, value in state.items():
            yield from fields(value, key if path is None else f"{path}.{key}")
    elif isinstance(state, list):
        for number, value in enumerate(state):
            yield from fields(value, f"{path or ''}[{number}]")
    elif state is not None:
        yield Passage(path, str(state), 0, len(str(state)))


def _starts(whole: Passage) -> Iterator[int]:
    """Yield where each line and each sentence starts."""
    for line in _LINE.finditer(whole.source, whole.start, whole.end):
        at, end = line.span()
        yield at
        while at < end:
            stop = min(end, at + _WINDOW)
            boundaries = sentencex.get_sentence_boundaries("en", whole.source[at:stop])
            starts = [at + boundary["start_index"] for boundary in boundaries if boundary["start_index"]]
            yield from starts
            at = starts[-1] if starts and stop < end else stop


def sentences(whole: Passage) -> list[Passage]:
    def is_short(start: int, end: int) -> bool:
        return end - start < _WINDOW and len(whole.source[start:end].strip().encode()) < _SHORTEST

    edges = [whole.start]
    for start in _starts(whole):
        if not is_short(edges[-1], start):
            edges.append(start)
    if len(edges) > 1 and is_short(edges[-1], whole.end):
        edges.pop()
    return [whole._replace(start=start, end=end) for start, end in pairwise([*edges, whole.end])]


def _divided(passage: Passage, count: int) -> list[Passage]:
    """Divide a passage into about equal parts, each of which ends at a space if one is near."""
    step = max(1, (passage.end - passage.start) // count)
    places = range(passage.start + step, passage.end - step // 2, step)
    inner = [passage.source.rfind(" ", at - step // 2, at) + 1 or at for at in places]
    return [passage._replace(start=start, end=end) for start, end in pairwise([passage.start, *inner, passage.end])]


def fitted(passages: list[Passage], measure: Callable[[list[Passage]], np.ndarray], most: int) -> list[Passage]:
    """Divide every passage that measures more than `most`, until it fits or is one character."""
    fitting = []
    for passage, size in zip(passages, measure(passages).tolist()):
        fits = size <= most or passage.end - passage.start <= 1
        fitting += [passage] if fits else fitted(_divided(passage, size // most + 1), measure, most)
    return fitting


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
