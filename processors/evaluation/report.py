"""An evaluation as one HTML page, with no script and nothing to fetch. `report.html.jinja` lays it out."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import jinja2
import numpy as np
from datasets import Dataset

from jev_dataset.display.results import Cell, Table
from jev_dataset.display.terminal import printable
from jev_dataset.records.values import loads

from ..layouts.rendering import render
from . import wording
from .metrics import BINS, METRICS, Outcomes
from .scored import Scored
from .summary import Summary

_MISTAKES, _CONFUSION_TABLES, _CONFUSION_SIDE, _CONFUSION_SAMPLE = 25, 60, 12, 100_000


class Curve(NamedTuple):
    """A line over x from 0 to 1 and y from 0 to `top`. `guide` is a dashed line's heights at both ends."""

    points: list[list[float]]
    top: float
    guide: tuple[float, float]
    dot_sizes: list[float]


class Case(NamedTuple):
    """One answered question, with the names of the right and the given option."""

    number: int
    state: str
    question: str
    right: str
    given: str
    probability: float


@cache
def _template() -> jinja2.Template:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.filters["text"] = lambda value: printable(str(value), keep="\n")
    return pages.get_template("report.html.jinja")


def _reliability(outcomes: Outcomes) -> Curve:
    counts = np.bincount(outcomes.bins, minlength=BINS)
    used = counts > 0
    sums = [np.bincount(outcomes.bins, values, BINS)[used] for values in (outcomes.confidence, outcomes.agreement)]
    sizes = 2 + 7 * np.sqrt(counts[used] / counts.max())
    return Curve((np.stack(sums, 1) / counts[used, None]).tolist(), 1, (0, 1), sizes.tolist())


def _risk(outcomes: Outcomes, error_rate: float) -> Curve:
    _, coverage, risk = outcomes.risk_coverage(np.ones(len(outcomes.kinds)))
    shown = np.unique(np.linspace(0, len(risk) - 1, 300).astype(int))
    top = np.ceil(max(risk.max(), error_rate, 0.01) * 20) / 20
    return Curve(np.stack([coverage, risk], 1)[shown].tolist(), top, (error_rate, error_rate), [3] * (len(shown) == 1))


def _cases(scored: Scored, outcomes: Outcomes, data: Dataset, chosen: np.ndarray) -> Iterator[Case]:
    number, state, questions = -1, "", {}
    for index in chosen.tolist():
        if scored.records[index] != number:
            number = int(scored.records[index])
            record = data[number]
            state, questions = record["state"], {question["name"]: question for question in record["questions"]}
        question = questions[scored.tags["question"][index]]
        right, given = (
            f"{pick}: {render(loads(question['descriptions'][pick] or 'null'))}"
            if question["type"] == "score"
            else question["options"][pick]
            for pick in (outcomes.expected[index], outcomes.predicted[index])
        )
        yield Case(number + 1, state, question["name"], right, given, outcomes.confidence[index])


def _confusions(cases: Iterator[Case]) -> Iterator[Table]:
    pairs: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for case in cases:
        pairs[case.question][case.right, case.given] += 1
    for question, counts in sorted(pairs.items(), key=lambda item: -item[1].total()):
        names = sorted({name for pair in counts for name in pair})
        if len(names) <= _CONFUSION_SIDE:
            rows: list[list[Cell]] = [[right, *(counts[right, given] or "·" for given in names)] for right in names]
            yield Table(question, ["right ↓ given →", *names], rows)
        else:
            wrong = [(right, given, count) for (right, given), count in counts.most_common() if right != given]
            yield Table(f"{question}: the commonest confusions", ["right", "given", "times"], wrong[:20])


def _mistakes(cases: Iterator[Case]) -> Table:
    rows = []
    for case in cases:
        state = render(loads(case.state))
        shown = state if len(state) <= 500 else state[:500] + " …"
        rows.append((case.number, shown, case.question, case.right, case.given, f"{case.probability:.3f}"))
    return Table("", ["record", "state", "question", "right", "given", "probability"], rows)


def to_html(title: str, summary: Summary, scored: Scored, data: Dataset, whole_page: bool = True) -> str:
    """The report as a page of its own, or as a part of a notebook's."""
    outcomes = Outcomes(scored)
    worst = outcomes.by_confidence[~outcomes.correct[outcomes.by_confidence]][:_MISTAKES]
    sample = np.arange(min(len(scored), _CONFUSION_SAMPLE))
    confusions = list(_confusions(_cases(scored, outcomes, data, sample)))
    return _template().render(
        whole_page=whole_page,
        title=title,
        summary=summary,
        advice=wording.threshold_advice(summary),
        overall=Table("", *wording.overall(summary)),
        reliability=_reliability(outcomes),
        risk=_risk(outcomes, summary["error_rate"]),
        mistakes=_mistakes(_cases(scored, outcomes, data, worst)),
        confusions=confusions[:_CONFUSION_TABLES],
        confusions_of=len(sample) if len(confusions) > _CONFUSION_TABLES or len(sample) < len(scored) else None,
        groups=[Table("", *wording.beside_baseline(name, by, METRICS)) for name, by in summary["by"].items() if by],
    )
