"""From the hidden states of texts to one vector each, as sentence-transformers makes it."""

from typing import TypedDict

import torch
from torch import nn

from .sentences import Layer


class PoolingConfig(TypedDict):
    """`skipped` counts the leading tokens that stay out of the pooling: of a state, and of any other text."""

    modes: list[str]
    layers: list[Layer]
    skipped: list[int]
    width: int | None


class Ragged:
    """Texts whose tokens are end to end, `[tokens, H]`. `position` and `size` are each token's, as a column."""

    def __init__(self, sizes: torch.Tensor, tokens: int) -> None:
        self.count = len(sizes)
        self.text = torch.repeat_interleave(sizes, output_size=tokens)
        self.position = (torch.arange(tokens, device=sizes.device) - (sizes.cumsum(0) - sizes)[self.text])[:, None]
        self.size = self.spread(sizes)

    def spread(self, values: torch.Tensor) -> torch.Tensor:
        return values[self.text, None]

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(self.count, values.shape[1]).index_add(0, self.text, values)

    def max(self, values: torch.Tensor) -> torch.Tensor:
        empty = values.new_zeros(self.count, values.shape[1])
        return empty.scatter_reduce(0, self.text[:, None].expand_as(values), values, "amax", include_self=False)


class Padded(Ragged):
    """Texts that are padded on the right, `[texts, tokens, H]`, as in an export."""

    def __init__(self, sizes: torch.Tensor, tokens: int) -> None:
        self.position = torch.arange(tokens)[:, None]
        self.size = self.spread(sizes)

    def spread(self, values: torch.Tensor) -> torch.Tensor:
        return values[:, None, None]

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        return values.sum(1)

    def max(self, values: torch.Tensor) -> torch.Tensor:
        return values.amax(1)


def _pooled(mode: str, hidden: torch.Tensor, texts: Ragged, first: torch.Tensor) -> torch.Tensor:
    counted = (texts.position >= first) & (texts.position < texts.size)
    if mode == "max":
        return texts.max(hidden.masked_fill(~counted, -torch.inf))
    if mode in ("cls", "lasttoken"):
        counted = texts.position == (first if mode == "cls" else texts.size - 1)
    weights = (counted * (texts.position + 1) if mode == "weightedmean" else counted).to(hidden.dtype)
    total = texts.sum(weights)
    return texts.sum(hidden * weights) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Pooling(nn.Module):
    """Dense layers are buffers: they stay as the encoder's makers trained them."""

    def __init__(self, hidden_size: int, config: PoolingConfig) -> None:
        super().__init__()
        self.settings = config
        self.size = hidden_size * len(config["modes"])
        for number, layer in enumerate(config["layers"]):
            if layer["kind"] == "dense":
                self.size = layer["out_features"]
                self.register_buffer(f"weight_{number}", torch.zeros(self.size, layer["in_features"]))
                self.register_buffer(f"bias_{number}", torch.zeros(self.size))
        self.size = min(self.size, config["width"] or self.size)

    def forward(self, hidden: torch.Tensor, sizes: torch.Tensor, is_state: torch.Tensor) -> torch.Tensor:
        """Return one vector for each text, from hidden states that are ragged or padded."""
        of_state, of_other = self.settings["skipped"]
        texts = (Ragged if hidden.dim() == 2 else Padded)(sizes, hidden.shape[-2])
        first = texts.spread(torch.minimum(torch.where(is_state, of_state, of_other), sizes - 1))
        vectors = torch.cat([_pooled(mode, hidden.float(), texts, first) for mode in self.settings["modes"]], 1)
        for number, layer in enumerate(self.settings["layers"]):
            if layer["kind"] == "dense":
                weight, bias = (self.get_buffer(f"{name}_{number}").float() for name in ("weight", "bias"))
                vectors = getattr(nn, layer["activation"])()(nn.functional.linear(vectors, weight, bias))
            else:
                vectors = nn.functional.normalize(vectors)
        return vectors[:, : self.size]
