"""A model with its questions built in, as a module from a batch of states to probabilities."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn
from torch.nn.functional import normalize, pad

from jev_dataset.records.questions import KINDS

from ... import ragged
from ...batching.structure import dense_mask, structure_of
from ...layouts.rule import Structure
from ...modeling.attention.paths import Mask, run_backbone
from ...modeling.biencoder.texts import find_asked
from ...modeling.model import PackedDecisionModel
from .tokens import Cut

_NEVER = -1e9


def _pooled(mode: str, hidden: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    """As `pooling._pooled`, for a padded batch. `counted` is `[B, L, 1]`, and 1 at the tokens to pool."""
    if mode == "max":
        return hidden.masked_fill(counted == 0, _NEVER).amax(1)
    weights, running = counted, counted.cumsum(1)
    if mode in ("cls", "lasttoken"):
        weights = counted * (running == (1 if mode == "cls" else running[:, -1:]))
    elif mode == "weightedmean":
        weights = counted * torch.ones_like(counted).cumsum(1)
    total = weights.sum(1).clamp(min=1)
    return (hidden * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Graph(nn.Module):
    """Options are laid out as `[questions, most options]` until the last step.

    Args:
        batch: What the collator makes of a record with all the questions.
    """

    def __init__(self, model: PackedDecisionModel, batch: Mapping[str, torch.Tensor], cut: Cut) -> None:
        super().__init__()
        self.backbone, self.head, self.cut = model.backbone, model.head, cut
        self.id_table: torch.Tensor | None = None  # from the tokenizer file's ids to the model's
        kinds = batch["question_types"][batch["question_types"] >= 0].tolist()
        self.is_option = batch["option_index"][0] >= 0
        counts = batch["decide_index"][0][self.is_option].unique_consecutive(return_counts=True)[1]
        self.real = torch.arange(int(counts.max())) < counts[:, None]
        self.grid = (torch.from_numpy(ragged.offsets_of(counts.numpy())[:-1, None]) + self.real.cumsum(1) - 1).flatten()
        self.columns = torch.from_numpy(np.flatnonzero(self.real))
        self.temperatures = torch.tensor([[model.config.temperatures.get(KINDS[kind], 1.0)] for kind in kinds])

    def _on_grid(self, values: torch.Tensor) -> torch.Tensor:
        return values.index_select(1, self.grid).unflatten(1, self.real.shape)

    def _logits(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _shortened(self, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A tokenizer can cut only one end. This drops the tokens behind the first `front` that pass the limit."""
        # A slice would not do: torch 2.9 leaves it out of the graph if the example is shorter than the limit.
        place, size = torch.arange(torch.sym_min(ids.shape[1], self.cut.limit)), mask.sum(1, keepdim=True)
        taken = place + (place >= self.cut.front) * (size - self.cut.limit).clamp(min=0)
        return ids.gather(1, taken), mask.gather(1, taken)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        if self.id_table is not None:
            input_ids = self.id_table[input_ids]
        if self.cut.side is None:
            input_ids, attention_mask = self._shortened(input_ids, attention_mask)
        logits = (self._logits(input_ids, attention_mask) / self.temperatures).masked_fill(~self.real, _NEVER)
        return logits.softmax(2).flatten(1).index_select(1, self.columns)


class SharedState(Graph):
    """The questions' tokens follow the padded states. Their positions go on from each state's own length."""

    def __init__(self, model: PackedDecisionModel, batch: Mapping[str, torch.Tensor], cut: Cut) -> None:
        super().__init__(model, batch, cut)
        self.path = Mask(**vars(model.verdict.path))
        rule = {name: batch[name] for name in ("part_start", "last_viewer", "decide_index", "position_ids")}
        asked = batch["decide_index"][0] != torch.arange(len(self.is_option))
        asked |= batch["question_types"][0] >= 0
        self.ids, self.positions = batch["input_ids"][:, asked], batch["position_ids"][:, asked]
        self.positions = self.positions - self.positions[0, 0]
        self.among = dense_mask(structure_of(**rule, two_way=self.path.two_way))[0, 0][asked][:, asked]
        place = asked.cumsum(0) - 1
        self.options, self.decides = place[self.is_option], place[batch["decide_index"][0][self.is_option]]

    def _logits(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        (rows, width), size = input_ids.shape, self.ids.shape[1]
        step, every = torch.arange(width), torch.arange(width + size)
        sees_state = (attention_mask == 1)[:, None] & ((step <= every[:, None]) | self.path.two_way)
        sees_questions = torch.cat([torch.zeros(width, size, dtype=torch.bool), self.among]).expand(rows, -1, -1)
        positions = torch.cat([step.expand(rows, -1), self.positions + attention_mask.sum(1, keepdim=True)], 1)
        ids, seen = torch.cat([input_ids, self.ids.expand(rows, -1)], 1), torch.cat([sees_state, sees_questions], 2)
        only_positions = Structure(positions, positions, positions, positions)
        hidden = self.path.hidden_states(self.backbone, ids, only_positions, seen[:, None])[-1]
        keys = self.head.key(hidden.index_select(1, self.options + width))
        queries = self.head.query(hidden.index_select(1, self.decides + width))
        return self._on_grid((keys * queries).sum(2) * self.head.key.out_features**-0.5)


class BiEncoded(Graph):
    """The options are constants, so the graph reads only the states."""

    def __init__(self, model: PackedDecisionModel, batch: Mapping[str, torch.Tensor], cut: Cut) -> None:
        super().__init__(model, batch, cut)
        self.filler = cut.filler
        asked = find_asked(*(batch[name] for name in ("input_ids", "position_ids", "roles", "option_index")))
        lines, _ = model.text_reader().lines(asked, model.head.look_up(asked), asked.states[:0])
        self.lines = lines.values[lines.own].T.contiguous()
        self.from_text = lines.values[lines.own.index_put((lines.shared,), lines.shared_text)].T.contiguous()
        is_shared = torch.zeros(len(lines.own), dtype=torch.bool).index_fill(0, lines.shared, True)
        self.shared = self._on_grid(is_shared[None]) & self.real if len(lines.shared) else None

    def _logits(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        if self.filler is not None:  # with no frame, an empty text is read as one such token
            input_ids, attention_mask = pad(input_ids, (0, 1), value=self.filler), pad(attention_mask, (0, 1))
            first = input_ids[:, :1].masked_fill(attention_mask[:, :1] == 0, self.filler)
            input_ids, attention_mask = (
                torch.cat([first, input_ids[:, 1:]], 1),
                pad(attention_mask[:, 1:], (1, 0), value=1),
            )
        hidden = run_backbone(self.backbone, False, input_ids=input_ids, attention_mask=attention_mask)[-1]
        pooling, size = self.head.pooling, attention_mask.sum(1, keepdim=True)
        skipped = (size - 1).clamp(max=pooling.settings["skipped"][0])
        counted = (attention_mask * (torch.arange(input_ids.shape[1]) >= skipped))[:, :, None].float()
        pooled = torch.cat([_pooled(mode, hidden, counted) for mode in pooling.settings["modes"]], 1)
        states = pad(normalize(pooling.project(pooled)), (0, 1), value=1)
        logits = self._on_grid(states @ self.lines)
        if self.shared is None:
            return logits
        both = self._on_grid(states @ self.from_text), logits  # see `Lines.logits`
        by_text, learnt = (each.masked_fill(~self.shared, _NEVER).logsumexp(2, keepdim=True) for each in both)
        return logits + self.shared * (by_text - learnt)
