"""The loss of every readout, and what the metrics need beside it."""

import torch


def summed_loss(
    logits: torch.Tensor, targets: torch.Tensor, is_option: torch.Tensor, decide_index: torch.Tensor
) -> torch.Tensor:
    """Soft cross-entropy over each question's options, summed over questions. Unlabelled ones add exactly 0."""
    scores = logits.masked_fill(~is_option, torch.finfo(logits.dtype).min)
    peaks = torch.zeros_like(logits).scatter_reduce(1, decide_index, scores.detach(), "amax", include_self=False)
    shifted = torch.where(is_option, logits - peaks.gather(1, decide_index), 0)
    totals = torch.zeros_like(logits).scatter_add(1, decide_index, shifted.exp() * is_option)
    return (targets * (torch.where(is_option, totals.gather(1, decide_index), 1).log() - shifted)).sum()


def question_keys(input_ids: torch.Tensor, decide_index: torch.Tensor) -> torch.Tensor:
    """At each `<decide>`, a hash of its question's tokens."""
    distance = decide_index - torch.arange(input_ids.shape[1], device=input_ids.device)
    mixed = (input_ids * 1_000_003 + distance * 7_368_787) % 2_147_483_647
    return torch.zeros_like(input_ids).scatter_add(1, decide_index, mixed * mixed % 2_147_483_647)
