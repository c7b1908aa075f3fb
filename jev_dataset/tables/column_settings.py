"""Checks the settings of one of a table's questions. docs/tables.md lists them."""

from collections.abc import Mapping
from typing import Any

from ..errors import JevError, show
from ..records.labels import as_text, truth
from ..records.values import JsonObject
from .cells import (
    label_text,
    number_in,
)

_KEYS = ("column", "columns", "type", "instructions", "criteria", "start", "separator", "one_hot")
OWN_KEYS = ("instructions_column", "criteria_column", "criteria_columns")  # of a question that each row words itself
_TYPES = ("choice", "score", "noul", "multi")


class ColumnSettings:
    """One entry of `questions`, as it was given. `row_columns` are the settings by which each row words it."""

    def __init__(self, name: str, spec: Any) -> None:
        def refuse(cause: str, detail: str) -> JevError:
            return JevError(cause, detail, question=name)

        spec = {"instructions": spec} if isinstance(spec, str) and spec else spec or {}
        if not isinstance(spec, Mapping) or set(spec) - {*_KEYS, *OWN_KEYS}:
            raise refuse("unknown setting", f"{show(spec)}; the settings are {', '.join(_KEYS + OWN_KEYS)}")
        self.name = name
        self.instructions = name if spec.get("instructions") is None else spec["instructions"]
        columns = spec.get("columns") or spec.get("column") or name
        self.columns: list[str] = list(map(str, columns)) if isinstance(columns, list | tuple) else [str(columns)]
        self.kind = str(spec["type"]).strip().lower() if spec.get("type") else None
        if self.kind not in (None, *_TYPES):
            raise refuse("unknown type", f"{show(spec['type'])} is not one of {', '.join(_TYPES)}")
        self.criteria = spec.get("criteria")
        self.separator = spec.get("separator")
        if not isinstance(self.criteria, dict | list | None):
            raise refuse("criteria of the wrong shape", f"{show(self.criteria)} is not a list or an object")
        self.start = None if spec.get("start") is None else number_in(label_text(spec["start"]))
        if self.start is None and spec.get("start") is not None:
            raise refuse("start is not a number", show(spec["start"]))
        self.kind = self.kind or ("multi" if self.separator else None)
        self.names = [as_text(name) for name in self.criteria or ()]
        self.row_columns = {key: spec[key] for key in OWN_KEYS if spec.get(key)}
        if not all(isinstance(value, list if key.endswith("s") else str) for key, value in self.row_columns.items()):
            raise refuse(
                "wrong setting",
                f"{show(self.row_columns)}; `criteria_columns` is a list, and the others are one column",
            )
        self.one_hot = bool(truth(spec.get("one_hot")))

    @property
    def inputs(self) -> list[str]:
        """Return the columns that word the question."""
        return [
            str(name) for value in self.row_columns.values() for name in (value if isinstance(value, list) else [value])
        ]

    def settings(self) -> JsonObject:
        """Return what was settled, as settings that give the same question on any table."""
        settled = {"columns": self.columns, "type": self.kind, "instructions": self.instructions}
        optional = {"criteria": self.criteria, "start": self.start, "separator": self.separator}
        optional["one_hot"] = self.one_hot or None
        return {**settled, **self.row_columns, **{key: value for key, value in optional.items() if value is not None}}
