"""What a labelling job has finished, kept so that a kill costs seconds and no answer is asked for twice."""

import itertools
import math
import os
import sqlite3
import threading
from array import array
from collections.abc import Iterable, Sequence

from jev_dataset.io.outputs import PathLike
from jev_dataset.records.record import Record
from jev_dataset.records.values import Json, encode, loads

Shares = list[float]
Answers = Sequence[Shares | None]  # for each question of a record, its probabilities if it was answered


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
