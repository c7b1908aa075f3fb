"""What asking a server takes: requests from records, answers into probabilities, and a store of replies."""

import sqlite3
import threading
import uuid
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jev_dataset.errors import JevError, show
from jev_dataset.io.dialects.side_maps import answer_distribution
from jev_dataset.io.digests import digest_of
from jev_dataset.records.labels import distribution
from jev_dataset.records.questions import Question, bare_question
from jev_dataset.records.record import Record
from jev_dataset.records.values import Json, JsonObject, encode, loads

from ..encoding.stats import TokenStats
from ..layouts.rendering import render
from .teacher import Shares, Teacher

_AGREEING = 8


class Refused(Exception):
    """This record got no answer, though others may."""


class TooManyQuestions(Refused):
    pass


def _worded(question: Question) -> JsonObject:
    """Return a question as the API takes it.

    The API wants a noul to say something. One with no words has only its name.
    """
    asked = bare_question(question)
    is_mute = question.type == "noul" and asked.get("instructions") is None and not any(question.descriptions)
    return {**asked, "instructions": question.name} if is_mute else asked


def _shares(question: Question, answer: Json) -> Shares:
    if not isinstance(answer, dict):
        raise Refused(f"no answer to {show(question.name)}")
    try:
        given = answer_distribution(bare_question(question), answer)
        weights = distribution(question.type, given, question.options, "probabilities")
    except JevError as error:
        raise Refused(str(error.at(question=question.name))) from None
    return [weight / sum(weights) for weight in weights]


class RemoteTeacher(Teacher):
    """Each answer is stored as soon as it arrives, so that none is asked for twice."""

    concurrency = 1
    most_questions = 64

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._replies = sqlite3.connect("", check_same_thread=False)
        self._limits: list[int] = []
        super().__init__()
        self.key = uuid.uuid4().hex  # its batches are put together anew from the stored replies

    def start_job(self, replies: str | Path) -> None:
        super().start_job(replies)
        self._replies.close()
        self._replies = sqlite3.connect(replies, check_same_thread=False, isolation_level=None)
        try:
            self._replies.execute("PRAGMA synchronous = OFF")
            self._replies.execute("CREATE TABLE IF NOT EXISTS replies (key PRIMARY KEY, shares)")
            for (shares,) in self._replies.execute("SELECT shares FROM replies WHERE key IS NOT NULL"):
                sum(loads(shares))
        except (sqlite3.Error, ValueError, TypeError) as error:
            self._replies.close()
            raise ValueError(
                f"the stored replies in {replies} are damaged ({error}); remove that file to ask anew"
            ) from None

    @abstractmethod
    def _ask(self, state: Json, questions: JsonObject) -> Mapping[str, Any]:
        """Return the answers to one request, by question."""

    def _store(self, state: Json, missing: dict[str, Question], known: dict[str, Shares]) -> None:
        """Ask for the missing answers, and store them.

        A limit that one record meets may be that of its size. It becomes the job's once several in a row have.
        """
        most = self.most_questions
        asked = len(missing)
        while missing:
            part = dict(list(missing.items())[:most])
            try:
                answers = self._ask(state, {question.name: _worded(question) for question in part.values()})
            except TooManyQuestions:
                if len(part) == 1:
                    raise
                most = (len(part) + 1) // 2
                continue
            new = {key: _shares(missing.pop(key), answers.get(question.name)) for key, question in part.items()}
            with self._lock, self._replies:
                self._replies.execute("BEGIN")
                self._replies.executemany("REPLACE INTO replies VALUES (?, ?)", zip(new, map(encode, new.values())))
            known |= new
        with self._lock:
            if most < self.most_questions:
                self._limits.append(most)
            elif asked > max(self._limits, default=asked):
                self._limits = []
            if len(self._limits) >= _AGREEING:
                self.most_questions = max(self._limits)
                self._limits = []

    def _answer(self, record: Record) -> tuple[list[Shares] | str, bool]:
        """Return the probabilities, or why there are none; and whether all were known already."""
        stem = digest_of([encode([self.name, "", record.state])])
        asked = {digest_of([encode([stem, question[:5]])]): question for question in record.questions}
        with self._lock:
            rows = [self._replies.execute("SELECT * FROM replies WHERE key = ?", (key,)).fetchone() for key in asked]
        known = {key: loads(shares) for key, shares in filter(None, rows)}
        state = loads(record.state)
        missing = {key: question for key, question in asked.items() if key not in known}
        try:
            self._store(state if isinstance(state, dict | list) else render(state), dict(missing), known)
        except Refused as error:
            return str(error), False
        return [known[key] for key in asked], not missing

    def shares(self, records: Sequence[Record], first: int = 0) -> tuple[list[Shares | None], TokenStats]:
        pool = ThreadPoolExecutor(self.concurrency)
        by_question = list[Shares | None]()
        try:
            for record, (answer, recalled) in zip(records, pool.map(self._answer, records)):
                self.recalled += recalled
                by_question += self._count(record, answer)
        finally:
            pool.shutdown(cancel_futures=True)
        return by_question, TokenStats()
