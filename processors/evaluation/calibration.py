"""Temperature scaling."""

import numpy as np

from .. import ragged
from ..markers import KINDS
from .scored import Scored

LOWEST, HIGHEST = 0.05, 20.0
COLLAPSED = (
    "The model has collapsed to the label frequencies: its answers tell no more than the baseline's. "
    "Try more epochs, another learning rate, or --option-layout isolated."
)


def _fit(scored: Scored) -> float:
    """The NLL is convex in 1/T, so bisection on its slope finds the minimum."""
    logits, gold = scored.log_probs, scored.gold
    if np.ptp(logits - np.repeat(ragged.maxima(logits, scored.counts), scored.counts)) == 0:
        return 1.0
    if (gold[ragged.offsets_of(scored.counts)[:-1] + ragged.argmaxima(logits, scored.counts)] == 1).all():
        # With no mistake to learn from, the minimum is at 0. Keep the doubt that the sample's size leaves.
        doubt = 2 / (len(scored) + 2)
        gold = (1 - doubt) * gold + doubt / np.repeat(scored.counts, scored.counts)
    low, high = LOWEST, HIGHEST
    for _ in range(40):
        middle = (low * high) ** 0.5
        slope = ((np.exp(ragged.log_softmax(logits / middle, scored.counts)) - gold) * logits).sum()
        low, high = (middle, high) if slope > 0 else (low, middle)
    return (low * high) ** 0.5


def fit_temperatures(untempered: Scored, by_type: bool = False) -> dict[str, float]:
    """The temperature of each question type. A type that the data lacks gets the shared one."""
    temperatures = dict.fromkeys(KINDS, _fit(untempered))
    for kind in np.unique(untempered.kinds) if by_type else ():
        temperatures[KINDS[kind]] = _fit(untempered.select(untempered.kinds == kind))
    return temperatures


def has_collapsed(scored: Scored, baseline: Scored) -> bool:
    """Whether the answers tell no more than the label frequencies do: their NLL is not even 1% lower."""
    return bool((scored.gold * scored.log_probs).sum() < 0.99 * (baseline.gold * baseline.log_probs).sum())
