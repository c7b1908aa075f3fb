"""The forms of a `[B, 1, L, L]` mask."""

import torch

_HIDDEN = -1000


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
