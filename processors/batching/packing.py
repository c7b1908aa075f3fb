"""`pack`: several records to a row. A packed row is its members' columns end to end."""

from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from .. import ragged
from ..markers import CHOICE, Markers
from .bins import fill_bins
from .layout import find_spans

PACKED_COLUMNS = ("input_ids", "question_types", "gold", "teacher", "teacher_mix")
_WINDOW = 8192


def shown_lengths(table: pa.Table, markers: Markers, has_bos: bool, max_options: int | None) -> np.ndarray:
    """Each row's tokens; with `max_options`, about as many as the collator will leave."""
    rows = table["input_ids"].combine_chunks()
    lengths = rows.value_lengths().to_numpy().astype(np.int64)
    if max_options is None:
        return lengths
    spans = find_spans(rows.flatten().to_numpy(), markers, has_bos)
    kinds = table["question_types"].combine_chunks()
    option_tokens = ragged.sums(spans.option_ends - spans.options + 1, spans.option_counts)
    dropped = np.maximum(0, spans.option_counts - max_options) * (kinds.flatten().to_numpy() == CHOICE)
    return lengths - ragged.sums(option_tokens * dropped // spans.option_counts, kinds.value_lengths().to_numpy())


def join_rows(table: pa.Table, bins: list[list[int]]) -> pa.Table:
    order = np.concatenate(bins)
    edges = ragged.offsets_of(np.array([len(members) for members in bins]))
    joined = {}
    for name in PACKED_COLUMNS:
        if name in table.column_names:
            lists = table[name].combine_chunks().take(order)
            joined[name] = pa.ListArray.from_arrays(lists.offsets.take(edges), lists.values)
    return pa.table(joined)


def _pack_window(table: pa.Table, budget: int, markers: Markers, has_bos: bool, max_options: int | None) -> pa.Table:
    return join_rows(table, fill_bins(shown_lengths(table, markers, has_bos, max_options).tolist(), budget))


def pack(encoded: Any, processor: Any, budget: int, max_options: int | None = None) -> Any:
    """Join encoded rows into rows of at most `budget` tokens. Records in one row never see each other.

    Shuffle first: rows are joined with their neighbours. A row longer than the budget stays whole and alone.

    Args:
        encoded: A `Dataset`, a stream, or a dict of either, from `processor.encode_dataset`.
        max_options: The collator's setting. The budget then counts the tokens expected after sampling.
    """
    if isinstance(encoded, dict):
        return type(encoded)({name: pack(split, processor, budget, max_options) for name, split in encoded.items()})
    if budget < 1:
        raise ValueError(f"the token budget must be positive, not {budget}")
    known = encoded.features or processor.features
    # A stream would remove these columns from the result, where they have the same names.
    stored_only = {"desc": "Packing", "remove_columns": encoded.column_names}
    packed = encoded.with_format("arrow").map(
        _pack_window,
        batched=True,
        batch_size=_WINDOW,
        features=datasets.Features({name: known[name] for name in PACKED_COLUMNS if name in known}),
        fn_kwargs={
            "budget": budget,
            "markers": processor.markers,
            "has_bos": processor.bos_token_id is not None,
            "max_options": max_options,
        },
        **(stored_only if isinstance(encoded, datasets.Dataset) else {}),
    )
    return packed.with_format(None)
