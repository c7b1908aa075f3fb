"""A model's answers to data with no labels, such as off-topic texts or a week's traffic."""

import os
from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np
from scipy.stats import mannwhitneyu

from jev_dataset.reader import Data, Purpose, Reader, ReadingOptions
from jev_dataset.reader.options import for_other_data

from ..artifacts.frequencies import Frequencies
from ..policy.policy import Policy
from ..predictor import Predictor
from ..scorers.base import Logits
from .fitting import least_score, scores_of
from .scored import Scored
from .scoring import logits_of, score_logits

_RATES = np.arange(1, 21) / 100
_FEWEST = 10


class OffTopic(TypedDict):
    """Of the off-topic `states`: the share `caught` as unfamiliar, beside the share of ordinary ones that are `lost`;
    and the share of their answers that is `automated`. The AUROC is that of familiarity between the two.
    """

    states: int
    auroc: float | None
    caught: float
    lost: float
    automated: float | None


def unlabelled_reader(predictor: Predictor, data: Data, split: str | None, options: ReadingOptions) -> Reader:
    return Reader.of(data, split, options, Purpose(predictor.question_set.defaults, "ignored"))


def answers_to(every: Iterator[Logits]) -> Scored:
    return score_logits(every, Frequencies(), labelled=False)[0]


def off_topic_answers(predictor: Predictor, data: Any, preferred: str, reading: ReadingOptions) -> Scored:
    """Answer the off-topic texts. `data` may also be a list of texts."""
    data = [{"state": item} if isinstance(item, str) else item for item in data] if _are_texts(data) else data
    reader = unlabelled_reader(
        predictor,
        data,
        None,
        for_other_data(reading),
    )
    return answers_to(logits_of(predictor, reader.stored(reader.choose(preferred)), "Scoring the off-topic texts"))


def _are_texts(data: Any) -> bool:
    return isinstance(data, list | tuple) and all(isinstance(item, str) and not os.path.exists(item) for item in data)


def best_rate(ordinary: Scored, off_topic: Scored) -> float | None:
    """Return the rate, from 1% to 20%, at which the share that is caught exceeds the share that is lost by most."""
    known = scores_of(ordinary)
    others = scores_of(off_topic)
    if min(len(known), len(others)) < _FEWEST:
        return None
    gains = [(others < (least_score(known, rate) or -np.inf)).mean() - rate for rate in _RATES]
    return float(_RATES[np.argmax(gains)])


def against(policy: Policy, ordinary: Scored, off_topic: Scored) -> OffTopic:
    """Compare off-topic texts with ordinary ones.

    A model with no thresholds is taken to review the least familiar states, at its own rate.
    """
    known = scores_of(ordinary)
    others = scores_of(off_topic)
    reasons = off_topic.decided(policy).tags["reason"]
    least = least_of(policy)
    has_both = bool(len(known) and len(others))
    return OffTopic(
        states=len(np.unique(off_topic.records)),
        auroc=float(mannwhitneyu(known, others, method="asymptotic").statistic / len(known) / len(others))
        if has_both
        else None,
        caught=float((others < least).mean()) if has_both else 0.0,
        lost=float((known < least).mean()) if has_both else 0.0,
        automated=None if policy.error_rate is None else float((reasons == "").mean()),
    )


def least_of(policy: Policy) -> float:
    """Return the score under which a state counts as unfamiliar."""
    gates = [
        measurement.least_score
        for by_cut in policy.measurements.values()
        for measurement in by_cut.values()
        if measurement.least_score is not None
    ]
    if gates or not (familiarity := policy.familiarity) or not familiarity.rate:
        return min(gates, default=-np.inf)
    return float(np.quantile(familiarity.quantiles, familiarity.rate))


def in_words(off_topic: OffTopic) -> str:
    automated = (
        "" if off_topic["automated"] is None else f" {off_topic['automated']:.1%} of their answers are automated."
    )
    if off_topic["auroc"] is None:
        return f"The model has no familiarity by which to tell the {off_topic['states']:,} off-topic texts.{automated}"
    shares = f"{off_topic['caught']:.1%} are unfamiliar, and so are {off_topic['lost']:.1%} of the ordinary ones"
    return f"Of {off_topic['states']:,} off-topic texts, {shares} (AUROC {off_topic['auroc']:.3f}).{automated}"
