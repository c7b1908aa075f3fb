"""`stats`: what a data set holds. It counts types, options, labels and teachers."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, ClassVar, Protocol

from typing_extensions import Self, Unpack

from ..display import Block, Cell, Grid, Line, Result, progress
from ..errors import checks_keywords
from ..reader import Data, Reader, ReadingOptions
from ..records.questions import KINDS, Question
from ..records.record import Record, source_of

_MOST_QUESTIONS = 1000
_MOST_LABELS = 4096
_MOST_SOURCES = 1000
_QUESTIONS_SHOWN = 50
_LABELS_SHOWN = 6
OTHERS = "(others)"


def _capped(name: str, known: Collection[str], limit: int) -> str:
    return name if name in known or len(known) < limit else OTHERS


def _commonest(labels: dict[str, int]) -> str:
    total = sum(labels.values())
    shown = [f"{name} {count / total:.1%}" for name, count in itertools.islice(labels.items(), _LABELS_SHOWN)]
    if len(labels) > _LABELS_SHOWN:
        shown.append(f"and {len(labels) - _LABELS_SHOWN:,} more, down to {min(labels.values()) / total:.1%}")
    return ", ".join(shown)


@dataclass(repr=False)
class Counts(Result):
    """The counts of a data set, or of one of its `splits` or `sources`. `labels` is by question, commonest first."""

    TOTALS: ClassVar = ("records", "questions", "labelled", "soft", "teacher", *KINDS)

    records: int
    questions: int
    labelled: int
    soft: int
    teacher: int
    types: dict[str, int]
    option_counts: dict[str, int]
    labels: dict[str, dict[str, int]]
    sources: dict[str, "Counts"] = field(default_factory=dict)
    splits: dict[str, "Counts"] = field(default_factory=dict)

    def totals(self) -> list[int]:
        by_type = [self.types.get(kind, 0) for kind in KINDS]
        return [self.records, self.questions, self.labelled, self.soft, self.teacher, *by_type]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _blocks(self) -> Iterator[Block]:
        for title, groups in (("split", self.splits), ("source", self.sources)):
            if groups:
                rows: list[list[Cell]] = [[name, *group.totals()] for name, group in groups.items()]
                yield Grid(f"By {title}", [title, *self.TOTALS], rows)
        yield Grid("Option counts", ["options", "questions"], list(self.option_counts.items()))
        for source, group in (self.sources or {"": self}).items():
            shown = itertools.islice(group.labels.items(), _QUESTIONS_SHOWN)
            if balance := [(name, sum(counts.values()), _commonest(counts)) for name, counts in shown]:
                yield Grid(f"Label balance {source}", ["question", "labelled", "labels"], balance)
            if len(group.labels) > _QUESTIONS_SHOWN:
                yield Line(f"and {len(group.labels) - _QUESTIONS_SHOWN:,} more questions, which the JSON form has")


class _Tally:
    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self.types: Counter[str] = Counter()
        self.options: Counter[int] = Counter()
        self.labels: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, question: Question, times: int) -> None:
        right = question.right_option
        present = {"questions": question, "labelled": right, "soft": question.soft, "teacher": question.teacher}
        self.totals.update({name: times for name, value in present.items() if value is not None})
        self.types[question.type] += times
        self.options[len(question.options)] += times
        if right is not None:
            labels = self.labels[_capped(question.name, self.labels, _MOST_QUESTIONS)]
            labels[_capped(question.options[right], labels, _MOST_LABELS)] += times

    def update(self, other: "_Tally") -> None:
        self.totals.update(other.totals)
        self.types.update(other.types)
        self.options.update(other.options)
        for name, theirs in other.labels.items():
            labels = self.labels[_capped(name, self.labels, _MOST_QUESTIONS)]
            for label, times in theirs.items():
                labels[_capped(label, labels, _MOST_LABELS)] += times

    def counts(self) -> Counts:
        return Counts(
            records=self.totals["records"],
            questions=self.totals["questions"],
            labelled=self.totals["labelled"],
            soft=self.totals["soft"],
            teacher=self.totals["teacher"],
            types=dict(self.types),
            option_counts={str(options): times for options, times in sorted(self.options.items())},
            labels={name: dict(labels.most_common()) for name, labels in self.labels.items()},
        )


class Census:
    """Past 1,000 question names or sources, further ones are counted together as "(others)"."""

    def __init__(self) -> None:
        self._all = _Tally()
        self._sources: dict[str, _Tally] = defaultdict(_Tally)

    def _tallies(self, source: str) -> tuple[_Tally, _Tally]:
        return self._all, self._sources[_capped(source, self._sources, _MOST_SOURCES)]

    def add(self, records: list[Record]) -> None:
        questions = {id(question): question for record in records for question in record.questions}
        asked: dict[str, Counter[int]] = defaultdict(Counter)
        for record in records:
            asked[source_of(record.extra)].update(map(id, record.questions))
            for tally in self._tallies(record.source):
                tally.totals["records"] += 1
        for source, counts in asked.items():
            for identity, times in counts.items():
                for tally in self._tallies(source or source_of(questions[identity].extra)):
                    tally.add(questions[identity], times)

    def update(self, other: "Census") -> None:
        self._all.update(other._all)
        for source, tally in other._sources.items():
            self._sources[_capped(source, self._sources, _MOST_SOURCES)].update(tally)

    def counts(self) -> Counts:
        counts = self._all.counts()
        if any(self._sources):
            counts.sources = {name or "(none)": tally.counts() for name, tally in self._sources.items()}
        return counts


class Counting(Protocol):
    """Whatever counts records, and can take in what another of its kind has counted."""

    def empty(self) -> Self: ...

    def add(self, records: list[Record]) -> None: ...

    def update(self, other: Self) -> None: ...


def _count(like: Counting | None, reader: Reader, split: str) -> tuple[Census, Counting | None]:
    census = Census()
    also = like and like.empty()
    entries = progress(reader.entries(split), split)
    while records := [entry.record for entry in itertools.islice(entries, 256)]:
        census.add(records)
        if also:
            also.add(records)
    return census, also


def take_census(reader: Reader, also: Counting | None = None) -> Counts:
    """Count all the records. `also` counts them too, so that it can share the pass."""
    whole = Census()
    splits = {}
    for split in reader.wanted:
        of_split = Census()
        for census, others in reader.in_processes(split, partial(_count, also)):
            of_split.update(census)
            if also and others:
                also.update(others)
        whole.update(of_split)
        splits[split] = of_split.counts()
    counts = whole.counts()
    counts.splits = splits
    return counts


@checks_keywords
def stats(data: Data, *, split: str | None = None, **reading: Unpack[ReadingOptions]) -> Counts:
    """Count a data set's types, options, labels and teachers, in all and by split and source.

    >>> counts = jev_dataset.stats("data")
    >>> counts.records, counts.splits["test"].types
    (80, {'choice': 16, 'noul': 16, 'score': 16})
    """
    return take_census(Reader(data, split, **reading))
