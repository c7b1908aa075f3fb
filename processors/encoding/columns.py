"""A table of records as flat arrays: one entry a record, a question or an option."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jev_dataset import JevError
from jev_dataset.records import check_version
from jev_dataset.schema import SCHEMA
from jev_dataset.values import loads

from .. import ragged
from ..markers import KINDS
from ..render import render, render_option


def as_table(batch: pa.Table | Mapping[str, Any]) -> pa.Table:
    """The records in whatever `map` hands over: a table, a lazy view of one, or a dict of lists."""
    if set(SCHEMA.names) <= getattr(batch, "keys_to_format", set()):  # lazy, and no column was touched since
        batch = getattr(batch, "pa_table", batch)
    names = batch.column_names if isinstance(batch, pa.Table) else list(batch)
    if not set(SCHEMA.names) <= set(names):
        raise JevError("not a jev data set", f"its columns are {names}; read the records with jev_dataset.load")
    if isinstance(batch, pa.Table):
        return batch.select(SCHEMA.names)
    if not isinstance(batch["state"], list):
        raise ValueError("the processor takes batches: pass batched=True to map")
    return pa.Table.from_pydict({name: batch[name] for name in SCHEMA.names}, SCHEMA)


def list_lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def _distinct(values: pa.Array) -> tuple[np.ndarray, list[Any]]:
    encoded = pc.dictionary_encode(values, null_encoding="encode")
    return encoded.indices.to_numpy().astype(np.int64), encoded.dictionary.to_pylist()


class Columns:
    def __init__(self, table: pa.Table) -> None:
        for version in table["jev_format"].unique().to_pylist():
            check_version(version)
        self.table = table
        asked = table["questions"].combine_chunks()
        self.questions = asked.flatten()
        self.question_counts = list_lengths(asked)
        self.option_counts = list_lengths(self.questions.field("options"))
        kinds = pc.index_in(self.questions.field("type"), pa.array(KINDS))
        described = list_lengths(self.questions.field("descriptions"))
        if kinds.null_count or not self.option_counts.all() or (described != self.option_counts).any():
            raise JevError("damaged rows", "a question has an unknown type or no options; run `jev-dataset validate`")
        self.kinds = kinds.to_numpy().astype(np.int8)

    def _weights(self, field: str) -> np.ndarray:
        column = self.questions.field(field)
        lengths, given = list_lengths(column), column.flatten().to_numpy(zero_copy_only=False)
        if ((lengths != self.option_counts) & (lengths > 0)).any() or not (np.isfinite(given) & (given >= 0)).all():
            raise JevError("damaged rows", f"a {field} does not fit its options; run `jev-dataset validate`")
        weights = np.zeros(self.option_counts.sum())
        if len(given):
            totals = np.repeat(ragged.sums(given, lengths), lengths)
            weights[np.repeat(lengths > 0, self.option_counts)] = given / np.where(totals > 0, totals, 1)
        return weights

    @cached_property
    def gold(self) -> np.ndarray:
        """Each option's share of `soft`, or else of the label; all zero for a question with neither."""
        weights = self._weights("soft")
        labels = self.questions.field("label").fill_null(-1).to_numpy()
        if (labels >= self.option_counts).any():
            raise JevError("damaged rows", "a label names no option; run `jev-dataset validate`")
        hard = (labels >= 0) & (list_lengths(self.questions.field("soft")) == 0)
        weights[(ragged.offsets_of(self.option_counts)[:-1] + labels)[hard]] = 1
        return weights

    @cached_property
    def teacher(self) -> np.ndarray:
        return self._weights("teacher")

    def texts(self) -> tuple[list[str], np.ndarray, np.ndarray, np.ndarray]:
        """The distinct rendered texts, and an index into them for each state, each question and each option."""
        known: dict[str, int] = {}

        def number(texts: list[str]) -> np.ndarray:
            return np.array([known.setdefault(text, len(known)) for text in texts], np.int64)

        states = number([render(loads(text)) for text in self.table["state"].to_pylist()])
        which, given = _distinct(self.questions.field("instructions"))
        instructions = number(["" if text is None else render(loads(text)) for text in given])[which]

        name_of, names = _distinct(self.questions.field("options").flatten())
        description_of, descriptions = _distinct(self.questions.field("descriptions").flatten())
        values = [None if text is None else loads(text) for text in descriptions]
        keys = (name_of * len(values) + description_of) * 3 + np.repeat(self.kinds, self.option_counts)
        which, triples = _distinct(pa.array(keys))
        rendered = [
            render_option(KINDS[key % 3], names[key // 3 // len(values)], values[key // 3 % len(values)])
            for key in triples
        ]
        options = number(rendered)[which]
        return list(known), states, instructions, options
