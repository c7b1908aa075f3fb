"""`review`: probably wrong labels or the records most worth labelling, and the way back for the filled-in rows."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from datasets import Dataset, concatenate_datasets
from typing_extensions import Unpack

from jev_dataset.display import Block, Grid, Line, Result, paced
from jev_dataset.errors import JevError, checks_keywords, setting, show, warn
from jev_dataset.io.outputs import PathLike
from jev_dataset.reader import Data, Purpose, Reader
from jev_dataset.records.questions import Question
from jev_dataset.records.record import Record, id_of, in_parts, is_blank, state_digest, to_dataset
from jev_dataset.records.values import JsonObject, loads
from jev_dataset.tables.cells import label_text, look_of, number_in
from jev_dataset.tables.resolver import truth_in
from jev_dataset.tables.sheets import Wanted
from jev_dataset.tables.sources import Table, TableSource
from jev_dataset.tables.writing import is_table_name

from .. import ragged
from ..artifacts.frequencies import count_labels
from ..backbones import Kind, kind_of
from ..encoding.prompts import render
from ..inference.predict import defaults_of, paths_of
from ..methods.biencoder.cross_validation import frozen_encoder, out_of_fold
from ..options import AnsweringOptions, Hub, ModelArguments
from ..predictor import Model, Predictor
from .metrics import Outcomes
from .report import columns_of, row_about, write_rows

_FILLED_COLUMNS = ["id", "text", "question", "label"]
_COLUMNS = ["id", "text", "question", "label", "suggestion", "probability"]
_BLOCK = 50_000
_RECORDS = 256
_SHOWN = 10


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
    table = Table(source, Wanted(["question", "label"], _FILLED_COLUMNS), "labels")
    has_label = False
    for line, row in table:
        if not is_blank(row.get("label")):
            has_label = True
            id, text, question, label = (
                "" if row.get(name) is None else label_text(row[name]) for name in _FILLED_COLUMNS
            )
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


class _Candidate(NamedTuple):
    """The lower its `rank`, the sooner a person should look at it."""

    rank: float
    record: int
    place: int
    suggestion: int
    probability: float


@dataclass(repr=False)
class Review(Result):
    """`rows` are in the order in which to look at them, each with its record's own fields.

    A record with no `id` has its number, from 1, in its place.
    """

    title: str
    rows: list[JsonObject]
    output: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "output": self.output}

    def to_pandas(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows, columns=columns_of(self.rows, _COLUMNS))

    def _blocks(self) -> Iterator[Block]:
        rows = [
            [str("" if row[name] is None else row[name])[:60] for name in _COLUMNS[:-1]] for row in self.rows[:_SHOWN]
        ]
        yield Grid(f"{len(self.rows):,} {self.title}" + "; the first:" * (len(self.rows) > _SHOWN), _COLUMNS[:-1], rows)
        if self.output:
            yield Line(f"Wrote them to {self.output}")


def _suspects(backbone: str, records: Dataset, model_args: ModelArguments) -> list[_Candidate]:
    """Find the labels that are probably wrong.

    A large data set is reviewed in random blocks, so that memory stays flat.
    """
    if kind_of(backbone, model_args.hub) is Kind.DECISION_MODEL:
        advice = f"give the encoder that it started from, or {setting('model')} to rank unlabelled records"
        raise ValueError(f"{backbone} is a trained model, which may have learnt the wrong labels; {advice}")
    encoder = frozen_encoder(backbone, model_args)
    suspects = list[_Candidate]()
    reviewed = 0
    for block in np.array_split(np.random.default_rng(0).permutation(len(records)), -(-len(records) // _BLOCK)):
        numbers = np.sort(block)
        if scored := out_of_fold(encoder, records.select(numbers)):
            reviewed += len(scored)
            outcomes = Outcomes(scored)
            belief = ragged.sums(np.exp(scored.log_probs) * scored.gold, scored.counts)
            columns = belief, numbers[scored.records], scored.tags["place"], outcomes.predicted, outcomes.confidence
            suspects += map(_Candidate, *(column[~outcomes.correct].tolist() for column in columns))
    if not reviewed:
        raise JevError("nothing to review", "no labelled question is asked of at least five records")
    if skipped := round(count_labels([records]).total()) - reviewed:
        warn(f"{skipped:,} labelled questions were not reviewed, since their options are in too few records.")
    return suspects


def _uncertain(predictor: Predictor, records: Dataset) -> list[_Candidate]:
    """Return, for each distinct state, the unlabelled question whose two likeliest options are closest."""
    by_state = dict[int, _Candidate]()
    first = 0
    tables = paced(in_parts(records.with_format("arrow").iter(_RECORDS)), "Answering", len(records))
    for logits in predictor.stream_logits(tables):
        columns = logits.columns
        counts = logits.columns.option_counts
        shares = np.exp(predictor.policy.log_probs(logits.values, counts, columns.kinds, columns.keys))
        best = ragged.argmaxima(shares, counts)
        top = ragged.maxima(shares, counts)
        shares[ragged.offsets_of(counts)[:-1] + best] = 0
        owners = ragged.owners(columns.question_counts)
        states = list(map(state_digest, columns.states))
        places = ragged.ranges(columns.question_counts * 0, columns.question_counts)
        ranked = top - ragged.maxima(shares, counts), first + owners, places, best, top
        is_open = logits.answered & (ragged.sums(columns.gold, counts) == 0)
        for one in map(_Candidate, *(column[is_open].tolist() for column in ranked)):
            state = states[one.record - first]
            by_state[state] = min(one, by_state.get(state, one))
        first += len(states)
    if not by_state:
        raise JevError("nothing to review", f"every question has a label; {setting('backbone')} looks for wrong ones")
    return list(by_state.values())


def _row(candidate: _Candidate, records: Dataset) -> JsonObject:
    record = records[candidate.record]
    question = Question(**record["questions"][candidate.place])
    levels = [render(loads(text or "null")) for text in question.descriptions]
    names = levels if question.type == "score" else question.options
    label = None if question.right_option is None else names[question.right_option]
    cells = question.name, label, names[candidate.suggestion], candidate.probability
    return row_about(record, candidate.record, dict(zip(_COLUMNS[2:], cells)))


@checks_keywords
def review(
    data: Data,
    backbone: PathLike | None = None,
    output: PathLike | None = None,
    *,
    model: Model | None = None,
    labels: TableSource | Sequence[PathLike] = (),
    limit: int = 10_000,
    split: str | None = None,
    **options: Unpack[AnsweringOptions],
) -> Review:
    """Rank the labels that are probably wrong, or the unlabelled records that are most worth labelling.

    Args:
        backbone: An encoder. Each label is set against a prediction from the other records' labels.
        model: In place of `backbone`, a trained model. Unlabelled records are ranked by how torn it is.
        output: A .csv, .xlsx, .parquet or .jsonl file for the rows.
        labels: Earlier tables from `review` that were filled in, as for `train`. Their rows are not asked for again.
        limit: The most rows to keep.
        split: By default the only one, or train.
        options: For reading the data, and for loading the model.

    >>> found = processors.review([{"state": "Where is my parcel?"}], model=model)
    >>> list(found.to_pandas())
    ['id', 'text', 'question', 'label', 'suggestion', 'probability']
    """
    if (backbone is None) == (model is None):
        raise ValueError(f"give either {setting('backbone')}, to find wrong labels, or {setting('model')}")
    purpose = Purpose() if model is None else Purpose(defaults_of(model, Hub.of(options)), "optional")
    reader = Reader.of(data, split, options, purpose)
    if output:
        is_table_name(output)  # it refuses a kind that is only read
        reader.protect(output, *paths_of(model or backbone))
        with suppress(JevError):  # any other file is replaced
            if model is not None and os.path.isfile(output) and next(iter(_filled_rows(output)), None):
                raise FileExistsError(f"{output} has labels that were filled in; choose another output")
    records = reader.stored(reader.choose("train"))
    records = with_labels(records, tables)[0] if (tables := label_tables(labels)) else records
    with reader.locating():
        if model is not None:
            title = "records to label, most useful first"
            candidates = _uncertain(Predictor.open(model, ModelArguments.of(options)), records)
        else:
            title = "labels to check, least likely first"
            candidates = _suspects(str(backbone), records, ModelArguments.of(options))
    if len(candidates) > limit:
        warn(f"Only the first {limit:,} of {len(candidates):,} rows are kept; raise {setting('limit')} for more.")
    rows = [_row(candidate, records) for candidate in sorted(candidates)[:limit]]
    if output:
        write_rows(output, rows, _COLUMNS)
    return Review(title, rows, os.fspath(output) if output else None)
