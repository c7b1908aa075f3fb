"""The plan for training a language model to answer by letter."""

import gc
import shutil
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from jev_dataset.errors import setting

from ...encoding.columns import Columns
from ...model import PackedDecisionModel
from ...predictor import Predictor
from ...training.plan import Choice, Fitted
from ...training.recipe import Recipe
from ..language.plan import OWN_HEAD, LanguagePlan, why_not_own_head

_LETTERS = 26


class LettersPlan(LanguagePlan):
    @classmethod
    def suggest(cls, recipe: Recipe, samples: Sequence[pa.Table]) -> Choice | None:
        if why_not_own_head(recipe) or any(Columns(sample).option_counts.max() > _LETTERS for sample in samples):
            return None
        return Choice("letters", f"{OWN_HEAD}, and it cannot isolate options", may_fail=True)

    def before_adapter(self, model: PackedDecisionModel) -> Fitted:
        if self.recipe.freeze_backbone:
            raise ValueError(f"the letters layout has no head, so {setting('freeze_backbone')} leaves nothing to train")
        return super().before_adapter(model)

    @classmethod
    def after_trainer(cls, staged: Path, recipe: Recipe) -> None:
        """Merge an adapter, so that the result is a plain language model."""
        if recipe.lora_rank:
            gc.collect()
            merged = Predictor.from_pretrained(staged, "cpu", **recipe.reloading.keywords())
            shutil.rmtree(staged)
            merged.documents = {}
            merged.save_pretrained(staged)
