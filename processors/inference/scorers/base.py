"""The interface of a scorer."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jev_dataset.records.record import Record

from ...decisions.policy import State
from ...encoding.columns import Columns
from ...encoding.stats import TokenStats


class Logits(NamedTuple):
    """One table's raw logits, one an option. `answered` is False for a question that the processor skipped.

    `untrained` marks the options that the readout has no weights for, if it keeps weights by option.
    """

    columns: Columns
    values: np.ndarray
    answered: np.ndarray
    tokens: np.ndarray
    stats: TokenStats
    states: list[State]
    untrained: np.ndarray | None = None

    @property
    def scored(self) -> np.ndarray:
        """Which options are those of answered questions."""
        return np.repeat(self.answered, self.columns.option_counts)


class Scorer(ABC):
    @abstractmethod
    def score(self, table: pa.Table, first_record: int = 0, reverse: bool = False) -> Logits:
        """`reverse` shows choices' and nouls' options last to first."""

    def score_one(self, record: Record) -> Logits | None:
        """A short cut for one request, if there is one. Its `columns` need only have the same questions."""
        return None
