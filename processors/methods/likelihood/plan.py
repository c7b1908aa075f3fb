"""The plan for training a language model on the likelihood of its options."""

from collections.abc import Sequence

import pyarrow as pa

from ...backbones.config import describe
from ...model import PackedDecisionModel
from ...training.plan import Choice
from ...training.recipe import Recipe
from ...tuning.fitting import fit_head
from ..language.plan import OWN_HEAD, LanguagePlan, why_not_own_head


class LikelihoodPlan(LanguagePlan):
    shuffles_options = False  # their order cannot matter

    @classmethod
    def suggest(cls, recipe: Recipe, samples: Sequence[pa.Table]) -> Choice | None:
        if why_not_own_head(recipe) or not describe(recipe.start, recipe.hub).takes_mask:
            return None
        return Choice("likelihood", OWN_HEAD, may_fail=True)

    def prepare(self, model: PackedDecisionModel) -> None:
        super().prepare(model)
        sequences = self.sequences.remove_columns("asked")  # the run has read its questions already
        fit = fit_head(model.to(self.fitting_device), self.processor, sequences, self.data.teacher_mix)
        if fit.pairs:
            self.say(f"{fit.pairs:,} options repeat, so each has a learnt bias")

    def head_learning_rate(self) -> float:
        return 1e-2 * bool(self.arguments.learning_rate)
