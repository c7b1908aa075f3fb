"""Fits a `Policy` on held-out answers: its temperatures, and a measurement for each question."""

from dataclasses import replace

import numpy as np

from jev_dataset.display.terminal import note
from jev_dataset.errors import warn
from jev_dataset.records.questions import KINDS

from .. import ragged
from ..decisions.policy import Measurement, Policy, is_temperature, pool_key
from ..decisions.thresholds import safe_among
from .metrics import Outcomes
from .scored import Scored, members_of

LOWEST, HIGHEST = 0.05, 20.0
_FEWEST_STATES, _FEWEST_ANSWERS = 10, 30
_FEWEST_POOLED = 30  # questions that are each asked of one state; a few odd ones say nothing of the next


def _temperature(scored: Scored) -> float:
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
    temperatures = dict.fromkeys(KINDS, _temperature(untempered))
    for kind in np.unique(untempered.kinds) if by_type else ():
        temperatures[KINDS[kind]] = _temperature(untempered.select(untempered.kinds == kind))
    return temperatures


def unseen(scored: Scored, policy: Policy, name: str) -> Scored:
    """Without the records that the model was trained on, which would make it look better than it is."""
    is_seen = np.isin(scored.tags["copy"], policy.trained_on)
    if is_seen.any():
        seen, every = (len(np.unique(records)) for records in (scored.records[is_seen], scored.records))
        say = warn if 50 * seen > every else note
        say(f"The model was trained on {seen:,} of the {every:,} records of {name}, so calibration leaves them out.")
    return scored.select(~is_seen)


def is_enough(scored: Scored) -> bool:
    """Whether a temperature that is fitted on these answers is likely to be better than none."""
    return len(np.unique(scored.tags["copy"])) >= _FEWEST_STATES and scored.independent().sum() >= _FEWEST_ANSWERS


def too_little(scored: Scored | None) -> str:
    found = f"there are {len(scored):,} about {len(np.unique(scored.tags['copy'])):,}" if scored else "there are none"
    needed = f"{_FEWEST_ANSWERS} labelled answers about {_FEWEST_STATES} held-out states"
    return f"The model was not calibrated, since there are too few labels. It takes {needed}, and {found}."


def _measure(scored: Scored, name: str, rate: float, is_pool: bool) -> dict[str, Measurement]:
    """One question's measurements: on whole states, and on cut ones."""
    found = {}
    for cut, members in members_of(np.array([state.cut for state in scored.tags["state"]])).items():
        own = scored.select(members)
        outcomes, states = Outcomes(own), own.tags["state"]
        longest = None if cut else 2 * int(np.percentile([state.tokens for state in states], 99)) + 16
        bounds = Measurement(name, KINDS[own.kinds[0]], rate, None, longest=longest)
        covered = np.array([bounds.covers(state) and not state.is_empty for state in states])
        safe = safe_among(outcomes.confidence, outcomes.correct, covered, own.independent(not is_pool), rate)
        share = len(own) / len(scored)
        found[str(cut)] = replace(bounds, threshold=safe.threshold, coverage=safe.coverage * share, needed=safe.needed)
    return found


def _measurements(tempered: Scored, rate: float) -> dict[str, dict[str, Measurement]]:
    by_key, found = tempered.by("key"), {}
    is_once = np.zeros(len(tempered), bool)
    for members in by_key.values():
        is_once[members] = len(set(tempered.tags["copy"][members].tolist())) == 1
    for kind in np.unique(tempered.kinds[is_once]):
        if len(pool := tempered.select(is_once & (tempered.kinds == kind))) >= _FEWEST_POOLED:
            found[pool_key(KINDS[kind])] = _measure(pool, f"({pool_key(KINDS[kind])})", rate, True)
    for key, members in by_key.items():
        # Where there is a pool, a question that merely came up a few times is better served by that.
        if pool_key(KINDS[tempered.kinds[members[0]]]) not in found or len(members) >= _FEWEST_POOLED:
            found[key] = _measure(tempered.select(members), tempered.tags["question"][members[0]], rate, False)
    return found


def fit_policy(before: Policy, scored: Scored, temperatures: dict[str, float], error_rate: float | None) -> Policy:
    """A question that the data lacks keeps its measurements, and with them the temperature that they were made at."""
    policy = replace(before, temperatures=temperatures, error_rate=error_rate, measurements={})
    if error_rate is None:
        return policy
    usable = {kind: value for kind, value in before.temperatures.items() if is_temperature(value)}
    kept = {
        key: {
            cut: replace(each, temperature=each.temperature or usable.get(each.type, 1.0)) for cut, each in own.items()
        }
        for key, own in before.measurements.items()
    }
    return replace(policy, measurements=kept | _measurements(scored.tempered(policy), error_rate))
