"""Held-out predictions for labelled records, from a frozen bi-encoder whose head is fitted fold by fold."""

from dataclasses import replace

import numpy as np
import torch
from datasets import Dataset

from jev_dataset.display.terminal import progress
from jev_dataset.errors import warn
from jev_dataset.records.schema import in_parts

from .. import ragged
from ..batching.collator import JevCollator
from ..batching.packing import as_one_pack
from ..encoding.jev import JevProcessor
from ..encoding.stats import TokenStats
from ..modeling.biencoder.logistic import Problem, fit_lines
from ..modeling.biencoder.texts import find_asked
from ..modeling.model import PackedDecisionModel
from .scored import Scored

_FOLDS, _RECORDS, _MOST_PAIRS = 5, 256, 8192
_PRIOR_SCALE = 6.0  # from the cosine with an option's text to a logit


@torch.no_grad()
def _read(model: PackedDecisionModel, processor: JevProcessor, data: Dataset) -> tuple[Problem, Scored, torch.Tensor]:
    """The labelled questions as a problem; the same with no answers yet; and what each pair's text means, as a line."""
    reader, meanings, vectors, parts, first = model.text_reader(), dict[int, torch.Tensor](), [], [], 0
    stats = TokenStats()
    for table in progress(in_parts(data.with_format("arrow").iter(_RECORDS)), "Reading", unit="batches"):
        assembly = processor.assemble(table)
        sequences, columns = assembly.table(processor.features), assembly.columns
        batch, stats = JevCollator(processor)([as_one_pack(sequences)]), stats + TokenStats.of(sequences)
        asked = find_asked(*(batch[name] for name in ("input_ids", "position_ids", "roles", "option_index")))
        keys, options = np.unique(asked.pairs, return_index=True)
        new = options[[key not in meanings for key in keys.tolist()]]
        states = asked.states[ragged.offsets_of(columns.question_counts)[:-1]]
        found = reader.vectors(asked.texts, np.union1d(states, model.head.texts_needed(asked, new)))
        meanings.update(zip(asked.pairs[new].tolist(), model.head.meanings(asked, new, found).float().cpu()))
        vectors.append(found(states).cpu())
        tags = {
            "place": ragged.ranges(columns.question_counts * 0, columns.question_counts),
            "asked": asked.texts.keys[asked.instructions] + asked.kinds.astype(np.uint64),
            "fold": asked.texts.keys[asked.states] % np.uint64(_FOLDS),  # copies of a state stay together
        }
        records = first + ragged.owners(columns.question_counts)
        parts.append(Scored(columns.gold * 0, columns.gold, asked.counts, asked.kinds, records, tags, asked.pairs))
        first += len(table)
    if stats.losses():
        warn(stats.losses())
    scored = Scored.join(parts).labelled()
    _, which, counts = np.unique(np.asarray(scored.names), return_inverse=True, return_counts=True)
    is_common = (counts >= _FOLDS) & (np.argsort(np.argsort(-counts, kind="stable")) < _MOST_PAIRS)
    scored = scored.select(ragged.sums(~is_common[which], scored.counts) == 0)
    keys, pairs = np.unique(np.asarray(scored.names), return_inverse=True)
    groups = np.unique(scored.tags["asked"], return_inverse=True)[1]
    problem = Problem(torch.cat(vectors), scored.records, scored.counts, groups, pairs, scored.gold)
    return problem, scored, torch.stack([meanings[key] for key in keys.tolist()] or [torch.zeros(1)])


def _crossed(problem: Problem, scored: Scored, prior: torch.Tensor, trusted: np.ndarray) -> np.ndarray:
    log_probs = np.zeros(len(scored.gold))
    for fold in progress(np.unique(scored.tags["fold"]), "Fitting", unit="folds"):
        held = scored.tags["fold"] == fold
        lines = fit_lines(problem.select(~held & trusted), prior) if (~held & trusted).any() else prior
        checked = problem.select(held)
        logits = checked.logits(lines[:, :-1]).numpy() + lines[:, -1].numpy()[checked.pairs]
        log_probs[np.repeat(held, scored.counts)] = ragged.log_softmax(logits, checked.counts)
    return log_probs


def held_out_answers(model: PackedDecisionModel, processor: JevProcessor, data: Dataset) -> Scored:
    """Each labelled question whose options repeat, answered by a head that never saw its state.

    Wrong labels blur the first fit, so there is a second one without the labels that the first found far too unlikely.
    The tag `place` is each question's place in its record.
    """
    problem, scored, meanings = _read(model, processor, data)
    if not len(scored):
        return scored
    with torch.enable_grad():
        first = _crossed(problem, scored, _PRIOR_SCALE * meanings, np.ones(len(scored), bool))
        shares = np.exp(first)
        trusted = ragged.sums(shares * scored.gold, scored.counts) >= 0.1 * ragged.maxima(shares, scored.counts)
        second = _crossed(problem, scored, _PRIOR_SCALE * meanings, trusted)
    return replace(scored, log_probs=ragged.log_softmax((first + second) / 2, scored.counts))
