"""The one definition of a near copy, which `mix`, `split` and `validate` share. docs/corpora.md states it.

Each of its cases has a search that misses no pair, and that does not compare every state with every other.
"""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from .words import SpanHasher, States, StoredWords, Words, batches, mixed, ranges

NONE = -1
_FEWEST_WORDS = 3  # of a state to which words were added
_MOST_ADDED = 12
_FEWEST_QUOTED = 8
_RUN = 13  # words
_LONG = 300  # words; two states that are longer must share a tenth of their runs, since forms repeat whole sentences
_BOILERPLATE_LIMITS = (10, 100)
_RAREST = 6  # words by which a state is found, before it is compared in full
_CROWD = 12  # states that may share a path; where more do, it goes on for as many words
_DEEPEST = 256
_BLOCK = 1 << 17  # states that are indexed at once, unless more than that are looked up
_RUNS_AT_ONCE = 1 << 22
_MOST_PARTS = 16
_LAST = np.uint32(2**32 - 1)  # it stands after a state's words

Pairs = Iterator[tuple[np.ndarray, np.ndarray]]


class _Lookup:
    """Sorted hashes. A table of their first bits turns most other hashes away before any search."""

    def __init__(self, keys: np.ndarray) -> None:
        self.keys = keys
        self._shift = np.uint64(64 - len(keys).bit_length() - 3)
        self._may_hold = np.zeros(1 << (64 - int(self._shift)), bool)
        self._may_hold[(keys >> self._shift).view(np.int64)] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the places of the hashes that are known, and for each its first place among the keys."""
        tried = np.flatnonzero(self._may_hold[(hashes >> self._shift).view(np.int64)])
        slots = np.minimum(np.searchsorted(self.keys, hashes[tried]), len(self.keys) - 1)
        is_known = self.keys[slots] == hashes[tried]
        return tried[is_known], slots[is_known]

    def find_all(self, hashes: np.ndarray) -> Pairs:
        """Do as `find`, but with every place of a key that comes several times, and for some hashes at a time."""
        places, slots = self.find(hashes)
        sizes = np.searchsorted(self.keys, hashes[places], "right") - slots
        for batch in batches(sizes):
            yield np.repeat(places[batch], sizes[batch]), ranges(slots[batch], sizes[batch])


def _end_to_end(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    ours, theirs = zip(*pairs)
    return np.concatenate(ours), np.concatenate(theirs)


def _firsts(keys: np.ndarray) -> np.ndarray:
    """Return for each key the place where it first comes."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]


def _rarest(words: Words, frequencies: np.ndarray, width: int) -> np.ndarray:
    """Return a row for each state, with so many of its words as 32 bits each, the rarest first."""
    keys = words.hashes >> np.uint64(32)
    keys |= frequencies[keys % np.uint64(len(frequencies))] << np.uint64(32)
    keys |= np.repeat(np.arange(len(words.counts), dtype=np.uint64) << np.uint64(48), words.counts)
    keys.sort()
    places = np.minimum(words.starts[:, None] + np.arange(width), len(keys) - 1)
    return np.where(np.arange(width) < words.counts[:, None], keys[places].astype(np.uint32), _LAST)


def _is_within(shorter: np.ndarray, longer: np.ndarray) -> bool:
    rest = iter(longer.data)
    return all(word in rest for word in shorter.data)


class _Tree:
    """States as paths of words: first the rarest few, and then, as long as many share a path, the words in order.

    If a state is another with a few words added, then each part of the other's path is its own with at most as many
    words left out. So it need only walk down every such path, and be compared with the states that end there.
    """

    def __init__(self, stored: StoredWords, states: np.ndarray) -> None:
        states = states[np.argsort(stored.counts[states], kind="stable")]
        seen = np.zeros(min(1 << 22, int(stored.counts[states].sum())), np.int64)
        for _, words in stored.read(states):
            np.add.at(seen, (words.hashes >> np.uint64(32)) % np.uint64(len(seen)), 1)
        self._stored = stored
        self._frequencies = (1000 * np.log1p(seen)).astype(np.uint64)  # in 16 bits
        self._levels: list[tuple[_Lookup, np.ndarray]] = []  # the nodes, and the fewest words of a state below each
        rarest = np.concatenate([_rarest(words, self._frequencies, _RAREST) for _, words in stored.read(states)])
        paths = np.zeros(len(states), np.uint64)
        depths = np.full(len(states), _RAREST)
        while len(going := np.flatnonzero(depths > (depth := len(self._levels)))):
            word = rarest[:, depth] if depth < _RAREST else stored.at(states[going], depth - _RAREST)
            paths[going] = mixed(paths[going] + word + np.uint64(1))
            nodes, first, inverse, sizes = np.unique(paths[going], True, True, True)
            self._levels.append((_Lookup(nodes), stored.counts[states[going[first]]]))
            if _RAREST - 1 <= depth < _DEEPEST:
                depths[going[sizes[inverse] > _CROWD]] = depth + _CROWD
        self._ends = _Lookup(np.sort(paths))
        self._ending = states[np.argsort(paths)]

    def candidates(self, states: np.ndarray, words: Words) -> Pairs:
        """Yield pairs of a state in the tree and one of these, which may be it with words added."""
        rarest = _rarest(words, self._frequencies, _RAREST + _MOST_ADDED)
        most_added = np.minimum(words.counts // 2, _MOST_ADDED)
        none = np.zeros(len(states), np.int64)
        walks = [(0, np.arange(len(states)), none.view(np.uint64), none, most_added)]
        while walks:
            depth, walkers, paths, skipped, allowed = walks.pop()
            for places, slots in self._ends.find_all(paths):
                added = words.counts[walkers[places]] - self._stored.counts[self._ending[slots]]
                fits = (added > 0) & (added <= allowed[places])
                yield self._ending[slots[fits]], states[walkers[places[fits]]]
            if depth == len(self._levels):
                continue
            skipped = skipped * (depth != _RAREST)
            origins = np.repeat(np.arange(len(walkers)), allowed - skipped + 1)
            skips = ranges(skipped, allowed - skipped + 1)
            walkers = walkers[origins]
            if depth < _RAREST:
                word = rarest[walkers, depth + skips]
            else:
                word = self._stored.at(states[walkers], depth - _RAREST + skips)
            paths = mixed(paths[origins] + word + np.uint64(1))
            level, fewest = self._levels[depth]
            found, slots = level.find(paths)
            # Of two ways to one node, the one that leaves out less can go wherever the other can.
            first = np.unique(paths[found] + walkers[found].view(np.uint64), return_index=True)[1]
            found = found[first]
            allowed = np.minimum(most_added[walkers[found]], words.counts[walkers[found]] - fewest[slots[first]])
            fitting = np.flatnonzero(np.maximum(skips[found], 1) <= allowed)
            for batch in batches(allowed[fitting]):
                going = found[fitting[batch]]
                walks.append((depth + 1, walkers[going], paths[going], skips[going], allowed[fitting[batch]]))


def _with_words_added(stored: StoredWords, shorter: np.ndarray, longer: np.ndarray) -> Pairs:
    """Yield the pairs in which the longer state is the shorter with a few words added."""
    shorter = shorter[stored.counts[shorter] >= _FEWEST_WORDS]
    if not len(shorter):
        return
    tree = _Tree(stored, shorter)
    for states, words in stored.read(longer):
        for ours, theirs in tree.candidates(states, words):
            is_copy = np.fromiter(map(_is_within, map(stored.of, ours), map(stored.of, theirs)), bool)
            yield ours[is_copy], theirs[is_copy]


def _quoted(stored: StoredWords, digests: np.ndarray, shorter: np.ndarray, longer: np.ndarray) -> Pairs:
    """Yield the pairs in which the longer state holds the shorter one whole.

    Wherever a state's opening words come, the text from there is tried at each length that such a state has.
    """
    shorter = shorter[stored.counts[shorter] >= _FEWEST_QUOTED]
    if not len(shorter):
        return
    shorter = shorter[np.argsort(digests[shorter])]
    wholes = _Lookup(digests[shorter])
    keys = np.concatenate(
        [SpanHasher(words.hashes).hashes(words.starts, _FEWEST_QUOTED) for _, words in stored.read(shorter)]
    )
    distinct = np.unique(keys + stored.counts[shorter].view(np.uint64), return_index=True)[1]
    order = distinct[np.argsort(keys[distinct])]
    openings = _Lookup(keys[order])
    for states, words in stored.read(longer):
        spans = SpanHasher(words.hashes)
        stops = np.cumsum(words.counts)
        for hashes, starts in words.runs(_FEWEST_QUOTED):
            for places, slots in openings.find_all(hashes):
                sizes = stored.counts[shorter[order[slots]]]
                owners = words.owners(starts[places])
                fits = (starts[places] + sizes <= stops[owners]) & (sizes < words.counts[owners])
                found, slots = wholes.find(spans.hashes(starts[places[fits]], sizes[fits]))
                yield shorter[slots], states[owners[fits][found]]


def _most_sharing(states: np.ndarray | int) -> np.ndarray:
    """Return how many of so many states may have a run that is not boilerplate."""
    return np.clip(np.sqrt(states), *_BOILERPLATE_LIMITS)


def _distinct(hashes: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first = np.unique(hashes + owners.view(np.uint64), return_index=True)[1]
    return hashes[first], owners[first]


def _runs_of(stored: StoredWords, states: np.ndarray, part: int, parts: int) -> Pairs:
    """Yield the runs whose hashes fall in one of so many parts, once for each state that has them."""
    for some, words in stored.read(states):
        pieces = []
        for hashes, starts in words.runs(_RUN):
            is_chosen = hashes % np.uint64(parts) == part
            pieces.append(_distinct(hashes[is_chosen], some[words.owners(starts[is_chosen])]))
        yield _distinct(*_end_to_end(pieces))


def _sort_runs(stored: StoredWords, states: np.ndarray, sources: np.ndarray, is_focus: np.ndarray) -> list[_Lookup]:
    """Return the runs that are boilerplate, and those that a state in focus shares with any other.

    The runs are counted in parts, so that they need not all be in memory.
    """
    most_in_source = np.zeros(len(sources))
    _, inverse, sizes = np.unique(sources[states], return_inverse=True, return_counts=True)
    most_in_source[states] = _most_sharing(sizes)[inverse]
    parts = min(_MOST_PARTS, 1 + int(np.maximum(stored.counts[states] - _RUN, 0).sum()) // _RUNS_AT_ONCE)
    boilerplate = []
    shared = []
    for part in range(parts):
        hashes, holders = _end_to_end(_runs_of(stored, states, part, parts))
        runs, counts = np.unique(hashes, return_counts=True)
        boilerplate.append(runs[counts > _most_sharing(len(states))])
        shared.append(np.intersect1d(runs[counts > 1], hashes[is_focus[holders]]))
        common = _Lookup(runs[counts > _BOILERPLATE_LIMITS[0]]).find(hashes)[0]
        _, first, counts = np.unique(hashes[common] + sources[holders[common]], return_index=True, return_counts=True)
        boilerplate.append(hashes[common[first]][counts > most_in_source[holders[common[first]]]])
    return [_Lookup(np.unique(np.concatenate(runs))) for runs in (boilerplate, shared)]


def _sharing_runs(stored: StoredWords, states: np.ndarray, sources: np.ndarray, is_focus: np.ndarray) -> Pairs:
    """Yield the pairs that share enough runs, in which no word of either state is part of boilerplate."""
    boilerplate, shared = _sort_runs(stored, states, sources, is_focus)
    if not len(shared.keys):
        return
    rows = []
    for some, words in stored.read(states):
        common = np.concatenate([starts[boilerplate.find(hashes)[0]] for hashes, starts in words.runs(_RUN)])
        row = sparse.csr_matrix((len(some), len(shared.keys)), dtype=bool)
        for hashes, starts in words.runs(_RUN):
            places, slots = shared.find(hashes)
            starts = starts[places]
            is_clear = np.searchsorted(common, starts - _RUN, "right") == np.searchsorted(common, starts + _RUN)
            row += sparse.csr_matrix((is_clear, (words.owners(starts), slots)), row.shape)
        rows.append(row)
    runs_of = sparse.vstack(rows, "csr", np.int32)
    holders_of = runs_of.T.tocsr()
    focus = np.flatnonzero(is_focus[states])
    for batch in batches(np.diff(runs_of.indptr)[focus]):
        in_common = (runs_of[focus[batch]] @ holders_of).tocoo()
        ours = states[focus[batch][in_common.row]]
        theirs = states[in_common.col]
        fewer = np.minimum(stored.counts[ours], stored.counts[theirs])
        is_enough = (fewer <= _LONG) | (10 * in_common.data >= fewer)
        yield ours[is_enough], theirs[is_enough]


def _pairs(states: States, rows: np.ndarray, is_focus: np.ndarray) -> Pairs:
    """Yield near copies as places in `rows`: at least every pair in which one is in focus.

    The first of the states that have the same words stands for them all.
    """
    whole = states.stored()
    stored = StoredWords(whole.hashes, whole.starts[rows], whole.counts[rows])
    digests = np.asarray(states.digests)[rows]
    sources = np.asarray(states.sources).view(np.uint64)[rows]
    same = _firsts(digests)
    is_focus = np.isin(same, same[is_focus])
    distinct = np.unique(same)
    focus = distinct[is_focus[distinct]]
    others = distinct[~is_focus[distinct]]
    blocks = np.array_split(others, max(1, math.ceil(len(others) / max(_BLOCK, len(focus)))))
    searches = [_sharing_runs(stored, np.unique(_firsts(digests + sources)), sources, is_focus)]
    for shorter, longer in [(focus, distinct), *((block, focus) for block in blocks)]:
        searches += [_with_words_added(stored, shorter, longer), _quoted(stored, digests, shorter, longer)]
    return ((same[ours], same[theirs]) for ours, theirs in itertools.chain(*searches))


def originals(states: States, ranks: np.ndarray) -> np.ndarray:
    """Return for each state one of a higher rank that it nearly copies, or `NONE`.

    A state whose rank is `NONE` plays no part, and nor does a blank one.
    """
    states.flush()
    found = np.full(len(ranks), NONE)
    rows = np.flatnonzero((ranks != NONE) & (np.asarray(states.counts) > 0))
    rows = rows[np.argsort(-ranks[rows], kind="stable")]  # so the first of any states is one of the highest rank
    ranks = ranks[rows]
    if not len(rows) or ranks[0] == ranks[-1]:
        return found
    nearest = np.arange(len(rows))
    for ours, theirs in _pairs(states, rows, ranks != np.bincount(ranks).argmax()):
        np.minimum.at(nearest, ours, theirs)
        np.minimum.at(nearest, theirs, ours)
    same = _firsts(np.asarray(states.digests)[rows])
    for matches in (nearest[same], _firsts(np.asarray(states.unordered)[rows]), same):
        is_higher = ranks[matches] > ranks
        found[rows[is_higher]] = rows[matches[is_higher]]
    return found


def units(states: States, groups: np.ndarray) -> np.ndarray:
    """Return for each state the first one that it is joined to, directly or through others.

    Near copies are joined, and so are the states that have the same number in `groups`.
    """
    states.flush()
    everything = np.arange(len(states.counts))
    rows = np.flatnonzero(states.counts)
    links = [(everything, _firsts(groups))]
    links += [(rows, rows[_firsts(np.asarray(keys)[rows])]) for keys in (states.digests, states.unordered)]
    waiting = 0
    for ours, theirs in _pairs(states, rows, np.ones(len(rows), bool)) if len(rows) else ():
        links.append((rows[ours], rows[theirs]))
        waiting += len(ours)
        if waiting > max(_BLOCK, len(everything)):  # there can be far more pairs than states
            links = [(everything, _joined(links, len(everything)))]
            waiting = 0
    return _joined(links, len(everything))


def _joined(links: list[tuple[np.ndarray, np.ndarray]], count: int) -> np.ndarray:
    ours, theirs = _end_to_end(links)
    graph = sparse.coo_matrix((np.ones(len(ours), bool), (ours, theirs)), (count, count))
    return _firsts(connected_components(graph, directed=False)[1])
