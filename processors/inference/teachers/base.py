"""The interface of a teacher, and its case for a model that runs in this process."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from jev_dataset.records.record import Record, digest
from jev_dataset.records.schema import to_table
from jev_dataset.records.values import encode

from ...encoding.stats import TokenStats
from ..predictor import Predictor

Shares = list[float]


class Teacher(ABC):
    """`key` changes whenever its answers may. `failed` and `recalled` count this job's records."""

    name: str
    key: str
    failed = recalled = 0

    @abstractmethod
    def shares(self, records: Sequence[Record], first: int = 0) -> tuple[list[Shares | None], TokenStats]:
        """Each question's probabilities, record after record; None where there is no answer."""

    def store_replies_in(self, path: str | Path) -> None:  # noqa: B027
        """Start a job, with the replies that this file holds. An empty path is a temporary file."""

    def report(self, fate: str) -> None:  # noqa: B027
        """Warn of the failed records, and of what became of them. If all failed, it is an error."""


class LocalTeacher(Teacher):
    def __init__(self, predictor: Predictor) -> None:
        tensors = predictor.model.state_dict().values()
        sample = [tensor.flatten()[:: 1 + tensor.numel() // 64].float().tolist() for tensor in tensors]
        self.predictor, self.name = predictor, predictor.name
        self.key = str(digest(encode([sample, predictor.policy.temperatures, vars(predictor.processor.settings)])))

    def shares(self, records: Sequence[Record], first: int = 0) -> tuple[list[Shares | None], TokenStats]:
        found = self.predictor.logits(to_table(records), first)
        return self.predictor.probabilities(found), found.stats
