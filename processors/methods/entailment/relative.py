"""Runs the tree on DeBERTa, whose forward pass takes neither a 4D mask nor the distances between tokens.

Its encoder takes both, so the embeddings and the encoder are called apart. Its attention is dense, so a batch is laid
out again in short rows, and a record that is too long for one has its state copied into each.
"""

from functools import partial

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from ...attention.host import on_device, on_host
from ...attention.paths import Padded, Path
from ...attention.per_question import CHUNK_TOKENS, Layers
from ...attention.probe import TOLERANCE, Verdict, gap, probing
from ...backbones.errors import UnsupportedBackbone
from ...layouts.rule import Structure, sees
from ...modeling.readout import Batch
from .layout import Role
from .rows import tree_rows


class Relative(Padded):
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
