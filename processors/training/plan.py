"""The interface of a training plan, with defaults that suit a new head. docs/training.md lists the defaults."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from transformers import PreTrainedConfig, TrainerCallback

from jev_dataset.display.terminal import note
from jev_dataset.errors import setting, warn
from jev_dataset.records.schema import Split

from ..batching.bins import fitting_budget
from ..model import PackedDecisionModel
from ..policy.familiarity import Familiarity
from ..preparing.choice import TINY
from ..processor import JevProcessor
from ..scorers.base import Logits
from .data import RunData
from .recipe import Recipe

ENOUGH_STEPS = 1000
_RECORDS_A_STEP = 8
_MOST_EPOCHS = 5


class Choice(NamedTuple):
    """A layout, or None for the processor's own default, and why it suits the run.

    If it `may_fail`, a backbone that proves unable to take it gets the next choice.
    """

    layout: str | None
    reason: str
    may_fail: bool = False


@dataclass(frozen=True)
class Fitted:
    """What a plan has learnt before `Trainer`, for the end of the run.

    Attributes:
        familiarity: That of the training states, if the plan had their vectors. It holds until `Trainer` has run.
        out_of_fold: The training records' logits, if the plan cross-validated them.
        has_all_states: Whether this run's data is most of what the model has learnt from.
        is_fallback: Whether the model should be kept as it is now, in case fine-tuning does harm.
    """

    familiarity: Familiarity | None = None
    out_of_fold: Logits | None = None
    has_all_states: bool = True
    is_fallback: bool = False


class Plan:
    """A layout's defaults, and its stages before and after `Trainer`.

    Attributes:
        arguments: A copy of the recipe's, whose gaps the run fills.
        shows_untrained: Whether the backbone can answer as it is, so that the closing table scores it too.
        familiar_characters: How much training text is read again at the end, to learn what is familiar.
        rehearses: Whether a trained model's head learns its own earlier answers again, beside the new rows.
    """

    needs_trainer = True
    shuffles_options = True
    shows_untrained = False
    familiar_characters = 60_000
    uses_unlabelled = False
    rehearses = False

    def __init__(self, recipe: Recipe, data: RunData, processor: JevProcessor) -> None:
        self.recipe = recipe
        self.data = data
        self.processor = processor
        self.arguments = copy.copy(recipe.arguments)
        self.drop_tokens = recipe.drop_tokens
        self.sequences: Split = data.training_sequences(processor)
        self.sequence_count = data.sequence_count

    @classmethod
    def suggest(cls, recipe: Recipe, samples: Sequence[pa.Table]) -> Choice | None:
        """Return a choice if this method suits the backbone and the data. There is a sample for each source."""
        return None

    @classmethod
    def holds_out(cls, recipe: Recipe, data: RunData) -> bool:
        """Tell whether a single table should spare some rows for validation and test."""
        return True

    def say(self, what: str, name: str | None = None) -> None:
        """Print a choice that was made for the user. `name` is the setting that would choose otherwise."""
        if self.arguments.process_index == 0:
            note(f"{what} ({setting(name)})." if name else f"{what}.")

    @property
    def fitting_device(self) -> torch.device:
        """Return where the model may be before `Trainer` has it. One that FSDP will shard may not fit one GPU."""
        return torch.device("cpu") if self.arguments.fsdp else self.arguments.device

    def before_adapter(self, model: PackedDecisionModel) -> Fitted:
        """Do whatever comes before an adapter is added, such as fitting the head."""
        return Fitted()

    def warn_of_forgetting(self) -> None:
        """Warn if fine-tuning on this data may make a trained model forget."""
        labels = self.data.frequencies().labels_by_name() if self.recipe.init_from else {}
        known = self.data.earlier.by_name()
        options = [(name, option) for name, question in known.items() for option in question.options]
        unseen = [option for name, option in options if option not in labels[name]]
        if 2 * len(unseen) > len(options) and self.arguments.process_index == 0:
            warn(
                f"The data has no example of {len(unseen):,} of the model's {len(options):,} options, and fine-tuning "
                f"may make it forget them. Add the earlier data with {setting('source')}."
            )

    def before_trainer(self, model: PackedDecisionModel) -> list[TrainerCallback]:
        """Make the model ready for `Trainer`, and return callbacks for it."""
        return []

    @classmethod
    def after_trainer(cls, staged: Path, recipe: Recipe) -> None:
        """Change the saved model, once the one in memory has gone."""

    def budget(self, sample: pa.Table, lengths: np.ndarray, ceiling: int) -> int:
        """Return the tokens of a pack, up to the device's `ceiling`: 8 records, or more if 2,000 steps are left."""
        count = self.sequence_count
        wanted = ceiling if count is None else lengths.mean() * max(_RECORDS_A_STEP, count / (2 * ENOUGH_STEPS))
        return fitting_budget(lengths.tolist(), int(max(64, min(wanted, ceiling))))

    def epochs(self, steps_an_epoch: float) -> int:
        most = _MOST_EPOCHS * (4 if self.recipe.backbone == TINY else 1)
        return max(1, min(most, round(ENOUGH_STEPS / math.ceil(steps_an_epoch))))

    def learning_rate(self, config: PreTrainedConfig) -> float:
        """Return the learning rate for all of a pretrained backbone's weights.

        Larger ones take smaller steps than MiniLM, which is 384 wide.
        """
        return min(1e-4, 1e-4 * 384 / config.hidden_size)

    def head_learning_rate(self) -> float:
        return 10 * min(self.arguments.learning_rate, 1e-4)
