"""A question whose options each row brings itself, which is how multiple-choice data sets come."""

import math
import string
from collections import Counter
from collections.abc import Iterator

from ..errors import JevError, show
from ..records.labels import as_text
from ..records.record import is_blank
from ..records.values import Json, JsonObject
from .cells import cell_at, is_dash, label_text, number_in, unpacked
from .columns import Column

_NAMES = ("label", "key", "id", "name")
_TEXTS = ("text", "content", "value", "description")


def _criteria(cell: Json) -> JsonObject:
    """Read a row's options from texts; from objects with a label and a text; from one object with a list of each; or
    from name → text.
    """
    if isinstance(cell, dict) and cell and all(isinstance(values, list) for values in cell.values()):
        columns: dict[str, list[Json]] = {key: list(values) for key, values in cell.items() if isinstance(values, list)}
        cell = [dict(zip(columns, row)) for row in zip(*columns.values())]
    if isinstance(cell, dict):
        return {name: text for name, text in cell.items() if not is_blank(text)}
    if not isinstance(cell, list):
        raise JevError("options are not a list", f"{show(cell)}; if each has a column, give `criteria_columns`")
    criteria: JsonObject = {}
    for item in cell:
        parts = [item]
        if isinstance(item, dict):
            parts = [item[key] for keys in (_NAMES, _TEXTS) for key in [key for key in keys if key in item][:1]]
            if not any(key in item for key in _TEXTS):
                raise JevError("option without a text", f"{show(item)} has none of {show(_TEXTS)}")
        if (name := label_text(parts[0])) in criteria:
            raise JevError("option listed twice", show(name))
        criteria[name] = parts[1] if len(parts) > 1 else None
    return criteria


def _options_named(label: str, options: JsonObject) -> list[str]:
    """Return the options whose name or text is the label. Failing that, numbers are compared by their value."""
    spellings = {name: [name] if text is None else [name, as_text(text)] for name, text in options.items()}
    named = [name for name in options if label in spellings[name]]
    number = number_in(label)
    if named or number is None:
        return named
    return [name for name in options if number in map(number_in, spellings[name])]


class OwnOptions(Column):
    """A label is an option's name or its text; or else its place, as a letter or a number."""

    def __init__(self, name: str, spec: Json) -> None:
        super().__init__(name, spec)
        self._lowest = math.inf
        self._reaches_last = False
        self._unmatched = 0  # numbers that are no option of their row
        self._first_unmatched = ("", "", 0)  # its text, its file and its line
        self._matched = Counter[float]()  # the other numbers, by how far each is from its option's place

    def _options(self, row: JsonObject) -> JsonObject:
        if "criteria_column" in self.row_columns:
            return _criteria(unpacked(cell_at(row, self.row_columns["criteria_column"])))
        cells = {str(name): cell_at(row, str(name)) for name in self.row_columns["criteria_columns"]}
        return {name: label_text(cell) for name, cell in cells.items() if not is_blank(cell)}

    def _places(self, options: JsonObject) -> list[str]:
        return list(map(str, self.row_columns.get("criteria_columns") or options))

    def _label(self, row: JsonObject, options: JsonObject) -> str:
        """Return the row's label. A dash or -1 means that it has none, unless that is one of its options."""
        cell = cell_at(row, self.columns[0])
        label = "" if cell is None else label_text(cell)
        means_none = is_dash(label) or number_in(label) == -1
        return "" if means_none and not _options_named(label, options) else label

    def observe(self, row: JsonObject, file: str, line: int) -> None:
        try:
            options = self._options(row)
        except JevError:
            return  # the row is refused when it is read
        label = self._label(row, options)
        number = number_in(label)
        if number is None or number < 0:
            return
        places = self._places(options)
        self._lowest = min(number, self._lowest)
        self._reaches_last |= number == len(places)
        if named := _options_named(label, options):
            self._matched[number - places.index(named[0])] += 1
        else:
            self._first_unmatched = self._first_unmatched if self._unmatched else (label, file, line)
            self._unmatched += 1

    def _infer_first_place(self) -> float:
        """Return the number of the first option.

        Numbers count places only where most of them must, since one mistyped cell may not change the others.
        """
        start = float(self._reaches_last)
        would_change = self._matched.total() - self._matched[start]
        if would_change and self._unmatched <= max(1, self._matched.total()):
            label, file, line = self._first_unmatched
            detail = f"{show(label)} is none of its row's options, as other numbers are of theirs"
            advice = "Correct it, or give `start` if the numbers count places"
            raise JevError("ambiguous column", f"{detail}. {advice}", file, line, self.name)
        if (self._lowest == 0) == self._reaches_last:
            raise JevError("ambiguous column", "which number is the first option? Give `start`", question=self.name)
        return start

    def settle(self, categories: list[str] | None, ordered: bool) -> None:
        if self.criteria or self.kind not in (None, "choice") or len(self.columns) > 1:
            detail = "options of a row's own make a choice, with one `column` of labels and no `criteria`"
            raise JevError("wrong setting", detail, question=self.name)
        self.kind = "choice"
        if self.start is None and self._unmatched:
            self.start = self._infer_first_place()

    def _named(self, label: str, options: JsonObject) -> str | None:
        places = self._places(options)
        number = number_in(label)
        if self.start is not None and number is not None:
            if number != -1 and not (number.is_integer() and 0 <= number - self.start < len(places)):
                raise JevError(
                    "class id names no option", f"{show(label)} for {len(places)} options from {self.start:g}"
                )
            return None if number == -1 else places[int(number - self.start)]
        named = _options_named(label, options)
        by_letter = dict(zip(string.ascii_uppercase, places)).get(label.upper())
        is_other = by_letter and named and by_letter not in named and options[named[0]] is None
        if is_other or (len(named) > 1 and label not in options):
            raise JevError(
                "ambiguous label", f"{show(label)} could be {show(named[0])} or {show(by_letter or named[1])}"
            )
        return label if label in options else named[0] if named else by_letter or label or None

    def questions(self, row: JsonObject, labelled: bool = True) -> Iterator[tuple[str, JsonObject]]:
        options = self._options(row)
        label = self._named(self._label(row, options), options) if labelled else None
        gold = {} if label is None else {"label": label}
        yield self.name, {"type": "choice", "instructions": self.asks(row), "criteria": options, **gold}
