"""The loss of every readout, and the other outputs that all of them share."""

from collections.abc import Mapping

import torch

from ..layouts.markers import IGNORE


def summed_loss(logits: torch.Tensor, labels: torch.Tensor, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return weighted soft cross-entropy, summed over the questions. One whose label is -100 adds exactly 0."""
    decide_index = batch["decide_index"]
    is_option = batch["option_index"] >= 0
    question = ((batch["question_types"] >= 0).cumsum(1) - 1).clamp(min=0)
    weights = (labels.gather(1, question) != IGNORE) * batch.get("weights", 1)
    targets = batch["targets"] * weights.gather(1, decide_index) * batch.get("class_weights", 1)
    scores = logits.masked_fill(~is_option, torch.finfo(logits.dtype).min)
    peaks = torch.zeros_like(logits).scatter_reduce(1, decide_index, scores.detach(), "amax", include_self=False)
    shifted = torch.where(is_option, logits - peaks.gather(1, decide_index), 0)
    totals = torch.zeros_like(logits).scatter_add(1, decide_index, shifted.exp() * is_option)
    return (targets * (torch.where(is_option, totals.gather(1, decide_index), 1).log() - shifted)).sum()


def question_keys(input_ids: torch.Tensor, decide_index: torch.Tensor) -> torch.Tensor:
    """Return a hash of each question's tokens, at its `<decide>`."""
    distance = decide_index - torch.arange(input_ids.shape[1], device=input_ids.device)
    mixed = (input_ids * 1_000_003 + distance * 7_368_787) % 2_147_483_647
    return torch.zeros_like(input_ids).scatter_add(1, decide_index, mixed * mixed % 2_147_483_647)


def state_vectors(hidden: torch.Tensor, position_ids: torch.Tensor, part_start: torch.Tensor) -> torch.Tensor:
    """Return a unit vector for each record of the batch. A token of padding counts as a record."""
    record = (position_ids.flatten() == 0).cumsum(0) - 1
    in_state = position_ids.gather(1, part_start).flatten() == 0
    sums = hidden.new_zeros(int(record[-1]) + 1, hidden.shape[2], dtype=torch.float32)
    return torch.nn.functional.normalize(sums.index_add(0, record[in_state], hidden.flatten(0, 1)[in_state].float()))
