"""The likelihood readout: an option's logit comes from the log-probabilities of its own tokens."""

import itertools
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from jev_dataset.records.questions import KINDS
from jev_dataset.records.schema import Split

from ...attention.host import on_device, on_host, spread
from ...attention.paths import Path
from ...collator import JevCollator
from ...modeling.configuration import PackedDecisionConfig
from ...modeling.readout import Batch, HeadFit, Scores
from ...packing import as_one_pack
from ..language.readout import LanguageReadout, token_log_probs

_NO_KEY = np.iinfo(np.int64).min
_POWER = 0.5  # with no labels, the sum and the mean each did worse on one of two data sets
_DESCRIPTION_WEIGHT = 1 / 3  # its words follow from each other more than from the state
_COUNTED = 8192  # the sequences whose labels are counted
_BATCH = 256
_MOST_KEYS = 8192
_OFTEN = 20  # offers that earn an option a bias
_MEASURED = 24  # readings of each such option
_TRIED = 96  # the most sequences that are read for them


class LikelihoodReadout(LanguageReadout):
    """logit = scale · Σ w log p / (Σ w²)^power + bias, with a scale and a power for each type of question.

    A token's weight w is 1, or less in a description. Only an option that `fit_head` saw often has a bias.
    """

    inputs = ("next_ids", "is_description", "option_keys")
    keys: torch.Tensor

    def __init__(self, config: PackedDecisionConfig, hidden_size: int) -> None:
        super().__init__(config, hidden_size)
        self.log_scale = nn.Parameter(torch.zeros(len(KINDS)))
        self.power = nn.Parameter(torch.full((len(KINDS),), _POWER))
        self.register_buffer("keys", torch.full((config.learnt_pairs + 1,), _NO_KEY))
        self.bias = nn.Parameter(torch.zeros(config.learnt_pairs + 1))

    def initialize(self, *_: object, **__: object) -> None:
        self.log_scale.data.zero_()
        self.power.data.fill_(_POWER)
        self.bias.data.zero_()

    def make_room(self, config: PackedDecisionConfig, stored: Mapping[str, torch.Tensor]) -> None:
        self.keys = stored["keys"].to(self.keys)
        self.bias = nn.Parameter(stored["bias"].to(self.bias))
        config.learnt_pairs = len(self.keys) - 1

    @torch.no_grad()
    def fit(self, model: PreTrainedModel, collator: JevCollator, encoded: Split) -> HeadFit:
        """Fit the options' biases.

        A model favours some options whatever the state. Their biases put the labels' frequencies in its place.
        """
        tables = list(itertools.islice(encoded.with_format("arrow").iter(_BATCH), _COUNTED // _BATCH))
        counted = []
        for batch in (collator([as_one_pack(table)]) for table in tables):
            totals = torch.zeros_like(batch["targets"]).scatter_add(1, batch["decide_index"], batch["targets"])
            labelled = (batch["option_index"] >= 0) & (totals.gather(1, batch["decide_index"]) > 0)
            counted.append((batch["option_keys"][labelled], batch["targets"][labelled]))
        offered, targets = map(torch.cat, zip(*counted))
        keys, which, counts = offered.unique(return_inverse=True, return_counts=True)
        new = ((counts >= _OFTEN) & ~torch.isin(keys, self.keys.cpu())).nonzero()[:_MOST_KEYS, 0]
        keys = keys[new]
        shares = (torch.bincount(which, targets)[new] + 0.5) / (counts[new] + 1)
        totals = torch.zeros(len(keys))
        readings = torch.zeros(len(keys))
        for row in range(min(_TRIED, len(tables[0]))):
            if (readings >= _MEASURED).all():
                break
            batch = collator([as_one_pack(tables[0].slice(row, 1))])
            logits = model(**{name: values.to(model.device) for name, values in batch.items()}).logits.cpu()
            is_measured = torch.isin(batch["option_keys"], keys)
            slots = torch.searchsorted(keys, batch["option_keys"][is_measured])
            totals.index_add_(0, slots, logits[is_measured])
            readings += torch.bincount(slots, minlength=len(keys))
        read = readings > 0
        bias = (shares.log() - totals / readings)[read]
        every, order = torch.cat([self.keys.cpu(), keys[read]]).sort()
        self.make_room(model.config, {"keys": every, "bias": torch.cat([self.bias.cpu(), bias - bias.mean()])[order]})
        covered = float(torch.isin(offered, every).float().mean()) if len(offered) else 0.0
        return HeadFit(sum(map(len, tables)), int(read.sum()), covered)

    def forward(self, backbone: PreTrainedModel, path: Path, batch: Batch) -> Scores:
        decides = batch["decide_index"]
        next_ids, ends, questions = on_host(batch["next_ids"], batch.structure.last_viewer, decides)
        layers = batch.hidden_states(backbone, path)
        slots = np.flatnonzero(next_ids >= 0)
        ends, questions = (slots - slots % next_ids.shape[1] + places.ravel()[slots] for places in (ends, questions))
        # The first slots of a question's options are copies of one token, so the first of them serves all.
        sources = np.where(np.diff(ends, prepend=-1) != 0, slots[np.searchsorted(questions, questions)], slots)
        log_probs = token_log_probs(backbone, layers[-1], sources, next_ids.ravel()[slots], batch.budget is None)
        places, read = on_device(decides, ends, slots)
        weights = torch.where(batch["is_description"].flatten()[read] > 0, _DESCRIPTION_WEIGHT, 1.0)
        sums = spread(weights * log_probs, places, decides.shape)
        sizes = spread(weights.square(), places, decides.shape)
        kinds = batch["question_types"].gather(1, decides).clamp(min=0)
        known = torch.searchsorted(self.keys, batch["option_keys"], right=True) - 1
        bias = self.bias.float()[known] * (self.keys[known] == batch["option_keys"])
        logits = self.log_scale.float()[kinds].exp() * sums / sizes.clamp(min=1) ** self.power.float()[kinds] + bias
        return Scores(logits.masked_fill(batch["option_index"] < 0, 0), layers)
