"""Trains a head further on a few rows, without the data that it has already learnt from.

The encoder stays as it is. Vectors are drawn around the centroids of the earlier training states and labelled by the
earlier head, so that they hold each answer in place unless the new rows say otherwise.
"""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from datasets import Dataset

from jev_dataset.records.questions import Question
from jev_dataset.records.record import Record
from jev_dataset.records.schema import to_dataset, to_table

from ... import ragged
from ...collator import JevCollator
from ...encoding.columns import Columns
from ...model import PackedDecisionModel
from ...packing import as_one_pack
from ...policy.familiarity import Familiarity, unit
from .frozen import Frozen
from .logistic import Problem, fit_weights
from .readout import head_of
from .texts import parse_batch

_DRAWN = 30  # vectors for each option of the widest question
_FEWEST = 300
_MOST = 4000
_STRENGTH = 0.05
_NEW_WEIGHT = 4  # a row of a new option counts so many times
_TEXT_SPREAD = 0.6


def widened(records: Dataset, questions: Mapping[str, Question]) -> Dataset:
    """Return the records, with every option that the model will have. A new one must win against them all."""

    def wide(asked: Question) -> Question:
        whole = questions.get(asked.name)
        if (
            whole is None
            or asked[1:3] != whole[1:3]
            or asked.type != "choice"
            or not set(asked.options) <= set(whole.options)
        ):
            return asked
        soft, teacher = (
            weights and [dict(zip(asked.options, weights)).get(name, 0.0) for name in whole.options]
            for weights in (asked.soft, asked.teacher)
        )
        label = None if asked.label is None else whole.options.index(asked.options[asked.label])
        return whole._replace(label=label, soft=soft, teacher=teacher)

    columns = Columns(records.with_format("arrow")[:])
    pairs = zip(columns.states, columns.stored_questions())
    return to_dataset((Record(state, list(map(wide, stored)), None), len(state)) for state, stored in pairs)


@torch.autocast("cpu", enabled=False)
def fit_further(
    model: PackedDecisionModel,
    collator: JevCollator,
    new: Frozen,
    questions: Mapping[str, Question],
    familiarity: Familiarity | None,
    new_tags: Collection[str],
) -> None:
    """Fit the new rows beside the head's earlier answers. The earlier states are taken to have none of the `new_tags`.

    An older model has no centroids, and the vectors of its options' texts stand in.
    """
    head = head_of(model)
    problem = new.problem
    is_known = np.isin(new.keys, head.keys.cpu().numpy())
    weights = head.table.detach().float().cpu()[np.searchsorted(head.keys.cpu().numpy(), new.keys) * is_known]
    # A new option starts in the direction of its examples, at half the size of the learnt ones.
    rows = np.repeat(problem.states, problem.counts)
    targets = torch.from_numpy(problem.targets).float()
    means = torch.zeros_like(weights[:, :-1]).index_add(
        0, torch.from_numpy(problem.pairs), problem.vectors[rows] * targets[:, None]
    )
    if (known := torch.from_numpy(is_known)).any():
        size = weights[known, :-1].norm(dim=1).mean() / 2
        bias = weights[known, -1].mean()
        start = torch.nn.functional.pad(size * torch.nn.functional.normalize(means), (0, 1), value=float(bias))
        weights[~known] = start[~known]

    template = collator.processor.encode_batch(to_table([Record('""', list(questions.values()), None)]))
    asked = parse_batch(collator([as_one_pack(template)]))
    pairs = np.searchsorted(new.keys, asked.pairs).clip(max=len(new.keys) - 1)
    is_here = new.keys[pairs] == asked.pairs
    is_tag = np.array([name in new_tags for name in questions])
    was_possible = is_known.copy()  # the answers that an earlier state may have had
    was_possible[pairs[is_here & is_tag[asked.question_of] & (asked.levels == 0)]] = True
    kept = (ragged.sums(~is_here, asked.counts) == 0) & (ragged.sums(is_here & was_possible[pairs], asked.counts) > 0)
    pairs = pairs[kept[asked.question_of]]
    counts = asked.counts[kept]
    parts = [problem]
    if kept.any():
        texts = unit(new.meanings[known, :-1].numpy())
        source = familiarity or Familiarity(texts, np.ones(len(texts)), _TEXT_SPREAD, np.zeros(0))
        vectors = torch.from_numpy(source.sample(size := int(np.clip(_DRAWN * counts.max(), _FEWEST, _MOST))))
        states = np.repeat(np.arange(size), len(counts))
        pairs = np.tile(pairs, size)
        counts = np.tile(counts, size)
        drawn = Problem(vectors, states, counts, states * 0, pairs, pairs * 0.0)
        drawn.targets = np.exp(
            ragged.log_softmax(np.where(was_possible[pairs], drawn.biased_logits(weights), -np.inf), counts)
        )
        is_new = ragged.sums(problem.targets * ~was_possible[problem.pairs], problem.counts) > 0
        parts += [drawn, *[problem.select(is_new)] * (_NEW_WEIGHT - 1)]
    head.update_table(new.keys, fit_weights(Problem.join(parts), weights, _STRENGTH))
    model.config.learnt_pairs = len(head.keys) - 1
