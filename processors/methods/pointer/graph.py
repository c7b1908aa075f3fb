"""The pointer head as a graph for ONNX."""

from collections.abc import Mapping

import torch
from torch.nn.functional import normalize, pad

from ...attention.paths import Mask
from ...attention.structure import dense_mask, structure_of
from ...backbones.errors import UnsupportedBackbone
from ...exporting.graph import Graph, Outputs
from ...exporting.tokens import Cut
from ...layouts.rule import Structure
from ...model import PackedDecisionModel
from .readout import Pointer


class PointerGraph(Graph):
    """The questions' tokens follow the padded states. Their positions go on from each state's own length."""

    head: Pointer

    def __init__(self, model: PackedDecisionModel, batch: Mapping[str, torch.Tensor], cut: Cut) -> None:
        super().__init__(model, batch, cut)
        if not model.verdict.path.follows_any_mask:
            kind = model.backbone.config.model_type
            raise UnsupportedBackbone(f"{kind} cannot be exported to ONNX, since it does not run under one mask")
        self.path = Mask(**vars(model.verdict.path))
        rule = {name: batch[name] for name in ("part_start", "last_viewer", "decide_index", "position_ids")}
        asked = batch["decide_index"][0] != torch.arange(len(self.is_option))
        asked |= batch["question_types"][0] >= 0
        self.ids = batch["input_ids"][:, asked]
        self.positions = batch["position_ids"][:, asked]
        self.positions = self.positions - self.positions[0, 0]
        self.among = dense_mask(structure_of(**rule, two_way=self.path.two_way))[0, 0][asked][:, asked]
        place = asked.cumsum(0) - 1
        self.options = place[self.is_option]
        self.decides = place[batch["decide_index"][0][self.is_option]]

    def _read(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Outputs:
        (rows, width) = input_ids.shape
        size = self.ids.shape[1]
        step = torch.arange(width)
        every = torch.arange(width + size)
        sees_state = (attention_mask == 1)[:, None] & ((step <= every[:, None]) | self.path.two_way)
        sees_questions = torch.cat([torch.zeros(width, size, dtype=torch.bool), self.among]).expand(rows, -1, -1)
        positions = torch.cat([step.expand(rows, -1), self.positions + attention_mask.sum(1, keepdim=True)], 1)
        ids = torch.cat([input_ids, self.ids.expand(rows, -1)], 1)
        seen = torch.cat([sees_state, sees_questions], 2)
        only_positions = Structure(positions, positions, positions, positions)
        hidden = self.path.hidden_states(self.backbone, ids, only_positions, seen[:, None])[-1]
        logits = self.head.logits(*(hidden.index_select(1, places + width) for places in (self.options, self.decides)))
        return logits, normalize((hidden * pad(attention_mask, (0, size))[:, :, None]).sum(1))
