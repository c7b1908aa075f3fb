"""The label-frequency baseline: what one can answer without reading the state."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jev_dataset.records.questions import Question
from jev_dataset.records.record import Split, in_parts

from .. import ragged
from ..backbones import check_version, reading
from ..encoding.columns import Columns
from ..encoding.identity import question_key
from ..migrations import upgrade_frequencies
from .questions import Repeats

FREQUENCIES_FILE = "label_frequencies.json"
_VERSION = 2
_RECORDS = 256
_OFTEN = 10
_PRIOR = 0.5  # added to every count, so that an option never seen keeps some probability


class Asked(NamedTuple):
    """What labels are counted by. An empty `key` stands for any question of this name and type."""

    type: str
    name: str
    key: str

    @classmethod
    def of(cls, question: Question) -> "Asked":
        return cls(question.type, question.name, question_key(question))


class Frequencies:
    """How much gold probability each option of each question has had."""

    def __init__(self) -> None:
        self.counts: dict[Asked, dict[str, float]] = defaultdict(dict)
        self._repeats = Repeats[Asked]()

    def _count(self, asked: Asked, counts: Iterable[tuple[str, float]]) -> None:
        for option, count in counts:
            if count:
                self.counts[asked][option] = self.counts[asked].get(option, 0) + count

    def add(self, table: pa.Table) -> None:
        columns = Columns(table)
        _, questions = columns.distinct_questions
        starts = ragged.offsets_of(np.array([len(question.options) for question in questions]))
        totals = np.bincount(columns.option_places, columns.gold).tolist()
        for question, start, states in zip(questions, starts.tolist(), columns.states_asked()):
            asked = Asked.of(question)
            self._count(asked, zip(question.options, totals[start : start + len(question.options)]))
            self._repeats.add(asked, states)

    def update(self, other: "Frequencies") -> None:
        for asked, counts in other.counts.items():
            self._count(asked, counts.items())
        self._repeats.update(other._repeats)

    def labels_by_name(self) -> dict[str, set[str]]:
        """Return the options that have been a label, under each question's name."""
        labels: dict[str, set[str]] = defaultdict(set)
        for asked, counts in self.counts.items():
            labels[asked.name].update(counts)
        return labels

    def total(self) -> float:
        return sum(sum(counts.values()) for counts in self.counts.values())

    def log_probs(self, columns: Columns) -> np.ndarray:
        _, questions = columns.distinct_questions
        counts = []
        for question in questions:
            asked = Asked.of(question)
            known = self.counts.get(asked) or self.counts.get(asked._replace(key=""), {})
            counts += [known.get(option, 0) for option in question.options]
        offered = np.array(counts)[columns.option_places]
        return ragged.log_softmax(np.log(offered + _PRIOR), columns.option_counts)

    def rename(self, before: Question, after: Question, names: Mapping[str, str]) -> None:
        """Move a choice's counts to its new options."""
        old = Asked.of(before)
        counts = self.counts.pop(old, None) or self.counts.pop(old._replace(key=""), {})
        self._count(Asked.of(after), ((names.get(option, option), count) for option, count in counts.items()))
        self._repeats.mark(Asked.of(after))

    def to_json(self) -> str:
        """Return the file's content.

        A question that was asked of only one state is left out, since its label is that record's own text.
        """
        kept = [{**asked._asdict(), "counts": self.counts[asked]} for asked in self.counts if asked in self._repeats]
        return json.dumps({"format_version": _VERSION, "questions": kept})

    def save(self, folder: Path) -> None:
        (folder / FREQUENCIES_FILE).write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def from_json(cls, text: str | bytes, path: str | Path = FREQUENCIES_FILE) -> "Frequencies":
        frequencies = cls()
        with reading(path, text) as saved:
            upgrade_frequencies(saved, check_version(path, saved, _VERSION))
            for question in saved["questions"]:
                asked = Asked(question["type"], question["name"], question["key"])
                frequencies._count(asked, question["counts"].items())
                frequencies._repeats.mark(asked)
        return frequencies

    @classmethod
    def read(cls, path: str | Path) -> "Frequencies":
        return cls.from_json(Path(path).read_bytes(), path)


def count_labels(datasets: Iterable[Split], records: int | None = None) -> Frequencies:
    """Count the labels in all of each data set, or in about its first `records`."""
    frequencies = Frequencies()
    for data in datasets:
        batches = itertools.islice(data.with_format("arrow").iter(_RECORDS), records and records // _RECORDS)
        for table in in_parts(batches):
            frequencies.add(table)
    return frequencies


def count_own_labels(data: Split) -> Frequencies:
    """Count for a baseline of the data itself. A question that few records ask is left out, or it would tell."""
    frequencies = count_labels([data])
    times = {asked: sum(counts.values()) for asked, counts in frequencies.counts.items()}
    often = max(2, min(_OFTEN, len(data) / 5))
    for asked in [asked for asked in times if round(times[asked]) < often]:
        del frequencies.counts[asked]
    return frequencies
