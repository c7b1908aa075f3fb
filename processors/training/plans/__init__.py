"""A training plan for each readout that needs its own, and the choice of a run's layout."""

from collections.abc import Sequence

import pyarrow as pa

from ...backbones.config import describe
from ...backbones.kinds import Kind, kind_of
from ...encoding.choice import TINY
from ...layouts.options import LAYOUTS
from ..recipe import Recipe
from .base import Choice, Plan
from .biencoder import BiEncoderPlan, layout_for_encoder
from .language import LettersPlan, LikelihoodPlan, layouts_for_decoder
from .passages import PassagesPlan

PLANS: dict[str, type[Plan]] = {
    "similarity": BiEncoderPlan,
    "passages": PassagesPlan,
    "likelihood": LikelihoodPlan,
    "letters": LettersPlan,
}


def plan_for(layout: str) -> type[Plan]:
    return PLANS.get(LAYOUTS[layout].readout, Plan)


def choose_layouts(recipe: Recipe, samples: Sequence[pa.Table]) -> list[Choice]:
    """The layouts to try, the best first. There is a sample of records for each source."""
    if recipe.backbone == TINY or kind_of(recipe.start, recipe.hub) is Kind.DECISION_MODEL:
        return [Choice(None, "it suits this backbone")]
    if describe(recipe.start, recipe.hub).two_way:
        return [layout_for_encoder(recipe, samples)]
    return layouts_for_decoder(recipe, samples)
