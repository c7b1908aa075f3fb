"""Pseudo-labels for unlabelled states, by label propagation over a graph of nearest neighbours.

Two guesses are multiplied: the labels as they spread through the graph, and the head's own answers smoothed over it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import sparse

from ... import ragged
from .logistic import Problem

Fit = Callable[[Problem], torch.Tensor]

_NEIGHBOURS = 10
_ROUNDS = 20
_ROWS = 1000
_SPREAD = 0.9  # the share that comes from the neighbours in the first guess
_SMOOTHING = 0.8  # and in the second
_KEPT = 0.8  # the share of an option's pseudo-labels that is kept
_EXCESS = 1.25  # how far an option may outgrow the rest
_FOLDS = 5


def _graph(vectors: torch.Tensor) -> sparse.csr_array:
    """Symmetric and normalised, with the cube of the cosine on each edge."""
    count = min(_NEIGHBOURS + 1, len(vectors))
    size = len(vectors)
    nearest = [(part @ vectors.T).topk(count) for part in vectors.split(_ROWS)]
    cosines, others = (torch.cat(each)[:, 1:].flatten().numpy() for each in zip(*nearest))
    edges = sparse.csr_array((cosines.clip(0) ** 3, others, np.arange(size + 1) * (count - 1)), (size, size))
    scale = sparse.diags_array(((edges + edges.T).sum(1) + 1e-9) ** -0.5)
    return scale @ (edges + edges.T) @ scale


def _propagated(graph: sparse.csr_array, start: np.ndarray, share: float) -> np.ndarray:
    found = start
    for _ in range(_ROUNDS):
        found = share * (graph @ found) + (1 - share) * start
    return (found + 1e-9) / (found + 1e-9).sum(1, keepdims=True)


def _dense(problem: Problem, pairs: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`[questions, pairs]`, from a value for each option."""
    found = np.zeros((len(problem.counts), len(pairs)), np.float32)
    found[ragged.owners(problem.counts), np.searchsorted(pairs, problem.pairs)] = values
    return found


@dataclass
class Pool:
    """The labelled and the unlabelled askings of one choice. Both number their pairs alike."""

    labelled: Problem
    unlabelled: Problem

    def __post_init__(self) -> None:
        self._pairs = np.unique(self.labelled.pairs)
        self._graph = _graph(torch.cat([each.vectors[each.states] for each in (self.labelled, self.unlabelled)]))
        self._labels = _dense(self.labelled, self._pairs, self.labelled.targets)

    def _guesses(self, chosen: np.ndarray, fit: Fit) -> tuple[np.ndarray, np.ndarray]:
        """For every state: the answers of a head that saw only the `chosen` labels, and the better guess."""
        both = Problem.join([self.labelled, self.unlabelled])
        known = np.flatnonzero(chosen)
        log_probs = ragged.log_softmax(both.biased_logits(fit(self.labelled.select(chosen))), both.counts)
        own = _dense(both, self._pairs, np.exp(log_probs))
        labels = own * 0
        answers = own.copy()
        labels[known] = self._labels[known]
        answers[known] = 5 * self._labels[known]
        guess = _propagated(self._graph, labels, _SPREAD) * _propagated(self._graph, answers, _SMOOTHING)
        return own, guess / guess.sum(1, keepdims=True)

    def helps(self, fit: Fit) -> bool:
        """Whether the guess is right at least as often as the head, on labelled states that both were not shown.

        It is not where neighbours share a topic and the question asks of something else, such as tone.
        """
        folds = np.argsort(np.argsort(self._labels.argmax(1), kind="stable")) % _FOLDS
        gain = 0.0
        for fold in np.unique(folds):
            held = np.flatnonzero(folds == fold)
            own, guess = (self._labels[held, each[held].argmax(1)] for each in self._guesses(folds != fold, fit))
            gain += (guess - own).sum()
        return gain >= 0

    def pseudo_labelled(self, chosen: np.ndarray, fit: Fit) -> Problem:
        """The unlabelled askings, of which the surest have targets. They keep about the labelled ones' mix."""
        guess = self._guesses(chosen, fit)[1][len(chosen) :]
        best = guess.argmax(1)
        mix = self._labels[chosen].sum(0) + 1
        counts = np.bincount(best, minlength=len(mix))
        targets = guess * 0
        for option, count in enumerate(_KEPT * np.minimum(counts, _EXCESS * mix * np.median(counts / mix))):
            own = np.flatnonzero(best == option)
            targets[own[np.argsort(-guess[own, option], kind="stable")[: int(count)]], option] = 1
        places = ragged.owners(self.unlabelled.counts), np.searchsorted(self._pairs, self.unlabelled.pairs)
        return replace(self.unlabelled, targets=targets[places])
