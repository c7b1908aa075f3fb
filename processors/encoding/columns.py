"""A table of records as flat arrays: one entry a record, a question or an option."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jev_dataset.io.edited import CORE_COLUMNS, as_arrow, conformed
from jev_dataset.records.questions import KINDS, Question
from jev_dataset.records.record import SCHEMA, Record, check_version, copy_digest, damaged, to_table
from jev_dataset.records.values import Json, loads

from .. import ragged
from .identity import MARK, asked_digest, question_key
from .prompts import Prompt

RecordBatch = pa.Table | Mapping[str, Sequence[Json]]


def as_table(batch: RecordBatch) -> pa.Table:
    """Return the records in whatever `map` hands over: a table, a lazy view of one, or a dict of lists."""
    if set(CORE_COLUMNS) <= getattr(batch, "keys_to_format", set()):  # lazy, and no column was touched since
        batch = getattr(batch, "pa_table", batch)
    if isinstance(batch, pa.Table):
        return conformed(batch)
    if not isinstance(batch.get("state", []), list):
        raise ValueError("the processor takes batches: pass batched=True to map")
    return conformed(as_arrow({name: batch[name] for name in batch if name in SCHEMA.names} or batch))


def distinct(values: pa.Array) -> tuple[np.ndarray, list[Any]]:
    encoded: Any = pc.dictionary_encode(values, null_encoding="encode")
    return encoded.indices.to_numpy().astype(np.int64), encoded.dictionary.to_pylist()


def extremes(which: np.ndarray, digests: np.ndarray) -> list[list[int]]:
    """Return the lowest and the highest digest for each value of `which`. They differ if it has several states."""
    digests = digests[np.argsort(which, kind="stable")]
    starts = ragged.offsets_of(np.bincount(which))[:-1]
    return np.stack([np.minimum.reduceat(digests, starts), np.maximum.reduceat(digests, starts)], 1).tolist()


class State(NamedTuple):
    """What a decision knows of its state.

    Attributes:
        cut: How it was cut, such as "tail 254"; empty if it was read whole.
        tokens: Its length before any cut.
        score: How like the training data it is. Infinite if the model cannot tell.
    """

    is_empty: bool = False
    cut: str = ""
    tokens: int = 0
    score: float = math.inf


class Columns:
    questions: Any  # a struct array, whose fields the stubs cannot know
    asked: "Columns | None" = None  # see `as_trained`
    merges: Sequence[Any] = ()

    def __init__(self, table: pa.Table) -> None:
        for version in table["jev_format"].unique().to_pylist():
            check_version(version)
        self.table = table
        asked = table["questions"].combine_chunks()
        self.questions = pc.list_flatten(asked)
        self.question_counts = ragged.lengths_of(asked)
        self.option_counts = ragged.lengths_of(self.questions.field("options"))
        kinds = pc.index_in(self.questions.field("type"), pa.array(KINDS))
        described = ragged.lengths_of(self.questions.field("descriptions"))
        if kinds.null_count or not self.option_counts.all() or (described != self.option_counts).any():
            raise damaged("a question has an unknown type, or its options do not fit their descriptions")
        self.kinds = kinds.to_numpy().astype(np.int8)

    @property
    def states(self) -> list[str]:
        """Return each record's state, as JSON text."""
        return [text or "null" for text in self.table["state"].to_pylist()]

    @cached_property
    def state_digests(self) -> np.ndarray:
        """Return each record's `copy_digest`."""
        return np.fromiter(map(copy_digest, self.states), np.int64)

    def stored_questions(self) -> list[list[Question]]:
        return [[Question(**fields) for fields in asked or []] for asked in self.table["questions"].to_pylist()]

    @cached_property
    def spelled_questions(self) -> pa.Array:
        """Return each question without its labels, as one binary value that `unspelled` reads."""
        join: Any = pc.binary_join_element_wise  # its stub takes no plain separator
        mark = pa.scalar(MARK)
        parts = [self.questions.field(name).cast(pa.binary()) for name in ("name", "type", "instructions")]
        for name in ("options", "descriptions"):
            texts = self.questions.field(name).flatten().cast(pa.binary()).fill_null(b"")
            parts.append(pc.binary_join(ragged.as_lists(texts, self.option_counts), mark))
        return join(*parts, mark, null_handling="replace")

    @cached_property
    def _spellings(self) -> tuple[np.ndarray, np.ndarray, pa.Array]:
        """Return for each question an index into the distinct spellings, where each is first asked, and those."""
        encoded = self.spelled_questions.dictionary_encode()
        which = encoded.indices.to_numpy()
        return which, np.unique(which, return_index=True)[1], encoded.dictionary

    def sparingly_spelled(self, budget: int) -> pa.Array:
        """Return each question's `asked_digest`, or for `budget` bytes' worth of them the spelled question.

        Every question that repeats is spelled once. The budget goes to those that do not, and then to further copies.
        """
        which, _, spellings = self._spellings
        texts: list[Any] = spellings.to_pylist()
        counts = np.bincount(which, minlength=len(texts))
        copy = np.empty(len(which), np.int64)
        copy[np.lexsort((np.repeat(self.state_digests, self.question_counts), which))] = ragged.ranges(
            0 * counts, counts
        )
        is_spelled = (copy == 0) & (counts[which] > 1)
        order = np.argsort(copy, kind="stable")
        sizes = np.fromiter(map(len, texts), np.int64)[which] * ~is_spelled
        is_spelled[order[sizes[order].cumsum() <= budget]] = True
        return pa.array([*map(asked_digest, texts), *texts], pa.binary()).take(which + len(texts) * is_spelled)

    @cached_property
    def distinct_questions(self) -> tuple[np.ndarray, list[Question]]:
        """Return, for each question, an index into the distinct ones.

        Those differ in what they ask, whatever their labels.
        """
        which, first, _ = self._spellings
        return which, [Question(**fields) for fields in self.questions.take(first).to_pylist()]

    def states_asked(self) -> list[list[int]]:
        """Return for each distinct question the lowest and the highest digest of the states that it is asked of."""
        return extremes(self.distinct_questions[0], np.repeat(self.state_digests, self.question_counts))

    @cached_property
    def keys(self) -> np.ndarray:
        """Return each question's `question_key`."""
        which, questions = self.distinct_questions
        return np.array(list(map(question_key, questions)), "O")[which]

    def _weights(self, field: str) -> np.ndarray:
        column = self.questions.field(field)
        lengths = ragged.lengths_of(column)
        given = column.flatten().to_numpy(zero_copy_only=False)
        if ((lengths != self.option_counts) & (lengths > 0)).any() or not (np.isfinite(given) & (given >= 0)).all():
            raise damaged(f"a {field} does not fit its options")
        weights = np.zeros(self.option_counts.sum())
        if len(given):
            totals = np.repeat(ragged.sums(given, lengths), lengths)
            weights[np.repeat(lengths > 0, self.option_counts)] = given / np.where(totals > 0, totals, 1)
        return weights

    @cached_property
    def gold(self) -> np.ndarray:
        """Return each option's share of `soft`, or else of the label; all zero for a question with neither."""
        weights = self._weights("soft")
        labels = self.questions.field("label").fill_null(-1).to_numpy()
        if (labels >= self.option_counts).any():
            raise damaged("a label names no option")
        hard = (labels >= 0) & (ragged.lengths_of(self.questions.field("soft")) == 0)
        weights[(ragged.offsets_of(self.option_counts)[:-1] + labels)[hard]] = 1
        return weights

    @cached_property
    def teacher(self) -> np.ndarray:
        return self._weights("teacher")

    @property
    def has_label(self) -> np.ndarray:
        return ragged.sums(ragged.sums(self.gold, self.option_counts), self.question_counts) > 0

    @property
    def has_target(self) -> np.ndarray:
        """Tell which records have a label or a teacher."""
        return ragged.sums(ragged.sums(self.gold + self.teacher, self.option_counts), self.question_counts) > 0

    @cached_property
    def option_places(self) -> np.ndarray:
        """Return each option's place among the options of `distinct_questions`, laid end to end."""
        which, first, _ = self._spellings
        return ragged.ranges(ragged.offsets_of(self.option_counts[first])[which], self.option_counts)

    def texts(self, prompt: Prompt) -> tuple[list[str], np.ndarray, np.ndarray, np.ndarray]:
        """Return the distinct rendered texts, and an index into them for each state, each question and each option."""
        known: dict[str, int] = {}

        def number(texts: list[str]) -> np.ndarray:
            return np.array([known.setdefault(text, len(known)) for text in texts], np.int64)

        states = number([prompt.state(loads(text)) for text in self.states])
        if prompt.words_whole_questions:
            joins = [prompt.join(loads(text)) for text in self.states]
            which, questions = self.distinct_questions
            worded = list(map(prompt.question, questions))
            records = ragged.owners(self.question_counts)
            instructions = number([joins[record] + worded[asked] for record, asked in zip(records, which)])
            offered = number([text for question in questions for text in prompt.options(question)])
            return list(known), states, instructions, offered[self.option_places]
        asked, first, _ = self._spellings
        which, given = distinct(self.questions.field("instructions").take(first))
        instructions = number(["" if text is None else prompt.instructions(loads(text)) for text in given])[which]
        name_of, names = distinct(self.questions.field("options").take(first).flatten())
        description_of, descriptions = distinct(self.questions.field("descriptions").take(first).flatten())
        values = [None if text is None else loads(text) for text in descriptions]
        keys = (name_of * len(values) + description_of) * 3 + np.repeat(self.kinds[first], self.option_counts[first])
        which, triples = distinct(pa.array(keys))
        rendered = [
            prompt.option(KINDS[key % 3], names[key // 3 // len(values)], values[key // 3 % len(values)])
            for key in triples
        ]
        offered = number(rendered)[which]
        return list(known), states, instructions[asked], offered[self.option_places]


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
