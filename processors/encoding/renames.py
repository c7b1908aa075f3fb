"""Options under new names. The model still reads the old ones, so its probabilities stay as they were."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa

from jev_dataset.records.questions import Question
from jev_dataset.records.record import Record
from jev_dataset.records.schema import to_table

from .. import ragged
from .columns import Columns


class Rename(TypedDict):
    """One change to one choice.

    Attributes:
        question, other_questions: The names of the choice, and of the model's questions that stay as they are.
        options: In their old order, each one's old name and description, and its new name and description.
        temperature: The one under which merged options get the sum of their probabilities.
    """

    question: str | None
    other_questions: list[str]
    instructions: str | None
    options: list[tuple[str, str | None, str, str | None]]
    temperature: float


class Merge(NamedTuple):
    """How the options that a model read become those that were asked. `owners` has an entry for each that it read."""

    owners: np.ndarray
    temperature: float

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        tempered = logits[np.argsort(self.owners, kind="stable")].astype(np.float64) / self.temperature
        counts = np.bincount(self.owners)
        return (tempered - ragged.log_softmax(tempered, counts))[ragged.offsets_of(counts)[:-1]] * self.temperature


def _is_renamed(question: Question, rename: Rename) -> bool:
    """Tell whether this is the renamed choice. Under another name it must have fewer options, or all and more."""
    is_worded_alike = (question.instructions or '""') == (rename["instructions"] or '""')
    if question.type != "choice" or not is_worded_alike or question.name in rename["other_questions"]:
        return False
    offered = set(question.options)
    renamed = {name for _, _, name, _ in rename["options"]}
    return question.name == rename["question"] or offered <= renamed or offered >= renamed


def _as_before(question: Question, rename: Rename) -> tuple[Question, list[int]]:
    """Return the question with the old options, and for each the number of the new one.

    Their targets are shared out.
    """
    if not _is_renamed(question, rename):
        return question, list(range(len(question.options)))
    asked = {option: number for number, option in enumerate(zip(question.options, question.descriptions))}
    known = [(name, text, asked[new, said]) for name, text, new, said in rename["options"] if (new, said) in asked]
    taken = {number for _, _, number in known}
    names, texts, owners = map(list, zip(*known, *((*option, n) for option, n in asked.items() if n not in taken)))
    sizes = np.bincount(owners)
    soft = question.soft
    if soft is None and question.label is not None:
        soft = [float(number == question.label) for number in range(len(asked))]
    soft, teacher = (weights and (np.array(weights) / sizes)[owners].tolist() for weights in (soft, question.teacher))
    return question._replace(options=names, descriptions=texts, label=None, soft=soft, teacher=teacher), owners


def as_trained(table: pa.Table, renames: Sequence[Rename]) -> Columns:
    """Return records with the options that the model knows.

    `asked` and `merges` lead back to them as they were given.
    """
    given = Columns(table)
    if not renames:
        return given
    questions = given.stored_questions()
    merges = list[Merge]()
    for rename in reversed(renames):
        restored = [[_as_before(question, rename) for question in asked] for asked in questions]
        counts = np.array([len(question.options) for asked in questions for question in asked])
        numbers = [owners for asked in restored for _, owners in asked]
        owners = np.concatenate(numbers) + np.repeat(ragged.offsets_of(counts)[:-1], list(map(len, numbers)))
        merges.insert(0, Merge(owners, rename["temperature"]))
        questions = [[question for question, _ in asked] for asked in restored]
    columns = Columns(to_table(list(map(Record, given.states, questions, table["extra"].to_pylist()))))
    columns.asked = given
    columns.merges = merges
    return columns
