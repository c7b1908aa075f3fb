"""The plan of a bi-encoder that reads passages: as for short texts, without what helps only those."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ...packing import fitting_budget
from ...processor import JevProcessor
from ...training.data import RunData
from ...training.plan import Choice
from ...training.recipe import Recipe
from ..biencoder.plan import BiEncoderPlan, why_not_apart

_MOST_CUT = 0.1  # the share of states that may be cut, and so be sent to review
_ENOUGH_RECORDS = 400
_MOST_EPOCHS = 3


class PassagesPlan(BiEncoderPlan):
    suits_short_texts = False

    def __init__(self, recipe: Recipe, data: RunData, processor: JevProcessor) -> None:
        super().__init__(recipe, data, processor)
        if recipe.freeze_backbone:
            self.warn_of_forgetting()

    @classmethod
    def suggest(cls, recipe: Recipe, samples: Sequence[pa.Table]) -> Choice | None:
        if recipe.encoding.keys() & {"max_state", "truncate"} or why_not_apart(recipe, samples):
            return None
        encoding = recipe.encoding | {"option_layout": "bi-encoder"}
        processor = JevProcessor.from_backbone(recipe.start, **recipe.hub.keywords(), **encoding)
        cut = [bool(state.cut) for sample in samples for state in processor.assemble(sample).described_states()]
        outrun = f"{np.mean(cut):.0%} of the states outrun the encoder's {processor.settings.max_state:,} tokens"
        return (
            Choice("passages", f"{outrun}, and so they are read whole, as passages")
            if np.mean(cut) > _MOST_CUT
            else None
        )

    def budget(self, sample: pa.Table, lengths: np.ndarray, ceiling: int) -> int:
        return fitting_budget(lengths.tolist(), int(min(ceiling, 16 * lengths.mean())))

    def epochs(self, steps_an_epoch: float) -> int:
        return max(1, min(_MOST_EPOCHS, round(_ENOUGH_RECORDS / (self.sequence_count or 1))))
