"""Puts a model's answers, or saved responses, beside the gold labels of a data set."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from jev_dataset import JevError
from jev_dataset.display.terminal import paced, progress
from jev_dataset.errors import show
from jev_dataset.io.dialects.side_maps import answer_distribution
from jev_dataset.io.files import read_items
from jev_dataset.records.labels import distribution
from jev_dataset.records.questions import Question, canonical_question
from jev_dataset.records.record import Record, digest, group_of, source_of
from jev_dataset.records.schema import in_parts
from jev_dataset.records.values import Json, encode, loads
from jev_dataset.tables.columns import UNOFFERED

from .. import ragged
from ..artifacts.frequencies import Frequencies
from ..encoding.columns import Columns, State, distinct
from ..labelling.teacher import Teacher
from ..layouts.markers import SCORE
from ..predictor import Predictor
from ..scorers.base import Logits
from ..scorers.cautions import warn_of_fewer_options
from .naming import question_titles
from .scored import Scored

_RECORDS = 256
_CHARACTERS = 500  # a longer state counts as several records of a sample


class Reordered(TypedDict):
    questions: int
    changed: int
    rate: float | None


def _tables(data: Dataset) -> Iterator[pa.Table]:
    return in_parts(data.with_format("arrow").iter(_RECORDS))


def _per_question(texts: pa.Array, convert: Callable[[str], str]) -> np.ndarray:
    which, values = distinct(texts)
    return np.array([convert(value) for value in values], dtype="O")[which]


def _unoffered(extra: str | None) -> str:
    return str(loads(extra).get(UNOFFERED) or "") if extra and UNOFFERED in extra else ""


class _Answered(NamedTuple):
    """One table's answers, from whoever gave them."""

    columns: Columns
    log_probs: np.ndarray
    answered: np.ndarray | bool = True
    states: list[State] | None = None


def _beside_baseline(
    part: _Answered, frequencies: Frequencies, first_record: int, labelled: bool
) -> tuple[Scored, Scored]:
    """Return one table's questions that are answered, and labelled too unless that is waived."""
    columns, log_probs, answered, states = part
    records = ragged.owners(columns.question_counts)
    table = columns.table
    own_source = _per_question(columns.questions.field("extra"), source_of)
    record_source = _per_question(table["extra"].combine_chunks(), source_of)[records]
    copies = columns.state_digests.tolist()
    which, questions = columns.distinct_questions
    groups = map(group_of, table["extra"].to_pylist())
    tags = {
        "key": columns.keys,
        "state": np.fromiter(states or [State()] * len(table), "O")[records],
        "copy": np.array(copies)[records],
        "group": np.array([copy if group is None else digest(encode([group])) for copy, group in zip(copies, groups)])[
            records
        ],
        "name": _per_question(columns.questions.field("name"), str),
        "asked": np.fromiter(questions, "O")[which],
        "source": np.where(record_source == "", own_source, record_source),
        "length": pc.utf8_length(table["state"]).to_numpy()[records],
    }
    names = _per_question(columns.questions.field("options").flatten(), str)
    scored = Scored(log_probs, columns.gold, columns.option_counts, columns.kinds, first_record + records, tags, names)
    missed = _per_question(columns.questions.field("extra"), _unoffered)
    both = [
        answers.with_misses(missed) for answers in (scored, replace(scored, log_probs=frequencies.log_probs(columns)))
    ]
    kept = (both[0].is_labelled | (not labelled)) & answered
    return both[0].select(kept), both[1].select(kept)


def _joined(parts: Iterable[_Answered], frequencies: Frequencies, labelled: bool = True) -> tuple[Scored, Scored]:
    pairs = []
    first = 0
    with np.errstate(divide="ignore"):  # a server's probability may be 0
        for part in parts:
            pairs.append(_beside_baseline(part, frequencies, first, labelled))
            first += len(part.columns.table)
    if not any(len(scored) for scored, _ in pairs):
        raise JevError("no labelled questions", "there is nothing to score")
    scored, baseline = map(Scored.join, zip(*pairs))
    scored.tags["question"] = question_titles(scored)
    return scored, baseline


def score_logits(every: Iterable[Logits], frequencies: Frequencies, labelled: bool = True) -> tuple[Scored, Scored]:
    """Return the labelled questions as a model answered them, before any temperature, and as the baseline does."""
    parts = (
        _Answered(each.columns, ragged.log_softmax(each.values, each.columns.option_counts), each.answered, each.states)
        for each in every
    )
    return _joined(parts, frequencies, labelled)


def logits_of(predictor: Predictor, data: Dataset, label: str) -> Iterator[Logits]:
    return predictor.stream_logits(paced(_tables(data), label, len(data)))


def score_model(
    predictor: Predictor, data: Dataset, frequencies: Frequencies, label: str = "Scoring"
) -> tuple[Scored, Scored]:
    warn_of_fewer_options(predictor.question_set, Columns(next(_tables(data))))
    return score_logits(logits_of(predictor, data, label), frequencies)


def _records_to_ask(columns: Columns) -> Iterator[Record]:
    """Yield the records. One that has nothing to score has no questions, so it costs no request."""
    is_missed = _per_question(columns.questions.field("extra"), _unoffered) != ""
    is_asked = columns.has_label | (ragged.sums(is_missed, columns.question_counts) > 0)
    for state, questions, asked in zip(columns.states, columns.stored_questions(), is_asked):
        yield Record(state, questions if asked else [], None)


def _of_teacher(teacher: Teacher, data: Dataset) -> Iterator[_Answered]:
    records = (record for table in _tables(data) for record in _records_to_ask(Columns(table)))
    given = progress(teacher.answers(records), "Asking", len(data))
    for columns in map(Columns, _tables(data)):
        shares = [one for count, answers in zip(columns.question_counts, given) for one in answers or [None] * count]
        filled = [probabilities or [1.0] * count for probabilities, count in zip(shares, columns.option_counts)]
        yield _Answered(columns, np.log(np.concatenate(filled)), np.array(list(map(bool, shares))))
    next(given, None)  # it ends the bar and the teacher's threads
    teacher.report("which are not scored")


def score_teacher(teacher: Teacher, data: Dataset, frequencies: Frequencies) -> tuple[Scored, Scored]:
    """Score as `score_model`, for a server or a chat model. Only records that have a label are asked."""
    return _joined(_of_teacher(teacher, data), frequencies)


def _response_probs(response: Json | JevError, questions: list[Question]) -> Iterator[float]:
    if isinstance(response, JevError):
        raise response
    answers = response.get("answers") if isinstance(response, dict) else None
    if not isinstance(answers, dict):
        raise JevError("not a System One response", f"{show(response)} has no 'answers'")
    if unasked := answers.keys() - {question.name for question in questions}:
        raise JevError("answer to no question", "are the responses in the records' order?", question=min(unasked))
    for question in questions:
        answer = answers.get(question.name)
        try:
            if isinstance(answer, dict):
                given = answer_distribution(canonical_question(question), answer)
                weights = distribution(question.type, given, question.options, "probabilities")
            elif question.label is None and question.soft is None:
                weights = [1.0] * len(question.options)
            else:
                raise JevError("no answer", f"the response holds {show(list(answers))}")
        except JevError as error:
            raise error.at(question=question.name) from None
        yield from np.divide(weights, sum(weights))


def _of_responses(path: str, data: Dataset) -> Iterator[_Answered]:
    with open(path, "rb") as file:
        items = read_items(file)
        count = 0
        for columns in map(Columns, _tables(data)):
            probs: list[float] = []
            for questions in columns.stored_questions():
                if (item := next(items, None)) is None:
                    raise JevError("too few responses", f"{count:,} for {len(data):,} records", path)
                try:
                    probs.extend(_response_probs(item.value, questions))
                except JevError as error:
                    raise error.at(path, item.line) from None
                count += 1
            yield _Answered(columns, np.log(probs))
        if (item := next(items, None)) is not None:
            raise JevError("too many responses", f"there are only {count:,} records", path, item.line)


def score_responses(path: str, data: Dataset, frequencies: Frequencies) -> tuple[Scored, Scored]:
    """Score as `score_model`, for a file with one System One response for each record, in the same order."""
    return _joined(_of_responses(path, data), frequencies)


def order_sensitivity(predictor: Predictor, data: Dataset, records: int, seed: int) -> Reordered:
    """Return how many choices and nouls change their answer when their options are reversed, on a sample of records."""
    chosen = np.random.default_rng(seed).permutation(len(data))[:records]
    sizes = np.array(list(map(len, data.select(chosen)["state"])))
    asked = changed = 0
    sample = data.select(np.sort(chosen[sizes.cumsum() - sizes < records * _CHARACTERS]))
    for table in paced(_tables(sample), "Reordering", len(sample)):
        forward = predictor.logits(table)
        backward = predictor.logits(table, reverse=True)
        counts = forward.columns.option_counts
        counted = forward.answered & (forward.columns.kinds != SCORE) & (counts > 1)
        asked += int(counted.sum())
        changed += int(
            (ragged.argmaxima(forward.values, counts) != ragged.argmaxima(backward.values, counts))[counted].sum()
        )
    return {"questions": asked, "changed": changed, "rate": changed / asked if asked else None}
