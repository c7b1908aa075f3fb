"""Metrics as the tables and sentences that the terminal, the report and the card share."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jev_dataset.errors import show

from ..artifacts.policy import Policy
from .metrics import HEADINGS, OptionMetrics, headline
from .summary import Difference, Group, Intervals, Summary

Cells = tuple[list[str], list[list[str]]]  # a header, and rows


def interval(intervals: Intervals, name: str) -> str:
    return " to ".join(f"{end:.3f}" for end in intervals.get(name, []))


def overall(summary: Summary) -> Cells:
    baseline = headline(summary["baseline"])
    rows = [
        [HEADINGS.get(name, name), f"{value:.3f}", interval(summary["intervals"], name), f"{baseline[name]:.3f}"]
        for name, value in headline(summary).items()
    ]
    rows.insert(1, ["macro-F1", f"{summary['macro_f1']:.3f}", "", ""])
    return ["metric", "value", "95% interval", "baseline"], rows


def differences(difference: Difference) -> Cells:
    rows = [
        [HEADINGS.get(name, name), f"{value:.3f}", interval(difference.intervals, name)]
        for name, value in difference.values.items()
    ]
    return ["metric", "difference", "95% interval"], rows


def beside_baseline(label: str, groups: Mapping[str, Group], names: Sequence[str]) -> Cells:
    """Return a row for each group, with the baseline's value in brackets. A metric that no group has is left out."""
    names = [name for name in names if any(name in headline(group) for group in groups.values())]
    rows = []
    for key, group in groups.items():
        metrics = headline(group)
        baseline = headline(group["baseline"])
        cells = [f"{metrics[name]:.3f} ({baseline[name]:.3f})" if name in metrics else "-" for name in names]
        rows.append([key, f"{group['questions']:,}", *cells])
    return [label, "questions", *(HEADINGS.get(name, name) for name in names)], rows


def _lowered(threshold: float) -> str:
    """Write a threshold, rounded down. Rounding up would leave out the answer at the threshold."""
    return f"{np.floor(threshold * 1e6) / 1e6:.6f}"


def percent(rate: float) -> str:
    return f"{rate * 100:g}%"


def by_question(groups: Mapping[str, Group]) -> Cells:
    rows = [
        [
            name,
            f"{group['questions']:,}",
            f"{group['accuracy']:.3f}",
            f"{group['macro_f1']:.3f}",
            "-" if group["safe_threshold"] is None else _lowered(group["safe_threshold"]),
            f"{group['safe_coverage']:.1%}",
        ]
        for name, group in groups.items()
    ]
    return ["question", "labels", "accuracy", "macro-F1", "threshold", "automated"], rows


def by_option(options: Mapping[str, OptionMetrics]) -> Cells:
    rows = [
        [
            name,
            f"{metrics['support']:,}",
            f"{metrics['precision']:.3f}",
            f"{metrics['recall']:.3f}",
            f"{metrics['f1']:.3f}",
        ]
        for name, metrics in options.items()
    ]
    return ["option", "labels", "precision", "recall", "F1"], rows


def differences_by_question(differences: Mapping[str, Difference]) -> Cells:
    rows = [
        [
            name,
            f"{difference.values['accuracy']:+.3f}",
            interval(difference.intervals, "accuracy"),
            f"{difference.values['nll']:+.3f}",
        ]
        for name, difference in differences.items()
    ]
    return ["question", "accuracy", "95% interval", "NLL"], rows


def why_none(needed: int | None) -> str:
    if needed is None:
        return "even the most confident answers are wrong too often, so more labelled records alone would not help"
    return f"about {needed:,} labelled records would do, if the model does as well on them"


def deployed(summary: Summary) -> str | None:
    """Say what the model's stored thresholds do on this data."""
    if (in_use := summary.get("deployed")) is None:
        return None
    error = "" if in_use["error"] is None else f", and {in_use['error']:.1%} of those are wrong"
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in in_use["reasons"].items())
    text = f"As deployed, the model automates {in_use['coverage']:.1%} of these answers{error}."
    return f"{text} Its thresholds allow {percent(in_use['error_rate'])}." + f" For review: {reasons}." * bool(reasons)


def unoffered(summary: Summary) -> Iterator[str]:
    for name, labels in summary["unoffered"].items():
        listed = ", ".join(f"{show(label)} ({count:,})" for label, count in list(labels.items())[:8])
        yield (
            f"Question {show(name)} does not offer these labels, so each counts as a miss: {listed}"
            + ", ..." * (len(labels) > 8)
            + "."
        )


def threshold_advice(summary: Summary) -> str:
    rate = percent(summary["error_rate"])
    if summary["safe_threshold"] is None:
        return f"No threshold is safe at an error rate of {rate}: {why_none(summary['records_needed'])}."
    return (
        f"The safe threshold is {_lowered(summary['safe_threshold'])}. Answers whose top probability reaches it are "
        f"{summary['safe_coverage']:.1%} of all, and with 95% confidence at most {rate} of them are wrong on new data "
        "of the same kind."
    )


def stored_thresholds(policy: Policy) -> str:
    """Say what a model's thresholds will do."""
    rate = policy.error_rate or 0
    strata = [list(by_cut.values()) for by_cut in policy.measurements.values()]
    widest = {
        measurements[0].name: max(measurements, key=lambda measurement: measurement.coverage) for measurements in strata
    }
    lacking = {name: safe.needed for name, safe in widest.items() if safe.threshold is None}
    share = np.mean([sum(measurement.coverage for measurement in measurements) for measurements in strata] or 0)
    text = f"At an error rate of {percent(rate)}, {share:.1%} of answers need no review."
    is_gated = any(measurement.least_score is not None for by_cut in strata for measurement in by_cut)
    if policy.familiarity and is_gated:
        text += f" Up to {percent(policy.familiarity.rate)} of ordinary texts go to review as unfamiliar."
    if lacking:
        why = why_none(max(filter(None, lacking.values()), default=None))
        text += f" All answers to {show(list(lacking))} need it, since no threshold is safe: {why}."
    if others := [name for name, measurement in widest.items() if measurement.error_rate != rate]:
        text += f" The thresholds of {show(others)} keep their earlier rate."
    return text
