"""Moves a batch's structure between a device and the host. Each read waits for the device, so one read takes all."""

import numpy as np
import torch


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
