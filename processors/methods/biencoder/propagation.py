"""Pseudo-labels for unlabelled states, by label propagation over a graph of nearest neighbours.

A `Pool` multiplies two guesses: the labels as they spread through the graph, and the head's own answers smoothed over
it. A `Clustering` needs no labels, since it starts from the options' own texts.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import sparse
from scipy.special import softmax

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
_SCALE = 30.0  # from a cosine to the logit of a first guess
_NAME_SHARE = 0.5  # of an option's own text, beside the mean of its states
_LABEL_REACH = 20.0  # the weight of a label among its neighbours, where a guess has 1
_LABEL_WEIGHT = 5.0  # and in the mean


@torch.autocast("cpu", enabled=False)
def _graph(vectors: torch.Tensor) -> sparse.csr_array:
    """Return the graph of neighbours. It is symmetric and normalised, with the cube of the cosine on each edge."""
    count = min(_NEIGHBOURS + 1, len(vectors))
    size = len(vectors)
    nearest = [(part @ vectors.T).topk(count) for part in vectors.split(_ROWS)]
    cosines, others = (torch.cat(parts)[:, 1:].flatten().numpy() for parts in zip(*nearest))
    edges = sparse.csr_array((cosines.clip(0) ** 3, others, np.arange(size + 1) * (count - 1)), (size, size))
    scale = sparse.diags_array(((edges + edges.T).sum(1) + 1e-9) ** -0.5)
    return scale @ (edges + edges.T) @ scale


def _propagated(graph: sparse.csr_array, start: np.ndarray, share: float) -> np.ndarray:
    spread = start
    for _ in range(_ROUNDS):
        spread = share * (graph @ spread) + (1 - share) * start
    return (spread + 1e-9) / (spread + 1e-9).sum(1, keepdims=True)


def dense(problem: Problem, pairs: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return a matrix of `[questions, pairs]`, from a value for each option."""
    matrix = np.zeros((len(problem.counts), len(pairs)), np.float32)
    matrix[ragged.owners(problem.counts), np.searchsorted(pairs, problem.pairs)] = values
    return matrix


@dataclass
class Pool:
    """The labelled and the unlabelled askings of one choice. Both number their pairs alike."""

    labelled: Problem
    unlabelled: Problem

    def __post_init__(self) -> None:
        self._pairs = np.unique(self.labelled.pairs)
        self._graph = _graph(
            torch.cat([problem.vectors[problem.states] for problem in (self.labelled, self.unlabelled)])
        )
        self._labels = dense(self.labelled, self._pairs, self.labelled.targets)

    def _guesses(self, chosen: np.ndarray, fit: Fit) -> tuple[np.ndarray, np.ndarray]:
        """Return for every state: the answers of a head that saw only the `chosen` labels, and the better guess."""
        both = Problem.join([self.labelled, self.unlabelled])
        known = np.flatnonzero(chosen)
        log_probs = ragged.log_softmax(both.biased_logits(fit(self.labelled.select(chosen))), both.counts)
        by_head = dense(both, self._pairs, np.exp(log_probs))
        labels = by_head * 0
        answers = by_head.copy()
        labels[known] = self._labels[known]
        answers[known] = 5 * self._labels[known]
        guess = _propagated(self._graph, labels, _SPREAD) * _propagated(self._graph, answers, _SMOOTHING)
        return by_head, guess / guess.sum(1, keepdims=True)

    def helps(self, fit: Fit) -> bool:
        """Tell whether the guess is right at least as often as the head, on labelled states that both were not shown.

        It is not where neighbours share a topic and the question asks of something else, such as tone.
        """
        folds = np.argsort(np.argsort(self._labels.argmax(1), kind="stable")) % _FOLDS
        gain = 0.0
        for fold in np.unique(folds):
            held = np.flatnonzero(folds == fold)
            plain, guess = (
                self._labels[held, guessed[held].argmax(1)] for guessed in self._guesses(folds != fold, fit)
            )
            gain += (guess - plain).sum()
        return gain >= 0

    def pseudo_labelled(self, chosen: np.ndarray, fit: Fit) -> Problem:
        """Return the unlabelled askings, of which the surest have targets. They keep about the labelled ones' mix."""
        guess = self._guesses(chosen, fit)[1][len(chosen) :]
        best = guess.argmax(1)
        mix = self._labels[chosen].sum(0) + 1
        counts = np.bincount(best, minlength=len(mix))
        targets = guess * 0
        for option, count in enumerate(_KEPT * np.minimum(counts, _EXCESS * mix * np.median(counts / mix))):
            members = np.flatnonzero(best == option)
            targets[members[np.argsort(-guess[members, option], kind="stable")[: int(count)]], option] = 1
        places = ragged.owners(self.unlabelled.counts), np.searchsorted(self._pairs, self.unlabelled.pairs)
        return replace(self.unlabelled, targets=targets[places])


@dataclass
class Clustering:
    """One choice, asked of states of which few or none have a target. Every vector has unit length.

    Attributes:
        vectors, names: Those of the states, and those of the options' own texts.
        known: The targets, `[states, options]`. A state that has none has zeros.
    """

    vectors: np.ndarray
    names: np.ndarray
    known: np.ndarray

    def __post_init__(self) -> None:
        self._graph = _graph(torch.from_numpy(self.vectors))

    def agreement(self) -> float:
        """Return how often neighbours are nearest to the same option's text, from 0 for chance to 1 for always."""
        nearest = (self.vectors @ self.names.T).argmax(1)
        one, other = self._graph.nonzero()
        chance = np.square(np.bincount(nearest) / len(nearest)).sum()
        return float(((nearest[one] == nearest[other]).mean() - chance) / max(1 - chance, 1e-9))

    def fit(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each option's vector, moved to where its states lie; and the guesses that moved it.

        The options are not evened out, since that does great harm where some are far commoner than others.
        """
        is_known = self.known.any(1, keepdims=True)
        centres = self.names
        for _ in range(2):
            first = np.where(is_known, _LABEL_REACH * self.known, softmax(_SCALE * self.vectors @ centres.T, 1))
            guesses = _unit(_propagated(self._graph, first, _SMOOTHING) ** 2, 1)
            weights = np.where(is_known, _LABEL_WEIGHT * self.known, guesses)
            centres = _unit(_unit(weights.T @ self.vectors) + _NAME_SHARE * self.names)
        return centres, guesses


def _unit(rows: np.ndarray, order: int = 2) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, order, axis=1, keepdims=True), 1e-30)
