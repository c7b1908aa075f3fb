"""The likelihood readout: an option's logit comes from the log-probabilities of its own tokens."""

import itertools
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, PreTrainedModel

from jev_dataset.records.questions import KINDS
from jev_dataset.records.record import Split

from ...attention.masks import on_device, on_host, spread
from ...attention.paths import Path
from ...attention.probe import TOLERANCE, Verdict, in_eval_mode, without_flex
from ...backbones import UnsupportedBackbone
from ...collator import JevCollator
from ...modeling.configuration import PackedDecisionConfig
from ...modeling.loading import text_model
from ...modeling.readout import Batch, HeadFit, Readout, Scores
from ...packing import as_one_pack

_CHUNK = 1 << 25  # logits in one matrix product
# How architectures name what they do to their logits behind the matrix.
_FACTORS = ("logit_scale", "lm_head_multiplier")
_DIVISORS = ("logits_scaling",)
_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_NO_KEY = np.iinfo(np.int64).min
_POWER = 0.5  # with no labels, the sum and the mean each did worse on one of two data sets
_DESCRIPTION_WEIGHT = 1 / 3  # its words follow from each other more than from the state
_COUNTED = 8192  # the sequences whose labels are counted
_BATCH = 256
_MOST_KEYS = 8192
_OFTEN = 20  # offers that earn an option a bias
_MEASURED = 24  # readings of each such option
_TRIED = 96  # the most sequences that are read for them


def vocabulary_logits(backbone: PreTrainedModel, hidden: torch.Tensor) -> torch.Tensor:
    config = backbone.config.get_text_config()
    logits = backbone.get_output_embeddings()(hidden).to(hidden.device).float()
    for name in (*_FACTORS, *_DIVISORS, *_CAPS):
        if value := getattr(config, name, None):
            logits = logits * value if name in _FACTORS else logits / value
            logits = logits.tanh() * value if name in _CAPS else logits
    return logits


def _picked(backbone: PreTrainedModel, hidden: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    logits = vocabulary_logits(backbone, hidden)
    return logits[rows, tokens] - logits.logsumexp(1)[rows]


def token_log_probs(
    backbone: PreTrainedModel, hidden: torch.Tensor, sources: np.ndarray, tokens: np.ndarray, at_once: bool
) -> torch.Tensor:
    """Return the log-probability of each of `tokens`, behind the token at its place in `sources` of the flattened
    batch.

    The vocabulary's matrix is applied once at each distinct source, and in chunks whose logits are not kept.
    """
    distinct, rows = np.unique(sources, return_inverse=True)
    order = np.argsort(rows, kind="stable")
    step = max(1, len(distinct) if at_once else _CHUNK // backbone.config.get_text_config().vocab_size)
    places, within, wanted, restore = on_device(hidden, distinct, rows[order] % step, tokens[order], np.argsort(order))
    parts = hidden.flatten(0, 1).index_select(0, places).split(step)
    sizes = np.bincount(rows // step, minlength=len(parts)).tolist()
    is_large = len(parts) > 2 and torch.is_grad_enabled()
    pick = partial(_picked, backbone)
    log_probs = [
        checkpoint(pick, *inputs, use_reentrant=False) if is_large else pick(*inputs)
        for inputs in zip(parts, within.split(sizes), wanted.split(sizes))
    ]
    return torch.cat(log_probs)[restore]


class LanguageReadout(Readout):
    auto_class = AutoModelForCausalLM

    @classmethod
    def probe(cls, backbone: PreTrainedModel) -> Verdict:
        """Probe the attention, and check that our logits are those of the model's own forward pass."""
        config = backbone.config.get_text_config()
        encoder = text_model(backbone)
        ids = torch.arange(config.vocab_size // 4, config.vocab_size // 4 + 4, device=backbone.device)[None]
        with torch.no_grad(), in_eval_mode(backbone), without_flex(encoder):
            theirs = backbone(input_ids=ids, use_cache=False).logits.float()
            ours = vocabulary_logits(backbone, encoder(input_ids=ids, use_cache=False)[0]).to(theirs.device)
        verdict = super().probe(backbone)
        tolerance = TOLERANCE if backbone.dtype == torch.float32 else 2e-2
        if verdict.path.two_way:
            raise UnsupportedBackbone(f"{config.model_type} is an encoder, and this layout takes a causal model")
        if theirs.shape != ours.shape or not (theirs - ours).abs().max() <= tolerance * theirs.abs().max():
            raise UnsupportedBackbone(f"{config.model_type} makes its logits in a way that this layout cannot follow")
        return verdict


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
