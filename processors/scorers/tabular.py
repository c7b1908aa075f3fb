"""Answers as columns beside a table's own, with the labelled rows that are most like each state."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
from datasets import Dataset

from jev_dataset.display import note
from jev_dataset.errors import JevError, show
from jev_dataset.records.questions import Question, as_text
from jev_dataset.records.record import id_of, in_parts
from jev_dataset.records.values import Json, JsonObject, loads

from ..artifacts.policy import Answer, Example, Response, best_of
from ..encoding.columns import Columns
from .base import Scorer

_SHOWN = 3
_RECORDS = 1000
_SIMILARITIES = 1 << 24
_Types = dict[str, pa.DataType]
_OF_ANSWER: _Types = {"_probability": pa.float64(), "_needs_review": pa.bool_(), "_review_reason": pa.string()}
_OF_RESPONSE: _Types = {"familiarity": pa.float64(), "examples": pa.string(), "skipped": pa.string()}
_LABELS = 5


def _label(question: Question) -> Json:
    right = question.right_option or 0
    if question.type == "score":
        return loads(question.descriptions[right] or "null")
    return bool(right) if question.type == "noul" else question.options[right]


class Examples:
    def __init__(self, scorer: Scorer, records: Dataset) -> None:
        numbers = []
        states = list[str]()
        first = 0
        for columns in map(Columns, in_parts(records.with_format("arrow").iter(_RECORDS))):
            labelled = np.flatnonzero(columns.has_label)
            numbers += (first + labelled).tolist()
            states += map(str, columns.table["state"].take(labelled).to_pylist())
            first += len(columns.table)
        if not numbers:
            raise JevError("no labelled rows", "the examples need labels")
        self._records = records
        self._numbers = numbers
        self._vectors = scorer.state_vectors(states)

    def _example(self, at: int, similarity: float) -> Example:
        record = self._records[self._numbers[at]]
        questions = [Question(**question) for question in record["questions"]]
        own_id = id_of(record["extra"])
        labels = {question.name: _label(question) for question in questions if question.right_option is not None}
        known_as = self._numbers[at] + 1 if own_id is None else own_id
        return Example(id=known_as, state=loads(record["state"]), labels=labels, similarity=similarity)

    def nearest(self, vectors: np.ndarray) -> list[list[Example]]:
        examples = []
        count = min(_SHOWN, len(self._numbers))
        for part in np.array_split(vectors, 1 + len(vectors) * len(self._numbers) // _SIMILARITIES):
            for row in part @ self._vectors.T:
                best = np.argpartition(-row, count - 1)[:count]
                examples.append([self._example(at, float(row[at])) for at in best[np.argsort(-row[best])].tolist()])
        return examples


def keys_of(response: Response) -> Iterator[str]:
    """Yield what a response and its answers hold. A column is added only if some response has something for it."""
    yield from response
    yield from next(iter(response["answers"].values()), ())


def _listed(examples: Iterable[Example]) -> str:
    """Write examples as one cell. Of many yes/no labels, only those that are true."""
    lines = []
    for example in examples:
        shown = {
            name: label
            for name, label in example["labels"].items()
            if label is not False or len(example["labels"]) <= _LABELS
        }
        lines.append(f"{as_text(example['id'])}: " + ", ".join(f"{name}={as_text(shown[name])}" for name in shown))
    return "; ".join(lines)


class AnswerColumns:
    """For each question its answer, its probability, its need of review and why; then what concerns the whole row.

    A name that the table has, in any letter case, is never used. `questions` gives each one's type.
    """

    def __init__(self, table_columns: Collection[str], questions: Mapping[str, str], keys: Collection[str]) -> None:
        taken = {name.casefold() for name in table_columns}
        fields = list[tuple[str, pa.DataType]]()

        def free(name: str, endings: Mapping[str, pa.DataType]) -> list[str]:
            while any((name + ending).casefold() in taken for ending in endings):
                name += "_predicted"
            taken.update((name + ending).casefold() for ending in endings)
            fields.extend((name + ending, kind) for ending, kind in endings.items())
            return [name + ending for ending in endings]

        endings = _OF_ANSWER | ({"_evidence": pa.string()} if "evidence" in keys else {})
        self._types = questions
        self._of = {
            name: free(name, {"": pa.bool_() if kind == "noul" else pa.string(), **endings})
            for name, kind in questions.items()
        }
        self._of_row = {key: free(key, {"": kind})[0] for key, kind in _OF_RESPONSE.items() if key in keys}
        self.schema = pa.schema(fields)
        self.names = self.schema.names
        if moved := [names[0] for question, names in self._of.items() if names[0] != question]:
            note(f"The table has columns of the questions' names, so the answers are in {show(moved)}.")

    def _of_answer(self, question: str, answer: Answer) -> JsonObject:
        best, probability = best_of(answer)
        best = best if self._types[question] == "noul" else as_text(best)
        evidence = answer.get("evidence")
        cells = (
            best,
            probability,
            answer.get("needs_review"),
            answer.get("review_reason"),
            evidence[0]["text"] if evidence else None,
        )
        return dict(zip(self._of[question], cells))

    def cells(self, response: Response) -> JsonObject:
        given: JsonObject = {"familiarity": response.get("familiarity"), "skipped": response.get("skipped")}
        given["examples"] = _listed(response["examples"]) if "examples" in response else None
        cells = {name: given[key] for key, name in self._of_row.items()}
        for question, names in self._of.items():
            if answer := response["answers"].get(question):
                cells |= self._of_answer(question, answer)
            elif "skipped" in response:
                cells[names[2]] = True
                cells[names[3]] = "empty" if response["skipped"].startswith("no state") else "uncalibrated"
        return cells


def with_answers(frame: pd.DataFrame, responses: list[Response], asked: Mapping[str, Question]) -> pd.DataFrame:
    """Return a DataFrame with its responses as new columns. If there is no answer, they are those of `asked`."""
    names = {name: answer["type"] for response in responses for name, answer in response["answers"].items()}
    names = names or {name: question.type for name, question in asked.items()}
    keys = {key for response in responses for key in keys_of(response)}
    added = AnswerColumns(list(map(str, frame.columns)), names, keys)
    answers = pd.DataFrame(list(map(added.cells, responses)), frame.index, added.names)
    return pd.concat([frame, answers], axis=1)
