"""The interface of a teacher, and its case for a model that runs in this process."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from dataclasses import astuple
from typing import cast

from jev_dataset.display.terminal import Pace
from jev_dataset.errors import warn
from jev_dataset.records.record import Record, digest
from jev_dataset.records.schema import to_table
from jev_dataset.records.values import encode

from ..encoding.stats import TokenStats
from ..inference.predict import answers_digest
from ..predictor import Predictor
from .journal import Answers, Journal

_LISTED = 5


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
