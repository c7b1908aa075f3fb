"""The label-frequency baseline: what one can answer without reading the state."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .. import ragged
from ..encoding.columns import Columns

_PRIOR = 0.5  # added to every count, so that an option never seen keeps some probability


def _option_keys(columns: Columns) -> tuple[np.ndarray, list[str]]:
    questions = columns.questions
    asked = pc.binary_join_element_wise(questions.field("type"), questions.field("name"), "\x1f")
    keys = pc.binary_join_element_wise(
        asked.take(ragged.owners(columns.option_counts)), questions.field("options").flatten(), "\x1f"
    ).dictionary_encode()
    return keys.indices.to_numpy(), keys.dictionary.to_pylist()


class Frequencies:
    """How much gold probability each option has had, by the name and type of its question."""

    def __init__(self, counts: dict[str, float] | None = None) -> None:
        self.counts: Any = Counter(counts or {})

    def add(self, table: pa.Table) -> None:
        columns = Columns(table)
        which, keys = _option_keys(columns)
        totals = np.bincount(which, columns.gold, len(keys)).tolist()
        self.counts.update({key: total for key, total in zip(keys, totals) if total})

    def log_probs(self, columns: Columns) -> np.ndarray:
        which, keys = _option_keys(columns)
        counts = np.array([self.counts[key] for key in keys])[which]
        return ragged.log_softmax(np.log(counts + _PRIOR), columns.option_counts)
