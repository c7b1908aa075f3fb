"""The pointer head and its loss, with static shapes so that a step never waits for the host."""

import torch
from torch import nn


class PointerHead(nn.Module):
    """logit = key(hidden at `</opt>`) · query(hidden at `<decide>`) / √size, in fp32."""

    def __init__(self, hidden_size: int, size: int) -> None:
        super().__init__()
        self.key = nn.Linear(hidden_size, size)
        self.query = nn.Linear(hidden_size, size)

    def forward(self, hidden: torch.Tensor, decide_index: torch.Tensor) -> torch.Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            keys, queries = (
                nn.functional.linear(hidden.float(), layer.weight.float(), layer.bias.float())
                for layer in (self.key, self.query)
            )
            queries = queries.gather(1, decide_index[:, :, None].expand_as(queries))
            return (keys * queries).sum(-1) / keys.shape[-1] ** 0.5


def summed_loss(
    logits: torch.Tensor, targets: torch.Tensor, is_option: torch.Tensor, decide_index: torch.Tensor
) -> torch.Tensor:
    """Soft cross-entropy over each question's options, summed over questions. Unlabelled ones add exactly 0."""
    scores = logits.masked_fill(~is_option, torch.finfo(logits.dtype).min)
    peaks = torch.zeros_like(logits).scatter_reduce(1, decide_index, scores.detach(), "amax", include_self=False)
    shifted = torch.where(is_option, logits - peaks.gather(1, decide_index), 0)
    totals = torch.zeros_like(logits).scatter_add(1, decide_index, shifted.exp() * is_option)
    return (targets * (torch.where(is_option, totals.gather(1, decide_index), 1).log() - shifted)).sum()
