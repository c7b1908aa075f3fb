"""One evaluation as plain data: overall and by group, beside the baseline, with intervals."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jev_dataset.errors import setting
from jev_dataset.records.questions import KINDS

from .. import ragged
from . import bootstrap
from .metrics import Metrics, Outcomes
from .scored import Scored

_MOST_GROUPS = 200


@dataclass(frozen=True)
class SummaryOptions:
    error_rate: float = 0.05
    resamples: int = 200
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.error_rate <= 1:
            raise ValueError(f"{setting('error_rate')} must be between 0 and 1, not {self.error_rate}")


class Group(Metrics):
    intervals: bootstrap.Intervals
    baseline: Metrics


class Summary(Group):
    records: int
    error_rate: float
    by: dict[str, dict[str, Group]]


def _group(scored: Scored, baseline: Scored, options: SummaryOptions) -> Group:
    outcomes = Outcomes(scored)
    return {
        **outcomes.summary(options.error_rate),
        "intervals": bootstrap.intervals(outcomes, scored.records, options.error_rate, options.resamples, options.seed),
        "baseline": Outcomes(baseline).summary(options.error_rate),
    }


def _groups(values: np.ndarray) -> dict[Any, np.ndarray]:
    """The indices of each value. Past the limit, the rarest values share one group."""
    names, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    members = np.split(np.argsort(which, kind="stable"), ragged.offsets_of(counts)[1:-1])
    ranked = np.argsort(-counts, kind="stable")
    groups = {names[index]: members[index] for index in sorted(ranked[:_MOST_GROUPS])}
    if len(names) > _MOST_GROUPS:
        rest = np.concatenate([members[index] for index in ranked[_MOST_GROUPS:]])
        groups[f"({len(names) - _MOST_GROUPS:,} others)"] = rest
    return groups


def summarise(scored: Scored, baseline: Scored, options: SummaryOptions) -> Summary:
    groupings = {
        "type": {KINDS[kind]: members for kind, members in _groups(scored.kinds).items()},
        "question": _groups(scored.tags["question"]),
        "source": _groups(scored.tags["source"]) if (scored.tags["source"] != "").any() else {},
        "options": _groups(scored.counts),
        "length": {
            f"under {1 << int(bits):,} characters": members
            for bits, members in _groups(np.log2(np.maximum(scored.tags["length"], 32)).astype(int) + 1).items()
        },
    }
    by = {
        name: {
            str(key): _group(scored.select(chosen), baseline.select(chosen), options) for key, chosen in groups.items()
        }
        for name, groups in groupings.items()
    }
    records = len(np.unique(scored.records))
    return {**_group(scored, baseline, options), "records": records, "error_rate": options.error_rate, "by": by}
