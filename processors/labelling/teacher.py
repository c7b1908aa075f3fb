"""The interface of a teacher, and its case for a model that runs in this process."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from jev_dataset.errors import warn
from jev_dataset.records.record import Record, digest
from jev_dataset.records.schema import to_table
from jev_dataset.records.values import encode

from ..encoding.stats import TokenStats
from ..predictor import Predictor

Shares = list[float]
_LISTED = 5


class Teacher(ABC):
    """`key` changes whenever its answers may. `records`, `failed` and `recalled` count this job's records."""

    name: str
    key: str

    def __init__(self) -> None:
        self.start_job("")

    @abstractmethod
    def shares(self, records: Sequence[Record], first: int = 0) -> tuple[list[Shares | None], TokenStats]:
        """Return each question's probabilities, record after record, or None where there is no answer."""

    def start_job(self, replies: str | Path) -> None:
        """Start counting anew.

        `replies` is a file for whatever must not be asked for twice. An empty path is a temporary one.
        """
        self.records = self.failed = self.recalled = 0
        self._reasons: list[str] = []

    def _count(self, record: Record, answer: Sequence[Shares | None] | str) -> Sequence[Shares | None]:
        """Count a record, and return its answers. A text is the reason why the record has no answer."""
        self.records += 1
        if not isinstance(answer, str):
            return answer
        self.failed += 1
        self._reasons += [f"record {self.records:,}: {answer[:300]}"] * (self.failed <= _LISTED)
        return [None] * len(record.questions)

    def report(self, fate: str) -> None:
        """Warn of the failed records, and of what became of them. If all failed, it is an error."""
        reasons = "".join(f"\n  {reason}" for reason in self._reasons)
        if self.failed and self.failed == self.records:
            raise ValueError(f"{self.name} answered none of the {self.records:,} records:{reasons}")
        if self.failed:
            warn(f"{self.name} failed on {self.failed:,} of {self.records:,} records, {fate}:{reasons}")


class LocalTeacher(Teacher):
    """With `all_or_none`, a record fails as a whole if one of its questions does not fit."""

    def __init__(self, predictor: Predictor, all_or_none: bool = False) -> None:
        super().__init__()
        self.predictor = predictor
        self.name = predictor.name
        self._all_or_none = all_or_none
        self.key = str(digest(encode([predictor.scorer.fingerprint(), predictor.policy.to_json()])))

    def shares(self, records: Sequence[Record], first: int = 0) -> tuple[list[Shares | None], TokenStats]:
        logits = self.predictor.logits(to_table(records), first)
        every = iter(self.predictor.probabilities(logits))
        shares = list[Shares | None]()
        for record in records:
            of_record = list(itertools.islice(every, len(record.questions)))
            failed = self._all_or_none and None in of_record
            shares += self._count(record, "a question has too many options, or is too long" if failed else of_record)
        return shares, logits.stats
