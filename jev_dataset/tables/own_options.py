"""A question whose options each row brings itself, which is how multiple-choice data sets come."""

import string
from collections.abc import Iterator

from ..errors import JevError, show
from ..records.labels import as_text
from ..records.record import is_blank
from ..records.values import Json, JsonObject
from .cells import cell_at, is_dash, label_text, number_in, unpacked
from .columns import Column

_NAMES, _TEXTS = ("label", "key", "id", "name"), ("text", "content", "value", "description")


def _criteria(cell: Json) -> JsonObject:
    """From texts; from objects with a label and a text; from one object with a list of each; or from name → text."""
    if isinstance(cell, dict) and cell and all(isinstance(each, list) for each in cell.values()):
        columns: dict[str, list[Json]] = {key: list(each) for key, each in cell.items() if isinstance(each, list)}
        cell = [dict(zip(columns, row)) for row in zip(*columns.values())]
    if isinstance(cell, dict):
        return {name: text for name, text in cell.items() if not is_blank(text)}
    if not isinstance(cell, list):
        raise JevError("options are not a list", f"{show(cell)}; if each has a column, give `criteria_columns`")
    found: JsonObject = {}
    for item in cell:
        parts = [item]
        if isinstance(item, dict):
            parts = [item[key] for keys in (_NAMES, _TEXTS) for key in [key for key in keys if key in item][:1]]
            if not any(key in item for key in _TEXTS):
                raise JevError("option without a text", f"{show(item)} has none of {show(_TEXTS)}")
        if (name := label_text(parts[0])) in found:
            raise JevError("option listed twice", show(name))
        found[name] = parts[1] if len(parts) > 1 else None
    return found


class OwnOptions(Column):
    """A label is an option's name or its text; or else its place, as a letter or a number."""

    _lowest, _reaches_last, _counts_places = None, False, False

    def _options(self, row: JsonObject) -> JsonObject:
        if "criteria_column" in self.own:
            return _criteria(unpacked(cell_at(row, self.own["criteria_column"])))
        cells = {str(name): cell_at(row, str(name)) for name in self.own["criteria_columns"]}
        return {name: label_text(cell) for name, cell in cells.items() if not is_blank(cell)}

    def _places(self, options: JsonObject) -> list[str]:
        return list(map(str, self.own.get("criteria_columns") or options))

    def _label(self, row: JsonObject) -> str:
        cell = cell_at(row, self.columns[0])
        return "" if cell is None or is_dash(label := label_text(cell)) else label

    def observe(self, row: JsonObject, file: str, line: int) -> None:
        """If any number is no option's name or text, all numbers are places."""
        try:
            options, label = self._options(row), self._label(row)
        except JevError:
            return  # the row is refused when it is read
        if (number := number_in(label)) is not None and number >= 0:
            self._counts_places |= label not in options and label not in options.values()
            self._lowest = number if self._lowest is None else min(number, self._lowest)
            self._reaches_last |= number == len(self._places(options))

    def settle(self, categories: list[str] | None, ordered: bool) -> None:
        if self.criteria or self.kind not in (None, "choice") or len(self.columns) > 1:
            detail = "options of a row's own make a choice, with one `column` of labels and no `criteria`"
            raise JevError("wrong setting", detail, question=self.name)
        self.kind = "choice"
        if self.start is None and self._counts_places:
            if (self._lowest == 0) == self._reaches_last:
                raise JevError("ambiguous column", "which number is the first option? Give `start`", question=self.name)
            self.start = float(self._reaches_last)

    def _named(self, label: str, options: JsonObject) -> str | None:
        places, number = self._places(options), number_in(label)
        if self.start is not None and number is not None:
            if number != -1 and not (number.is_integer() and 0 <= number - self.start < len(places)):
                raise JevError(
                    "class id names no option", f"{show(label)} for {len(places)} options from {self.start:g}"
                )
            return None if number == -1 else places[int(number - self.start)]
        named = [name for name, text in options.items() if label == name or (text and label == as_text(text))]
        by_letter = dict(zip(string.ascii_uppercase, places)).get(label.upper())
        is_other = by_letter and named and by_letter not in named and options[named[0]] is None
        if is_other or (len(named) > 1 and label not in options):
            raise JevError(
                "ambiguous label", f"{show(label)} could be {show(named[0])} or {show(by_letter or named[1])}"
            )
        return label if label in options else named[0] if named else by_letter or label or None

    def questions(self, row: JsonObject, labelled: bool = True) -> Iterator[tuple[str, JsonObject]]:
        options = self._options(row)
        label = self._named(self._label(row), options) if labelled and self._label(row) != "-1" else None
        gold = {} if label is None else {"label": label}
        yield self.name, {"type": "choice", "instructions": self.asks(row), "criteria": options, **gold}
