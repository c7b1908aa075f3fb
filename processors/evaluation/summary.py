"""One evaluation as plain data: overall and by group, beside the baseline, with intervals."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np

from jev_dataset.records.questions import KINDS

from ..artifacts.thresholds import check_error_rate, safe_among
from .metrics import METRICS, Metrics, OptionMetrics, Outcomes, by_option, confusions, headline, macro_f1
from .scored import Scored, members_of

Intervals = dict[str, list[float]]
_MOST_GROUPS = 200


class Difference(NamedTuple):
    values: dict[str, float]
    intervals: Intervals


def _resamples(records: np.ndarray, count: int, seed: int) -> Iterator[np.ndarray]:
    distinct, record_of = np.unique(records, return_inverse=True)
    rng = np.random.default_rng(seed)
    for _ in range(count):
        yield np.bincount(rng.integers(len(distinct), size=len(distinct)), minlength=len(distinct))[record_of]


def _bounds(samples: list[dict[str, float]]) -> Intervals:
    values = {name: [sample[name] for sample in samples if name in sample] for name in METRICS}
    return {name: np.percentile(resampled, [2.5, 97.5]).tolist() for name, resampled in values.items() if resampled}


def intervals(outcomes: Outcomes, records: np.ndarray, error_rate: float, count: int, seed: int) -> Intervals:
    return _bounds([headline(outcomes.summary(error_rate, weights)) for weights in _resamples(records, count, seed)])


def paired(
    first: Outcomes, second: Outcomes, records: np.ndarray, error_rate: float, count: int, seed: int
) -> Difference:
    """Return `first` minus `second`, with both scored on the same resampled records."""

    def difference(weights: np.ndarray | None) -> dict[str, float]:
        one = headline(first.summary(error_rate, weights))
        other = headline(second.summary(error_rate, weights))
        return {name: one[name] - other[name] for name in one}

    return Difference(difference(None), _bounds(list(map(difference, _resamples(records, count, seed)))))


@dataclass(frozen=True)
class SummaryOptions:
    error_rate: float = 0.05
    resamples: int = 200
    seed: int = 0
    stored_rate: float | None = None  # that of the model's own thresholds, if it has any

    def __post_init__(self) -> None:
        check_error_rate(self.error_rate)


class _OfQuestion(TypedDict, total=False):
    options: dict[str, OptionMetrics]


class Deployed(TypedDict):
    """What a model's stored policy does on this data. `error` is among the `automated` answers; None if none is."""

    coverage: float
    error: float | None
    automated: int
    wrong: int
    error_rate: float
    reasons: dict[str, int]


class Group(Metrics, _OfQuestion):
    deployed: Deployed | None
    macro_f1: float
    safe_threshold: float | None
    safe_coverage: float
    records_needed: int | None
    intervals: Intervals
    baseline: Metrics


class SourceMean(TypedDict):
    """The mean of the sources' own figures, in which a small source counts as much as a large one."""

    sources: int
    accuracy: float
    nll: float


class Summary(Group):
    mean_over_sources: SourceMean | None
    unoffered: dict[str, dict[str, int]]  # by question, the labels that are none of its options
    records: int
    error_rate: float
    by: dict[str, dict[str, Group]]


def _deployed(reasons: np.ndarray, correct: np.ndarray, rate: float) -> Deployed:
    automated = int((reasons == "").sum())
    wrong = int((~correct[reasons == ""]).sum())
    counts = dict(Counter(filter(None, reasons)).most_common())
    error = wrong / automated if automated else None
    return Deployed(
        coverage=automated / len(reasons),
        error=error,
        automated=automated,
        wrong=wrong,
        error_rate=rate,
        reasons=counts,
    )


def _group(scored: Scored, baseline: Scored, options: SummaryOptions) -> Group:
    outcomes = Outcomes(scored)
    reasons = scored.tags.get("reason", np.full(len(scored), ""))
    rate = options.stored_rate
    covered = (reasons != "empty") & (reasons != "unfamiliar")
    counted = scored.independent() & ~scored.tags.get("is_seen", np.False_)
    safe = safe_among(outcomes.confidence, outcomes.correct, covered, counted, options.error_rate)
    pairs = confusions(scored, outcomes.expected, outcomes.predicted)
    group: Group = {
        "deployed": None if rate is None else _deployed(reasons, outcomes.correct, rate),
        **outcomes.summary(options.error_rate),
        "macro_f1": macro_f1(pairs),
        "safe_threshold": safe.threshold,
        "safe_coverage": safe.coverage,
        "records_needed": safe.needed and math.ceil(safe.needed * len(np.unique(scored.records)) / len(scored)),
        "intervals": intervals(outcomes, scored.records, options.error_rate, options.resamples, options.seed),
        "baseline": Outcomes(baseline).summary(options.error_rate),
    }
    if len(pairs) == 1:
        group["options"] = by_option(*pairs.values())
    return group


def groups_of(values: np.ndarray) -> dict[Any, np.ndarray]:
    """Return the indices of each value. Past the limit, the rarest values share one group."""
    members = members_of(values)
    ranked = sorted(members, key=lambda name: -len(members[name]))
    groups = {name: members[name] for name in sorted(ranked[:_MOST_GROUPS])}
    if rest := ranked[_MOST_GROUPS:]:
        groups[f"({len(rest):,} others)"] = np.concatenate([members[name] for name in rest])
    return groups


def mean_over_sources(scored: Scored) -> SourceMean:
    by_source = [Outcomes(scored.select(members)).summary() for members in members_of(scored.tags["source"]).values()]
    return SourceMean(
        sources=len(by_source),
        accuracy=float(np.mean([metrics["accuracy"] for metrics in by_source])),
        nll=float(np.mean([metrics["nll"] for metrics in by_source])),
    )


def summarise(scored: Scored, baseline: Scored, options: SummaryOptions) -> Summary:
    groupings = {
        "type": {KINDS[kind]: members for kind, members in groups_of(scored.kinds).items()},
        "question": groups_of(scored.tags["question"]),
        "source": groups_of(scored.tags["source"]) if (scored.tags["source"] != "").any() else {},
        "options": groups_of(scored.counts),
        "length": {
            f"under {1 << int(bits):,} characters": members
            for bits, members in groups_of(np.log2(np.maximum(scored.tags["length"], 32)).astype(int) + 1).items()
        },
    }
    known: dict[bytes, Group] = {}

    def group(chosen: np.ndarray, with_options: bool = False) -> Group:
        """Return the metrics of some answers, and work each set out once.

        A question, its type and its number of options often select the same answers.
        """
        if (key := chosen.tobytes()) not in known:
            known[key] = _group(scored.select(chosen), baseline.select(chosen), options)
        metrics = known[key].copy()
        if not with_options:
            metrics.pop("options", None)
        return metrics

    by = {
        name: {str(key): group(chosen, name == "question") for key, chosen in groups.items()}
        for name, groups in groupings.items()
    }
    records = len(np.unique(scored.records))
    unoffered: dict[str, dict[str, int]] = {}
    for (name, label), count in Counter(zip(scored.tags["question"], scored.tags["unoffered"])).most_common():
        if label:
            unoffered.setdefault(name, {})[label] = count
    return {
        **group(np.arange(len(scored))),
        "mean_over_sources": mean_over_sources(scored) if groupings["source"] else None,
        "unoffered": unoffered,
        "records": records,
        "error_rate": options.error_rate,
        "by": by,
    }
