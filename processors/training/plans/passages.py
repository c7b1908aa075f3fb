"""The plan of a bi-encoder that reads passages: as for short texts, without what helps only those."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from transformers import TrainerCallback

from ...batching.bins import fitting_budget
from ...decisions.policy import Policy
from ...encoding.jev import JevProcessor
from ...modeling.model import PackedDecisionModel
from ..data import RunData
from ..recipe import Recipe
from .biencoder import BiEncoderPlan

_ENOUGH_RECORDS, _MOST_EPOCHS = 400, 3


class PassagesPlan(BiEncoderPlan):
    suits_short_texts = False

    def __init__(self, recipe: Recipe, data: RunData, processor: JevProcessor) -> None:
        super().__init__(recipe, data, processor)
        if recipe.freeze_backbone:
            self.warn_of_forgetting()

    def before_trainer(self, model: PackedDecisionModel, keep: Callable[[], None]) -> list[TrainerCallback]:
        if self.fit.pairs:
            keep()
        model.policy = Policy()
        return []

    def budget(self, sample: pa.Table, lengths: np.ndarray) -> int:
        return fitting_budget(lengths.tolist(), int(min(self.ceiling, 16 * lengths.mean())))

    def epochs(self, steps_an_epoch: float) -> int:
        return max(1, min(_MOST_EPOCHS, round(_ENOUGH_RECORDS / (self.data.sequence_count or 1))))
