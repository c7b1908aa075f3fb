"""A model as a module for ONNX: with its questions built in, or open to any question."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from .. import ragged
from ..encoding.renames import Merge
from ..model import PackedDecisionModel
from ..processor import JevProcessor
from .tokens import Cut

Outputs = tuple[torch.Tensor, torch.Tensor]
_NEVER = -1e9


class Signature(NamedTuple):
    """An example of each of a graph's inputs, the names of the axes on which they vary, and the outputs' names."""

    inputs: dict[str, torch.Tensor]
    axes: dict[int, str]
    outputs: list[str]

    @classmethod
    def of_texts(cls, inputs: list[str], outputs: list[str]) -> "Signature":
        return cls({name: torch.ones(2, 5, dtype=torch.long) for name in inputs}, {0: "batch", 1: "tokens"}, outputs)


class OpenGraph(nn.Module):
    """A graph that reads the questions too. It is built from a model and its processor.

    Its method's `export_scorer` makes its inputs, and `Predictor` applies the policy.
    """

    backbone: PreTrainedModel
    signature: Signature


class Graph(nn.Module):
    """It gives each option's logit, and the state's vector. `decisions` adds the rest.

    Args:
        batch: What the collator makes of a record with all the questions.
    """

    def __init__(self, model: PackedDecisionModel, batch: Mapping[str, torch.Tensor], cut: Cut) -> None:
        super().__init__()
        self.backbone = model.backbone
        self.head = model.head
        self.cut = cut
        self.signature = Signature.of_texts(["input_ids", "attention_mask"], ["logits", "state_vector"])
        self.id_table: torch.Tensor | None = None  # from the tokenizer file's ids to the model's
        self.is_option = batch["option_index"][0] >= 0
        self.merges: list[tuple[torch.Tensor, torch.Tensor, float]] = []

    @classmethod
    def longest_state(cls, model: PackedDecisionModel, processor: JevProcessor) -> int:
        """Return the most tokens of a state that the graph can read as the model does."""
        return processor.settings.max_state

    def merge(self, merge: Merge) -> None:
        """Add a rename to the graph. Renamed options are laid out as `[new options, most old ones]`."""
        counts = np.bincount(merge.owners)
        real = np.arange(counts.max()) < counts[:, None]
        grid = np.argsort(merge.owners, kind="stable")[ragged.offsets_of(counts)[:-1, None] + real.cumsum(1) - 1]
        self.merges.append((torch.from_numpy(grid), torch.from_numpy(real), merge.temperature))

    def _read(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Outputs:
        raise NotImplementedError

    def _shortened(self, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Drop the tokens behind the first `front` that pass the limit."""
        # A slice would not do: torch 2.9 leaves it out of the graph if the example is shorter than the limit.
        place = torch.arange(torch.sym_min(ids.shape[1], self.cut.limit))
        size = mask.sum(1, keepdim=True)
        taken = place + (place >= self.cut.front) * (size - self.cut.limit).clamp(min=0)
        return ids.gather(1, taken), mask.gather(1, taken)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Outputs:
        if self.id_table is not None:
            input_ids = self.id_table[input_ids]
        logits, vectors = self._read(*self._shortened(input_ids, attention_mask))
        for grid, real, temperature in self.merges:
            logits = (logits[:, grid] / temperature).masked_fill(~real, _NEVER).logsumexp(2) * temperature
        return logits, vectors
