"""An evaluation for a person to look at: rows that name their records, and one HTML page with nothing to fetch."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import jinja2
import numpy as np
import pandas as pd
from datasets import Dataset

from jev_dataset.display import Grid, cell_text
from jev_dataset.io.outputs import PathLike, staged_file
from jev_dataset.io.writing import json_writer
from jev_dataset.records.questions import as_text
from jev_dataset.records.record import id_of
from jev_dataset.records.values import JsonObject, loads
from jev_dataset.tables.writing import is_table_name, write_table

from .. import ragged
from ..artifacts.policy import Response
from ..artifacts.questions import ORIGIN_FIELD
from ..encoding.prompts import render
from ..encoding.spans import SCORE
from ..predictor import Predictor
from . import wording
from .metrics import BINS, METRICS, Confusion, Outcomes, confusions
from .scored import Scored
from .summary import Summary

_CHANGED = ["id", "text", "question", "label", "answer", "probability", "other_answer", "other_probability"]
_MISTAKES = 25
_CONFUSION_TABLES = 60
_CONFUSION_SIDE = 12


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[:most] + " …"


def row_about(record: Mapping[str, Any], number: int, cells: JsonObject) -> JsonObject:
    """Return a row that shows a record. A record with no `id` has its number, from 1, in its place."""
    fields = loads(record["extra"] or "{}")
    state = loads(record["state"])
    own_id = id_of(record["extra"])
    row = {"id": number + 1 if own_id is None else own_id, "text": render(state), **cells}
    fields |= state if isinstance(state, dict) and len(state) > 1 else {}
    hidden = ("state", "questions", ORIGIN_FIELD)
    kept = (name for name, cell in fields.items() if name not in hidden and (name, cell) != ("id", own_id))
    return row | {f"column {name}" if name in row else name: fields[name] for name in kept}


def columns_of(rows: Sequence[JsonObject], first: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*first, *(name for row in rows for name in row)]))


def write_rows(output: PathLike, rows: Sequence[JsonObject], first: Sequence[str] = tuple(_CHANGED)) -> None:
    if is_table_name(output):
        return write_table(output, {name: name for name in columns_of(rows, first)}, lambda: iter(rows))
    with staged_file(output) as path, json_writer(path) as write:
        for row in rows:
            write(row)


def answer_rows(scored: Scored, records: Dataset) -> pd.DataFrame:
    """Return each question's label and prediction as a record has them: an option, a level's place, or a truth."""
    outcomes = Outcomes(scored)
    starts = ragged.offsets_of(scored.counts)[:-1]
    extras = records.with_format("arrow")["extra"][:].to_pylist()
    ids = {number: id_of(extras[number]) for number in set(scored.records.tolist())}

    def typed(places: np.ndarray) -> pd.Series:
        names = np.asarray(scored.names)[starts + places]
        values = [
            name
            if question.type == "choice" or place >= len(question.options)
            else place
            if question.type == "score"
            else bool(place)
            for name, place, question in zip(names, places.tolist(), scored.tags["asked"])
        ]
        return pd.Series(values, dtype=object)

    columns = {
        "id": pd.Series([number + 1 if ids[number] is None else ids[number] for number in scored.records.tolist()]),
        "source": [source or None for source in scored.tags["source"]],
        "question": scored.tags["name"],
        "label": typed(outcomes.expected),
        "prediction": typed(outcomes.predicted),
        "probability": outcomes.confidence,
        "loss": outcomes.nll,
    }
    return pd.DataFrame(columns)


def changed_rows(first: Scored, second: Scored, records: Dataset) -> list[JsonObject]:
    """Return the questions that two models answer differently, in the order of the data."""
    outcomes = Outcomes(first), Outcomes(second)
    starts = [ragged.offsets_of(scored.counts)[:-1] for scored in (first, second)]
    one, other = (
        np.asarray(scored.names)[at + outcome.predicted]
        for scored, at, outcome in zip((first, second), starts, outcomes)
    )
    labels = np.asarray(first.names)[starts[0] + outcomes[0].expected]
    rows = []
    for at in np.flatnonzero(one != other):
        cells = (
            first.tags["question"][at],
            labels[at],
            one[at],
            float(outcomes[0].confidence[at]),
            other[at],
            float(outcomes[1].confidence[at]),
        )
        rows.append(row_about(records[number := int(first.records[at])], number, dict(zip(_CHANGED[2:], cells))))
    return rows


class Curve(NamedTuple):
    """A line over x from 0 to 1 and y from 0 to `top`. `guide` is a dashed line's heights at both ends."""

    points: list[list[float]]
    top: float
    guide: tuple[float, float]
    dot_sizes: list[float]


class Matrix(NamedTuple):
    """A question's counts, with the right option by row. `shades` are each cell's share of its row."""

    question: str
    names: list[str]
    counts: list[list[int]]
    shades: list[list[float]]


@cache
def template(name: str) -> jinja2.Template:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.filters["text"] = lambda value: cell_text(value if isinstance(value, float) else str(value))
    return pages.get_template(name)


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


def _level(number: int, description: str | None) -> str:
    return f"{number}: {render(loads(description or 'null'))}"


def _levels(scored: Scored, titles: Collection[str]) -> dict[str, dict[str, str]]:
    """Return each level's number and text, for the questions that are scores with the same levels throughout."""
    levels = {}
    for title, members in scored.by("question").items():
        scales = {tuple(question.descriptions) for question in scored.tags["asked"][members]}
        if title in titles and len(scales) == 1 and (scored.kinds[members] == SCORE).all():
            levels[title] = {str(number): _level(number, text) for number, text in enumerate(scales.pop())}
    return levels


def _matrix(question: str, counts: Confusion, levels: dict[str, str]) -> Matrix:
    used = {name for pair in counts for name in pair}
    names = [name for name in levels if name in used] + sorted(used - levels.keys())
    rows = [[counts[right, given] for given in names] for right in names]
    shades = [[count / max(1, sum(row)) for count in row] for row in rows]
    return Matrix(question, [levels.get(name, name) for name in names], rows, shades)


def _most_confused(question: str, counts: Confusion) -> Grid:
    wrong = [(right, given, count) for (right, given), count in counts.most_common() if right != given]
    return Grid(f"{question}: the most confused pairs", ["right", "given", "times"], wrong[:20])


def _mistakes(scored: Scored, outcomes: Outcomes, data: Dataset, predictor: Predictor | None) -> Grid:
    rows = []
    explained = dict[int, Response]()
    for index in outcomes.by_confidence[~outcomes.correct[outcomes.by_confidence]][:_MISTAKES].tolist():
        number = int(scored.records[index])
        name = scored.tags["name"][index]
        record = data[number]
        question = next(asked for asked in record["questions"] if asked["name"] == name)
        options = [*question["options"], scored.tags["unoffered"][index]]
        right, given = (
            _level(pick, question["descriptions"][pick]) if question["type"] == "score" else options[pick]
            for pick in (outcomes.expected[index], outcomes.predicted[index])
        )
        state = render(loads(record["state"]))
        own_id = id_of(record["extra"])
        known_as = f"record {number + 1}" if own_id is None else as_text(own_id)
        rows.append([known_as, shortened(state, 500), name, right, given, f"{outcomes.confidence[index]:.3f}"])
        if predictor:
            explained[number] = explained.get(number) or predictor(data.select([number]), explain=True)[0]
            rows[-1].append(
                "".join(evidence["text"] for evidence in explained[number]["answers"][name]["evidence"][:1])
            )
    return Grid("", ["id", "state", "question", "right", "given", "probability", *["evidence"] * bool(predictor)], rows)


def to_html(
    title: str,
    summary: Summary,
    scored: Scored,
    data: Dataset,
    compared: list[Grid],
    explainer: Predictor | None,
    whole_page: bool = True,
) -> str:
    """Return the report as a page of its own, or as a part of a notebook's."""
    outcomes = Outcomes(scored)
    questions = summary["by"]["question"]
    every = confusions(scored, outcomes.expected, outcomes.predicted)
    shown = dict(sorted(every.items(), key=lambda item: -item[1].total())[:_CONFUSION_TABLES])
    is_small = {
        name: len({option for pair in counts for option in pair}) <= _CONFUSION_SIDE for name, counts in shown.items()
    }
    options = {name: group["options"] for name, group in questions.items() if "options" in group and name in shown}
    levels = _levels(scored, shown)
    return template("report.html.jinja").render(
        whole_page=whole_page,
        title=title,
        summary=summary,
        deployed=wording.deployed(summary),
        unoffered=wording.unoffered(summary),
        advice=wording.threshold_advice(summary),
        overall=Grid("", *wording.overall(summary)),
        questions=Grid("", *wording.by_question(questions)),
        compared=compared,
        reliability=_reliability(outcomes),
        risk=_risk(outcomes, summary["error_rate"]),
        mistakes=_mistakes(scored, outcomes, data, explainer),
        matrices=[_matrix(name, counts, levels.get(name, {})) for name, counts in shown.items() if is_small[name]],
        confused=[_most_confused(name, counts) for name, counts in shown.items() if not is_small[name]],
        confusions_of=len(shown) if len(shown) < len(every) else None,
        options=[Grid(name, *wording.by_option(metrics)) for name, metrics in options.items()],
        groups=[
            Grid("", *wording.beside_baseline(name, by, METRICS)) for name, by in summary["by"].items() if len(by) > 1
        ],
    )
