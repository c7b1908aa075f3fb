"""The plan for training a language model to answer by letter."""

import shutil
from collections.abc import Sequence

import pyarrow as pa

from jev_dataset.errors import setting

from ...encoding.columns import Columns
from ...model import PackedDecisionModel
from ...predictor import Predictor
from ...training.closing import Assessment, Closing, has_diverged
from ...training.plan import Choice
from ...training.recipe import Recipe
from ..likelihood.plan import OWN_HEAD, LanguagePlan, why_not_own_head

_LETTERS = 26


class LettersPlan(LanguagePlan):
    @classmethod
    def suggest(cls, recipe: Recipe, samples: Sequence[pa.Table]) -> Choice | None:
        if why_not_own_head(recipe) or any(Columns(sample).option_counts.max() > _LETTERS for sample in samples):
            return None
        return Choice("letters", f"{OWN_HEAD}, and it cannot isolate options", may_fail=True)

    def prepare(self, model: PackedDecisionModel) -> None:
        if self.recipe.freeze_backbone:
            raise ValueError(f"the letters layout has no head, so {setting('freeze_backbone')} leaves nothing to train")
        super().prepare(model)

    def finish(self, closing: Closing) -> tuple[Predictor, Assessment]:
        """Merge an adapter, so that the result is a plain language model."""
        if self.recipe.lora_rank and not has_diverged(closing.staged):
            merged = closing.load(closing.staged, "cpu")
            shutil.rmtree(closing.staged)
            merged.documents = {}
            merged.save_pretrained(closing.staged)
            del merged
        return super().finish(closing)
