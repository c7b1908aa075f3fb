"""The entailment readout: an option's logit is the log-odds that its hypothesis follows from the state.

An option with two hypotheses gets the mean of the two. The readout has no weights of its own. So a model is saved as
the plain sequence classifier, which stock transformers opens.
"""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from jev_dataset.errors import setting
from jev_dataset.io.outputs import PathLike

from ...attention.masks import on_device, on_host, spread
from ...attention.paths import PackedPath, Padded, Path, run_backbone
from ...attention.per_question import CHUNK_TOKENS, Layers, call_cost
from ...attention.probe import TOLERANCE, Verdict, choose_path, gap, probing
from ...backbones import UnsupportedBackbone
from ...encoding.rule import Structure, sees
from ...modeling.readout import Batch, Readout, Scores
from ...options import Hub
from ...processor import JevProcessor
from ...ragged import in_groups
from ...traits import is_two_way, why_no_mask, window_of
from .exported import find_pairs, hypothesis_ends, pair_places, tree_rows
from .layout import Role, entailment_class, scores_pairs


def classify(backbone: PreTrainedModel, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
    """Return the classifier's logits. Only a backbone that has several token types is given them."""
    typed = {"token_type_ids": types} if getattr(backbone.config, "type_vocab_size", 0) > 1 else {}
    ids = ids.masked_fill(mask == 0, backbone.config.pad_token_id or 0)  # a decoder finds its end by this
    return backbone(input_ids=ids, attention_mask=mask, **typed).logits


def pair_logits(backbone: PreTrainedModel, batch: Batch, starts: np.ndarray, sizes: np.ndarray) -> torch.Tensor:
    """Return the classifier's logits for each pair, in the batch's order.

    Pairs of like length are padded together. Where they are many, training keeps no activations but computes them
    again, so that memory stays bounded.
    """
    ids = batch["input_ids"].flatten()
    types = batch["token_type_ids"].flatten()
    count = len(starts)
    if not count:  # every rank must still call the backbone
        starts = np.zeros((1, 3), np.int64)
        sizes = np.array([[1, 0, 0]])
    lengths = sizes.sum(1)
    order = np.argsort(-lengths, kind="stable")
    groups = (
        [slice(None)]
        if batch.budget is None
        else in_groups(lengths[order].tolist(), CHUNK_TOKENS, call_cost(ids.device))
    )
    recompute = torch.is_grad_enabled() and backbone.training and lengths.sum() > CHUNK_TOKENS
    run = partial(classify, backbone)
    parts = []
    for members in (order[group] for group in groups):
        index, mask = torch.from_numpy(np.stack(pair_places(starts[members], sizes[members]))).to(ids.device)
        inputs = ids[index], mask, types[index] * mask
        parts.append(checkpoint(run, *inputs, use_reentrant=False) if recompute else run(*inputs))
    return torch.cat(parts).to(ids.device)[torch.from_numpy(np.argsort(order)).to(ids.device)][:count]


class Relative(Padded):
    """DeBERTa's forward pass takes neither a 4D mask nor distances, so its embeddings and encoder are called apart.

    Its attention is dense, so a batch is laid out again in short rows, and a record that is too long for one has its
    state copied into each.
    """

    name = "relative"
    description = "short rows under a dense mask, with the distances between their tokens"


def is_relative(config: PreTrainedConfig) -> bool:
    """Tell whether this is DeBERTa 2 or 3 without a convolution, which would mix tokens whatever the mask."""
    return (
        config.model_type == "deberta-v2" and config.relative_attention and not getattr(config, "conv_kernel_size", 0)
    )


def encode_rows(encoder: PreTrainedModel, every_layer: bool, tensors: torch.Tensor) -> Layers:
    """Return the hidden states of what `tree_rows` gives."""
    ids, types, roles, positions, first_viewer, last_viewer, index = tensors
    positions = positions.masked_fill(roles == int(Role.BRANCH), 0)
    keys = Structure(first_viewer, last_viewer, index, positions).at((slice(None), None))
    longest = encoder.config.max_position_embeddings
    by_distance = encoder.encoder.get_rel_pos(ids.new_empty(longest, 0))[0]  # it puts far distances in buckets
    distances = by_distance[positions[:, :, None], positions[:, None]]
    if len(ids) > 1:  # it has one table of distances for a whole batch, unless each head of each row brings its own
        distances = distances.repeat_interleave(encoder.config.num_attention_heads, 0)
    embedded = encoder.embeddings(input_ids=ids, token_type_ids=types, position_ids=positions)
    allowed = sees(index[:, :, None], None, keys)
    output = encoder.encoder(embedded, allowed, output_hidden_states=every_layer, relative_pos=distances[None])
    return output.hidden_states if every_layer else (output.last_hidden_state,)


@torch.no_grad()
def probe_relative(encoder: PreTrainedModel) -> Verdict:
    """Check that texts which share rows get the hidden states that the encoder's own forward pass gives each."""
    sizes = np.array([5, 7, 8, 4])
    index = np.arange(sizes.sum())
    ids = encoder.config.vocab_size // 4 + index
    starts = np.repeat(sizes.cumsum() - sizes, sizes)
    parts = [ids, 0 * index, 0 * index, index - starts, starts, starts + sizes.repeat(sizes) - 1, index]
    tensors = torch.from_numpy(np.stack(parts)).to(encoder.device)
    with probing(encoder):
        together = encode_rows(encoder, False, tensors.unflatten(1, (2, -1)))[0].flatten(0, 1)
        alone = torch.cat([encoder(input_ids=text[None])[0][0] for text in tensors[0].split(sizes.tolist())])
    if (error := gap(together, alone)) > TOLERANCE:
        raise UnsupportedBackbone(f"its encoder does not obey the mask (error {error:.1e})")
    return Verdict(Relative(True), error, error, [])


def relative_states(encoder: PreTrainedModel, path: Path, batch: Batch) -> Layers:
    """Return the batch's hidden states `[B, L, H]`. Those of a slot that is not read mean nothing."""
    path.refuse_other_mask(batch.structure, batch.mask)
    ids = batch["input_ids"]
    first_viewer, last_viewer, _, position = batch.structure
    tensors = (ids, batch["token_type_ids"], batch["pair_roles"], position, first_viewer, last_viewer)
    rows, places = tree_rows(list(on_host(*tensors)))

    recompute = torch.is_grad_enabled() and encoder.training and places.size > CHUNK_TOKENS
    run = partial(encode_rows, encoder, batch.every_layer)
    rows_a_call = len(places) if batch.budget is None else max(1, CHUNK_TOKENS // places.shape[1])
    parts = [
        checkpoint(run, group, use_reentrant=False) if recompute else run(group)
        for group in torch.from_numpy(rows).to(ids.device).split(rows_a_call, 1)
    ]
    slot_of = np.zeros(ids.numel(), np.int64)
    slot_of[places[places >= 0]] = np.flatnonzero(places >= 0)
    (slots,) = on_device(ids, slot_of)
    joined = (torch.cat(layer).flatten(0, 1).to(ids.device) for layer in zip(*parts))
    return tuple(layer.index_select(0, slots).unflatten(0, ids.shape) for layer in joined)


class _Replay(torch.nn.Module):
    """It stands in for an encoder, and returns hidden states that the real one has computed."""

    def __init__(self, output: BaseModelOutputWithPooling) -> None:
        super().__init__()
        self.output = output

    def forward(self, *_: object, **__: object) -> BaseModelOutputWithPooling:
        return self.output


def head_logits(backbone: PreTrainedModel, hidden: torch.Tensor) -> torch.Tensor:
    """Return what the classifier makes of the hidden states `[N, T, H]`.

    Each architecture names and joins its head's layers in its own way. So its own forward pass runs, on a shallow
    copy whose encoder is replaced.
    """
    encoder = backbone.base_model
    pooled = None
    if isinstance(pooler := getattr(encoder, "pooler", None), torch.nn.Linear):
        pooled = encoder.pooler_activation(pooler(hidden[:, 0]))
    elif pooler is not None:
        pooled = pooler(hidden)
    head = copy.copy(backbone)
    head._modules = {**head._modules, backbone.base_model_prefix: _Replay(BaseModelOutputWithPooling(hidden, pooled))}
    ones = torch.ones(hidden.shape[:2], dtype=torch.long, device=hidden.device)
    return type(backbone).forward(head, input_ids=ones, attention_mask=ones).logits


def reads_first_token(backbone: PreTrainedModel) -> bool:
    """Tell whether the head reads the first token alone, which is all that a branch gives it."""
    first = torch.linspace(-1, 1, backbone.config.hidden_size, device=backbone.device)
    with probing(backbone):
        return torch.equal(*(head_logits(backbone, torch.stack([first, rest])[None]) for rest in (first, -first)))


def masked_states(encoder: PreTrainedModel, path: PackedPath, batch: Batch) -> Layers:
    inputs = path.attention_inputs(encoder, batch.structure, batch.mask)
    if not window_of(encoder.config):  # the head has learnt to read position 0, but a window would be far from there
        inputs["position_ids"] = inputs["position_ids"].masked_fill(
            batch["pair_roles"] == int(Role.BRANCH), path.offset
        )
    if getattr(encoder.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = batch["token_type_ids"]
    return run_backbone(encoder, batch.every_layer, input_ids=batch["input_ids"], **inputs)


def runs_tree(path: Path) -> bool:
    return isinstance(path, PackedPath | Relative)


def branch_logits(
    backbone: PreTrainedModel, path: Path, batch: Batch, branches: np.ndarray
) -> tuple[torch.Tensor, Layers]:
    """Return the classifier's logits for each option that is read, and the encoder's hidden states."""
    encoder = backbone.base_model
    if isinstance(path, PackedPath):
        layers = masked_states(encoder, path, batch)
    else:
        layers = relative_states(encoder, path, batch)
    firsts = layers[-1].flatten(0, 1).index_select(0, on_device(layers[-1], branches)[0])
    return head_logits(backbone, firsts[:, None]), layers


def log_odds(logits: torch.Tensor, entailment: int) -> torch.Tensor:
    """Return the log-odds of one class against the others. A reranker's one logit is that already."""
    logits = logits.float()
    if logits.shape[1] == 1:
        return logits[:, 0]
    others = torch.cat([logits[:, :entailment], logits[:, entailment + 1 :]], 1)
    return logits[:, entailment] - others.logsumexp(1)


@torch.no_grad()
def _probe_tree(backbone: PreTrainedModel) -> Verdict:
    """Probe the encoder under the mask, and check that the head alone gives the logits of the whole model."""
    config = backbone.config
    if config.is_encoder_decoder or not is_two_way(config):
        raise UnsupportedBackbone("it is no encoder")
    if is_relative(config):
        verdict = probe_relative(backbone.base_model)
    elif reason := why_no_mask(config):
        raise UnsupportedBackbone(f"its config has {reason}")
    else:
        verdict = choose_path(backbone.base_model)
    if not runs_tree(verdict.path):
        raise UnsupportedBackbone("it must run each question on its own")
    ids = torch.arange(config.vocab_size // 4, config.vocab_size // 4 + 4, device=backbone.device)[None]
    was_training = backbone.training
    try:
        theirs = backbone.eval()(input_ids=ids).logits
        ours = head_logits(backbone, backbone.base_model(input_ids=ids)[0]).to(theirs.device)
    except (AttributeError, TypeError, IndexError) as error:
        raise UnsupportedBackbone(f"its head does not run apart from its encoder: {error}") from None
    finally:
        backbone.train(was_training)
    if not torch.allclose(ours, theirs, atol=TOLERANCE):
        raise UnsupportedBackbone("its head does not run apart from its encoder")
    return verdict


class EntailmentReadout(Readout):
    auto_class = AutoModelForSequenceClassification
    inputs = ("pair_roles", "token_type_ids")
    saves_plain = True

    @classmethod
    def probe(cls, backbone: PreTrainedModel) -> Verdict:
        """Find the path for the tree. Pairs need none, since they are the model's own forward pass."""
        try:
            return _probe_tree(backbone)
        except UnsupportedBackbone as error:
            return Verdict(Padded(is_two_way(backbone.config)), 0.0, 0.0, [str(error)])

    @classmethod
    def prepare(cls, backbone: PreTrainedModel, processor: JevProcessor, name: str, hub: Hub) -> dict[str, Any]:
        config = backbone.config
        if not type(backbone).__name__.endswith("ForSequenceClassification"):
            raise UnsupportedBackbone("this layout takes a model from AutoModelForSequenceClassification")
        if entailment_class(config) is None:
            raise UnsupportedBackbone(
                f"{name or config.model_type} has the classes {', '.join(config.id2label.values())}; this layout takes "
                "a reranker, or a classifier whose `id2label`, in config.json, names one class entailment"
            )
        if getattr(processor.layout, "has_branches", False):
            verdict = cls.probe(backbone)
            if not (runs_tree(verdict.path) and reads_first_token(backbone)):
                reason = "its head reads every token" if runs_tree(verdict.path) else verdict.rejected[0]
                raise UnsupportedBackbone(
                    f"{config.model_type} cannot read a state once, since {reason}; "
                    f"use {setting('option_layout', 'entailment')}"
                )
        return {}

    @classmethod
    def plain_settings(cls, name: PathLike, hub: Hub) -> dict[str, Any] | None:
        return {} if scores_pairs(name, hub) else None

    def forward(self, backbone: PreTrainedModel, path: Path, batch: Batch) -> Scores:
        tensors = (batch["pair_roles"], batch.structure.position, batch["option_index"], batch["decide_index"])
        roles, positions, numbers, decides, last_viewers = on_host(*tensors, batch.structure.last_viewer)
        layers: tuple[torch.Tensor, ...] = ()
        options = np.flatnonzero((numbers >= 0) & (roles != Role.BLANK))
        ends = hypothesis_ends(roles, last_viewers)
        branches = np.flatnonzero(roles == Role.BRANCH)
        if runs_tree(path) and len(branches):
            logits, layers = branch_logits(backbone, path, batch, branches)
        elif len(branches):
            raise UnsupportedBackbone(f"this backbone needs {setting('option_layout', 'entailment')}")
        elif batch.every_layer or batch.mask is not None:
            raise ValueError("each pair is read on its own, so a batch has no hidden states and takes no mask")
        else:
            logits = pair_logits(backbone, batch, *find_pairs(roles, positions, decides, ends))
        scores = log_odds(logits, entailment_class(backbone.config) or 0).to(tensors[0].device)
        (places,) = on_device(scores, options[np.searchsorted(options, ends)])
        counts = spread(torch.ones_like(scores), places, tensors[0].shape)
        return Scores(spread(scores, places, tensors[0].shape) / counts.clamp(min=1), layers)
