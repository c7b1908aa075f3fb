"""The pointer head and its loss."""

import torch
from torch import nn


class PointerHead(nn.Module):
    """logit = key(hidden at `</opt>`) · query(hidden at `<decide>`) / √size, in fp32."""

    def __init__(self, hidden_size: int, size: int) -> None:
        super().__init__()
        self.key = nn.Linear(hidden_size, size)
        self.query = nn.Linear(hidden_size, size)

    def _project(self, layer: nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(hidden.float(), layer.weight.float(), layer.bias.float())

    def forward(self, hidden: torch.Tensor, decide_index: torch.Tensor, is_option: torch.Tensor) -> torch.Tensor:
        """`[B, L]` logits, 0 but at options. On an accelerator, picking out the options would wait for the host."""
        scale = self.key.out_features**-0.5
        with torch.autocast(hidden.device.type, enabled=False):
            if hidden.device.type == "cpu" and not torch.compiler.is_compiling():
                rows, places = is_option.nonzero(as_tuple=True)
                keys = self._project(self.key, hidden[rows, places])
                queries = self._project(
                    self.query,
                    hidden.flatten(0, 1).index_select(0, rows * hidden.shape[1] + decide_index[rows, places]),
                )
                return keys.new_zeros(is_option.shape).index_put((rows, places), (keys * queries).sum(-1) * scale)
            keys, queries = self._project(self.key, hidden), self._project(self.query, hidden)
            queries = queries.gather(1, decide_index[:, :, None].expand_as(queries))
            return (keys * queries).sum(-1).masked_fill(~is_option, 0) * scale


def summed_loss(
    logits: torch.Tensor, targets: torch.Tensor, is_option: torch.Tensor, decide_index: torch.Tensor
) -> torch.Tensor:
    """Soft cross-entropy over each question's options, summed over questions. Unlabelled ones add exactly 0."""
    scores = logits.masked_fill(~is_option, torch.finfo(logits.dtype).min)
    peaks = torch.zeros_like(logits).scatter_reduce(1, decide_index, scores.detach(), "amax", include_self=False)
    shifted = torch.where(is_option, logits - peaks.gather(1, decide_index), 0)
    totals = torch.zeros_like(logits).scatter_add(1, decide_index, shifted.exp() * is_option)
    return (targets * (torch.where(is_option, totals.gather(1, decide_index), 1).log() - shifted)).sum()
