"""Checks the settings of one of a table's questions. docs/tables.md lists them."""

import re
from collections.abc import Mapping
from typing import Any

from ..errors import JevError, show
from ..records.labels import as_text, truth
from ..records.values import JsonObject
from .cells import (
    label_text,
    look_of,
    number_in,
)

_KEYS = ("column", "columns", "type", "instructions", "criteria", "start", "separator", "one_hot")
_SHAPE_KEYS = ("votes", "raters", "best", "each", "rename", "weight_column", "placeholders")
OWN_KEYS = ("instructions_column", "criteria_column", "criteria_columns")  # of a question that each row words itself
_TYPES = ("choice", "score", "noul", "multi")


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+|\d+", look_of(re.sub("(?<=[a-z])(?=[A-Z])", " ", name))))


def _suggests(column: str, option: str) -> bool:
    """Tell whether a column's name holds an option's words, ends in the option, or abbreviates it, as `pos` does."""
    look = look_of(option)
    is_near = (
        len(word) > 2 and look.startswith(word) or len(look) > 2 and word.endswith(look) for word in _words(column)
    )
    return set() < _words(option) <= _words(column) or any(is_near)


def _names_in(value: Any) -> list[str]:
    return list(map(str, value)) if isinstance(value, list | tuple) else [] if value is None else [str(value)]


class ColumnSettings:
    """One entry of `questions`, as it was given. `row_columns` are the settings by which each row words it."""

    def __init__(self, name: str, spec: Any) -> None:
        def refuse(cause: str, detail: str) -> JevError:
            return JevError(cause, detail, question=name)

        spec = {"instructions": spec} if isinstance(spec, str) and spec else spec or {}
        if not isinstance(spec, Mapping) or set(spec) - {*_KEYS, *OWN_KEYS, *_SHAPE_KEYS}:
            raise refuse(
                "unknown setting", f"{show(spec)}; the settings are {', '.join(_KEYS + OWN_KEYS + _SHAPE_KEYS[:-1])}"
            )
        self.name = name
        self.instructions = name if spec.get("instructions") is None else spec["instructions"]
        self.votes = _names_in(spec.get("votes"))
        self.best = None if spec.get("best") is None else str(spec["best"])
        self.weight_column = None if spec.get("weight_column") is None else str(spec["weight_column"])
        self.each = _names_in(spec.get("each"))
        self.placeholders = _names_in(spec.get("placeholders"))  # the columns that the instructions name
        self.has_raters = bool(truth(spec.get("raters")))
        self.columns = _names_in(spec.get("columns") or spec.get("column") or self.votes or self.best or name)
        if self.votes and self.columns != self.votes:
            raise refuse("wrong setting", "`votes` takes the place of `column`, so give only one of them")
        self.kind = str(spec["type"]).strip().lower() if spec.get("type") else None
        if self.kind not in (None, *_TYPES):
            raise refuse("unknown type", f"{show(spec['type'])} is not one of {', '.join(_TYPES)}")
        self.criteria = spec.get("criteria")
        self.separator = spec.get("separator")
        if not isinstance(self.criteria, dict | list | None):
            raise refuse("criteria of the wrong shape", f"{show(self.criteria)} is not a list or an object")
        self.start = None if spec.get("start") is None else number_in(label_text(spec["start"]))
        self.numbers_are_texts = spec.get("start") == "text"
        if self.start is None and spec.get("start") is not None and not self.numbers_are_texts:
            raise refuse("start is not a number", show(spec["start"]))
        self.kind = self.kind or ("multi" if self.separator else None)
        self._read_renames(spec.get("rename") or {})
        self.names = [as_text(name) for name in self.criteria or ()]
        self.row_columns = {key: spec[key] for key in OWN_KEYS if spec.get(key)}
        if not all(isinstance(value, list if key.endswith("s") else str) for key, value in self.row_columns.items()):
            raise refuse(
                "wrong setting",
                f"{show(self.row_columns)}; `criteria_columns` is a list, and the others are one column",
            )
        self.one_hot = bool(truth(spec.get("one_hot")))

    def _read_renames(self, renames: Any) -> None:
        """Take the names under which the model is to know the classes. `criteria` may list the old or the new ones."""
        if not isinstance(renames, Mapping) or not all(isinstance(new, str) and new for new in renames.values()):
            detail = f"`rename` gives a class its new name, as in {{neg: negative}}, not {show(renames)}"
            raise JevError("wrong setting", detail, question=self.name)
        self.renames: dict[str, str] = {label_text(old): new for old, new in renames.items()}
        self._by_look = {look_of(old): new for old, new in self.renames.items()}
        if chained := [new for new in self.renames.values() if self.renames.get(new, new) != new]:
            raise JevError("wrong setting", f"`rename` has {show(chained[0])} on both sides", question=self.name)
        if self.renames and isinstance(self.criteria, dict):
            self.criteria = {self.renamed(name): text for name, text in self.criteria.items()}
        elif self.renames and self.criteria:
            self.criteria = [self.renamed(name) if isinstance(name, str) else name for name in self.criteria]

    def renamed(self, name: str) -> str:
        """Return a class's new name. An old one counts in any letter case, as labels do."""
        return self.renames.get(name) or self._by_look.get(look_of(name), name) if self.renames else name

    def option_named(self, name: str, options: list[str]) -> str:
        """Return the option that a column or a key is named for, in any letter case; or else the name itself."""
        name = self.renamed(name)
        alike = [name] if name in options else [option for option in options if look_of(option) == look_of(name)]
        return alike[0] if len(alike) == 1 else name

    def options_of_columns(self, options: list[str]) -> list[str]:
        """Return the option that each of the columns stands for: by name if all have one, and otherwise by place.

        A column's place is refused if its name suggests another.
        """
        named = [self.option_named(column, options) for column in self.columns]
        if set(named) <= set(options) or len(named) != len(options):
            return named
        for name, own in zip(named, options):
            hinted = [option for option in options if option not in named and _suggests(name, option)]
            if (suggested := [name] if name in options else hinted) and own not in suggested:
                detail = f"{show(name)} is in the place of {show(own)}, and its name suggests {show(suggested[0])}"
                advice = "List the columns in the options' order, or give each its option's name with `rename`"
                raise JevError("ambiguous column", f"{detail}. {advice}", question=self.name)
        return options

    @property
    def has_own_options(self) -> bool:
        return bool(self.row_columns.keys() - {"instructions_column"})

    @property
    def has_own_keys(self) -> bool:
        """Tell whether only the keys of an object of votes can name the options."""
        return len(self.votes) == 1 and not self.criteria and self.kind != "noul"

    @property
    def varies(self) -> bool:
        """Tell whether each row words the question itself."""
        return bool(self.row_columns or self.each or self.placeholders or self.has_own_keys)

    @property
    def inputs(self) -> list[str]:
        """Return the columns that word the question."""
        return [name for value in self.row_columns.values() for name in _names_in(value)] + self.placeholders

    def settings(self) -> JsonObject:
        """Return what was settled, as settings that give the same question on any table."""
        settled = {"columns": self.columns, "type": self.kind, "instructions": self.instructions}
        start = "text" if self.numbers_are_texts else self.start
        optional = {"criteria": self.criteria, "start": start, "separator": self.separator}
        shapes = {"one_hot": self.one_hot, "votes": self.votes, "raters": self.has_raters, "best": self.best}
        shapes |= {"each": self.each, "rename": self.renames, "placeholders": self.placeholders}
        shapes |= {"weight_column": self.weight_column}
        optional |= {key: value or None for key, value in shapes.items()}
        return {**settled, **self.row_columns, **{key: value for key, value in optional.items() if value is not None}}
