"""Joins a batch's parts into one text for each hypothesis, and runs those through the classifier's own forward pass."""

from functools import partial

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ... import ragged
from ...attention.per_question import CHUNK_TOKENS, call_cost, in_groups
from ...modeling.readout import Batch
from .layout import Role


def classify(backbone: PreTrainedModel, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
    """Return the classifier's logits. Only a backbone that has several token types is given them."""
    typed = {"token_type_ids": types} if getattr(backbone.config, "type_vocab_size", 0) > 1 else {}
    return backbone(input_ids=ids, attention_mask=mask, **typed).logits


def find_pairs(
    roles: np.ndarray, positions: np.ndarray, decides: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return where each pair's state, instructions and option start in the flattened batch, and their sizes.

    The first three arguments are `[B, L]`, and `ends` has each hypothesis's last place.
    """
    index = np.arange(roles.size)
    decides = decides.ravel() + index - index % roles.shape[1]
    roles = roles.ravel()
    positions = positions.ravel()
    state_starts = np.maximum.accumulate(np.where(positions == 0, index, 0))[ends]
    state_sizes = np.maximum.accumulate(np.where(roles == Role.STATE, index, 0))[ends] - state_starts + 1
    question_starts = np.searchsorted(decides, decides[ends])
    instruction_sizes = np.bincount(decides, roles == Role.INSTRUCTIONS).astype(np.int64)[decides[ends]]
    option_sizes = positions[ends] + 1 - state_sizes - instruction_sizes
    starts = np.stack([state_starts, question_starts, ends + 1 - option_sizes], 1)
    return starts, np.stack([state_sizes, instruction_sizes, option_sizes], 1)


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
    groups = [slice(None)] if batch.budget is None else in_groups(lengths[order].tolist(), 0, call_cost(ids.device))
    recompute = torch.is_grad_enabled() and backbone.training and lengths.sum() > CHUNK_TOKENS
    run = partial(classify, backbone)
    parts = []
    for members in (order[group] for group in groups):
        is_real = np.arange(lengths[members[0]]) < lengths[members, None]
        places = np.zeros(is_real.shape, np.int64)
        places[is_real] = ragged.ranges(starts[members].ravel(), sizes[members].ravel())
        index, mask = torch.from_numpy(np.stack([places, is_real])).to(ids.device)
        inputs = ids[index].masked_fill(mask == 0, backbone.config.pad_token_id or 0), mask, types[index] * mask
        parts.append(checkpoint(run, *inputs, use_reentrant=False) if recompute else run(*inputs))
    return torch.cat(parts).to(ids.device)[torch.from_numpy(np.argsort(order)).to(ids.device)][:count]
