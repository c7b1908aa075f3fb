"""`review`: labels that are probably wrong, or the unlabelled records that are most worth labelling."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from datasets import Dataset
from typing_extensions import Unpack

from jev_dataset.display.results import Block, Line, Result, Table
from jev_dataset.display.terminal import paced
from jev_dataset.errors import JevError, setting, warn
from jev_dataset.io.outputs import PathLike
from jev_dataset.keywords import checks_keywords
from jev_dataset.reader import Data, Purpose, Reader
from jev_dataset.records.questions import Question
from jev_dataset.records.record import state_digest
from jev_dataset.records.schema import in_parts
from jev_dataset.records.values import JsonObject, loads
from jev_dataset.tables.sources import TableSource
from jev_dataset.tables.writing import is_table_name

from .. import ragged
from ..artifacts.frequencies import count_labels
from ..backbones.kinds import Kind, kind_of
from ..evaluation.metrics import Outcomes
from ..evaluation.rows import columns_of, row_about, write_rows
from ..inference.opening import defaults_of, paths_of
from ..layouts.rendering import render
from ..methods.biencoder.cross_validation import frozen_encoder, out_of_fold
from ..options import AnsweringOptions, Hub, ModelArguments
from ..predictor import Model, Predictor
from ..training.labels import _filled_rows, label_tables, with_labels

_COLUMNS = ["id", "text", "question", "label", "suggestion", "probability"]
_BLOCK = 50_000
_RECORDS = 256
_SHOWN = 10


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
        yield Table(
            f"{len(self.rows):,} {self.title}" + "; the first:" * (len(self.rows) > _SHOWN), _COLUMNS[:-1], rows
        )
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
