"""`fit_head`: fits a bi-encoder's table on the vectors of its backbone, which stays as it is."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from jev_dataset.errors import setting
from jev_dataset.records.schema import Split

from .. import ragged
from ..batching.collator import JevCollator
from ..batching.packing import as_one_pack
from ..encoding.jev import JevProcessor
from ..layouts.markers import CHOICE
from ..modeling.biencoder.logistic import Problem, best_scale, fit_lines
from ..modeling.biencoder.texts import Asked, find_asked
from ..modeling.model import PackedDecisionModel

_SEQUENCES, _OPTIONS = 50_000, 8_000_000  # the sample ends at whichever comes first
_MOST_PAIRS = 8192
_BATCH = 256
_PRIOR_SHARE = 0.4  # of the scale that suits the texts alone; with few labels, a stronger prior did worse


@dataclass(frozen=True)
class HeadFit:
    """How many sequences were read, how many options the table holds, and the share of questions that it covers."""

    sequences: int
    pairs: int
    covered: float


def _sample(encoded: Split, collator: JevCollator) -> Iterator[tuple[Asked, np.ndarray, int]]:
    """Batches of questions, with their options' targets and their number of sequences."""
    sequences = options = 0
    table: pa.Table
    for table in encoded.with_format("arrow").iter(_BATCH):
        batch = collator([as_one_pack(table)])
        asked = find_asked(*(batch[name] for name in ("input_ids", "position_ids", "roles", "option_index")))
        yield asked, batch["targets"][batch["option_index"] >= 0].numpy(), len(table)
        sequences, options = sequences + len(table), options + len(asked.options)
        if sequences >= _SEQUENCES or options >= _OPTIONS:
            return


def _repeated_pairs(encoded: Split, collator: JevCollator) -> np.ndarray:
    """The sorted keys of the pairs that labelled questions offer more than once; of too many, the commonest."""
    found = [
        asked.pairs[(ragged.sums(targets, asked.counts) > 0)[asked.question_of]]
        for asked, targets, _ in _sample(encoded, collator)
    ]
    keys, counts = np.unique(np.concatenate(found), return_counts=True)
    return np.sort(keys[np.argsort(-counts, kind="stable")[: min(_MOST_PAIRS, (counts > 1).sum())]])


@torch.no_grad()
def _read(
    model: PackedDecisionModel, encoded: Split, collator: JevCollator, keys: np.ndarray
) -> tuple[Problem, torch.Tensor, np.ndarray, HeadFit]:
    """The questions that `keys` cover; what each pair's text means, as a line; and each question's type."""
    reader, head = model.text_reader(), model.head
    meanings, is_read = torch.zeros(len(keys), head.size + 1), np.zeros(len(keys), bool)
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
        found = reader.vectors(asked.texts, np.union1d(own_states, head.texts_needed(asked, unread)))
        meanings[pairs[unread]], is_read[pairs[unread]] = head.meanings(asked, unread, found).float().cpu(), True
        vectors.append(found(own_states).cpu())
        shown, groups = kept[asked.question_of], asked.texts.keys[asked.instructions] + asked.kinds.astype(np.uint64)
        per_question = (states + np.cumsum(opens) - 1, asked.counts[kept], groups[kept], asked.kinds[kept])
        columns.append((*per_question, pairs[shown], targets[shown]))
        states, sequences, labelled = states + len(own_states), sequences + size, labelled + int(has_label.sum())
    state_of, counts, groups, kinds, pairs, targets = map(np.concatenate, zip(*columns))
    groups = np.unique(groups, return_inverse=True)[1]
    problem = Problem(torch.cat(vectors), state_of, counts, groups, pairs, targets)
    return problem, meanings, kinds, HeadFit(sequences, len(np.unique(pairs)), len(counts) / labelled)


def fit_head(
    model: PackedDecisionModel, processor: JevProcessor, encoded: Split, teacher_mix: float | None = None
) -> HeadFit:
    """Give a bi-encoder a learnt line for each option that repeats, by logistic regression on its frozen vectors.

    It takes one forward pass over the states. Call it before `add_lora` and `Trainer`, which then fine-tunes the lines.
    Lines that the model already has are kept, or are the start for the new fit.

    Args:
        encoded: A split from `processor.encode_dataset`. Only its first 50,000 sequences are read, so shuffle it.
        teacher_mix: As for `JevCollator`.

    >>> processor = processors.JevProcessor.from_backbone(backbone, option_layout="bi-encoder")
    >>> model = processors.PackedDecisionModel.from_backbone(backbone, processor)
    >>> processors.fit_head(model, processor, processor.encode_dataset(jev_dataset.load("data"))["train"])
    HeadFit(sequences=48, pairs=9, covered=1.0)
    """
    if not model.reads_texts_apart or hasattr(model, "peft_config"):
        raise ValueError(f"fit_head takes a model with {setting('option_layout', 'bi-encoder')}, and no adapter yet")
    collator, head, training = JevCollator(processor, teacher_mix=teacher_mix), model.head, model.training
    if not len(keys := _repeated_pairs(encoded, collator)):
        return HeadFit(0, 0, 0.0)
    try:
        problem, meanings, kinds, fit = _read(model.eval(), encoded, collator, keys)
    finally:
        model.train(training)
    if not fit.pairs:
        return fit
    used, problem.pairs = np.unique(problem.pairs, return_inverse=True)
    keys, meanings = keys[used], meanings[used]
    old_keys, old_lines = head.keys[1:].cpu().numpy(), head.table[1:].detach().float().cpu()
    with torch.autocast("cpu", enabled=False), torch.enable_grad():
        if (kinds == CHOICE).any():
            head.log_scale.data.fill_(math.log(best_scale(problem.select(kinds == CHOICE), meanings, 1, 200)))
        prior = _PRIOR_SHARE * head.log_scale.exp().item() * meanings
        prior[np.isin(keys, old_keys)] = old_lines[np.isin(old_keys, keys)]
        lines = fit_lines(problem, prior)
    every, first = np.unique(np.concatenate([keys, old_keys]), return_index=True)
    head.set_table(every, torch.cat([lines, old_lines])[first])
    model.config.learnt_pairs = len(every)
    return fit
