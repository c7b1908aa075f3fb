"""Fits the head's table on the vectors of an encoder that stays as it is, and cross-validates that fit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from jev_dataset.records.schema import Split

from ... import ragged
from ...batching.collator import JevCollator
from ...batching.packing import as_one_pack
from ...layouts.markers import CHOICE
from .head import SimilarityHead
from .logistic import Problem, best_scale, fit_weights
from .reading import TextReader
from .texts import QuestionBatch, parse_batch

_SEQUENCES, _OPTIONS = 50_000, 8_000_000  # the sample ends at whichever comes first
_MOST_PAIRS = 8192
_BATCH = 256
_PRIOR_SHARE = 0.4  # of the scale that suits the texts alone; with few labels, a stronger prior did worse


@dataclass
class Frozen:
    """The labelled questions whose options repeat, about states that are vectors.

    Attributes:
        keys, meanings: For each of the problem's pairs: its key, and what its text means, as weights.
        numbers, kinds: For each of the problem's questions: its place among all that were read, and its type.
        sequences, covered: How many sequences were read, and the share of labelled questions that are here.
    """

    problem: Problem
    keys: np.ndarray
    meanings: torch.Tensor
    numbers: np.ndarray
    kinds: np.ndarray
    sequences: int
    covered: float


def _sample(encoded: Split, collator: JevCollator) -> Iterator[tuple[QuestionBatch, np.ndarray, int]]:
    """Batches of questions, with their options' targets and their number of sequences."""
    sequences = options = 0
    for table in encoded.with_format("arrow").iter(_BATCH):
        asked = parse_batch(batch := collator([as_one_pack(table)]))
        yield asked, batch["targets"][batch["option_index"] >= 0].numpy(), len(table)
        sequences, options = sequences + len(table), options + len(asked.options)
        if sequences >= _SEQUENCES or options >= _OPTIONS:
            return


def _repeated_pairs(encoded: Split, collator: JevCollator, fewest: int) -> np.ndarray:
    """The sorted keys of the pairs that labelled questions offer so often; of too many, the commonest."""
    found = [
        asked.pairs[(ragged.sums(targets, asked.counts) > 0)[asked.question_of]]
        for asked, targets, _ in _sample(encoded, collator)
    ]
    keys, counts = np.unique(np.concatenate(found), return_counts=True)
    return np.sort(keys[np.argsort(-counts, kind="stable")[: min(_MOST_PAIRS, (counts >= fewest).sum())]])


@torch.no_grad()
def read_frozen(reader: TextReader, collator: JevCollator, encoded: Split, fewest: int = 2) -> Frozen | None:
    """One pass over the states. None if no question has only options that are offered `fewest` times."""
    if not len(keys := _repeated_pairs(encoded, collator, fewest)):
        return None
    meanings, is_read = torch.zeros(len(keys), reader.head.size + 1), np.zeros(len(keys), bool)
    vectors, columns, states, sequences, labelled = [], [], 0, 0, 0
    for asked, targets, size in _sample(encoded, collator):
        has_label = ragged.sums(targets, asked.counts) > 0
        pairs = np.searchsorted(keys, asked.pairs).clip(max=len(keys) - 1)
        kept = has_label & (ragged.sums(keys[pairs] != asked.pairs, asked.counts) == 0)
        unread = np.flatnonzero((keys[pairs] == asked.pairs) & ~is_read[pairs])
        unread = unread[np.unique(pairs[unread], return_index=True)[1]]
        # Each record gets a vector of its own, so that questions stay in the order of their states.
        opens = np.diff(asked.states[kept], prepend=-1) != 0
        own_states = asked.states[kept][opens]
        found = reader.vectors(asked.texts, np.union1d(own_states, reader.head.texts_needed(asked, unread)))
        meanings[pairs[unread]], is_read[pairs[unread]] = reader.head.meanings(asked, unread, found).float().cpu(), True
        vectors.append(found(own_states).cpu())
        shown, groups = kept[asked.question_of], asked.texts.keys[asked.instructions] + asked.kinds.astype(np.uint64)
        per_question = (states + np.cumsum(opens) - 1, asked.counts[kept], groups[kept], asked.kinds[kept])
        columns.append((*per_question, kept, pairs[shown], targets[shown]))
        states, sequences, labelled = states + len(own_states), sequences + size, labelled + int(has_label.sum())
    state_of, counts, groups, kinds, kept, pairs, targets = map(np.concatenate, zip(*columns))
    if not kept.any():
        return None
    used, pairs = np.unique(pairs, return_inverse=True)
    problem = Problem(torch.cat(vectors), state_of, counts, np.unique(groups, return_inverse=True)[1], pairs, targets)
    return Frozen(problem, keys[used], meanings[used], np.flatnonzero(kept), kinds, sequences, len(counts) / labelled)


@torch.autocast("cpu", enabled=False)
def _fit(head: SimilarityHead, frozen: Frozen, chosen: np.ndarray) -> tuple[torch.Tensor, float]:
    """The weights for the chosen questions, and the log of the scale that suits the texts alone.

    The prior is each option's text, or the weights that the head has for it already.
    """
    log_scale, choices = head.log_scale.detach().float().cpu(), chosen & (frozen.kinds == CHOICE)
    if choices.any():
        log_scale = torch.tensor(math.log(best_scale(frozen.problem.select(choices), frozen.meanings, 1, 200)))
    prior, old_keys = _PRIOR_SHARE * log_scale.exp().item() * frozen.meanings, head.keys[1:].cpu().numpy()
    _, new, old = np.intersect1d(frozen.keys, old_keys, return_indices=True)
    prior[new] = head.table[1:].detach().float().cpu()[old]
    with torch.enable_grad():
        return fit_weights(frozen.problem.select(chosen), prior) if chosen.any() else prior, log_scale.item()


def fit_table(head: SimilarityHead, frozen: Frozen) -> None:
    weights, log_scale = _fit(head, frozen, np.ones(len(frozen.kinds), bool))
    head.update_table(frozen.keys, weights)
    head.log_scale.data.fill_(log_scale)


def cross_validate(
    head: SimilarityHead, frozen: Frozen, folds: np.ndarray, trusted: np.ndarray | bool = True
) -> np.ndarray:
    """Each option's logit, from a fit on the trusted questions of the other folds. The head stays as it is."""
    logits = np.zeros(len(frozen.problem.pairs))
    for fold in np.unique(folds):
        weights, _ = _fit(head, frozen, (folds != fold) & trusted)
        held = folds == fold
        logits[np.repeat(held, frozen.problem.counts)] = frozen.problem.select(held).biased_logits(weights)
    return logits
