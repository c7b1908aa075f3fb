"""From the hidden states of texts to one vector each, as sentence-transformers makes it."""

from typing import TypedDict

import torch
from torch import nn

from ...backbones.sentences import Layer


class PoolingConfig(TypedDict):
    """`skipped` counts the leading tokens that stay out of the pooling: of a state, and of any other text."""

    modes: list[str]
    layers: list[Layer]
    skipped: list[int]
    width: int | None


def _pooled(mode: str, hidden: torch.Tensor, sizes: torch.Tensor, skipped: torch.Tensor) -> torch.Tensor:
    ends = sizes.cumsum(0)
    if mode in ("cls", "lasttoken"):
        return hidden.index_select(0, ends - sizes + skipped if mode == "cls" else ends - 1)
    text = torch.repeat_interleave(sizes, output_size=len(hidden))
    position = torch.arange(len(hidden), device=hidden.device) - (ends - sizes)[text]
    counted, empty = (position >= skipped[text])[:, None], hidden.new_zeros(len(sizes), hidden.shape[1])
    if mode == "max":
        shown = hidden.masked_fill(~counted, -torch.inf)
        return empty.scatter_reduce(0, text[:, None].expand_as(hidden), shown, "amax", include_self=False)
    weights = (counted * (position[:, None] + 1) if mode == "weightedmean" else counted).to(hidden.dtype)
    total = hidden.new_zeros(len(sizes), 1).index_add(0, text, weights)
    return empty.index_add(0, text, hidden * weights) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Pooling(nn.Module):
    """Dense layers are buffers: they stay as the encoder's makers trained them."""

    def __init__(self, hidden_size: int, config: PoolingConfig) -> None:
        super().__init__()
        self.settings, self.size = config, hidden_size * len(config["modes"])
        for number, layer in enumerate(config["layers"]):
            if layer["kind"] == "dense":
                self.size = layer["out_features"]
                self.register_buffer(f"weight_{number}", torch.zeros(self.size, layer["in_features"]))
                self.register_buffer(f"bias_{number}", torch.zeros(self.size))
        self.size = min(self.size, config["width"] or self.size)

    def forward(self, hidden: torch.Tensor, sizes: torch.Tensor, is_state: torch.Tensor) -> torch.Tensor:
        """`hidden` is `[tokens, H]`, text after text. The result is `[texts, size]`."""
        of_state, of_other = self.settings["skipped"]
        skipped = torch.minimum(torch.where(is_state, of_state, of_other), sizes - 1)
        pooled = [_pooled(mode, hidden.float(), sizes, skipped) for mode in self.settings["modes"]]
        return self.project(torch.cat(pooled, 1))

    def project(self, vectors: torch.Tensor) -> torch.Tensor:
        for number, layer in enumerate(self.settings["layers"]):
            if layer["kind"] == "dense":
                weight, bias = (self.get_buffer(f"{name}_{number}").float() for name in ("weight", "bias"))
                vectors = getattr(nn, layer["activation"])()(nn.functional.linear(vectors, weight, bias))
            else:
                vectors = nn.functional.normalize(vectors)
        return vectors[:, : self.size]
