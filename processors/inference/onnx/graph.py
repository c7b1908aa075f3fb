"""A model with its questions built in, as a module from a batch of states to logits."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn
from torch.nn.functional import normalize, pad

from ... import ragged
from ...backbones.config import UnsupportedBackbone
from ...batching.structure import dense_mask, structure_of
from ...encoding.renames import Merge
from ...layouts.rule import Structure
from ...modeling.attention.paths import Mask, run_backbone
from ...modeling.biencoder.head import SimilarityHead
from ...modeling.biencoder.texts import parse_batch
from ...modeling.model import PackedDecisionModel
from .tokens import Cut

Outputs = tuple[torch.Tensor, torch.Tensor]
_NEVER = -1e9


class Graph(nn.Module):
    """It gives each option's logit, and the state's vector. `decisions` adds the rest.

    Args:
        batch: What the collator makes of a record with all the questions.
    """

    def __init__(self, model: PackedDecisionModel, batch: Mapping[str, torch.Tensor], cut: Cut) -> None:
        super().__init__()
        self.backbone, self.head, self.cut = model.backbone, model.head, cut
        self.id_table: torch.Tensor | None = None  # from the tokenizer file's ids to the model's
        self.is_option = batch["option_index"][0] >= 0
        self.merges: list[tuple[torch.Tensor, torch.Tensor, float]] = []

    def merge(self, merge: Merge) -> None:
        """Renamed options are laid out as `[new options, most old ones]`."""
        counts = np.bincount(merge.owners)
        real = np.arange(counts.max()) < counts[:, None]
        grid = np.argsort(merge.owners, kind="stable")[ragged.offsets_of(counts)[:-1, None] + real.cumsum(1) - 1]
        self.merges.append((torch.from_numpy(grid), torch.from_numpy(real), merge.temperature))

    def _read(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Outputs:
        raise NotImplementedError

    def _shortened(self, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Drops the tokens behind the first `front` that pass the limit."""
        # A slice would not do: torch 2.9 leaves it out of the graph if the example is shorter than the limit.
        place, size = torch.arange(torch.sym_min(ids.shape[1], self.cut.limit)), mask.sum(1, keepdim=True)
        taken = place + (place >= self.cut.front) * (size - self.cut.limit).clamp(min=0)
        return ids.gather(1, taken), mask.gather(1, taken)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Outputs:
        if self.id_table is not None:
            input_ids = self.id_table[input_ids]
        logits, vectors = self._read(*self._shortened(input_ids, attention_mask))
        for grid, real, temperature in self.merges:
            logits = (logits[:, grid] / temperature).masked_fill(~real, _NEVER).logsumexp(2) * temperature
        return logits, vectors


class PointerGraph(Graph):
    """The questions' tokens follow the padded states. Their positions go on from each state's own length."""

    def __init__(self, model: PackedDecisionModel, batch: Mapping[str, torch.Tensor], cut: Cut) -> None:
        super().__init__(model, batch, cut)
        if not model.verdict.path.follows_any_mask:
            kind = model.backbone.config.model_type
            raise UnsupportedBackbone(f"{kind} cannot be exported to ONNX, since it does not run under one mask")
        self.path = Mask(**vars(model.verdict.path))
        rule = {name: batch[name] for name in ("part_start", "last_viewer", "decide_index", "position_ids")}
        asked = batch["decide_index"][0] != torch.arange(len(self.is_option))
        asked |= batch["question_types"][0] >= 0
        self.ids, self.positions = batch["input_ids"][:, asked], batch["position_ids"][:, asked]
        self.positions = self.positions - self.positions[0, 0]
        self.among = dense_mask(structure_of(**rule, two_way=self.path.two_way))[0, 0][asked][:, asked]
        place = asked.cumsum(0) - 1
        self.options, self.decides = place[self.is_option], place[batch["decide_index"][0][self.is_option]]

    def _read(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Outputs:
        (rows, width), size = input_ids.shape, self.ids.shape[1]
        step, every = torch.arange(width), torch.arange(width + size)
        sees_state = (attention_mask == 1)[:, None] & ((step <= every[:, None]) | self.path.two_way)
        sees_questions = torch.cat([torch.zeros(width, size, dtype=torch.bool), self.among]).expand(rows, -1, -1)
        positions = torch.cat([step.expand(rows, -1), self.positions + attention_mask.sum(1, keepdim=True)], 1)
        ids, seen = torch.cat([input_ids, self.ids.expand(rows, -1)], 1), torch.cat([sees_state, sees_questions], 2)
        only_positions = Structure(positions, positions, positions, positions)
        hidden = self.path.hidden_states(self.backbone, ids, only_positions, seen[:, None])[-1]
        logits = self.head.logits(*(hidden.index_select(1, each + width) for each in (self.options, self.decides)))
        return logits, normalize((hidden * pad(attention_mask, (0, size))[:, :, None]).sum(1))


class SimilarityGraph(Graph):
    """The options are constants, so the graph reads only the states."""

    def __init__(self, model: PackedDecisionModel, batch: Mapping[str, torch.Tensor], cut: Cut) -> None:
        super().__init__(model, batch, cut)
        self.filler = cut.filler
        asked = parse_batch(batch)
        self.weights, _ = model.text_reader().weights(asked, model.head.look_up(asked), asked.states[:0])

    def _read(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Outputs:
        if self.filler is not None:  # with no frame, an empty text is read as one such token
            input_ids, attention_mask = pad(input_ids, (0, 1), value=self.filler), pad(attention_mask, (0, 1))
            first = input_ids[:, :1].masked_fill(attention_mask[:, :1] == 0, self.filler)
            input_ids, attention_mask = (
                torch.cat([first, input_ids[:, 1:]], 1),
                pad(attention_mask[:, 1:], (1, 0), value=1),
            )
        hidden = run_backbone(self.backbone, False, input_ids=input_ids, attention_mask=attention_mask)[-1]
        sizes = attention_mask.sum(1)
        vectors = normalize(self.head.pooling(hidden, sizes, sizes > 0))
        rows = self.weights.values[:, : self.head.size + 1]  # the rest of a row is for weighing passages
        return self.weights.logits(SimilarityHead.row_logits(self.head, rows, vectors, np.ones(0))), vectors


GRAPHS = {"pointer": PointerGraph, "similarity": SimilarityGraph, "passages": SimilarityGraph}  # by readout
