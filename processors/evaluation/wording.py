"""Metrics as the tables and sentences that the terminal, the report and the card share."""

from collections.abc import Mapping, Sequence

import numpy as np

from .bootstrap import Difference, Intervals
from .metrics import HEADINGS, headline
from .summary import Group, Summary

Cells = tuple[list[str], list[list[str]]]  # a header, and rows


def _interval(intervals: Intervals, name: str) -> str:
    return " to ".join(f"{end:.3f}" for end in intervals.get(name, []))


def overall(summary: Summary) -> Cells:
    baseline = headline(summary["baseline"])
    rows = [
        [HEADINGS.get(name, name), f"{value:.3f}", _interval(summary["intervals"], name), f"{baseline[name]:.3f}"]
        for name, value in headline(summary).items()
    ]
    return ["metric", "value", "95% interval", "baseline"], rows


def differences(difference: Difference) -> Cells:
    rows = [
        [HEADINGS.get(name, name), f"{value:.3f}", _interval(difference.intervals, name)]
        for name, value in difference.values.items()
    ]
    return ["metric", "difference", "95% interval"], rows


def beside_baseline(label: str, groups: Mapping[str, Group], names: Sequence[str]) -> Cells:
    """A row for each group, with the baseline's value in brackets. A metric that no group has is left out."""
    names = [name for name in names if any(name in headline(group) for group in groups.values())]
    rows = []
    for key, group in groups.items():
        own, baseline = headline(group), headline(group["baseline"])
        cells = [f"{own[name]:.3f} ({baseline[name]:.3f})" if name in own else "-" for name in names]
        rows.append([key, f"{group['questions']:,}", *cells])
    return [label, "questions", *(HEADINGS.get(name, name) for name in names)], rows


def threshold_advice(summary: Summary) -> str:
    rate = f"{summary['error_rate'] * 100:g}%"
    if summary["threshold"] is None:
        return f"No threshold keeps the error rate within {rate}."
    threshold = np.floor(summary["threshold"] * 1e6) / 1e6  # rounding up would leave out the answer at the threshold
    return (
        f"Automating answers whose top probability is at least {threshold:.6f} covers "
        f"{summary['coverage']:.1%} of the questions, with at most {rate} wrong here."
    )
