"""Answers as columns beside a table's own."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import pandas as pd
import pyarrow as pa

from jev_dataset.display.terminal import note
from jev_dataset.errors import show
from jev_dataset.records.labels import as_text
from jev_dataset.records.questions import Question
from jev_dataset.records.values import JsonObject

from ..policy.answers import Answer, Example, Response, best_of

_Types = dict[str, pa.DataType]
_OF_ANSWER: _Types = {"_probability": pa.float64(), "_needs_review": pa.bool_(), "_review_reason": pa.string()}
_OF_RESPONSE: _Types = {"familiarity": pa.float64(), "examples": pa.string(), "skipped": pa.string()}
_LABELS = 5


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
