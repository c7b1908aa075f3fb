"""Fits the head's table on the vectors of an encoder that stays as it is, and cross-validates that fit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from jev_dataset.records.record import Split, in_parts

from ... import ragged
from ...collator import JevCollator
from ...encoding.spans import CHOICE
from ...evaluation.fitting import best_scale
from ...packing import as_one_pack
from .head import SimilarityHead, TextReader, state_vectors
from .logistic import Problem, fit_weights
from .propagation import Fit, Pool
from .texts import QuestionBatch, parse_batch

_SEQUENCES = 50_000  # the sample ends at whichever of these three limits comes first
_OPTIONS = 8_000_000
_PASSAGES = 300_000
_MOST_PAIRS = 8192
_BATCH = 256
_PSEUDO_STRENGTH = 0.5  # of the penalty, since some pseudo-labels are wrong
_PRIOR_SHARE = 0.4  # of the scale that suits the texts alone; with few labels, a stronger prior did worse


@dataclass
class Frozen:
    """The labelled questions whose options repeat, about states that are vectors.

    Attributes:
        keys, meanings, instructions: For each pair: its key, what its text means as weights, and its question's vector.
        numbers, kinds: For each of the problem's questions: its place among all that were read, and its type.
        sequences, covered: How many sequences were read, and the share of labelled questions that are here.
        pools: Unlabelled states for some of the questions. Every fit adds their pseudo-labels.
    """

    problem: Problem
    keys: np.ndarray
    meanings: torch.Tensor
    instructions: torch.Tensor
    numbers: np.ndarray
    kinds: np.ndarray
    sequences: int
    covered: float
    pools: list[Pool] = field(default_factory=list)


def _sample(encoded: Split, collator: JevCollator) -> Iterator[tuple[QuestionBatch, np.ndarray, int]]:
    """Yield batches of questions, with their number of sequences.

    Each option has three numbers: its target, its question's weight, and its class's.
    """
    sequences = options = passages = 0
    for table in in_parts(encoded.with_format("arrow").iter(_BATCH)):
        asked = parse_batch(batch := collator([as_one_pack(table)]))
        weights = batch["weights"].gather(1, batch["decide_index"])
        numbers = torch.stack([batch["targets"], weights, batch.get("class_weights", torch.ones_like(weights))])
        yield asked, numbers[:, batch["option_index"] >= 0].numpy(), len(table)
        sequences = sequences + len(table)
        options = options + len(asked.options)
        passages += len(asked.passages)
        if sequences >= _SEQUENCES or options >= _OPTIONS or passages >= _PASSAGES:
            return


def _repeated_pairs(encoded: Split, collator: JevCollator, fewest: int) -> np.ndarray:
    """Return the sorted keys of the pairs that labelled questions offer so often; of too many, the commonest."""
    offered = [
        asked.pairs[(ragged.sums(targets * weights, asked.counts) > 0)[asked.question_of]]
        for asked, (targets, weights, _), _ in _sample(encoded, collator)
    ]
    keys, counts = np.unique(np.concatenate(offered), return_counts=True)
    return np.sort(keys[np.argsort(-counts, kind="stable")[: min(_MOST_PAIRS, (counts >= fewest).sum())]])


@torch.no_grad()
def read_frozen(reader: TextReader, collator: JevCollator, encoded: Split, fewest: int = 2) -> Frozen | None:
    """Read the states' vectors in one pass.

    Return None if no question has only options that are offered `fewest` times.
    """
    if not len(keys := _repeated_pairs(encoded, collator, fewest)):
        return None
    meanings = torch.zeros(len(keys), reader.head.size + 1)
    is_read = np.zeros(len(keys), bool)
    instructions = torch.zeros(len(keys), reader.head.size)
    vectors = []
    columns = []
    states = 0
    sequences = 0
    labelled = 0
    for asked, numbers, size in _sample(encoded, collator):
        has_label = ragged.sums(numbers[0] * numbers[1], asked.counts) > 0
        pairs = np.searchsorted(keys, asked.pairs).clip(max=len(keys) - 1)
        kept = has_label & (ragged.sums(keys[pairs] != asked.pairs, asked.counts) == 0)
        unread = np.flatnonzero((keys[pairs] == asked.pairs) & ~is_read[pairs])
        unread = unread[np.unique(pairs[unread], return_index=True)[1]]
        opens = np.diff(asked.states[kept], prepend=-1) != 0
        own_states = asked.states[kept][opens]
        state_texts = asked.passages_of(own_states)
        vector_of = reader.vectors(asked.texts, np.union1d(state_texts, reader.head.texts_needed(asked, unread)))
        instructions[pairs[unread]] = vector_of(asked.instructions[asked.question_of[unread]]).float().cpu()
        meanings[pairs[unread]] = reader.head.meanings(asked, unread, vector_of).float().cpu()
        is_read[pairs[unread]] = True
        vectors.append(vector_of(state_texts).cpu())
        shown = kept[asked.question_of]
        groups = asked.texts.keys[asked.instructions] + asked.kinds.astype(np.uint64)
        per_question = (states + np.cumsum(opens) - 1, asked.counts[kept], groups[kept], asked.kinds[kept])
        columns.append((*per_question, kept, pairs[shown], numbers.T[shown], asked.passage_counts[own_states]))
        states = states + len(own_states)
        sequences = sequences + size
        labelled = labelled + int(has_label.sum())
    state_of, counts, groups, kinds, kept, pairs, numbers, sizes = map(np.concatenate, zip(*columns))
    if not kept.any():
        return None
    used, pairs = np.unique(pairs, return_inverse=True)
    passages = torch.cat(vectors)
    groups = np.unique(groups, return_inverse=True)[1]
    targets, weights, class_weights = numbers.T.copy()
    problem = Problem(state_vectors(passages, sizes), state_of, counts, groups, pairs, targets)
    if (numbers[:, 1:] != 1).any():
        problem = replace(problem, emphasis=weights * class_weights)
    of_pairs = (keys[used], meanings[used], instructions[used])
    problem = reader.head.as_problem(problem, passages, sizes)
    return Frozen(problem, *of_pairs, np.flatnonzero(kept), kinds, sequences, len(counts) / labelled)


def _prior(head: SimilarityHead, frozen: Frozen, chosen: np.ndarray) -> tuple[torch.Tensor, float]:
    """Return each option's text, or the weights that the head has for it; and the log of the scale that suits the
    texts.
    """
    log_scale = head.log_scale.detach().float().cpu()
    choices = chosen & (frozen.kinds == CHOICE)
    if choices.any():
        problem = frozen.problem.select(choices)
        logits = problem.biased_logits(frozen.meanings)
        scale = best_scale(lambda factor: float(problem.losses(factor * logits)[1] @ logits), 1, 200, 10)
        log_scale = torch.tensor(math.log(scale))
    prior = head.as_rows(_PRIOR_SHARE * log_scale.exp().item() * frozen.meanings, frozen.instructions)
    _, new, old = np.intersect1d(frozen.keys, head.keys[1:].cpu().numpy(), return_indices=True)
    prior[new] = head.table[1:].detach().float().cpu()[old]
    return prior, log_scale.item()


def fit_of(head: SimilarityHead, frozen: Frozen) -> Fit:
    return partial(fit_weights, prior=_prior(head, frozen, np.ones(len(frozen.kinds), bool))[0])


def _fit(head: SimilarityHead, frozen: Frozen, chosen: np.ndarray) -> tuple[torch.Tensor, float]:
    """Return the weights for the chosen questions, and the log of the texts' scale."""
    prior, log_scale = _prior(head, frozen, chosen)
    weights = frozen.problem.select(chosen).fit(prior) if chosen.any() else prior
    for pool in frozen.pools:
        if (in_pool := chosen[frozen.problem.groups == pool.labelled.groups[0]]).any():
            more = pool.pseudo_labelled(in_pool, partial(fit_weights, prior=prior))
            both = Problem.join(
                [pool.labelled.select(in_pool), more.select(ragged.sums(more.targets, more.counts) > 0)]
            )
            rows = torch.from_numpy(np.unique(both.pairs))
            weights[rows] = (weights + fit_weights(both, prior, _PSEUDO_STRENGTH))[rows] / 2
    return weights, log_scale


def fit_table(head: SimilarityHead, frozen: Frozen) -> None:
    weights, log_scale = _fit(head, frozen, np.ones(len(frozen.kinds), bool))
    head.update_table(frozen.keys, weights)
    head.log_scale.data.fill_(log_scale)


def cross_validate(
    head: SimilarityHead, frozen: Frozen, folds: np.ndarray, trusted: np.ndarray | bool = True
) -> np.ndarray:
    """Return each option's logit, from a fit on the trusted questions of the other folds. The head stays as it is."""
    logits = np.zeros(len(frozen.problem.pairs))
    for fold in np.unique(folds):
        weights, _ = _fit(head, frozen, (folds != fold) & trusted)
        held = folds == fold
        logits[np.repeat(held, frozen.problem.counts)] = frozen.problem.select(held).biased_logits(weights)
    return logits
