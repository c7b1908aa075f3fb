"""States as runs of hashed words, in which letter case, spacing and punctuation play no part."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..records.values import Json, loads

_PUNCTUATION = re.compile("[\u0080-\u00bf\u2000-\u200a\u2010-\u206f\u3000-\u303f]")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # scripts in which each character counts as a word
_LOWER = bytes(ord(chr(byte).lower()) * chr(byte).isalnum() if byte < 128 else byte for byte in range(256))
_BASE = 0x9E3779B97F4A7C15
_PIECE = 1 << 18  # characters that are hashed at once, so that the arrays stay in the processor's cache


def mixed(values: np.ndarray) -> np.ndarray:
    values = (values ^ (values >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return values ^ (values >> np.uint64(32))


@functools.lru_cache(maxsize=2)
def _powers(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first powers of the hash's base and of its inverse, modulo 2 to the 64."""
    up, down = (np.cumprod(np.full(1 << bits, base, np.uint64)) for base in (_BASE, pow(_BASE, -1, 1 << 64)))
    return up, down


def span_hashes(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return a hash of `values[start:stop]` for each span, which does not depend on where the span is."""
    up, down = _powers(max(20, len(values).bit_length()))
    sums = np.zeros(len(values) + 1, np.uint64)
    np.cumsum(values * up[: len(values)], out=sums[1:])
    return mixed((sums[stops] - sums[starts]) * down[starts])


class Words(NamedTuple):
    """The words of several states, end to end, and how many each state has."""

    hashes: np.ndarray
    counts: np.ndarray

    @property
    def offsets(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.counts)])

    @property
    def owners(self) -> np.ndarray:
        """Return each word's state."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def digests(self) -> np.ndarray:
        """Return a hash of each state's words."""
        offsets = self.offsets
        return span_hashes(self.hashes, offsets[:-1], offsets[1:])

    def runs(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the hash of every run of so many words within a state, and the place of its first word."""
        starts = np.flatnonzero(np.arange(len(self.hashes)) + length <= np.repeat(self.offsets[1:], self.counts))
        return span_hashes(self.hashes, starts, starts + length), starts

    @classmethod
    def join(cls, parts: Sequence["Words"]) -> "Words":
        hashes = [np.zeros(0, np.uint64), *(part.hashes for part in parts)]
        return cls(np.concatenate(hashes), np.concatenate([np.zeros(0, np.int64), *(part.counts for part in parts)]))


def _text(value: Json) -> str:
    """Return a state's values as one text. An object's keys are left out, since all of a source's states share them."""
    if isinstance(value, dict):
        return " ".join(_text(value[key]) for key in sorted(value))
    if isinstance(value, list):
        return " ".join(map(_text, value))
    text = "" if value is None else str(value)
    if text.isascii():
        return text
    folded = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).casefold()
    return _UNSPACED.sub(r" \g<0> ", _PUNCTUATION.sub(" ", folded))


def _hashed(texts: list[bytes]) -> Words:
    letters = np.frombuffer(b" ".join([b"", *texts, b""]).translate(_LOWER), np.uint8)
    is_letter = letters > 0
    edges = np.flatnonzero(is_letter[1:] != is_letter[:-1]) + 1
    ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + 1)
    counts = np.diff(np.searchsorted(edges[::2], ends), prepend=0)
    return Words(span_hashes(letters, edges[::2], edges[1::2]), counts)


def words_of(states: Sequence[str]) -> Words:
    """Return the words of states that are given as JSON text."""
    texts = [_text(loads(state)).encode() for state in states]
    pieces = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts))) // _PIECE
    breaks = [0, *(np.flatnonzero(np.diff(pieces)) + 1).tolist(), len(texts)]
    return Words.join([_hashed(texts[start:stop]) for start, stop in zip(breaks, breaks[1:])])
