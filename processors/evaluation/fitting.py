"""Fits a `Policy` on held-out answers: its temperatures, and a measurement for each question."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.optimize import bisect

from jev_dataset.display import note
from jev_dataset.errors import warn
from jev_dataset.records.questions import KINDS

from .. import ragged
from ..artifacts.policy import Measurement, Policy, is_temperature, pool_key
from ..artifacts.states import AnswerCounts, Traffic, TrainedOn, Volume
from ..artifacts.thresholds import safe_among
from .metrics import Outcomes
from .scored import Scored, members_of

LOWEST = 0.05
HIGHEST = 20.0
_FEWEST_STATES = 10
_FEWEST_ANSWERS = 30
_MOST_QUESTIONS = 200
_FEWEST_POOLED = 30  # questions that are each asked of one state; a few odd ones say nothing of the next
_FOLDS = 5
_FEW_ANSWERS = 5000  # so few get twice the folds, since a threshold needs every answer that it can get


def best_scale(slope: Callable[[float], float], lowest: float, highest: float, halvings: int) -> float:
    """Return the factor on some logits that gives the least loss. The loss is convex in it, and has this `slope`."""
    if slope(lowest) >= 0 or slope(highest) <= 0:
        return lowest if slope(lowest) >= 0 else highest
    span = math.log(highest / lowest)
    return lowest * math.exp(
        bisect(lambda step: slope(lowest * math.exp(step)), 0, span, xtol=span / 2 ** (halvings + 0.5))
    )


def _temperature(scored: Scored) -> float:
    logits = scored.log_probs
    gold = scored.gold
    if np.ptp(logits - np.repeat(ragged.maxima(logits, scored.counts), scored.counts)) == 0:
        return 1.0
    if (gold[ragged.offsets_of(scored.counts)[:-1] + ragged.argmaxima(logits, scored.counts)] == 1).all():
        # With no mistake to learn from, the minimum is at 0. Keep the doubt that the sample's size leaves.
        doubt = 2 / (len(scored) + 2)
        gold = (1 - doubt) * gold + doubt / np.repeat(scored.counts, scored.counts)

    def slope(scale: float) -> float:
        return float(((np.exp(ragged.log_softmax(logits * scale, scored.counts)) - gold) * logits).sum())

    return 1 / best_scale(slope, 1 / HIGHEST, 1 / LOWEST, 40)


def fit_temperatures(untempered: Scored, by_type: bool = False) -> dict[str, float]:
    """Return the temperature of each question type. A type that the data lacks gets the shared one."""
    untempered = untempered.select(ragged.sums(np.isneginf(untempered.log_probs), untempered.counts) == 0)
    temperatures = dict.fromkeys(KINDS, _temperature(untempered) if len(untempered) else 1.0)
    for kind in np.unique(untempered.kinds) if by_type else ():
        temperatures[KINDS[kind]] = _temperature(untempered.select(untempered.kinds == kind))
    return temperatures


def count_states(scored: Scored, chosen: np.ndarray) -> str:
    """Say how many of the distinct states the chosen answers are about."""
    return f"{len(np.unique(scored.tags['copy'][chosen])):,} of the {len(np.unique(scored.tags['copy'])):,} states"


def warn_of_partial_record(name: str) -> None:
    warn(
        "This copy of the model has no full record of the states that it was trained on, so they cannot be left out. "
        f"Its temperature and thresholds hold only if {name} has none of them. A published copy has no record, and a "
        "Trainer that resumes or has several ranks keeps it whole only with `callbacks=[collator]`."
    )


def unseen(scored: Scored, trained_on: TrainedOn, name: str) -> Scored:
    """Return the answers without the records that the model was trained on, which would make it look better
    than it is.
    """
    if not trained_on.is_whole:
        warn_of_partial_record(name)
    is_seen = trained_on.holds(scored.tags["copy"])
    if is_seen.any():
        seen, every = (len(np.unique(records)) for records in (scored.records[is_seen], scored.records))
        say = warn if 50 * seen > every else note
        say(f"{name}: the model was trained on {seen:,} of the {every:,} records, so calibration leaves them out.")
    return scored.select(~is_seen)


def is_enough(scored: Scored) -> bool:
    """Tell whether a temperature that is fitted on these answers is likely to be better than none."""
    return len(np.unique(scored.tags["copy"])) >= _FEWEST_STATES and scored.independent().sum() >= _FEWEST_ANSWERS


def too_little(scored: Scored | None) -> str:
    available = (
        f"there are {len(scored):,} about {len(np.unique(scored.tags['copy'])):,}" if scored else "there are none"
    )
    needed = f"{_FEWEST_ANSWERS} labelled answers about {_FEWEST_STATES} held-out states"
    return f"The model was not calibrated, since there are too few labels. It takes {needed}, and {available}."


def _measure(
    scored: Scored, name: str, rate: float, is_pool: bool, least_score: float | None
) -> dict[str, Measurement]:
    """Return one question's measurements: on whole states, and on cut ones."""
    by_cut = {}
    for cut, members in members_of(np.array([state.cut for state in scored.tags["state"]])).items():
        answers = scored.select(members)
        outcomes = Outcomes(answers)
        states = answers.tags["state"]
        longest = None if cut else 2 * int(np.percentile([state.tokens for state in states], 99)) + 16
        bounds = Measurement(name, KINDS[answers.kinds[0]], rate, None, longest=longest, least_score=least_score)
        covered = np.array([bounds.covers(state) and not state.is_empty for state in states])
        safe = safe_among(outcomes.confidence, outcomes.correct, covered, answers.independent(not is_pool), rate)
        share = len(answers) / len(scored)
        by_cut[str(cut)] = replace(bounds, threshold=safe.threshold, coverage=safe.coverage * share, needed=safe.needed)
    return by_cut


def _measurements(tempered: Scored, rate: float, least_score: float | None) -> dict[str, dict[str, Measurement]]:
    by_key = tempered.by("key")
    measurements = {}
    is_once = np.zeros(len(tempered), bool)
    for members in by_key.values():
        is_once[members] = len(set(tempered.tags["copy"][members].tolist())) == 1
    for kind in np.unique(tempered.kinds[is_once]):
        if len(pool := tempered.select(is_once & (tempered.kinds == kind))) >= _FEWEST_POOLED:
            measurements[pool_key(KINDS[kind])] = _measure(pool, f"({pool_key(KINDS[kind])})", rate, True, least_score)
    for key, members in by_key.items():
        # Where there is a pool, a question that merely came up a few times is better served by that.
        has_pool = pool_key(KINDS[tempered.kinds[members[0]]]) in measurements
        if not is_once[members[0]] and (not has_pool or len(members) >= _FEWEST_POOLED):
            measurements[key] = _measure(
                tempered.select(members), tempered.tags["question"][members[0]], rate, False, least_score
            )
    return measurements


def scores_of(scored: Scored) -> np.ndarray:
    """Return the familiarity scores of the distinct states that are not empty."""
    states = scored.tags["state"][np.unique(scored.tags["copy"], return_index=True)[1]]
    return np.array([state.score for state in states if not state.is_empty and state.score < np.inf])


def least_score(scores: np.ndarray, rate: float) -> float | None:
    """Return the familiarity score that a state must reach.

    On average, a share of at most `rate` of new states like these falls below it.
    """
    lost = min(len(scores), int(rate * (len(scores) + 1)))
    return float(np.sort(scores)[lost - 1]) if lost else None


def _volume(scored: Scored) -> Volume:
    """Count every record, where the other figures count the copies of a text once."""
    first = np.unique(np.stack([scored.records, scored.tags["copy"]]), axis=1, return_index=True)[1]
    is_empty = np.array([state.is_empty for state in scored.tags["state"][first]])
    copies = np.unique(scored.tags["copy"][first][~is_empty], return_counts=True)[1]
    return Volume(len(first), int(is_empty.sum()), int(copies.max(initial=0)))


def traffic_of(decided: Scored) -> Traffic:
    """Describe the answers for `drift`. Each state counts once, and only the commonest questions count."""
    distinct = decided.select(decided.independent())
    traffic = Traffic(scores_of(decided), volume=_volume(decided))
    confidence = np.exp(ragged.maxima(distinct.log_probs, distinct.counts))
    given = np.asarray(distinct.names)[
        ragged.offsets_of(distinct.counts)[:-1] + ragged.argmaxima(distinct.log_probs, distinct.counts)
    ]
    scores = np.array([np.inf if state.is_empty else state.score for state in distinct.tags["state"]])
    for key, at in sorted(distinct.by("key").items(), key=lambda item: -len(item[1]))[:_MOST_QUESTIONS]:
        if len(at) >= _FEWEST_STATES:
            reviewed = int((distinct.tags["reason"][at] != "").sum())
            half = at[np.argsort(scores[at], kind="stable")[: np.isfinite(scores[at]).sum() // 2]]
            name = distinct.tags["question"][at[0]]
            options = Counter(given[at])
            traffic.questions[key] = AnswerCounts(name, confidence[at], options, reviewed, Counter(given[half]))
    return traffic


def fit_policy(
    before: Policy,
    scored: Scored,
    error_rate: float | None,
    unfamiliar_rate: float | None = None,
    by_type: bool = False,
) -> Policy:
    """Return the policy that these answers vouch for.

    A question that the data lacks keeps its measurements, and with them the temperature that they were made at.
    Where the answers have the tag `tunes`, only those choose the temperature. Too few answers change nothing.
    """
    if not is_enough(scored):
        return before
    tuning = scored.select(scored.tags.get("tunes", np.ones(len(scored), bool)))
    temperatures = fit_temperatures(tuning, by_type) if is_enough(tuning) else dict.fromkeys(KINDS, 1.0)
    policy = replace(before, temperatures=temperatures, error_rate=error_rate, measurements={})
    least = None
    if before.familiarity and len(scores := scores_of(scored)):
        rate = before.familiarity.rate if unfamiliar_rate is None else unfamiliar_rate
        policy = replace(policy, familiarity=replace(before.familiarity.beside(scores), rate=rate))
        least = least_score(scores, rate)
    if error_rate is not None:
        usable = {kind: value for kind, value in before.temperatures.items() if is_temperature(value)}
        kept = {
            key: {
                cut: replace(measurement, temperature=measurement.temperature or usable.get(measurement.type, 1.0))
                for cut, measurement in by_cut.items()
            }
            for key, by_cut in before.measurements.items()
        }
        policy = replace(policy, measurements=kept | _measurements(scored.tempered(policy), error_rate, least))
    traffic = traffic_of(scored.decided(policy))
    if before.traffic:
        traffic.questions |= {
            key: answers
            for key, answers in before.traffic.questions.items()
            if key in policy.measurements and key not in traffic.questions
        }
    return replace(policy, traffic=traffic)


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
