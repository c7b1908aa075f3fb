"""The plan for training an NLI model or a reranker through its own head."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import pyarrow as pa
from transformers import PreTrainedConfig

from jev_dataset.errors import setting

from ...model import PackedDecisionModel
from ...packing import fitting_budget
from ...training.closing import Fitted
from ...training.plan import Choice, Plan
from ...training.recipe import Recipe
from ...traits import describe, text_config
from .layout import Pairs, scores_pairs
from .readout import is_relative

_RECORDS_A_STEP = 8
_ENOUGH_RECORDS = 4000  # of all epochs together
_MOST_EPOCHS = 5


class EntailmentPlan(Plan):
    """The model starts from what its head knows, so it takes few and small steps."""

    shuffles_options = False
    shows_untrained = True

    @classmethod
    def suggest(cls, recipe: Recipe, samples: Sequence[pa.Table]) -> Choice | None:
        if recipe.freeze_backbone or not scores_pairs(recipe.start, recipe.hub):
            return None
        reason = "the backbone's own head scores pairs of texts"
        traits = describe(recipe.start, recipe.hub)
        config = text_config(recipe.start, recipe.hub)
        reads_first_token = getattr(config, "classifier_pooling", "cls") in ("cls", "bos")
        if traits.two_way and reads_first_token and (traits.takes_mask or is_relative(config)):
            return Choice("entailment-tree", f"{reason}, and it can read each state once")
        return Choice("entailment", reason)

    def prepare(self, model: PackedDecisionModel) -> None:
        """Keep the word embeddings as they are, so that words which training lacks still match those that it has."""
        if self.recipe.freeze_backbone:
            raise ValueError(f"this layout has no head of its own, so {setting('freeze_backbone')} leaves nothing")
        super().prepare(model)
        model.get_input_embeddings().requires_grad_(False)
        if not cast(Pairs, self.processor.layout).has_branches:
            self.fitted = Fitted(characters=0)  # no state is read on its own, so none has a vector

    def budget(self, sample: pa.Table, lengths: np.ndarray, ceiling: int) -> int:
        return fitting_budget(lengths.tolist(), int(np.clip(_RECORDS_A_STEP * lengths.mean(), 64, ceiling)))

    def epochs(self, steps_an_epoch: float) -> int:
        return max(1, min(_MOST_EPOCHS, round(_ENOUGH_RECORDS / (self.sequence_count or 1))))

    def learning_rate(self, config: PreTrainedConfig) -> float:
        return min(5e-5, 3e-5 * 768 / config.hidden_size)
