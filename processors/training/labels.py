"""Puts the labels that a person filled into `review`'s rows back into the records."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset, concatenate_datasets

from jev_dataset.errors import JevError, show
from jev_dataset.records.questions import Question
from jev_dataset.records.record import Record, id_of, is_blank
from jev_dataset.records.schema import to_dataset
from jev_dataset.records.values import loads
from jev_dataset.tables.cells import label_text, look_of, number_in
from jev_dataset.tables.settling import truth_in
from jev_dataset.tables.sheets import Wanted
from jev_dataset.tables.sources import Table, TableSource

from ..layouts.rendering import render

_COLUMNS = ["id", "text", "question", "label"]


class _Row(NamedTuple):
    id: str
    text: str
    question: str
    label: str
    file: str
    line: int


def _look(text: str) -> str:
    """Return what stays of a text in a spreadsheet, which may drop the quote that guards against formulas."""
    return look_of(text.strip().lstrip("'"))


def _filled_rows(source: TableSource) -> Iterator[_Row]:
    table = Table(source, Wanted(["question", "label"], _COLUMNS), "labels")
    has_label = False
    for line, row in table:
        if not is_blank(row.get("label")):
            has_label = True
            id, text, question, label = ("" if row.get(name) is None else label_text(row[name]) for name in _COLUMNS)
            yield _Row(id, text, question, label, table.name, line)
    if not has_label:
        raise JevError("no labels", "fill in the column `label`", table.name)


def _option(question: Question, label: str) -> int:
    """Return the option that a label names, as `review` spells it. A bare number could count levels from 0 or 1."""
    if question.type == "noul" and (truth := truth_in(label)) is not None:
        return truth
    levels = [render(loads(text or "null")) for text in question.descriptions]
    names = levels if question.type == "score" else question.options
    number = number_in(label)
    exact = [place for place, name in enumerate(names) if name == label]
    alike = exact or [
        place
        for place, name in enumerate(names)
        if _look(name) == _look(label) or (number is not None and number == number_in(name))
    ]
    if len(alike) != 1:
        raise JevError("label names no option", f"{show(label)} is not one of {show(names)}")
    return alike[0]


def _matches(records: Dataset, rows: Sequence[_Row]) -> Iterator[list[int]]:
    """Yield the numbers of each row's records. Its text finds them, since a spreadsheet may have changed its id.

    The id chooses among copies of a text, and stands in for an empty one.
    """
    by_text: dict[str, list[int]] = {_look(row.text): [] for row in rows}
    by_id: dict[str, list[int]] = {row.id: [] for row in rows}
    tables = records.with_format("arrow").iter(1000)
    pairs = (pair for table in tables for pair in zip(table["state"].to_pylist(), table["extra"].to_pylist()))
    for number, (state, extra) in enumerate(pairs):
        own_id = id_of(extra)
        by_text.get(_look(render(loads(state))), []).append(number)
        by_id.get(label_text(number + 1 if own_id is None else own_id), []).append(number)
    for row in rows:
        copies = by_text[_look(row.text)] if row.text else by_id[row.id]
        yield sorted(set(copies) & set(by_id[row.id])) or copies


def label_tables(labels: Any) -> Sequence[TableSource]:
    """Return the tables in `labels`, which is one of them or a list of files."""
    is_several = isinstance(labels, list | tuple) and all(isinstance(one, str | os.PathLike) for one in labels)
    return labels if is_several else [labels]


def with_labels(records: Dataset, sources: Sequence[TableSource]) -> tuple[Dataset, np.ndarray]:
    """Return the records with the labels of these tables, and the numbers of those that got one."""
    rows = [row for source in sources for row in _filled_rows(source)]
    given = defaultdict[int, dict[int, tuple[int, _Row]]](dict)
    for row, numbers in zip(rows, _matches(records, rows)):
        try:
            if not numbers:
                what = f"the text {show(row.text)}; empty it to go by the id" if row.text else f"the id {show(row.id)}"
                raise JevError("row matches no record", f"no training record has {what}")
            asked = [
                (number, place, Question(**fields))
                for number in numbers
                for place, fields in enumerate(records[number]["questions"])
                if _look(fields["name"]) == _look(row.question)
            ]
            if not asked:
                raise JevError("no such question", f"the row's record does not ask {show(row.question)}")
            for number, place, question in [one for one in asked if one[2].name == row.question] or asked:
                option = _option(question, row.label)
                earlier, other = given[number].setdefault(place, (option, row))
                if earlier != option:
                    raise JevError("two labels", f"{other.file}, line {other.line} has {show(other.label)}")
        except JevError as error:
            raise error.at(row.file, row.line, row.question) from None
    changed = []
    for number, labels in given.items():
        stored = records[number]
        questions = [Question(**fields) for fields in stored["questions"]]
        for place, (option, _) in labels.items():
            questions[place] = questions[place]._replace(label=option, soft=None)
        changed.append((Record(stored["state"], questions, stored["extra"]), len(stored["state"])))
    order = np.arange(len(records))
    order[list(given)] = len(records) + np.arange(len(given))
    return concatenate_datasets([records, to_dataset(changed)]).select(order), np.array(list(given))
