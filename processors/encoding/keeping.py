"""Carries columns of the records along to their sequences."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Features

from jev_dataset.errors import setting, show
from jev_dataset.io.edited import conformed
from jev_dataset.records.record import KEY_COLUMNS
from jev_dataset.records.schema import FEATURES, Split

_READ_BY_COLLATOR = ("labels", "targets", "teacher_mix", "class_weights")


def records_of(sequences: pa.Table) -> np.ndarray:
    """Return each sequence's record."""
    return np.cumsum(sequences.flatten()["stats.processed"].to_numpy(), dtype=np.int64) - 1


def column_of(records: pa.Table, name: str) -> Any:
    """Return a column of the records. Those of format 1 lack the key columns, which their fields give."""
    return records[name] if name in records.column_names else conformed(records)[name]


def kept_features(data: Split, keep: Sequence[str], encoded: Features) -> dict[str, Any]:
    if not keep:
        return {}
    known = {**{name: FEATURES[name] for name in KEY_COLUMNS}, **(data.features or {})}
    if missing := [name for name in keep if name not in known]:
        raise ValueError(f"{setting('keep')} names {show(missing)}, and the columns are {show(list(known))}")
    if taken := [name for name in keep if name in encoded or name in _READ_BY_COLLATOR]:
        raise ValueError(f"{setting('keep')} names {show(taken)}, which means something else in a sequence; rename it")
    return {name: known[name] for name in keep}
