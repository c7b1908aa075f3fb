"""Runs a batch under the mask, and has the classifier's own head read each branch's first token."""

import copy

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...attention.host import on_device
from ...attention.paths import PackedPath, Path, run_backbone
from ...attention.per_question import Layers
from ...attention.probe import probing
from ...backbones.config import window_of
from ...modeling.readout import Batch
from .layout import Role
from .relative import Relative, relative_states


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
