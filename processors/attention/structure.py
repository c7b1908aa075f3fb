"""A batch's rule of who sees whom, as tensors and as a `[B, 1, L, L]` mask."""

import torch

from ..layouts.rule import Structure, sees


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
