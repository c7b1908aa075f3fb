"""States as runs of hashed words, in which letter case, spacing and punctuation play no part."""

import functools
import re
import shutil
import tempfile
import unicodedata
import weakref
import zlib
from array import array
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from ..io.outputs import writing
from ..records.values import Json, loads

_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # scripts in which each character counts as a word
_ANY_OPERATOR = re.compile(r"[-+*/=<>^%&|$]")
_OPERATOR = re.compile(r"(?:\)\s*)?(?:!=|[-+*/=<>^%&|$])+(?:\s*\()?")
_SIGN = re.compile(r"-(?<![\w)-]-)(?=\.?\d)")  # before a number, and not behind one
# These marks are punctuation where they touch two letters, as in "top-up", "and/or" and "**bold**".
_HYPHEN = re.compile(r"[-*/](?:(?<=[^\W\d]{2}.)[-*/]*|(?<![-*/].)[-*/]*(?=[^\W\d]{2}))")
_DECIMAL_POINT = re.compile(r"\.(?<=\d\.)(?=\d)")
_WORD_BYTES = bytes(byte if byte > 127 or chr(byte).isalnum() else ord(" ") for byte in range(256))
_FEWEST_IN_TEXT = 3  # words; a shorter value of an object, such as true or 12, means nothing without its key
_BASE = 0x9E3779B97F4A7C15
_STEP = 1 << 14  # values that are summed at once
_PIECE = 1 << 18  # letters or words that are handled at once, so that the arrays stay in the processor's cache
_MOST_STATES = 4096  # that are handled at once


def mixed(values: np.ndarray) -> np.ndarray:
    values = (values ^ (values >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return values ^ (values >> np.uint64(32))


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return `range(start, start + size)` for each start and size, end to end."""
    return np.arange(sizes.sum()) + np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)


def batches(sizes: np.ndarray, most: int = _PIECE) -> Iterator[slice]:
    """Yield slices of neighbours, whose sizes add up to no more than `most` unless there is only one."""
    totals = np.cumsum(sizes)
    start = 0
    while start < len(sizes):
        stop = max(start + 1, int(np.searchsorted(totals, totals[start] - sizes[start] + most, "right")))
        yield slice(start, stop)
        start = stop


@functools.cache
def _powers(exponent: int) -> np.ndarray:
    """Return the first powers of `_BASE ** exponent`, modulo 2 to the 64."""
    return np.cumprod(np.full(_STEP, pow(_BASE, exponent, 1 << 64), np.uint64))


class SpanHasher:
    """Gives any span of the values a hash, which does not depend on where the span is."""

    def __init__(self, values: np.ndarray) -> None:
        self._sums = np.zeros(len(values) + 1, np.uint64)
        for step, start in enumerate(range(0, len(values), _STEP)):
            some = values[start : start + _STEP]
            self._sums[start + 1 : start + 1 + _STEP] = some * _powers(1)[: len(some)] * _powers(_STEP)[step]
        np.cumsum(self._sums, out=self._sums)

    def hashes(self, starts: np.ndarray, sizes: np.ndarray | int) -> np.ndarray:
        hashes = self._sums[starts + sizes]
        for first in range(0, len(starts), _STEP):
            some = starts[first : first + _STEP]
            inverses = _powers(-1)[some % _STEP] * _powers(-_STEP)[some // _STEP]
            hashes[first : first + _STEP] = mixed((hashes[first : first + _STEP] - self._sums[some]) * inverses)
        return hashes


class Words(NamedTuple):
    """The words of several states, end to end, and how many each state has."""

    hashes: np.ndarray
    counts: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    def owners(self, places: np.ndarray) -> np.ndarray:
        """Return the state of the word at each place."""
        return np.searchsorted(np.cumsum(self.counts), places, "right")

    def runs(self, length: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the hash of every run of so many words within a state, and its first word's place, some at a time."""
        places = ranges(self.starts, np.maximum(self.counts - length + 1, 0))
        spans = SpanHasher(self.hashes)
        for some in np.split(places, range(_PIECE, len(places), _PIECE)):
            yield spans.hashes(some, length), some


class _Characters(dict[int, str]):
    """A table for `str.translate`, which drops what is invisible or punctuation, and makes each symbol a word."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        if code < 128:
            self[code] = character
        elif category == "Cf" or "\ufe00" <= character <= "\ufe0f":
            self[code] = ""
        elif category[0] in "PZC":
            self[code] = " "
        else:
            self[code] = f" {character} " if category[0] == "S" or _UNSPACED.match(character) else character
        return self[code]


_CHARACTERS = _Characters(str.maketrans({"\u2212": "-", "\u2013": "-", "\u2044": "/", "\u00b4": " "}))


def _operator(match: re.Match[str]) -> str:
    """Return an operator and the brackets beside it as one word. No other word has capitals."""
    return f" X{''.join(match[0].split()).encode().hex()} "


def _spelled(folded: str) -> bytes:
    """Return a text's words, with spaces between them."""
    text = _DECIMAL_POINT.sub("POINT", folded if folded.isascii() else folded.translate(_CHARACTERS))
    if _ANY_OPERATOR.search(text):
        text = _HYPHEN.sub(" ", text.strip().strip("<>="))  # a comparison needs two sides
        text = _OPERATOR.sub(_operator, _SIGN.sub("MINUS", text))
    return text.encode().translate(_WORD_BYTES)


def _values(value: Json, keys: int = 0, places: int = 0) -> Iterator[tuple[str, int, int]]:
    """Yield a state's values as folded texts, each with hashes of its whole path and of its places in lists.

    Python's hash of numbers is the same in every process, unlike that of a text.
    """
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _values(item, hash((keys, zlib.crc32(key.encode()))), places)
    elif isinstance(value, list):
        for place, item in enumerate(value):
            yield from _values(item, hash((keys, place)), hash((places, place)))
    elif value is not None:
        text = str(value)
        yield text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold(), keys, places


def _hashed(texts: Sequence[bytes]) -> Words:
    joined = b" ".join(texts)
    ends = np.cumsum([len(text) + 1 for text in texts])
    hashes = [np.zeros(0, np.uint64)]
    counts = np.zeros(len(texts), np.int64)
    start = 0
    while start < len(joined):
        stop = joined.rfind(b" ", start, start + _PIECE) + 1 if start + _PIECE < len(joined) else 0
        letters = np.frombuffer(joined[start : stop or start + _PIECE], np.uint8)
        edges = np.flatnonzero(np.diff(letters != ord(" "), prepend=False, append=False))
        hashes.append(SpanHasher(letters).hashes(edges[::2], edges[1::2] - edges[::2]))
        np.add.at(counts, np.searchsorted(ends, start + edges[::2], "right"), 1)
        start += len(letters)
    return Words(np.concatenate(hashes), counts)


class States:
    """The states that are to be compared, numbered from 0. Their words wait in a scratch file.

    Attributes:
        counts, digests: How many words each state has, and a hash of them. These are whole only after `flush`.
        unordered: A hash that also stays the same when the values of an object change their order.
        sources: A hash of the name of each state's source.
    """

    def __init__(self) -> None:
        self.counts = array("q")
        self.digests = array("Q")
        self.unordered = array("Q")
        self.sources = array("q")
        self._numbers = (self.counts, self.digests, self.unordered, self.sources)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._texts: list[bytes] = []  # the values of the states that wait, their paths, and each state's first
        self._paths = array("q")
        self._firsts: list[int] = []
        self._size = 0

    def add(self, state: str, source: str) -> None:
        """Take a state as JSON text. In one that has no words, such as `:)`, the marks count as one."""
        values = list(_values(loads(state))) or [("", 0, 0)]
        texts = [_spelled(text) for text, _, _ in values]
        if not any(map(bytes.strip, texts)):
            texts = ["".join(text.split()).encode().hex().encode() for text, _, _ in values]
        self._firsts.append(len(self._texts))
        self._texts += texts
        self._paths.extend(path for _, *paths in values for path in paths)
        self.sources.append(zlib.crc32(source.encode()))
        self._size += len(state)
        if self._size >= _PIECE:
            self.flush()

    def flush(self) -> None:
        if not self._texts:
            return
        values = _hashed(self._texts)
        spans = SpanHasher(values.hashes)
        keys, places = np.array(self._paths).view(np.uint64).reshape(-1, 2).T
        paths = np.where(values.counts < _FEWEST_IN_TEXT, keys, places)
        placed = mixed(spans.hashes(values.starts, values.counts) + paths) * (values.counts > 0)
        words = Words(values.hashes, np.add.reduceat(values.counts, self._firsts))
        self.counts.frombytes(words.counts.tobytes())
        self.digests.frombytes(spans.hashes(words.starts, words.counts).tobytes())
        self.unordered.frombytes(np.add.reduceat(placed, self._firsts).tobytes())
        with writing(tempfile.gettempdir()):
            self._file.write(words.hashes.data)
            self._file.flush()
        self._texts = []
        self._paths = array("q")
        self._firsts = []
        self._size = 0

    def save(self, file: IO[bytes]) -> None:
        """Write the states for `extend`, which another process can call."""
        self.flush()
        np.save(file, np.array([np.asarray(numbers).view(np.uint64) for numbers in self._numbers]))
        self._file.seek(0)
        shutil.copyfileobj(self._file, file)

    def extend(self, file: IO[bytes]) -> None:
        self.flush()
        for numbers, more in zip(self._numbers, np.load(file)):
            numbers.frombytes(more.tobytes())
        shutil.copyfileobj(file, self._file)
        self._file.flush()

    def stored(self) -> "StoredWords":
        self.flush()
        counts = np.array(self.counts)
        hashes = np.asarray(np.memmap(self._file, np.uint64, "r")) if counts.any() else np.zeros(0, np.uint64)
        return StoredWords(hashes, np.cumsum(counts) - counts, counts)


class StoredWords(NamedTuple):
    """The scratch file's words, and where those of each state are."""

    hashes: np.ndarray
    starts: np.ndarray
    counts: np.ndarray

    def of(self, state: int) -> np.ndarray:
        return self.hashes[self.starts[state] : self.starts[state] + self.counts[state]]

    def at(self, states: np.ndarray, places: np.ndarray | int) -> np.ndarray:
        """Return each state's word at its place, or 0 if it has fewer."""
        counts = self.counts[states]
        return self.hashes[self.starts[states] + np.minimum(places, counts - 1)] * (places < counts)

    def read(self, states: np.ndarray) -> Iterator[tuple[np.ndarray, Words]]:
        """Yield some of these states at a time, with their words."""
        for batch in batches(np.maximum(self.counts[states], _PIECE // _MOST_STATES)):
            some = states[batch]
            hashes = self.of(some[0]) if len(some) == 1 else self.hashes[ranges(self.starts[some], self.counts[some])]
            yield some, Words(hashes, self.counts[some])
