"""The rule as a `[B, 1, L, L]` mask."""

import torch

from .rule import Structure, sees


def structure_of(
    part_start: torch.Tensor,
    last_viewer: torch.Tensor,
    decide_index: torch.Tensor,
    position_ids: torch.Tensor,
    two_way: bool,
) -> Structure:
    index = torch.arange(part_start.shape[1], device=part_start.device).expand_as(part_start)
    return Structure(part_start if two_way else index, last_viewer, decide_index, position_ids)


def dense_mask(structure: Structure, reach: int | None = None) -> torch.Tensor:
    queries = torch.arange(structure.position.shape[1], device=structure.position.device)[:, None]
    return sees(queries, structure.position[:, :, None], structure.at((slice(None), None)), reach)[:, None]


def additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Eager attention adds its mask to the scores, so a boolean one would let everything through."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)


def as_boolean(mask: torch.Tensor) -> torch.Tensor:
    if mask.dim() != 4:
        raise ValueError(f"attention_mask must have the shape [B, 1, L, L], not {list(mask.shape)}; or leave it out")
    return mask > -1 if mask.is_floating_point() else mask.bool()
