"""The loss of every readout, and the other outputs that all of them share."""

from collections.abc import Mapping

import torch

from ..layouts.markers import IGNORE


def log_sums(values: torch.Tensor, segments: torch.Tensor, axis: int, count: int) -> torch.Tensor:
    """Return the log-sum-exp of each of `count` segments along an axis. `segments` gives each value's."""
    segments = segments.expand_as(values)
    empty = values.new_zeros([count if at == axis % values.dim() else size for at, size in enumerate(values.shape)])
    peaks = (empty - torch.inf).scatter_reduce(axis, segments, values.detach(), "amax")
    return peaks + empty.scatter_add(axis, segments, (values - peaks.gather(axis, segments)).exp()).log()


def summed_loss(logits: torch.Tensor, labels: torch.Tensor, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return weighted soft cross-entropy, summed over the questions. One whose label is -100 adds exactly 0."""
    decide_index = batch["decide_index"]
    is_option = batch["option_index"] >= 0
    question = ((batch["question_types"] >= 0).cumsum(1) - 1).clamp(min=0)
    weights = (labels.gather(1, question) != IGNORE) * batch.get("weights", 1)
    targets = batch["targets"] * weights.gather(1, decide_index) * batch.get("class_weights", 1)
    scores = logits.masked_fill(~is_option, torch.finfo(logits.dtype).min)
    totals = log_sums(scores, decide_index, 1, logits.shape[1]).gather(1, decide_index)
    return (targets * torch.where(is_option, totals - logits, 0)).sum()


def state_vectors(hidden: torch.Tensor, position_ids: torch.Tensor, part_start: torch.Tensor) -> torch.Tensor:
    """Return a unit vector for each record of the batch. A token of padding counts as a record."""
    record = (position_ids.flatten() == 0).cumsum(0) - 1
    in_state = position_ids.gather(1, part_start).flatten() == 0
    sums = hidden.new_zeros(int(record[-1]) + 1, hidden.shape[2], dtype=torch.float32)
    return torch.nn.functional.normalize(sums.index_add(0, record[in_state], hidden.flatten(0, 1)[in_state].float()))
