"""A training plan for each readout that needs its own, and the choice of a run's layout."""

from collections.abc import Sequence

import pyarrow as pa

from ...backbones.config import describe
from ...backbones.kinds import Kind, kind_of
from ...encoding.choice import TINY
from ..recipe import Recipe
from .base import Plan
from .biencoder import BiEncoderPlan, layout_for_encoder

PLANS: dict[str, type[Plan]] = {"similarity": BiEncoderPlan}


def choose_layout(recipe: Recipe, samples: Sequence[pa.Table]) -> tuple[str | None, str]:
    """The layout, or None for the processor's own default; and the reason. There is a sample for each source."""
    if recipe.backbone == TINY or kind_of(recipe.start, **recipe.hub) is Kind.DECISION_MODEL:
        return None, "it suits this backbone"
    if not describe(recipe.start, **recipe.hub).two_way:
        return None, "the backbone is a decoder"
    return layout_for_encoder(recipe, samples)
