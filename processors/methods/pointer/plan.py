"""The pointer head trains with a plan's defaults. It is the method that is left when no other suits."""

from collections.abc import Sequence

import pyarrow as pa

from ...training.plan import Choice, Plan
from ...training.recipe import Recipe
from ...traits import describe
from ..biencoder.plan import why_not_apart
from ..likelihood.plan import why_not_own_head


class PointerPlan(Plan):
    @classmethod
    def suggest(cls, recipe: Recipe, samples: Sequence[pa.Table]) -> Choice:
        is_encoder = describe(recipe.start, recipe.hub).two_way
        reason = why_not_apart(recipe, samples) if is_encoder else why_not_own_head(recipe)
        return Choice(None, reason or "the backbone is a decoder whose own head cannot answer these questions")
