"""A batch's rule of who sees whom: as tensors, as a `[B, 1, L, L]` mask, and as a FlexAttention block mask."""

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask

from ..encoding.rule import Structure, may_be_seen, sees

_HIDDEN = -1000
BLOCK = 128


def on_host(*tensors: torch.Tensor) -> np.ndarray:
    """Return integer tensors of one shape as the rows of an array."""
    return torch.stack(tensors).cpu().numpy()


def on_device(like: torch.Tensor, *arrays: np.ndarray) -> list[torch.Tensor]:
    """Return integer arrays on the device of `like`, in one copy."""
    joined = torch.from_numpy(np.concatenate([array.ravel() for array in arrays]).astype(np.int64)).to(like.device)
    return [part.view(array.shape) for part, array in zip(joined.split([array.size for array in arrays]), arrays)]


def spread(values: torch.Tensor, places: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Return zeros with `values` added at these places of the flattened shape. A boolean mask would wait instead."""
    return values.new_zeros(shape.numel()).index_add(0, places, values).view(shape)


def additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Turn a boolean mask into one that is added.

    Eager attention adds its mask to the scores, so a boolean one would let everything through.
    """
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)


def as_boolean(mask: torch.Tensor) -> torch.Tensor:
    if mask.dim() != 4:
        raise ValueError(f"attention_mask must have the shape [B, 1, L, L], not {list(mask.shape)}; or leave it out")
    if mask.dtype == torch.bool:
        return mask
    ones = mask == 1
    zeros = mask == 0
    if ones.any() and (ones | zeros).all():
        return ones
    if mask.is_floating_point() and (zeros | (mask <= _HIDDEN)).all() and zeros.any():
        return zeros
    raise ValueError(
        "attention_mask must be boolean, or 1 and 0 for 'may attend' and 'may not', or additive with 0 and at most "
        f"{_HIDDEN:,}; a mask that weighs its keys cannot be followed"
    )


def structure_of(
    part_start: torch.Tensor,
    last_viewer: torch.Tensor,
    decide_index: torch.Tensor,
    position_ids: torch.Tensor,
    two_way: bool,
) -> Structure[torch.Tensor]:
    index = torch.arange(part_start.shape[1], device=part_start.device).expand_as(part_start)
    return Structure(part_start if two_way else index, last_viewer, decide_index, position_ids)


def dense_mask(structure: Structure[torch.Tensor], reach: int | None = None) -> torch.Tensor:
    queries = torch.arange(structure.position.shape[1], device=structure.position.device)[:, None]
    return sees(queries, structure.position[:, :, None], structure.at((slice(None), None)), reach)[:, None]


def _listed(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = blocks[:, None].to(torch.int32)
    return blocks.sum(-1, dtype=torch.int32), blocks.argsort(dim=-1, descending=True, stable=True).to(torch.int32)


@torch.compiler.disable  # inductor's CPU kernel cannot take a mask whose tensors are computed in its own graph
def block_mask(structure: Structure[torch.Tensor], reach: int | None = None) -> BlockMask:
    """Build the mask for FlexAttention.

    Blocks that no query sees are skipped, and blocks that every query sees whole run without the rule.
    """
    rows, length = structure.position.shape
    blocks = -(-length // BLOCK)
    # Tokens past the end are seen by no query.
    padded = Structure(
        *(torch.nn.functional.pad(values, (0, blocks * BLOCK - length), value=-1) for values in structure)
    )
    keys = Structure(*(values.view(rows, 1, blocks, BLOCK) for values in padded))
    starts = torch.arange(blocks, device=padded.position.device).view(1, blocks, 1, 1) * BLOCK
    some = may_be_seen(starts, starts + BLOCK, keys).any(-1)
    whole = ((keys.first_viewer <= starts) & (starts + BLOCK - 1 <= keys.last_viewer)).all(-1)
    if reach is not None:
        low, high = padded.position.view(rows, blocks, BLOCK).aminmax(dim=-1)
        some &= (low[:, :, None] - high[:, None] <= reach) & (low[:, None] - high[:, :, None] <= reach)
        whole &= (high[:, :, None] - low[:, None] <= reach) & (high[:, None] - low[:, :, None] <= reach)
    first, last, decide, position = (values.to(torch.int32) for values in padded)

    def mask_mod(row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        seen = Structure(first[row, key], last[row, key], decide[row, key], position[row, key])
        return sees(query, position[row, query], seen, reach)

    return BlockMask.from_kv_blocks(
        *_listed(some & ~whole), *_listed(whole), BLOCK_SIZE=BLOCK, mask_mod=mask_mod, seq_lengths=(length, length)
    )
