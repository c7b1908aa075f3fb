"""Finds every problem of a data set in one pass. What it must remember goes to a scratch database, not to memory."""

import itertools
import json
import sqlite3
import struct
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from .errors import JevError, show
from .questions import Question
from .reading import Entry
from .records import Record, digest, state_digest
from .values import encode, loads

_ANSWER = struct.Struct("<qH")  # which question, and which of its options by sorted name
_ENOUGH, _NEARLY_ALWAYS = 20, 0.9
_MOST_NAMES = 10_000


class Finding(NamedTuple):
    file: str | None
    line: int | None
    question: str | None
    detail: str


def _answer(question: Question, right: int) -> bytes:
    """What was asked and what is right, whatever the order of a choice's options."""
    options = list(zip(question.options, question.descriptions))
    ordered = sorted(options, key=lambda option: option[0])
    return _ANSWER.pack(digest(encode([question[:3], ordered])), ordered.index(options[right]))


class Audit:
    """Feed it entries with `add`, call `finish`, then read the counts and the findings."""

    def __init__(self) -> None:
        self.valid = self.invalid = 0
        self.errors: Counter[str] = Counter()
        self.warnings: Counter[str] = Counter()
        self._db = sqlite3.connect("")  # an unnamed database lives in a temporary file
        self._db.execute("CREATE TABLE findings (cause, finding)")
        self._db.execute("CREATE TABLE records (state, id, split, file, line, answers)")
        self._db.execute("CREATE TABLE names (question PRIMARY KEY, name)")
        self._positions: dict[str | None, Counter[int]] = defaultdict(Counter)
        self._known: dict[int, tuple[Question, int | None, bytes]] = {}
        self._places: dict[str, int] = {}

    def _note(self, counts: Counter[str], cause: str, finding: Finding) -> None:
        counts[cause] += 1
        self._db.execute("INSERT INTO findings VALUES (?, ?)", (cause, json.dumps(finding)))

    def add(self, split: str, entry: Entry) -> None:
        if isinstance(entry.result, JevError):
            self.invalid += 1
            for error in (entry.result, *entry.result.others):
                self._note(self.errors, error.cause, Finding(error.file, error.line, error.question, error.detail))
            return
        self.valid += 1
        for key in entry.repeated_keys:
            self._note(
                self.warnings,
                "duplicate JSON key",
                Finding(entry.file, entry.line, None, f"{show(key)}; the last value is read"),
            )
        record = entry.result
        own_id = loads(record.extra).get("id") if record.extra else None
        split_number, file_number = (self._places.setdefault(name, len(self._places)) for name in (split, entry.file))
        row = (
            state_digest(record.state),
            None if own_id is None else encode(own_id),
            split_number,
            file_number,
            entry.line,
        )
        self._db.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)", (*row, self._answers(record, entry)))

    def _answers(self, record: Record, entry: Entry) -> bytes:
        if len(self._known) > 2048:
            self._known.clear()
        answers = []
        for question in record.questions:
            if id(question) not in self._known:  # the parser gives equal questions as one object
                right = question.right_option
                answer = b"" if right is None else _answer(question, right)
                self._known[id(question)] = (question, right, answer)
                if answer:
                    self._db.execute(
                        "INSERT OR IGNORE INTO names VALUES (?, ?)", (_ANSWER.unpack(answer)[0], question.name)
                    )
            _, right, answer = self._known[id(question)]
            if right is None:
                continue
            answers.append(answer)
            if question.label is not None and question.label != right:
                detail = (
                    f"the label is {show(question.options[question.label])}, but soft favours "
                    f"{show(question.options[right])}"
                )
                self._note(
                    self.warnings, "label disagrees with soft", Finding(entry.file, entry.line, question.name, detail)
                )
            if question.type == "choice" and len(question.options) > 1:
                self._positions[None][right] += 1
                if question.name in self._positions or len(self._positions) < _MOST_NAMES:
                    self._positions[question.name][right] += 1
        return b"".join(answers)

    def _repeats(self, column: str) -> Iterator[Iterator[tuple[Any, str, str, int, bytes]]]:
        """The records that share a value of `column`, value by value."""
        places = list(self._places)
        rows = self._db.execute(
            f"SELECT {column}, split, file, line, answers FROM records WHERE {column} IN "
            f"(SELECT {column} FROM records GROUP BY {column} HAVING COUNT(*) > 1) ORDER BY {column}, rowid"
        )
        named = ((value, places[split], places[file], line, answers) for value, split, file, line, answers in rows)
        return (group for _, group in itertools.groupby(named, key=lambda row: row[0]))

    def _check_states(self, records: Iterator[tuple[Any, str, str, int, bytes]]) -> None:
        labelled: dict[int, tuple[int, str]] = {}
        first: tuple[str, str] | None = None
        for _, split, file, line, answers in records:
            first = first or (split, f"{file}, line {line}")
            if split != first[0]:
                self._note(
                    self.warnings,
                    "state shared between splits",
                    Finding(file, line, None, f"also in {first[0]}: {first[1]}"),
                )
            for question, option in _ANSWER.iter_unpack(answers):
                earlier, place = labelled.setdefault(question, (option, f"{file}, line {line}"))
                if earlier != option:
                    (name,) = self._db.execute("SELECT name FROM names WHERE question = ?", (question,)).fetchone()
                    self._note(
                        self.warnings,
                        "repeated state with conflicting labels",
                        Finding(file, line, name, f"it has another label at {place}"),
                    )

    def _check_positions(self) -> None:
        findings = []
        for name, counts in self._positions.items():
            (position, count), total = counts.most_common(1)[0], counts.total()
            if total >= _ENOUGH and count >= _NEARLY_ALWAYS * total:
                findings.append(
                    Finding(None, None, name, f"option {position + 1} is right in {count:,} of {total:,} choices")
                )
        for finding in [finding for finding in findings if finding.question is not None] or findings:
            self._note(self.warnings, "right answer nearly always in the same position", finding)

    def finish(self) -> None:
        for records in self._repeats("id"):
            own_id, _, first_file, first_line, _ = next(records)
            for _, _, file, line, _ in records:
                detail = f"{show(loads(own_id))} is also at {first_file}, line {first_line}"
                self._note(self.warnings, "repeated id", Finding(file, line, None, detail))
        for records in self._repeats("state"):
            self._check_states(records)
        self._check_positions()

    def findings(self, cause: str, limit: int | None = None) -> Iterator[Finding]:
        rows = self._db.execute("SELECT finding FROM findings WHERE cause = ? LIMIT ?", (cause, limit or -1))
        return (Finding(*json.loads(text)) for (text,) in rows)
