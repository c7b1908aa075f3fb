"""The bi-encoder as a graph for ONNX."""

from collections.abc import Mapping

import numpy as np
import torch
from torch.nn.functional import normalize, pad

from ...attention.paths import run_backbone
from ...exporting.graph import Graph, Outputs
from ...exporting.tokens import Cut
from ...model import PackedDecisionModel
from .head import SimilarityHead
from .readout import Similarity, head_of, text_reader
from .texts import parse_batch


class SimilarityGraph(Graph):
    """The options are constants, so the graph reads only the states."""

    head: Similarity

    def __init__(self, model: PackedDecisionModel, batch: Mapping[str, torch.Tensor], cut: Cut) -> None:
        super().__init__(model, batch, cut)
        self.filler = cut.filler
        asked = parse_batch(batch)
        self.weights, _ = text_reader(model).weights(asked, head_of(model).look_up(asked), asked.states[:0])

    def _read(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Outputs:
        if self.filler is not None:  # with no frame, an empty text is read as one such token
            input_ids = pad(input_ids, (0, 1), value=self.filler)
            attention_mask = pad(attention_mask, (0, 1))
            first = input_ids[:, :1].masked_fill(attention_mask[:, :1] == 0, self.filler)
            input_ids = torch.cat([first, input_ids[:, 1:]], 1)
            attention_mask = pad(attention_mask[:, 1:], (1, 0), value=1)
        hidden = run_backbone(self.backbone, False, input_ids=input_ids, attention_mask=attention_mask)[-1]
        sizes = attention_mask.sum(1)
        vectors = normalize(self.head.pooling(hidden, sizes, sizes > 0))
        rows = self.weights.values[:, : self.head.size + 1]  # the rest of a row is for weighing passages
        return self.weights.logits(SimilarityHead.row_logits(self.head, rows, vectors, np.ones(0))), vectors
