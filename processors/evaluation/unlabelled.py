"""A model's answers to data with no labels, such as off-topic texts or a week's traffic."""

import os
from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np
from scipy.stats import mannwhitneyu

from jev_dataset.reader import Data, Reader, ReadingOptions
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
    reader = Reader.of(data, split, options)
    reader.defaults = predictor.question_set.defaults
    reader.labels = "ignored"
    return reader


def answers_to(every: Iterator[Logits]) -> Scored:
    return score_logits(every, Frequencies(), labelled=False)[0]


def off_topic_answers(predictor: Predictor, data: Any, preferred: str, reading: ReadingOptions) -> Scored:
    """`data` may also be a list of texts."""
    data = [{"state": each} if isinstance(each, str) else each for each in data] if _are_texts(data) else data
    reader = unlabelled_reader(
        predictor,
        data,
        None,
        for_other_data(reading),
    )
    return answers_to(logits_of(predictor, reader.stored(reader.choose(preferred)), "Scoring the off-topic texts"))


def _are_texts(data: Any) -> bool:
    return isinstance(data, list | tuple) and all(isinstance(each, str) and not os.path.exists(each) for each in data)


def best_rate(ordinary: Scored, off_topic: Scored) -> float | None:
    """The rate, from 1% to 20%, at which the share that is caught exceeds the share that is lost by most."""
    known = scores_of(ordinary)
    others = scores_of(off_topic)
    if min(len(known), len(others)) < _FEWEST:
        return None
    gains = [(others < (least_score(known, rate) or -np.inf)).mean() - rate for rate in _RATES]
    return float(_RATES[np.argmax(gains)])


def against(policy: Policy, ordinary: Scored, off_topic: Scored) -> OffTopic:
    """A model with no thresholds is taken to review the least familiar states, at its own rate."""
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
    """The score under which a state counts as unfamiliar."""
    gates = [
        each.least_score
        for own in policy.measurements.values()
        for each in own.values()
        if each.least_score is not None
    ]
    if gates or not (familiarity := policy.familiarity) or not familiarity.rate:
        return min(gates, default=-np.inf)
    return float(np.quantile(familiarity.quantiles, familiarity.rate))


def in_words(found: OffTopic) -> str:
    automated = "" if found["automated"] is None else f" {found['automated']:.1%} of their answers are automated."
    if found["auroc"] is None:
        return f"The model has no familiarity by which to tell the {found['states']:,} off-topic texts.{automated}"
    shares = f"{found['caught']:.1%} are unfamiliar, and so are {found['lost']:.1%} of the ordinary ones"
    return f"Of {found['states']:,} off-topic texts, {shares} (AUROC {found['auroc']:.3f}).{automated}"
