"""The label-frequency baseline: what one can answer without reading the state."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jev_dataset.records.schema import Split, in_parts

from .. import ragged
from .columns import Columns, distinct

FREQUENCIES_FILE = "label_frequencies.json"
_RECORDS, _OFTEN, _MARK = 256, 10, "\x1f"
_PRIOR = 0.5  # added to every count, so that an option never seen keeps some probability


def _option_keys(columns: Columns) -> tuple[np.ndarray, list[str]]:
    questions, mark = columns.questions, _MARK
    join: Any = pc.binary_join_element_wise  # its stub takes no plain separator
    asked = join(questions.field("type"), questions.field("name"), mark).take(ragged.owners(columns.option_counts))
    return distinct(join(asked, questions.field("options").flatten(), mark))


class Frequencies:
    """How much gold probability each option has had, by the name and type of its question."""

    def __init__(self, counts: dict[str, float] | None = None) -> None:
        self.counts = dict(counts or {})

    def add(self, table: pa.Table) -> None:
        columns = Columns(table)
        which, keys = _option_keys(columns)
        totals = np.bincount(which, columns.gold, len(keys)).tolist()
        self.update({key: total for key, total in zip(keys, totals) if total})

    def update(self, counts: dict[str, float]) -> None:
        self.counts.update({key: self.counts.get(key, 0) + count for key, count in counts.items()})

    def log_probs(self, columns: Columns) -> np.ndarray:
        which, keys = _option_keys(columns)
        counts = np.array([self.counts.get(key, 0) for key in keys])[which]
        return ragged.log_softmax(np.log(counts + _PRIOR), columns.option_counts)


def count_key(kind: str, question: str, option: str) -> str:
    return _MARK.join([kind, question, option])


def renamed_counts(counts: Mapping[str, float], question: str, names: Mapping[str, str]) -> dict[str, float]:
    """The counts, with new names for some options of a choice."""
    keys = {count_key("choice", question, old): count_key("choice", question, new) for old, new in names.items()}
    found = Frequencies()
    for key, count in counts.items():
        found.update({keys.get(key, key): count})
    return found.counts


def count_labels(datasets: Iterable[Split], records: int | None = None) -> Frequencies:
    """The label frequencies, in all of each data set or in about its first `records`."""
    frequencies = Frequencies()
    for data in datasets:
        for table in in_parts(
            itertools.islice(data.with_format("arrow").iter(_RECORDS), records and records // _RECORDS)
        ):
            frequencies.add(table)
    return frequencies


def count_own_labels(data: Split) -> Frequencies:
    """For a baseline of the data itself. An option that few records offer is left out, or it would tell its label."""
    offers, records = Counter[str](), 0
    for table in in_parts(data.with_format("arrow").iter(_RECORDS)):
        which, keys = _option_keys(Columns(table))
        offers.update(dict(zip(keys, np.bincount(which).tolist())))
        records += len(table)
    often = max(2, min(_OFTEN, records / 5))
    return Frequencies({key: count for key, count in count_labels([data]).counts.items() if offers[key] >= often})


def save_frequencies(frequencies: Frequencies, folder: Path) -> None:
    (folder / FREQUENCIES_FILE).write_text(
        json.dumps({"format_version": 1, "counts": frequencies.counts}), encoding="utf-8"
    )


def read_frequencies(path: str | Path) -> Frequencies:
    return Frequencies(json.loads(Path(path).read_bytes())["counts"])
