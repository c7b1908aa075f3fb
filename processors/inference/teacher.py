"""The interface of a teacher, its case for a model in this process, and the journal of what it has answered."""

import itertools
import math
import os
import sqlite3
import threading
from abc import ABC, abstractmethod
from array import array
from collections.abc import Generator, Iterable, Sequence
from dataclasses import astuple
from typing import cast

from jev_dataset.display import Pace
from jev_dataset.errors import warn
from jev_dataset.io.outputs import PathLike
from jev_dataset.records.record import Record, digest, to_table
from jev_dataset.records.values import Json, encode, loads

from ..encoding.stats import TokenStats
from ..predictor import Predictor
from .predict import answers_digest

Shares = list[float]
Answers = Sequence[Shares | None]  # for each question of a record, its probabilities if it was answered
_LISTED = 5


class Journal:
    """The probabilities of each record under a key, and little else, so it is smaller than the job's output.

    One process at a time may have a journal's file. An empty path is a temporary one.
    """

    def __init__(self, path: PathLike = "") -> None:
        self._lock = threading.Lock()
        self._db = sqlite3.connect(path, timeout=0, check_same_thread=False)
        try:
            self._db.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = DELETE; PRAGMA synchronous = OFF;"
                "BEGIN EXCLUSIVE; CREATE TABLE IF NOT EXISTS answers (key INTEGER PRIMARY KEY, shares, note);"
                "CREATE TABLE IF NOT EXISTS facts (name PRIMARY KEY, value) WITHOUT ROWID; COMMIT"
            )
            if (verdict := self._db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(verdict)
        except sqlite3.Error as error:
            self._db.close()
            if "locked" in str(error):
                advice = "to share the work, give them a folder as the output"
                raise OSError(f"another process is labelling into the same output; {advice}") from None
            raise ValueError(f"the journal {os.fspath(path)} is damaged ({error}); remove it to start anew") from None

    def close(self) -> None:
        self._db.close()

    def recall(self, key: int, record: Record) -> tuple[list[Shares | None], Json] | None:
        """Return a record's stored answers, and the note that was stored with them."""
        if not record.questions:
            return [], None
        with self._lock:
            row = self._db.execute("SELECT shares, note FROM answers WHERE key = ?", (key,)).fetchone()
        if row is None:
            return None
        flat = iter(array("d", row[0]))
        stored = [list(itertools.islice(flat, len(question.options))) for question in record.questions]
        return [None if math.isnan(shares[0]) else shares for shares in stored], row[1] and loads(row[1])

    def store(self, answered: Iterable[tuple[int, Record, Answers]], note: Json = None, **facts: Json) -> None:
        """Store records' answers under their keys, all or none of them. The note goes with the last."""
        rows: list[tuple[int, bytes, bytes | None]] = []
        for key, record, answers in answered:
            filled = (shares or [math.nan] * len(asked.options) for shares, asked in zip(answers, record.questions))
            rows.append((key, array("d", itertools.chain(*filled)).tobytes(), None))
        if note is not None:
            rows[-1] = (*rows[-1][:2], encode(note))
        with self._lock, self._db:
            self._db.executemany("REPLACE INTO answers VALUES (?, ?, ?)", rows)
            self._db.executemany("REPLACE INTO facts VALUES (?, ?)", zip(facts, map(encode, facts.values())))

    def fact(self, name: str) -> Json:
        with self._lock:
            row = self._db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return row and loads(row[0])


class Teacher(ABC):
    """Whoever answers for `label` and `evaluate`.

    Attributes:
        key: It changes whenever the answers may.
        version: What a server calls the model that answers, once it has said so.
        records, answered, failed, recalled, stats: The counts of this job. A record may be answered only in part.
    """

    name: str
    key: str
    version: str | None = None

    def __init__(self) -> None:
        self.journal = Journal()
        self.start_job()

    @abstractmethod
    def answers(self, records: Iterable[Record]) -> Generator[Answers, None, None]:
        """Yield each record's answers, in order. They are taken from the `journal`, or else stored in it."""

    @property
    def model_name(self) -> str:
        """Return what a record calls the model that taught it."""
        return self.name

    def announce(self, sample: Sequence[Record], total: int | None) -> None:
        """Say what a job will cost, if it may cost anything. It has `total` records, if that is known."""
        return

    def start_job(self) -> None:
        """Start counting anew."""
        self.records = 0
        self.answered = 0
        self.failed = 0
        self.recalled = 0
        self.stats = TokenStats()
        self._reasons: list[str] = []

    def _count(self, answers: Answers, reason: str = "") -> Answers:
        """Count a record, and return its answers. It has failed if there is a `reason` why some are missing."""
        self.records += 1
        self.answered += any(answers)
        if reason:
            self.failed += 1
            self._reasons += [f"record {self.records:,}: {reason[:300]}"] * (self.failed <= _LISTED)
        return answers

    def refuse_total_failure(self) -> None:
        if self.failed and not self.answered:
            raise ValueError(
                "\n  ".join([f"{self.name} answered none of the {self.records:,} records:", *self._reasons])
            )

    def report(self, outcome: str) -> None:
        """Warn of the failed records, and of what became of them. If all failed, it is an error."""
        self.refuse_total_failure()
        if self.failed:
            counts = f"{self.name} failed on {self.failed:,} of {self.records:,} records, {outcome}:"
            warn("\n  ".join([counts, *self._reasons]))
        if self.stats.losses():
            warn(self.stats.losses())


class LocalTeacher(Teacher):
    """With `all_or_none`, a record fails as a whole if one of its questions does not fit."""

    def __init__(self, predictor: Predictor, all_or_none: bool = False) -> None:
        super().__init__()
        self.predictor = predictor
        self.name = predictor.name
        self._all_or_none = all_or_none
        self.key = answers_digest(predictor)

    def _score(self, records: Sequence[Record], first: int) -> tuple[list[Answers], TokenStats]:
        """Return the answers of a batch, whose first record has the number `first` in its split."""
        logits = self.predictor.logits(to_table(records), first)
        every = iter(self.predictor.probabilities(logits))
        return [list(itertools.islice(every, len(record.questions))) for record in records], logits.stats

    def _counted(self, answers: Answers) -> Answers:
        if self._all_or_none and None in answers:
            return self._count([None] * len(answers), "a question has too many options, or is too long")
        return self._count(answers)

    def answers(self, records: Iterable[Record]) -> Generator[Answers, None, None]:
        # A key starts with the record's number, so the journal only ever grows at its end.
        keyed = (
            (number << 31 | digest(encode([self.key, record])) >> 32, record) for number, record in enumerate(records)
        )
        looked_up = ((key, record, self.journal.recall(key, record)) for key, record in keyed)
        pace = Pace(cast(int, self.journal.fact("pace") or 1))  # a resumed job makes the batches that one run would
        for is_new, run in itertools.groupby(looked_up, lambda found: found[2] is None):
            if is_new:
                for batch in pace.batches(run, lambda found: len(found[1].state)):
                    keys, asked, _ = zip(*batch)
                    answered, stats = self._score(asked, keys[0] >> 31)
                    self.journal.store(zip(keys, asked, answered), list(astuple(stats)), pace=pace.adjust())
                    self.stats += stats
                    yield from map(self._counted, answered)
            else:
                for _, _, stored in run:
                    answers, counts = cast(tuple[Answers, list[int] | None], stored)
                    self.recalled += bool(answers)
                    self.stats = self.stats + TokenStats(*counts) if counts else self.stats
                    yield self._counted(answers)
