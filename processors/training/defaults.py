"""The defaults that follow from a run's data and its model. docs/training.md lists them."""

import math

from transformers import PreTrainedConfig

from ..batching.bins import fitting_budget
from ..encoding.choice import TINY
from .recipe import Recipe

_RECORDS_A_STEP = 8
_ENOUGH_STEPS = 1000
_MOST_EPOCHS = 5
# For a bi-encoder:
_ENOUGH_RECORDS = 27_000  # seen in all epochs together
_MOST_TEXT_EPOCHS = 8
_FEWEST_TEXTS, _TEXT_STEPS = 16, 850
# Fine-tuning starts from a frozen fit that is made less sure, or there would be little loss left to learn from.
SOFTENING = 0.5


def default_budget(lengths: list[int], sequences: int | None, ceiling: int) -> int:
    """About 8 records a step; more where that still leaves 2,000 steps; and no more than suits the device."""
    mean = sum(lengths) / len(lengths)
    wanted = ceiling if sequences is None else max(_RECORDS_A_STEP * mean, sequences * mean / (2 * _ENOUGH_STEPS))
    return fitting_budget(lengths, int(max(64, min(wanted, ceiling))))


def text_budget(mean: float, state_mean: float, sequences: int | None, ceiling: int, only_choices: bool) -> int:
    """A bi-encoder's pack. Its options cost next to nothing, so only the states count against the device's limit."""
    records = 2 * _FEWEST_TEXTS
    if sequences is not None:
        if not only_choices:
            records = min(records, max(_FEWEST_TEXTS, sequences * text_epochs(sequences) // _TEXT_STEPS))
        records = max(records, sequences // (2 * _ENOUGH_STEPS))
    return math.ceil(mean * min(records, max(1, ceiling / state_mean)))


def text_epochs(sequences: int) -> int:
    return max(1, min(_MOST_TEXT_EPOCHS, round(_ENOUGH_RECORDS / sequences)))


def default_epochs(recipe: Recipe, steps_an_epoch: float) -> int:
    most = _MOST_EPOCHS * (4 if recipe.backbone == TINY else 1)
    return max(1, min(most, round(_ENOUGH_STEPS / math.ceil(steps_an_epoch))))


def default_learning_rate(recipe: Recipe, config: PreTrainedConfig, texts_apart: bool) -> float:
    """Larger backbones take smaller steps than MiniLM, which is 384 wide and 6 deep."""
    if recipe.backbone == TINY:
        return 1e-3
    if recipe.lora_rank:
        return 3e-4
    if texts_apart:
        return min(1e-4, max(2e-5, 1e-4 * 384 * 6 / config.hidden_size / getattr(config, "num_hidden_layers", 6)))
    return min(1e-4, 1e-4 * 384 / config.hidden_size)
