"""Rows for a person to look at. Each has its record's id and own fields, so that it can be found again."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from datasets import Dataset

from jev_dataset.io.outputs import PathLike, staged_file
from jev_dataset.io.writing import json_writer
from jev_dataset.records.record import id_of
from jev_dataset.records.values import JsonObject, loads
from jev_dataset.tables.writing import is_table_name, write_table

from .. import ragged
from ..artifacts.questions import ORIGIN_FIELD
from ..layouts.rendering import render
from .metrics import Outcomes
from .scored import Scored

_CHANGED = ["id", "text", "question", "label", "answer", "probability", "other_answer", "other_probability"]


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
