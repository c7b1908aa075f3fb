"""Lets a bi-encoder learn from rows that have no label. The method is in `modeling.biencoder.propagation`."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from datasets import Dataset

from ... import ragged
from ...collator import JevCollator
from ...layouts.markers import CHOICE
from ...layouts.spans import find_spans
from ...model import PackedDecisionModel
from .frozen import Frozen, fit_of, read_frozen
from .propagation import Pool
from .readout import head_of, text_reader

MOST_STATES = 10_000
FEWEST_STATES = 100
_FEWEST_LABELS = 10


def _with_gold(sequences: pa.Table, gold: np.ndarray) -> Dataset:
    column = ragged.as_lists(gold.astype(np.float32), ragged.lengths_of(sequences["gold"]))
    return Dataset(sequences.set_column(sequences.column_names.index("gold"), "gold", column), fingerprint="pool")


class Unlabelled:
    """Gives `frozen` a pool for each choice that the unlabelled `sequences` help with."""

    def __init__(self, model: PackedDecisionModel, collator: JevCollator, frozen: Frozen, sequences: pa.Table) -> None:
        self._sequences = sequences
        self._fit = fit_of(head_of(model), frozen)
        self._numbers = list[np.ndarray]()
        self._counts = find_spans(ragged.values_of(sequences["input_ids"]), collator.processor.markers, False)[-1]
        is_choice = ragged.values_of(sequences["question_types"]) == CHOICE
        read_pool = read_frozen(text_reader(model), collator, _with_gold(sequences, np.repeat(is_choice, self._counts)))
        self._pools = frozen.pools
        if read_pool is None:
            return
        labelled = frozen.problem
        pairs = np.searchsorted(frozen.keys, read_pool.keys).clip(max=len(frozen.keys) - 1)
        unlabelled = replace(
            read_pool.problem, pairs=np.where(frozen.keys[pairs] == read_pool.keys, pairs, -1)[read_pool.problem.pairs]
        )
        for group in np.unique(labelled.groups[frozen.kinds == CHOICE]):
            of_question = labelled.select(labelled.groups == group)
            asks = ragged.sums(~np.isin(unlabelled.pairs, of_question.pairs), unlabelled.counts) == 0
            if asks.sum() >= FEWEST_STATES and len(of_question.counts) >= _FEWEST_LABELS:
                other = unlabelled.select(asks)
                if (pool := Pool(of_question, replace(other, groups=other.groups * 0 + group))).helps(self._fit):
                    self._pools.append(pool)
                    self._numbers.append(read_pool.numbers[asks])

    def sequences(self) -> Dataset:
        """Return the sequences that got a pseudo-label."""
        gold = np.zeros(self._counts.sum())
        starts = ragged.offsets_of(self._counts)
        for pool, numbers in zip(self._pools, self._numbers):
            guessed = pool.pseudo_labelled(np.ones(len(pool.labelled.counts), bool), self._fit)
            gold[ragged.ranges(starts[numbers], self._counts[numbers])] = guessed.targets
        kept = ragged.sums(gold, ragged.lengths_of(self._sequences["gold"])) > 0
        return Dataset(_with_gold(self._sequences, gold).data.table.filter(kept))
