"""Takes rows back from `datasets`, whose stock methods may have edited them, added columns or lost their types."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, Features, IterableDataset

from ..errors import JevError, show
from ..records.record import (
    FEATURES,
    FORMAT_VERSION,
    KEY_COLUMNS,
    SCHEMA,
    Split,
    check_version,
    damaged,
    edited_extra,
    keys_of,
)
from ..records.values import loads

_SERIALISED = "serialised jev rows"
CORE_COLUMNS = [name for name in SCHEMA.names if name not in KEY_COLUMNS]


def with_key_columns(rows: pa.Table) -> pa.Table:
    """Add the columns `id`, `source` and `group` where they are missing. Format 1 kept them in `extra` alone."""
    missing = [name for name in KEY_COLUMNS if name not in rows.column_names]
    if not missing:
        return rows
    first_extras = (asked[0].get("extra") if asked else None for asked in rows["questions"].to_pylist())
    keys = list(map(keys_of, rows["extra"].to_pylist(), first_extras))
    for name in missing:
        rows = rows.append_column(name, pa.array([getattr(of_row, name) for of_row in keys], pa.string()))
    return rows


def holds_rows(data: object) -> bool:
    """Tell whether `data` is a data set or a stream in our stored form. A stream may not know its columns."""
    if not isinstance(data, Dataset | IterableDataset):
        return False
    names = data.column_names or next(iter(data.with_format(None)), ())
    return "jev_format" in names


def _typed(column: pa.ChunkedArray, field: pa.Field) -> Any:
    if column.type == field.type:
        return column
    try:
        if field.name == "questions":  # a cast would fill in a field that is missing, and drop one that is new
            wanted = {part.name for part in field.type.value_type}
            if {part.name for part in column.type.value_type} != wanted:
                raise TypeError
            return pa.array(column.to_pylist(), field.type)
        if field.name in ("state", "extra") and column.type not in (pa.null(), pa.large_string(), pa.string_view()):
            raise TypeError
        return column.cast(field.type)
    except (pa.ArrowException, TypeError, AttributeError):
        raise damaged(f"the column {field.name!r} has the type {show(str(column.type))}") from None


def conformed(rows: pa.Table) -> pa.Table:
    """Return the rows with exactly our columns and types, in today's format. Added columns are left out."""
    if missing := [name for name in CORE_COLUMNS if name not in rows.column_names]:
        if "jev_format" in rows.column_names:
            raise damaged(f"the column {missing[0]!r} is gone")
        raise JevError("not a jev data set", f"its columns are {rows.column_names}; read it with jev_dataset.load")
    versions = rows["jev_format"].unique().to_pylist()
    for version in versions:
        check_version(version)
    if rows.schema.equals(SCHEMA) and versions == [FORMAT_VERSION]:
        return rows
    columns = {field.name: _typed(rows[field.name], field) for field in SCHEMA if field.name in rows.column_names}
    columns["jev_format"] = pa.array(np.full(len(rows), FORMAT_VERSION, np.int8))
    return with_key_columns(pa.table(columns)).select(SCHEMA.names).cast(SCHEMA)


def first_extras(rows: pa.Table | pa.RecordBatch) -> list[Any]:
    """Return the `extra` of each record's first question, which may name the record's source."""
    asked: Any = rows["questions"]
    if not pc.min(pc.list_value_length(asked).fill_null(0)).as_py():
        raise damaged("a record has no questions")
    return pc.struct_field(pc.list_element(asked, pa.scalar(0)), "extra").to_pylist()


def settled(rows: pa.Table) -> pa.Table:
    """Return the conformed rows, where `extra` has taken in every added column and every edited key column."""
    table = conformed(rows)
    if not len(table):
        return table
    questions: Any = pc.list_flatten(table["questions"].combine_chunks())
    if any(questions.field(name).null_count for name in ("name", "type", "options", "descriptions")):
        raise damaged("a question lacks its name, its type or its options")
    added = rows.drop_columns([name for name in SCHEMA.names if name in rows.column_names])
    extras: list[Any] = table["extra"].to_pylist()
    firsts = first_extras(table)
    try:
        if not all(loads(state or "null") is not None for state in table["state"].to_pylist()):
            raise damaged("a record has no state")
        shown = list(zip(*(table[name].to_pylist() for name in KEY_COLUMNS)))
        if not added.num_columns and shown == list(map(keys_of, extras, firsts)):
            return table
        names = [name for name in rows.column_names if name not in CORE_COLUMNS]
        extras = list(map(edited_extra, extras, firsts, rows.select(names).to_pylist()))
    except JevError:
        raise
    except (ValueError, TypeError, AttributeError) as error:
        raise damaged(f"a state or an `extra` is no longer JSON text ({error})") from None
    table = table.set_column(SCHEMA.names.index("extra"), "extra", pa.array(extras, pa.string()))
    return conformed(table.drop_columns(list(KEY_COLUMNS)))


def with_source(rows: pa.Table, source: str) -> pa.Table:
    """Return the rows, with this source for the records that name none."""
    return settled(rows.set_column(SCHEMA.names.index("source"), "source", rows["source"].fill_null(pa.scalar(source))))


def as_arrow(batch: Mapping[str, Any]) -> pa.Table:
    try:
        return pa.table(dict(batch))
    except pa.ArrowException as error:
        raise damaged(f"a column's values are not all of one type ({error})") from None


def _serialised(batch: Mapping[str, Any], schema: pa.Schema) -> dict[str, list[bytes]]:
    rows = settled(as_arrow(batch))
    for field in list(schema)[len(SCHEMA) :]:
        rows = rows.append_column(field, pa.array(batch[field.name], field.type))
    return {_SERIALISED: [rows.combine_chunks().to_batches()[0].serialize().to_pybytes()]}


def _restored(batch: pa.Table, schema: pa.Schema) -> pa.Table:
    return pa.table(pa.ipc.read_record_batch(pa.py_buffer(batch[_SERIALISED][0].as_py()), schema))


def in_arrow(data: Split, keep: Sequence[str] = ()) -> Split:
    """Return rows in the Arrow format. A stream's added columns may become fields, but those in `keep` also stay.

    A stream that went through `map` or `filter` yields Python's values, and `datasets` would guess other types for each
    of its rows. So each batch of those is typed here, and crosses over as bytes.
    """
    if isinstance(data, IterableDataset) and data._ex_iterable.iter_arrow is None and holds_rows(data):
        rows = data.with_format(None)
        names = rows.column_names or list(next(iter(rows)))
        features = Features(FEATURES)
        if added := [name for name in keep if name in names and name not in FEATURES]:
            first = as_arrow(next(rows.select_columns(added).iter(1000)))
            features.update(Features.from_arrow_schema(first.schema))
        shared = {"batched": True, "fn_kwargs": {"schema": features.arrow_schema}}
        batches = rows.map(_serialised, remove_columns=names, **shared).with_format("arrow")
        return batches.map(_restored, batch_size=1, features=features, **shared)
    return data.with_format("arrow")


def settled_stream(stream: IterableDataset) -> IterableDataset:
    return in_arrow(stream).map(settled, batched=True, features=FEATURES).with_format(None)
