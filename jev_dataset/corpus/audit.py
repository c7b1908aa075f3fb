"""`validate`: every problem of a data set, in one pass. What it must remember goes to a scratch database."""

import contextlib
import itertools
import json
import math
import os
import shutil
import sqlite3
import struct
import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from typing import IO, Any, NamedTuple, cast

import msgspec
import numpy as np
from typing_extensions import Unpack

from ..display import Block, Line, Result, printable, progress
from ..errors import JevError, checks_keywords, setting, show, warn
from ..io.notes import RecordWarnings, no_records
from ..io.outputs import PathLike, staged_file
from ..io.reading import Entry
from ..reader import Data, Reader, ReadingOptions
from ..records.questions import Question, bad_weight, weight_of
from ..records.record import Record, digest, state_digest
from ..records.values import encode, loads, rounding
from .copies import NONE, originals
from .words import States

_ANSWER = struct.Struct("<qH")  # which question, and which of its options by sorted name
_ENOUGH = 20
_NEARLY_ALWAYS = 0.9
_MOST_NAMES = 10_000
_WARNINGS_SHOWN = 10
_ROWS = 64
_REMEMBERED = 4096
_own_id: Any = msgspec.json.Decoder(msgspec.defstruct("Id", [("id", Any, None)])).decode
_Repeat = tuple[Any, str, int, bytes]  # the shared value, a file, a line, and the answers


class Finding(NamedTuple):
    file: str | None
    line: int | None
    question: str | None
    detail: str


class _Tallies(NamedTuple):
    """What an audit holds beside its database, which is at `path`."""

    path: str
    valid: int
    invalid: int
    errors: Counter[str]
    warnings: Counter[str]
    positions: dict[str | None, Counter[int]]
    places: list[str]
    of_records: RecordWarnings


def _answer(question: Question, right: int) -> bytes:
    """Return what was asked and what is right, whatever the order of a choice's options."""
    options = list(zip(question.options, question.descriptions))
    ordered = sorted(options, key=lambda option: option[0])
    return _ANSWER.pack(digest(encode([question[:3], ordered])), ordered.index(options[right]))


class Audit:
    """Feed it entries with `add`, call `finish`, then read the counts and the findings."""

    def __init__(self, warnings: RecordWarnings, has_splits: bool = False, path: str = "") -> None:
        self.valid = 0
        self.invalid = 0
        self.errors: Counter[str] = Counter()
        self.warnings: Counter[str] = Counter()
        self._db = sqlite3.connect(path, check_same_thread=False)  # an unnamed database lives in a temporary file
        self._db.execute("PRAGMA synchronous = OFF")
        self._db.execute("CREATE TABLE findings (cause, finding)")
        self._db.execute("CREATE TABLE records (state, id, split, file, line, answers)")
        self._db.execute("CREATE TABLE names (question PRIMARY KEY, name)")
        self._positions: dict[str | None, Counter[int]] = defaultdict(Counter)
        self._questions: dict[int, tuple[Question, int | None]] = {}  # by identity, as the next four are
        self._answer_of: dict[int, bytes] = {}
        self._disagreeing: set[int] = set()
        self._misweighted: set[int] = set()
        self._asked: list[int] = []
        self._rows: list[tuple[object, ...]] = []
        self._places: dict[str, int] = {}
        self._warnings = warnings
        self._states = States() if has_splits else None
        self._splits = array("i")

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
        for number in entry.rounded:
            self._note(self.warnings, "rounded number", Finding(entry.file, entry.line, None, rounding(number)))
        record = entry.result
        self._warnings.add(record, entry.file, entry.line)
        own_id = _own_id(record.extra).id if record.extra else None
        places = self._places
        state = state_digest(record.state)
        numbers = places.setdefault(split, len(places)), places.setdefault(entry.file, len(places))
        if self._states:
            self._states.add(record.state, record.source)
            self._splits.append(numbers[0])
        self._rows.append(
            (state, None if own_id is None else encode(own_id), *numbers, entry.line, self._answers(record, entry))
        )
        if len(self._rows) >= _ROWS:
            self._flush()

    def _flush(self) -> None:
        self._db.executemany("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)", self._rows)
        for identity, times in Counter(self._asked).items():
            question, right = self._questions[identity]
            if right is not None and question.type == "choice" and len(question.options) > 1:
                self._positions[None][right] += times
                if question.name in self._positions or len(self._positions) < _MOST_NAMES:
                    self._positions[question.name][right] += times
        self._rows = []
        self._asked = []
        if len(self._questions) > _REMEMBERED:
            self._questions = {}
            self._answer_of = {}
            self._disagreeing = set()
            self._misweighted = set()

    def hand_over(self, path: str) -> _Tallies:
        """Finish the database at `path`, and return the rest of what `take_over` needs in another process."""
        self._flush()
        self._db.commit()
        self._db.close()
        if self._states:
            with open(f"{path}.states", "wb") as file:
                self._states.save(file)
        counts = self.valid, self.invalid, self.errors, self.warnings
        return _Tallies(path, *counts, dict(self._positions), list(self._places), self._warnings)

    def take_over(self, split: str, other: _Tallies) -> None:
        """Go on as if the entries of another audit, which were all of this split, had been added here."""
        self._flush()
        places = [self._places.setdefault(name, len(self._places)) for name in other.places]
        with contextlib.closing(sqlite3.connect(other.path)) as theirs:
            rows = (
                (*row[:2], places[row[2]], places[row[3]], *row[4:]) for row in theirs.execute("SELECT * FROM records")
            )
            self._db.executemany("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)", rows)
            self._db.executemany("INSERT INTO findings VALUES (?, ?)", theirs.execute("SELECT * FROM findings"))
            self._db.executemany("INSERT OR IGNORE INTO names VALUES (?, ?)", theirs.execute("SELECT * FROM names"))
        if self._states and other.valid:
            self._splits.extend(itertools.repeat(self._places[split], other.valid))
            with open(f"{other.path}.states", "rb") as file:
                self._states.extend(file)
        self.valid += other.valid
        self.invalid += other.invalid
        self.errors += other.errors
        self.warnings += other.warnings
        self._warnings.update(other.of_records)
        for name, counts in other.positions.items():
            self._positions[name] += counts

    def _meet(self, question: Question) -> None:
        right = question.right_option
        self._questions[id(question)] = question, right
        self._answer_of[id(question)] = answer = b"" if right is None else _answer(question, right)
        if answer:
            self._db.execute("INSERT OR IGNORE INTO names VALUES (?, ?)", (_ANSWER.unpack(answer)[0], question.name))
        if math.isnan(weight_of(question.extra)):
            self._misweighted.add(id(question))
        if question.label not in (None, right):
            self._disagreeing.add(id(question))

    def _answers(self, record: Record, entry: Entry) -> bytes:
        """Note a record's answers. The parser gives equal questions as one object, so each is looked at once."""
        asked = list(map(id, record.questions))
        if None in (answers := list(map(self._answer_of.get, asked))):
            for question in (question for question in record.questions if id(question) not in self._answer_of):
                self._meet(question)
            answers = list(map(self._answer_of.get, asked))
        self._asked += asked
        for question in () if self._disagreeing.isdisjoint(asked) else record.questions:
            if id(question) in self._disagreeing:
                label, right = (show(question.options[at or 0]) for at in (question.label, question.right_option))
                finding = Finding(
                    entry.file, entry.line, question.name, f"the label is {label}, but soft favours {right}"
                )
                self._note(self.warnings, "label disagrees with soft", finding)
        for question in record.questions if self._misweighted else ():
            if id(question) in self._misweighted:
                error = bad_weight(loads(question.extra or "{}")["weight"])
                self._note(self.warnings, error.cause, Finding(entry.file, entry.line, question.name, error.detail))
        return b"".join(cast(list[bytes], answers))

    def _repeats(self, column: str) -> Iterator[Iterator[_Repeat]]:
        """Return the records that share a value of `column`, value by value."""
        places = list(self._places)
        rows = self._db.execute(
            f"SELECT {column}, file, line, answers FROM records WHERE {column} IN "
            f"(SELECT {column} FROM records GROUP BY {column} HAVING COUNT(*) > 1) ORDER BY {column}, rowid"
        )
        named = ((value, places[file], line, answers) for value, file, line, answers in rows)
        return (group for _, group in itertools.groupby(named, key=lambda row: row[0]))

    def _check_states(self, records: Iterator[_Repeat]) -> None:
        labelled: dict[int, tuple[int, str]] = {}
        for _, file, line, answers in records:
            for question, option in _ANSWER.iter_unpack(answers):
                earlier, place = labelled.setdefault(question, (option, f"{file}, line {line}"))
                if earlier != option:
                    (name,) = self._db.execute("SELECT name FROM names WHERE question = ?", (question,)).fetchone()
                    self._note(
                        self.warnings,
                        "repeated state with conflicting labels",
                        Finding(file, line, name, f"it has another label at {place}"),
                    )

    def _check_copies(self, states: States) -> None:
        """Note each state that has a near copy in an earlier split."""
        places = list(self._places)
        query = "SELECT state, split, file, line FROM records WHERE rowid = ?"
        found = originals(states, len(places) - np.asarray(self._splits))
        for copy in np.flatnonzero(found != NONE).tolist():
            state, _, file, line = self._db.execute(query, (copy + 1,)).fetchone()
            other, split, other_file, other_line = self._db.execute(query, (int(found[copy]) + 1,)).fetchone()
            cause = "state shared between splits" if state == other else "near copy of a state in another split"
            detail = f"{'also' if state == other else 'nearly the same is'} in {places[split]}"
            finding = Finding(places[file], line, None, f"{detail}: {places[other_file]}, line {other_line}")
            self._note(self.warnings, cause, finding)

    def _check_positions(self) -> None:
        findings = []
        for name, counts in self._positions.items():
            (position, count) = counts.most_common(1)[0]
            total = counts.total()
            if total >= _ENOUGH and count >= _NEARLY_ALWAYS * total:
                findings.append(
                    Finding(None, None, name, f"option {position + 1} is right in {count:,} of {total:,} choices")
                )
        for finding in [finding for finding in findings if finding.question is not None] or findings:
            self._note(self.warnings, "right answer nearly always in the same position", finding)

    def finish(self) -> None:
        self._flush()
        for records in self._repeats("id"):
            own_id, first_file, first_line, _ = next(records)
            for _, file, line, _ in records:
                detail = f"{show(loads(own_id))} is also at {first_file}, line {first_line}"
                self._note(self.warnings, "repeated id", Finding(file, line, None, detail))
        for records in self._repeats("state"):
            self._check_states(records)
        if self._states:
            self._check_copies(self._states)
        self._check_positions()
        for warning in self._warnings.problems():
            self._note(
                self.warnings, warning.cause, Finding(warning.file, warning.line, warning.question, warning.detail)
            )

    def findings(self, cause: str, limit: int | None = None) -> Iterator[Finding]:
        rows = self._db.execute("SELECT finding FROM findings WHERE cause = ? LIMIT ?", (cause, limit or -1))
        return (Finding(*json.loads(text)) for (text,) in rows)


class Validation(Result):
    """What `validate` found. Each of `errors` and `warnings` has a `cause`, `detail`, `file`, `line` and `question`."""

    def __init__(self, audit: Audit, limit: int | None) -> None:
        self._audit = audit
        self._limit = limit
        self.valid = audit.valid
        self.invalid = audit.invalid
        self.records = audit.valid + audit.invalid

    @property
    def ok(self) -> bool:
        """Tell whether every record can be read. Warnings do not count against it."""
        return not self.invalid

    def _problems(self, causes: Counter[str]) -> list[JevError]:
        return [
            JevError(cause, finding.detail, finding.file, finding.line, finding.question)
            for cause, _ in causes.most_common()
            for finding in self._audit.findings(cause, self._limit)
        ]

    @cached_property
    def errors(self) -> list[JevError]:
        return self._problems(self._audit.errors)

    @cached_property
    def warnings(self) -> list[JevError]:
        return self._problems(self._audit.warnings)

    def _json_pieces(self) -> Iterator[str]:
        """Yield the JSON piece by piece, since there can be a problem for each of millions of records."""
        yield json.dumps({"records": self.records, "valid": self.valid, "invalid": self.invalid})[:-1]
        for kind, causes in (("errors", self._audit.errors), ("warnings", self._audit.warnings)):
            yield f', "{kind}": ['
            for number, (cause, count) in enumerate(causes.most_common()):
                yield ", " * bool(number) + json.dumps({"cause": cause, "count": count})[:-1] + ', "places": ['
                for index, finding in enumerate(self._audit.findings(cause, self._limit)):
                    yield ", " * bool(index) + json.dumps(finding._asdict())
                yield "]}"
            yield "]"
        yield "}\n"

    def write_json(self, file: IO[str]) -> None:
        file.writelines(self._json_pieces())

    def to_dict(self) -> dict[str, Any]:
        return json.loads("".join(self._json_pieces()))

    def _blocks(self) -> Iterator[Block]:
        audit = self._audit
        for kind, causes, style, shown in (
            ("error", audit.errors, "bold red", self._limit),
            ("warning", audit.warnings, "bold yellow", self._limit or _WARNINGS_SHOWN),
        ):
            for cause, count in causes.most_common():
                yield Line(f"{kind}: {cause} ({count:,})", style)
                for finding in audit.findings(cause, shown):
                    text = str(JevError("", finding.detail, finding.file, finding.line, finding.question))
                    yield Line("  " + printable(text, keep="\n" * cause.startswith("a table")))
                if shown and count > shown:
                    yield Line(f"  and {count - shown:,} more; {setting('limit')} shows them")
        records = f"{self.records:,} records: {self.valid:,} valid, {self.invalid:,} bad."
        yield Line(f"{records} Errors: {audit.errors.total():,}. Warnings: {audit.warnings.total():,}.", "bold")


@contextlib.contextmanager
def _scratch_space() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        advice = "it may have no room, so set TMPDIR to another folder"
        raise OSError(f"cannot write a scratch database in {tempfile.gettempdir()}: {error}; {advice}") from error


def _audit_shard(scratch: str, has_splits: bool, reader: Reader, split: str) -> tuple[_Tallies, int]:
    """Audit a shard, with its bad lines in a file beside the database. Also count those whose text is unknown."""
    path = os.path.join(tempfile.mkdtemp(dir=scratch), "audit")
    audit = Audit(reader.warnings(), has_splits, path)
    unsaved = 0
    with _scratch_space(), open(f"{path}.rejects", "w", encoding="utf-8", errors="surrogateescape") as rejected:
        for entry in progress(reader.scan(split), split):
            audit.add(split, entry)
            if isinstance(entry.result, JevError):
                rejected.write(entry.text and entry.text + "\n")
                unsaved += not entry.text
        return audit.hand_over(path), unsaved


@checks_keywords
def validate(
    data: Data,
    *,
    rejects: PathLike | None = None,
    limit: int | None = None,
    split: str | None = None,
    **reading: Unpack[ReadingOptions],
) -> Validation:
    """Find every problem in a data set, in one pass. Bad records are listed, and not raised.

    Args:
        rejects: A file for the bad records' lines, as they were written.
        limit: List this many problems of each cause. By default all are kept, and ten of each warning are shown.

    >>> found = jev_dataset.validate([*records, {"state": "no questions"}])
    >>> found.ok, found.errors[0].line, found.errors[0].cause
    (False, 49, 'no questions')
    """
    reader = Reader(data, split, **reading)
    has_splits = len(reader.wanted) > 1
    audit = Audit(reader.warnings(), has_splits)
    unsaved = 0
    with _scratch_space(), contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        if rejects:
            reader.protect(rejects)
            rejected = stack.enter_context(open(stack.enter_context(staged_file(rejects)), "wb"))
        for name in reader.wanted:
            shards = reader.in_processes(name, partial(_audit_shard, scratch, has_splits))
            for tallies, unknown in shards:
                audit.take_over(name, tallies)
                if rejects:
                    with open(f"{tallies.path}.rejects", "rb") as lines:
                        shutil.copyfileobj(lines, rejected)
                    unsaved += unknown
            if not any(tallies.valid + tallies.invalid for tallies, _ in shards):
                audit.add(name, Entry(reader.name, 0, "", no_records(reader.name, name)))
        audit.finish()
    if unsaved:
        warn(f"{unsaved:,} bad records are not in {rejects}, as their text could not be read")
    return Validation(audit, limit)
