"""The interface of a scorer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from jev_dataset.display.terminal import progress
from jev_dataset.errors import setting
from jev_dataset.records.questions import parse_question
from jev_dataset.records.record import Record
from jev_dataset.records.schema import in_parts, to_table

from ...decisions.answers import Evidence
from ...decisions.policy import State
from ...encoding.columns import Columns
from ...encoding.stats import TokenStats
from ...tokenization.passages import Passage

_STATES = 512


class Logits(NamedTuple):
    """One table's raw logits, one an option. `answered` is False for a question that the processor skipped.

    `untrained` marks the options that the readout has no weights for, if it keeps weights by option. `vectors` has a
    unit vector for each state, `passages` are those of the records that were split, and `evidence` is by question.
    """

    columns: Columns
    values: np.ndarray
    answered: np.ndarray
    tokens: np.ndarray
    stats: TokenStats
    states: list[State]
    untrained: np.ndarray | None = None
    vectors: np.ndarray | None = None
    passages: Mapping[int, list[Passage]] = {}
    evidence: list[list[Evidence]] | None = None

    @property
    def scored(self) -> np.ndarray:
        """Which options are those of answered questions."""
        return np.repeat(self.answered, self.columns.option_counts)


class Scorer(ABC):
    can_explain = False

    @abstractmethod
    def score(self, table: pa.Table, first_record: int = 0, reverse: bool = False) -> Logits:
        """`reverse` shows choices' and nouls' options last to first."""

    def explaining(self) -> "Scorer":
        """A scorer that also finds each answer's evidence."""
        advice = f"one that is trained with {setting('option_layout', 'passages')} can"
        raise ValueError(f"this model cannot explain its answers, since it reads a state as a whole; {advice}")

    def state_vectors(self, states: Sequence[str]) -> np.ndarray:
        """The unit vectors of states that are given as JSON text."""
        asked = [parse_question("", {"type": "noul"})]
        parts = in_parts(
            to_table([Record(state, asked, None) for state in states[at : at + _STATES]])
            for at in range(0, len(states), _STATES)
        )
        found = [self.score(table).vectors for table in progress(parts, "Reading", unit="batches")]
        if any(each is None for each in found):
            raise ValueError("this model has no vector for a state")
        return np.concatenate(cast(list[np.ndarray], found))

    def interruptible(self, check: Callable[[], None]) -> AbstractContextManager[object]:
        """Return a context in which long work calls `check` now and then, so that it can raise to stop the work."""
        return nullcontext()

    def score_one(self, record: Record) -> Logits | None:
        """A short cut for one request, if there is one. Its `columns` need only have the same questions."""
        return None
