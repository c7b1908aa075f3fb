"""The pointer head, where it and its markers start out, and its graph for ONNX."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.functional import normalize, pad
from transformers import PreTrainedModel

from ...attention.masks import dense_mask, structure_of
from ...attention.paths import Mask, Path
from ...attention.probe import without_flex
from ...backbones import UnsupportedBackbone
from ...deploy.graph import Cut, Graph, Outputs
from ...encoding.rule import Structure
from ...model import PackedDecisionModel
from ...modeling.configuration import PackedDecisionConfig
from ...modeling.readout import Batch, Readout, Scores
from ...options import Hub
from ...processor import JevProcessor

# What a decoder's markers start as, in the order of `Markers`. After a comma, it still has the option in mind.
_PUNCTUATION = ("\n", "\n", "\n", ",", ":")
_SIZE = 256  # the width of the head's keys and queries
_KEY_SIZE = 0.7  # the root mean square of the head's keys and queries at the start


@torch.no_grad()
def start_markers(backbone: PreTrainedModel, processor: JevProcessor) -> None:
    """Make room for the markers. New ones are spread as widely as real tokens are, or start near a decoder's
    punctuation: at a token that it has never seen, a decoder's hidden state says little of the text before it.
    """
    known = backbone.get_input_embeddings().weight.shape[0]
    if processor.vocab_size > known:
        backbone.resize_token_embeddings(processor.vocab_size, mean_resizing=False)
    weight = backbone.get_input_embeddings().weight
    spread, centre = torch.std_mean(weight[: known : 1 + known // 8192].float(), dim=0)
    for marker, text in zip(processor.markers, _PUNCTUATION, strict=True):
        if marker in processor.new_markers or marker >= known:
            noise = spread * torch.randn_like(centre)
            ids = processor.plain([text])[0]
            is_familiar = not processor.two_way and len(ids) and ids[-1] != processor.plain.unknown_id
            weight[marker] = weight[ids[-1]] + noise / 20 if is_familiar else centre + noise
    opener = processor.tokenizer.cls_token_id
    if processor.bos_token_id is None and opener is not None and processor.markers.state in processor.new_markers:
        weight[processor.markers.state] = weight[opener]  # BERT has only ever seen [CLS] in the first position


class Pointer(Readout):
    """logit = key(hidden at `</opt>`) · query(hidden at `<decide>`) / √size, in fp32."""

    settings = {"pointer_size": int}

    def __init__(self, config: PackedDecisionConfig, hidden_size: int) -> None:
        super().__init__(config, hidden_size)
        size = getattr(config, "pointer_size", _SIZE)
        self.key = nn.Linear(hidden_size, size)
        self.query = nn.Linear(hidden_size, size)

    @classmethod
    def prepare(cls, backbone: PreTrainedModel, processor: JevProcessor, name: str, hub: Hub) -> dict[str, Any]:
        start_markers(backbone, processor)
        return {"pointer_size": _SIZE}

    @torch.no_grad()
    def initialize(self, backbone: PreTrainedModel, processor: JevProcessor, name: str, hub: Hub) -> None:
        """Give the head its first weights.

        Key and query start as one rotation, so a logit starts as a similarity, at one scale on any backbone.
        """
        sample = torch.tensor([list(processor.markers)], device=backbone.device)
        with without_flex(backbone):
            size = backbone(input_ids=sample)[0].float().square().mean().sqrt()
        rotation = nn.init.orthogonal_(torch.empty(self.key.weight.shape))
        rotation *= _KEY_SIZE / float(size) / rotation.norm(dim=1).mean()
        for layer in (self.key, self.query):
            layer.weight.copy_(rotation)
            layer.bias.zero_()

    def logits(self, at_options: torch.Tensor, at_decides: torch.Tensor) -> torch.Tensor:
        keys, queries = (
            nn.functional.linear(hidden.float(), layer.weight.float(), layer.bias.float())
            for layer, hidden in ((self.key, at_options), (self.query, at_decides))
        )
        return (keys * queries).sum(-1) * self.key.out_features**-0.5

    def forward(self, backbone: PreTrainedModel, path: Path, batch: Batch) -> Scores:
        """Return each option's logit.

        On an accelerator, picking out the options would wait for the host, so every token gets a logit there.
        """
        layers = batch.hidden_states(backbone, path)
        hidden = layers[-1]
        decides = batch["decide_index"]
        is_option = batch["option_index"] >= 0
        with torch.autocast(hidden.device.type, enabled=False):
            if hidden.device.type != "cpu" or torch.compiler.is_compiling():
                at_decides = hidden.gather(1, decides[:, :, None].expand_as(hidden))
                return Scores(self.logits(hidden, at_decides).masked_fill(~is_option, 0), layers)
            rows, places = is_option.nonzero(as_tuple=True)
            at_decides = hidden.flatten(0, 1).index_select(0, rows * hidden.shape[1] + decides[rows, places])
            logits = self.logits(hidden[rows, places], at_decides)
            return Scores(logits.new_zeros(is_option.shape).index_put((rows, places), logits), layers)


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
