"""Finds near copies: states that are the same words, the same with a few added, or that share a long run of them.

docs/corpus.md states the rule. Only hashes are held, and only those of the smaller side.
"""

from collections.abc import Iterable

import numpy as np

from .words import Words

RUN = 13  # words; a shared run of this length makes a near copy, unless it touches boilerplate
_FEWEST_WORDS = 3  # a shorter state has only exact copies
_MOST_ADDED = 12
_ANCHORS = 8  # words or pairs of them by which a state is found, before the two are compared
_COMMON = 16  # one that more states have is no anchor
_BOILERPLATE_SHARE = 0.01  # of the states; a run that more of them share is boilerplate
_BOILERPLATE_LIMITS = (3, 100)
_SURELY_BOILERPLATE = 1000
_FILTER_BITS = 22
NONE = -1


class _Lookup:
    """Sorted hashes. A table of their first bits turns most other hashes away before any search."""

    def __init__(self, keys: np.ndarray) -> None:
        self.keys = keys
        self._shift = np.uint64(64 - max(_FILTER_BITS, len(keys).bit_length() + 3))
        self._may_hold = np.zeros(1 << (64 - int(self._shift)), bool)
        self._may_hold[(keys >> self._shift).view(np.int64)] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the places of the hashes that are known, and for each its first place among the keys."""
        tried = np.flatnonzero(self._may_hold[(hashes >> self._shift).view(np.int64)])
        slots = np.minimum(np.searchsorted(self.keys, hashes[tried]), len(self.keys) - 1)
        is_known = self.keys[slots] == hashes[tried]
        return tried[is_known], slots[is_known]


def _anchors_of(words: Words) -> tuple[np.ndarray, np.ndarray]:
    """Return each word joined with the next, and its place. A short state also has its words alone, since added ones
    may part all its pairs.
    """
    pairs, starts = words.runs(2)
    alone = np.flatnonzero(np.repeat(words.counts <= 2 * _ANCHORS, words.counts))
    places = np.concatenate([starts, alone])
    order = np.argsort(places, kind="stable")
    return np.concatenate([pairs, words.hashes[alone]])[order], places[order]


def _signatures(words: Words) -> np.ndarray:
    """Return 64 bits for each state. A state that holds all of another's words has all of its bits."""
    bits = np.append(np.uint64(1) << (words.hashes & np.uint64(63)), np.uint64(0))
    return np.bitwise_or.reduceat(bits, words.offsets[:-1])


def _is_within(shorter: np.ndarray, longer: np.ndarray) -> bool:
    rest = iter(longer.tolist())
    return all(word in rest for word in shorter.tolist())


def _distinct_counts(slots: np.ndarray, digests: np.ndarray, size: int) -> np.ndarray:
    """Return for each slot how many different digests come with it."""
    order = np.lexsort((digests, slots))
    is_new = np.ones(len(slots), bool)
    is_new[1:] = (np.diff(slots[order]) != 0) | (np.diff(digests[order]) != 0)
    return np.bincount(slots[order][is_new], minlength=size)


class CopyIndex:
    """The states that others are compared with, such as those of an evaluation set."""

    def __init__(self, words: Words) -> None:
        self._words = words
        self._offsets = words.offsets
        self._signatures = _signatures(words)
        owners = words.owners
        digests = words.digests()

        worded = np.flatnonzero(words.counts)
        keys, first = np.unique(digests[worded], return_index=True)
        self._wholes = _Lookup(keys)
        self._whole_owners = worded[first]
        is_first = np.isin(owners, self._whole_owners)  # a state that comes again adds nothing

        hashes, starts = words.runs(RUN)
        self._run_starts = starts[is_first[starts]]
        keys, self._run_slots = np.unique(hashes[is_first[starts]], return_inverse=True)
        self._runs = _Lookup(keys)
        self._run_owners = owners[self._run_starts]
        self._run_counts = _distinct_counts(self._run_slots, self._run_owners, len(keys))

        hashes, starts = _anchors_of(words)
        hashes = hashes[is_first[starts]]
        holders = owners[starts[is_first[starts]]]
        _, slots, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        hashes = hashes[counts[slots] <= _COMMON]
        holders = holders[counts[slots] <= _COMMON]
        strides = np.where(words.counts[holders] <= 2 * _ANCHORS, 1, -(-np.bincount(holders)[holders] // _ANCHORS))
        is_anchor = (np.arange(len(holders)) - np.searchsorted(holders, holders)) % strides == 0
        order = np.argsort(hashes[is_anchor], kind="stable")
        self._anchors = _Lookup(hashes[is_anchor][order])
        self._anchor_owners = holders[is_anchor][order]

    def _candidates(self, words: Words, owners: np.ndarray) -> np.ndarray:
        """Return the pairs of a state and an indexed one that share an anchor, and whose sizes and bits fit."""
        hashes, starts = _anchors_of(words)
        places, slots = self._anchors.find(hashes)
        sizes = np.searchsorted(self._anchors.keys, hashes[places], "right") - slots
        states = np.repeat(owners[starts[places]], sizes)
        others = self._anchor_owners[np.arange(sizes.sum()) + np.repeat(slots - (np.cumsum(sizes) - sizes), sizes)]
        shorter = np.minimum(words.counts[states], self._words.counts[others])
        added = words.counts[states] - self._words.counts[others]
        ours = _signatures(words)[states]
        theirs = self._signatures[others]
        fits = (added != 0) & (abs(added) <= np.minimum(shorter, _MOST_ADDED)) & (shorter >= _FEWEST_WORDS)
        fits &= (ours | theirs) == np.where(added > 0, ours, theirs)
        return np.unique(np.stack([states[fits], others[fits]], 1), axis=0)

    def _alike(self, words: Words, owners: np.ndarray, digests: np.ndarray) -> np.ndarray:
        """Return for each state an indexed one with the same words, or with a few more or fewer."""
        originals = np.full(len(words.counts), NONE)
        places, slots = self._wholes.find(digests)
        originals[places] = self._whole_owners[slots]
        offsets = words.offsets
        for state, other in self._candidates(words, owners).tolist():
            if originals[state] == NONE:
                ours = words.hashes[offsets[state] : offsets[state + 1]]
                theirs = self._words.hashes[self._offsets[other] : self._offsets[other + 1]]
                if _is_within(*sorted([ours, theirs], key=len)):
                    originals[state] = other
        return originals

    def _telling_runs(self, is_boilerplate: np.ndarray) -> np.ndarray:
        """Return for each run an indexed state in which none of its words is boilerplate."""
        starts = self._run_starts
        common = starts[is_boilerplate[self._run_slots]]
        is_clear = np.searchsorted(common, starts - RUN, "right") == np.searchsorted(common, starts + RUN)
        holders = np.full(len(is_boilerplate), NONE)
        holders[self._run_slots[is_clear]] = self._run_owners[is_clear]
        return holders

    def search(self, parts: Iterable[Words]) -> np.ndarray:
        """Return for each state of one source the number of an indexed state that it nearly copies, or `NONE`."""
        by_part = [np.zeros(0, np.int64)]
        shared = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.uint64))]
        seen = np.zeros(len(self._run_counts), np.int64)
        before = 0
        for words in parts:
            owners = words.owners
            digests = words.digests()
            by_part.append(self._alike(words, owners, digests))
            hashes, starts = words.runs(RUN)
            places, slots = self._runs.find(hashes)
            np.add.at(seen, slots, 1)
            is_open = seen[slots] <= _SURELY_BOILERPLATE
            states = owners[starts[places[is_open]]]
            shared.append((before + states, slots[is_open], digests[states]))
            before += len(words.counts)
        originals = np.concatenate(by_part)
        states, slots, digests = map(np.concatenate, zip(*shared))
        sharing = _distinct_counts(slots, digests, len(seen)) + self._run_counts - 1
        most = np.clip(_BOILERPLATE_SHARE * (before + len(self._words.counts)), *_BOILERPLATE_LIMITS)
        holders = self._telling_runs((sharing > most) | (seen > _SURELY_BOILERPLATE))[slots]
        is_new = (holders != NONE) & (originals[states] == NONE)
        originals[states[is_new]] = holders[is_new]
        return originals
