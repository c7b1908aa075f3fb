"""An evaluation as one HTML page, with no script and nothing to fetch."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jev_dataset.markdown import printable
from jev_dataset.values import loads

from .evaluation.bootstrap import METRICS
from .evaluation.metrics import BINS, HEADINGS, Outcomes
from .evaluation.scored import Scored
from .render import render

_MISTAKES, _CONFUSION_TABLES, _CONFUSION_SIDE, _CONFUSION_SAMPLE = 25, 60, 12, 100_000
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; max-width: 1100px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; margin: .5em 0 1.5em; font-variant-numeric: tabular-nums }
th, td { padding: .3em .7em; border-bottom: 1px solid #dde2e8; text-align: left; vertical-align: top }
td { white-space: pre-wrap; overflow-wrap: break-word; max-width: 36em } caption { text-align: left; font-weight: 600 }
.row { display: flex; flex-wrap: wrap; gap: 0 3em; align-items: start } figure { margin: 0; width: 440px }
figcaption, .note { color: #566173 } svg text { font-size: 12px; fill: #566173 }
"""


def _text(value: Any) -> str:
    return html.escape(printable(str(value), keep="\n"))


def _table(header: Sequence[Any], rows: Iterable[Sequence[Any]], caption: str = "") -> str:
    head = "".join(f"<th>{_text(HEADINGS.get(name, name))}</th>" for name in header)
    body = "".join("<tr>" + "".join(f"<td>{_text(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><caption>{_text(caption)}</caption><tr>{head}</tr>{body}</table>"


def _plot(
    x: np.ndarray, y: np.ndarray, top: float, guide: Sequence[float], axes: Sequence[str], caption: str, sizes: Any = ()
) -> str:
    """A line over x from 0 to 1 and y from 0 to `top`. `guide` is a dashed line's heights at both ends."""
    left, bottom, width, height = 56, 290, 370, 275
    points = np.stack([left + x * width, bottom - y / top * height], 1).round(1).tolist()
    parts = []
    for step in np.linspace(0, 1, 6):
        across, up = left + step * width, bottom - step * height
        parts.append(f'<path d="M{left} {up}h{width}M{across} {bottom}v{-height}" stroke="#e6eaef"/>')
        parts.append(f'<text x="{across}" y="{bottom + 16}" text-anchor="middle">{step:.1f}</text>')
        parts.append(f'<text x="{left - 6}" y="{up + 4}" text-anchor="end">{step * top:.2f}</text>')
    start, end = (bottom - value / top * height for value in guide)
    parts.append(f'<path d="M{left} {start}L{left + width} {end}" stroke="#8a94a3" stroke-dasharray="5 4"/>')
    parts.append(
        f'<polyline points="{" ".join(f"{a},{b}" for a, b in points)}" fill="none" stroke="#1f6fd0" stroke-width="2"/>'
    )
    parts += [f'<circle cx="{a}" cy="{b}" r="{size:.1f}" fill="#1f6fd0"/>' for (a, b), size in zip(points, sizes)]
    parts.append(f'<text x="{left + width / 2}" y="{bottom + 34}" text-anchor="middle">{axes[0]}</text>')
    parts.append(
        f'<text transform="translate(12 {bottom - height / 2}) rotate(-90)" text-anchor="middle">{axes[1]}</text>'
    )
    return (
        f'<figure><svg viewBox="0 0 440 332" role="img" aria-label="{caption}">{"".join(parts)}</svg>'
        f"<figcaption>{caption}</figcaption></figure>"
    )


def _plots(outcomes: Outcomes, error_rate: float) -> str:
    counts = np.bincount(outcomes.bins, minlength=BINS)
    used = counts > 0
    said, right = (
        np.bincount(outcomes.bins, values, BINS)[used] / counts[used]
        for values in (outcomes.confidence, outcomes.agreement)
    )
    caption = "Reliability. A calibrated model follows the dashed line; larger dots hold more questions."
    reliability = _plot(
        said,
        right,
        1,
        (0, 1),
        ("top probability", "its gold probability"),
        caption,
        2 + 7 * np.sqrt(counts[used] / counts.max()),
    )
    _, coverage, risk = outcomes.risk_coverage(np.ones(len(outcomes.kinds)))
    shown = np.unique(np.linspace(0, len(risk) - 1, 300).astype(int))
    top = np.ceil(max(risk.max(), error_rate, 0.01) * 20) / 20
    caption = (
        "Risk and coverage, automating the most confident answers first. The dashed line is the chosen error rate."
    )
    curve = _plot(
        coverage[shown],
        risk[shown],
        top,
        (error_rate, error_rate),
        ("share automated", "error rate among them"),
        caption,
        [3] * (len(shown) == 1),
    )
    return f'<div class="row">{reliability}{curve}</div>'


def _overall(summary: dict[str, Any]) -> str:
    rows = [
        [
            HEADINGS.get(name, name),
            f"{summary[name]:.3f}",
            " to ".join(f"{end:.3f}" for end in summary["intervals"].get(name, [])),
            f"{summary['baseline'][name]:.3f}",
        ]
        for name in METRICS
        if summary[name] is not None
    ]
    return _table(["metric", "value", "95% interval", "label frequencies"], rows)


def _breakdown(name: str, groups: dict[str, Any]) -> str:
    names = [metric for metric in METRICS if any(row[metric] is not None for row in groups.values())]
    rows = [
        [
            group,
            f"{row['questions']:,}",
            *("" if row[metric] is None else f"{row[metric]:.3f}" for metric in names),
            f"{row['baseline']['accuracy']:.3f}",
        ]
        for group, row in groups.items()
    ]
    return _table([name, "questions", *names, "baseline accuracy"], rows)


def _named(
    scored: Scored, outcomes: Outcomes, data: Any, chosen: np.ndarray
) -> Iterable[tuple[int, dict[str, Any], str, str]]:
    """For each chosen question: its index, its record's row, and the names of the right and the given answer."""
    row_number, row, questions = -1, {}, {}
    for index in chosen.tolist():
        if scored.records[index] != row_number:
            row_number = int(scored.records[index])
            row = data[row_number]
            questions = {question["name"]: question for question in row["questions"]}
        question = questions[scored.tags["question"][index]]
        picks = (outcomes.expected[index], outcomes.predicted[index])
        right, given = (
            f"{pick}: {render(loads(question['descriptions'][pick] or 'null'))}"
            if question["type"] == "score"
            else question["options"][pick]
            for pick in picks
        )
        yield index, row, right, given


def _confusions(scored: Scored, outcomes: Outcomes, data: Any) -> str:
    pairs: dict[str, dict[tuple[str, str], int]] = {}
    for index, _, right, given in _named(scored, outcomes, data, np.arange(min(len(scored), _CONFUSION_SAMPLE))):
        counts = pairs.setdefault(scored.tags["question"][index], {})
        counts[right, given] = counts.get((right, given), 0) + 1
    tables = []
    for question, counts in sorted(pairs.items(), key=lambda item: -sum(item[1].values()))[:_CONFUSION_TABLES]:
        names = sorted({name for pair in counts for name in pair})
        if len(names) <= _CONFUSION_SIDE:
            rows = [[right, *(counts.get((right, given), "·") for given in names)] for right in names]
            tables.append(_table(["right ↓ given →", *names], rows, question))
        else:
            wrong = sorted(
                ([*pair, count] for pair, count in counts.items() if pair[0] != pair[1]),
                key=lambda row: -int(str(row[2])),
            )
            tables.append(_table(["right", "given", "times"], wrong[:20], f"{question}: the commonest confusions"))
    cut = len(pairs) > _CONFUSION_TABLES or len(scored) > _CONFUSION_SAMPLE
    note = (
        f'<p class="note">For the {_CONFUSION_TABLES} commonest questions, in the first {_CONFUSION_SAMPLE:,} '
        "answers.</p>"
    )
    return f'{note * cut}<div class="row">{"".join(tables)}</div>'


def _mistakes(scored: Scored, outcomes: Outcomes, data: Any) -> str:
    worst = outcomes.by_confidence[~outcomes.correct[outcomes.by_confidence]][:_MISTAKES]
    rows = []
    for index, row, right, given in _named(scored, outcomes, data, worst):
        state = render(loads(row["state"]))
        shown = state if len(state) <= 500 else state[:500] + " …"
        rows.append(
            [
                scored.records[index] + 1,
                shown,
                scored.tags["question"][index],
                right,
                given,
                f"{outcomes.confidence[index]:.3f}",
            ]
        )
    return (
        _table(["record", "state", "question", "right", "given", "probability"], rows)
        if rows
        else "<p>There are none.</p>"
    )


def threshold_advice(summary: dict[str, Any]) -> str:
    rate = f"{summary['error_rate'] * 100:g}%"
    if summary["threshold"] is None:
        return f"No threshold keeps the error rate within {rate}."
    threshold = np.floor(summary["threshold"] * 1e6) / 1e6  # rounding up would leave out the answer at the threshold
    return (
        f"Automating answers whose top probability is at least {threshold:.6f} covers "
        f"{summary['coverage']:.1%} of the questions, with at most {rate} wrong here."
    )


def to_html(title: str, summary: dict[str, Any], scored: Scored, data: Any) -> str:
    outcomes = Outcomes(scored)
    body = [
        f"<h1>{_text(title)}</h1>",
        f"<p>{summary['questions']:,} labelled questions in {summary['records']:,} records. "
        f"{threshold_advice(summary)}</p>",
        _overall(summary),
        _plots(outcomes, summary["error_rate"]),
        "<h2>The most confident mistakes</h2>",
        _mistakes(scored, outcomes, data),
        "<h2>Confusion</h2>",
        _confusions(scored, outcomes, data),
        "<h2>By group</h2>",
        *(_breakdown(name, groups) for name, groups in summary["by"].items() if groups),
    ]
    policy = """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    head = (
        f'<meta charset="utf-8">{policy}<meta name="viewport" content="width=device-width"><title>'
        f"{_text(title)}</title><style>{_STYLE}</style>"
    )
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n' + "\n".join(body) + "\n</body></html>\n"
