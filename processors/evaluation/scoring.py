"""Gathers a model's answers, or saved responses: beside a data set's gold labels, or for data that has none."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from scipy.stats import mannwhitneyu

from jev_dataset import JevError
from jev_dataset.display import paced, progress
from jev_dataset.errors import show
from jev_dataset.io.dialects import answer_distribution
from jev_dataset.io.files import read_items
from jev_dataset.reader import Data, Purpose, Reader, ReadingOptions
from jev_dataset.reader.parts import for_other_data
from jev_dataset.records.questions import Question, canonical_question, distribution
from jev_dataset.records.record import Record, digest, group_of, in_parts, source_of
from jev_dataset.records.values import Json, encode, loads
from jev_dataset.tables.columns import UNOFFERED

from .. import ragged
from ..artifacts.frequencies import Frequencies
from ..artifacts.policy import Policy
from ..encoding.columns import Columns, State, distinct
from ..encoding.spans import SCORE
from ..inference.teacher import Teacher
from ..predictor import Predictor
from ..scorers.base import Logits
from ..scorers.unlearnt import warn_of_fewer_options
from .fitting import least_score, scores_of
from .scored import Scored, question_titles

_RECORDS = 256
_CHARACTERS = 500  # a longer state counts as several records of a sample
_RATES = np.arange(1, 21) / 100
_FEWEST = 10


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


class OffTopic(TypedDict):
    """Of the off-topic `states`: the share `caught` as unfamiliar, beside the share of ordinary ones that are `lost`;
    and the share of their answers that is `automated`. The AUROC is that of familiarity between the two.
    """

    states: int
    auroc: float | None
    caught: float
    lost: float
    automated: float | None


def unlabelled_reader(predictor: Predictor, data: Data, split: str | None, options: ReadingOptions) -> Reader:
    return Reader.of(data, split, options, Purpose(predictor.question_set.defaults, "ignored"))


def answers_to(every: Iterator[Logits]) -> Scored:
    return score_logits(every, Frequencies(), labelled=False)[0]


def off_topic_answers(predictor: Predictor, data: Any, preferred: str, reading: ReadingOptions) -> Scored:
    """Answer the off-topic texts. `data` may also be a list of texts."""
    data = [{"state": item} if isinstance(item, str) else item for item in data] if _are_texts(data) else data
    reader = unlabelled_reader(
        predictor,
        data,
        None,
        for_other_data(reading),
    )
    return answers_to(logits_of(predictor, reader.stored(reader.choose(preferred)), "Scoring the off-topic texts"))


def _are_texts(data: Any) -> bool:
    return isinstance(data, list | tuple) and all(isinstance(item, str) and not os.path.exists(item) for item in data)


def best_rate(ordinary: Scored, off_topic: Scored) -> float | None:
    """Return the rate, from 1% to 20%, at which the share that is caught exceeds the share that is lost by most."""
    known = scores_of(ordinary)
    others = scores_of(off_topic)
    if min(len(known), len(others)) < _FEWEST:
        return None
    gains = [(others < (least_score(known, rate) or -np.inf)).mean() - rate for rate in _RATES]
    return float(_RATES[np.argmax(gains)])


def against(policy: Policy, ordinary: Scored, off_topic: Scored) -> OffTopic:
    """Compare off-topic texts with ordinary ones.

    A model with no thresholds is taken to review the least familiar states, at its own rate.
    """
    known = scores_of(ordinary)
    others = scores_of(off_topic)
    reasons = off_topic.decided(policy).tags["reason"]
    least = least_of(policy)
    has_both = bool(len(known) and len(others))
    return OffTopic(
        states=len(np.unique(off_topic.records)),
        auroc=float(mannwhitneyu(known, others, method="asymptotic").statistic / len(known) / len(others))
        if has_both
        else None,
        caught=float((others < least).mean()) if has_both else 0.0,
        lost=float((known < least).mean()) if has_both else 0.0,
        automated=None if policy.error_rate is None else float((reasons == "").mean()),
    )


def least_of(policy: Policy) -> float:
    """Return the score under which a state counts as unfamiliar."""
    gates = [
        measurement.least_score
        for by_cut in policy.measurements.values()
        for measurement in by_cut.values()
        if measurement.least_score is not None
    ]
    if gates or not (familiarity := policy.familiarity) or not familiarity.rate:
        return min(gates, default=-np.inf)
    return float(np.quantile(familiarity.quantiles, familiarity.rate))


def in_words(off_topic: OffTopic) -> str:
    automated = (
        "" if off_topic["automated"] is None else f" {off_topic['automated']:.1%} of their answers are automated."
    )
    if off_topic["auroc"] is None:
        return f"The model has no familiarity by which to tell the {off_topic['states']:,} off-topic texts.{automated}"
    shares = f"{off_topic['caught']:.1%} are unfamiliar, and so are {off_topic['lost']:.1%} of the ordinary ones"
    return f"Of {off_topic['states']:,} off-topic texts, {shares} (AUROC {off_topic['auroc']:.3f}).{automated}"
