"""Joins a batch's parts into one text for each hypothesis, and runs those through the classifier's own forward pass."""

from functools import partial

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ...attention.per_question import CHUNK_TOKENS, call_cost
from ...modeling.readout import Batch
from ...ragged import in_groups
from .rows import pair_places


def classify(backbone: PreTrainedModel, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
    """Return the classifier's logits. Only a backbone that has several token types is given them."""
    typed = {"token_type_ids": types} if getattr(backbone.config, "type_vocab_size", 0) > 1 else {}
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
        inputs = ids[index].masked_fill(mask == 0, backbone.config.pad_token_id or 0), mask, types[index] * mask
        parts.append(checkpoint(run, *inputs, use_reentrant=False) if recompute else run(*inputs))
    return torch.cat(parts).to(ids.device)[torch.from_numpy(np.argsort(order)).to(ids.device)][:count]
