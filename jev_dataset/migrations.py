"""Brings the rows that earlier releases stored up to today's format."""

import pyarrow as pa

from .records.record import KEY_COLUMNS, keys_of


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
