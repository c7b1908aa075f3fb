"""The defaults that follow from a run's data and its model."""

import math

from ..batching.bins import fitting_budget
from ..encoding.choice import TINY
from .recipe import Recipe

_RECORDS_A_STEP = 8
_ENOUGH_STEPS = 1000
_MOST_EPOCHS = 5


def default_budget(lengths: list[int], sequences: int | None, on_cpu: bool) -> int:
    """About 8 records a step; more where that still leaves 2,000 steps; and no more than suits the device."""
    mean = sum(lengths) / len(lengths)
    ceiling = 2048 if on_cpu else 16384
    wanted = ceiling if sequences is None else max(_RECORDS_A_STEP * mean, sequences * mean / (2 * _ENOUGH_STEPS))
    return fitting_budget(lengths, int(max(64, min(wanted, ceiling))))


def default_epochs(recipe: Recipe, steps_an_epoch: float) -> int:
    most = _MOST_EPOCHS * (4 if recipe.backbone == TINY else 1)
    return max(1, min(most, round(_ENOUGH_STEPS / math.ceil(steps_an_epoch))))


def default_learning_rate(recipe: Recipe, hidden_size: int) -> float:
    """Wider backbones take smaller steps: 1e-4 at MiniLM's width of 384."""
    if recipe.backbone == TINY:
        return 1e-3
    return 3e-4 if recipe.lora_rank else min(1e-4, 1e-4 * 384 / hidden_size)
