"""The entailment layouts as a graph for ONNX. It reads any hypotheses, so it has no questions built in."""

import copy
from functools import partial
from typing import cast

import torch
from transformers import PreTrainedModel

from ...attention.paths import Mask
from ...deploy.graph import OpenGraph, Signature
from ...encoding.rule import Structure, sees
from ...model import PackedDecisionModel
from ...modeling.readout import Batch
from ...processor import JevProcessor
from .exported import PAIR_INPUTS
from .layout import Pairs, entailment_class
from .readout import Relative, classify, encode_rows, head_logits, is_relative, log_odds, masked_states


def _distance_scores(
    tables: list[torch.Tensor], queries: torch.Tensor, keys: torch.Tensor, distances: torch.Tensor, *_: object
) -> torch.Tensor:
    """Return DeBERTa's attention scores for distances, from only those entries of its tables that the rows can reach.

    `tables` has each head's keys and queries of all distances. `queries` and `keys` are `[rows * heads, L, D]`.
    """
    heads, size, span = len(tables[0]), queries.shape[1], tables[0].shape[1] // 2
    reach = torch.sym_min(size, span)
    near = torch.arange(2 * reach) + span - reach
    places = distances.reshape(size, size).clamp(-span, span - 1) + reach
    by_query, by_key = (
        (tokens.unflatten(0, (-1, heads)) @ table.index_select(1, near).mT).flatten(0, 1)
        for tokens, table in zip((queries, keys), tables)
    )
    return by_query.gather(2, places.expand(queries.shape[0], -1, -1)) + (
        by_key.gather(2, places.T.expand(queries.shape[0], -1, -1)).mT
    )


def _with_fixed_tables(backbone: PreTrainedModel) -> PreTrainedModel:
    """Return DeBERTa 3 with the same weights, but with its tables of distances worked out once for all calls."""
    config = backbone.config
    if not (is_relative(config) and getattr(config, "share_att_key", False) and len(config.pos_att_type or ()) == 2):
        return backbone
    backbone = copy.deepcopy(backbone, {id(weight): weight for weight in backbone.parameters()})
    encoder = backbone.base_model.encoder
    size = config.max_position_embeddings
    if (encoder.get_rel_pos(torch.empty(size, 0))[0, :, 0] > torch.arange(size)).any():
        return backbone  # its buckets stretch distances, so a row's length does not bound them
    distances = encoder.get_rel_embedding()[None]
    for attention in (layer.attention.self for layer in encoder.layer):
        scale = (3 * attention.attention_head_size) ** 0.5
        tables = [
            attention.transpose_for_scores(projection(distances), attention.num_attention_heads) / scale
            for projection in (attention.key_proj, attention.query_proj)
        ]
        attention.disentangled_attention_bias = partial(_distance_scores, tables)
    return backbone


class EntailmentGraph(OpenGraph):
    """For pairs it is the classifier. For the tree it reads one of `tree_rows`, and scores every token as a branch."""

    def __init__(self, model: PackedDecisionModel, processor: JevProcessor) -> None:
        super().__init__()
        self.backbone = _with_fixed_tables(model.backbone)
        self.entailment = entailment_class(model.backbone.config) or 0
        self.path = model.verdict.path
        self.signature = Signature.of_texts(PAIR_INPUTS, ["scores"])
        if cast(Pairs, processor.layout).has_branches:
            self.signature = Signature({"row": torch.ones(7, 5, dtype=torch.long)}, {1: "tokens"}, ["scores", "hidden"])

    def _hidden(self, row: torch.Tensor) -> torch.Tensor:
        encoder = self.backbone.base_model
        if isinstance(self.path, Relative):
            return encode_rows(encoder, False, row[:, None])[-1][0]
        ids, types, roles, positions, first_viewer, last_viewer, index = row[:, None]
        structure = Structure(first_viewer, last_viewer, index, positions)
        allowed = sees(index[:, :, None], None, structure.at((slice(None), None)))[:, None]
        batch = Batch({"input_ids": ids, "token_type_ids": types, "pair_roles": roles}, structure, allowed, False, None)
        return masked_states(encoder, Mask(**vars(self.path)), batch)[-1][0]

    def forward(
        self, ids: torch.Tensor, mask: torch.Tensor | None = None, types: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, ...]:
        """Score pairs, or else a row of the tree, which comes alone."""
        if mask is not None and types is not None:
            return (log_odds(classify(self.backbone, ids, mask, types), self.entailment),)
        hidden = self._hidden(ids)
        return log_odds(head_logits(self.backbone, hidden[:, None]), self.entailment), hidden
