"""What a run is asked to do, and the defaults that follow from its data and its model."""

import math
from dataclasses import dataclass, field
from typing import Any

from ..batching.bins import fitting_budget

_RECORDS_A_STEP = 8
_ENOUGH_STEPS = 1000
_MOST_EPOCHS = 5


@dataclass(frozen=True)
class Source:
    """`weight` is the source's share of the training rows; without weights, every row is seen once an epoch."""

    data: Any
    weight: float | None = None
    teacher_mix: float | None = None


@dataclass
class Recipe:
    """The flags of `jev-dataset train` that are not `TrainingArguments`. None asks for a default."""

    sources: list[Source]
    backbone: str | None = None
    init_from: str | None = None
    tokenizer: str | None = None
    load_options: dict[str, Any] = field(default_factory=dict)
    processor_options: dict[str, Any] = field(default_factory=dict)
    model_options: dict[str, Any] = field(default_factory=dict)
    streaming: bool = False
    packing: bool = True
    token_budget: int | None = None
    shuffle_options: bool = True
    teacher_mix: float | None = None
    max_options: int | None = None
    lora_rank: int | None = None
    dropout: float = 0.0
    epochs: float | None = None
    learning_rate: float | None = None
    head_learning_rate: float | None = None
    eval_split: str | None = None


def default_budget(lengths: list[int], rows: int | None, on_cpu: bool) -> int:
    """About 8 records a step; more where that still leaves 2,000 steps; and no more than suits the device."""
    mean = sum(lengths) / len(lengths)
    ceiling = 2048 if on_cpu else 16384
    wanted = ceiling if rows is None else max(_RECORDS_A_STEP * mean, rows * mean / (2 * _ENOUGH_STEPS))
    return fitting_budget(lengths, int(max(64, min(wanted, ceiling))))


def default_epochs(steps_an_epoch: float, from_scratch: bool) -> int:
    most = _MOST_EPOCHS * (4 if from_scratch else 1)
    return max(1, min(most, round(_ENOUGH_STEPS / math.ceil(steps_an_epoch))))


def default_learning_rate(recipe: Recipe, hidden_size: int) -> float:
    """Wider backbones take smaller steps: 1e-4 at MiniLM's width of 384."""
    if recipe.backbone == "tiny":
        return 1e-3
    return 3e-4 if recipe.lora_rank else min(1e-4, 1e-4 * 384 / hidden_size)
