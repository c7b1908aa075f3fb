"""Scores the rows that a policy was fitted on, each under a policy that was fitted without it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..policy.policy import Policy
from .scored import Scored

_FOLDS = 5
_FEW_ANSWERS = 5000  # so few get twice the folds, since a threshold needs every answer that it can get


def cross_fitted(scored: Scored, policy: Policy, fitted_on: Scored, fit: Callable[[Scored], Policy]) -> Scored:
    """Return `scored.decided(policy)`, except that no answer helped to fit the policy that decides it.

    Args:
        fitted_on, fit: The answers that `policy` came from, and the function that made it of them.
    """
    is_shared = np.isin(scored.tags["copy"], fitted_on.tags["copy"])
    decided = scored.decided(policy)
    log_probs = decided.log_probs.copy()
    reasons = decided.tags["reason"].copy()
    count = 2 * _FOLDS if len(fitted_on) <= _FEW_ANSWERS else _FOLDS
    folds = scored.tags["group"] % count
    for fold in np.unique(folds[is_shared]):
        is_held = is_shared & (folds == fold)
        held = scored.select(is_held)
        is_alike = np.isin(fitted_on.tags["copy"], held.tags["copy"])
        is_alike |= np.isin(fitted_on.tags["group"], held.tags["group"])
        held = held.decided(fit(fitted_on.select(~is_alike)))
        log_probs[np.repeat(is_held, scored.counts)] = held.log_probs
        reasons[is_held] = held.tags["reason"]
    return replace(decided, log_probs=log_probs, tags={**decided.tags, "reason": reasons})
