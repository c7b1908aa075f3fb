"""What a data set holds: types, option counts, label balance and teacher coverage."""

from collections import Counter, defaultdict
from typing import Any

from .questions import Question
from .records import Record, source_of

_MOST_QUESTIONS, _MOST_LABELS, _MOST_SOURCES = 1000, 4096, 1000
OTHERS = "(others)"


def _capped(name: str, known: Any, limit: int) -> str:
    return name if name in known or len(known) < limit else OTHERS


class _Tally:
    def __init__(self) -> None:
        self.counts = Counter(dict.fromkeys(("records", "questions", "labelled", "soft", "teacher"), 0))
        self.types: Counter[str] = Counter()
        self.options: Counter[int] = Counter()
        self.labels: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, question: Question, times: int) -> None:
        right = question.right_option
        present = {"questions": question, "labelled": right, "soft": question.soft, "teacher": question.teacher}
        self.counts.update({name: times for name, value in present.items() if value is not None})
        self.types[question.type] += times
        self.options[len(question.options)] += times
        if right is not None:
            labels = self.labels[_capped(question.name, self.labels, _MOST_QUESTIONS)]
            labels[_capped(question.options[right], labels, _MOST_LABELS)] += times

    def summary(self) -> dict[str, Any]:
        return {
            **self.counts,
            "types": dict(self.types),
            "option_counts": dict(sorted(self.options.items())),
            "labels": {name: dict(labels.most_common()) for name, labels in self.labels.items()},
        }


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
                tally.counts["records"] += 1
        for source, counts in asked.items():
            for identity, times in counts.items():
                for tally in self._tallies(source or source_of(questions[identity].extra)):
                    tally.add(questions[identity], times)

    def summary(self) -> dict[str, Any]:
        sources = self._sources if any(self._sources) else {}
        return {
            **self._all.summary(),
            "sources": {name or "(none)": tally.summary() for name, tally in sources.items()},
        }
