"""Turns a row's cells, from one column or from several raters' columns, into a question."""

import re
from collections.abc import Iterator
from functools import cached_property

from ..errors import JevError, show
from ..records.questions import MAX_WEIGHT, as_text, bad_weight, position, spread
from ..records.record import is_blank
from ..records.values import Json, JsonObject
from .cells import (
    ABSENT,
    cell_at,
    is_not_available,
    label_text,
    number_in,
    shares_in,
)
from .resolver import ColumnResolver, truth_in

PLACEHOLDER = re.compile(r"\{([^{}\n]+)\}")
UNOFFERED = "unoffered"  # a question's field for a label that is none of its options


def _yes_or_no(label: str) -> float:
    return position("noul", label if (answer := truth_in(label)) is None else answer, [])


def about(instructions: str, option: str) -> str:
    """Return the instructions of the noul that a multi asks about one option."""
    return instructions.replace("{label}", option) if "{label}" in instructions else f"{instructions}: {option}"


class Column(ColumnResolver):
    """The second pass over a table, once the question is settled: `questions` gives what each row asks."""

    def _index(self, label: str) -> float | None:
        """Return a label's place among the options, or None for the class id -1 and for a label that is not offered."""
        if label in self._unoffered:
            return None
        if self.kind == "noul":
            number = number_in(label)
            if number == -1 and self._has_zeros:
                return None
            return number if number is not None and 0 < number < 1 else _yes_or_no(label)
        if self.start is None or (number := number_in(label)) is None:
            return position("choice", label, self.names)
        index = number - self.start
        if 0 <= index <= len(self.names) - 1 and (self.kind == "score" or index.is_integer()):
            return index
        if self.kind != "score" and number == -1:
            return None
        cause = "rating outside the scale" if self.kind == "score" else "class id names no option"
        raise JevError(cause, f"{show(label)} is not from {self.start:g} to {self.start + len(self.names) - 1:g}")

    def _indices(self, cell: Json) -> list[float]:
        return [index for label in self._labels(cell) if (index := self._index(label)) is not None]

    def _vector(self, cell: Json) -> list[float]:
        shares = shares_in(cell) if isinstance(cell, list) else None
        if shares is None or len(shares) != len(self.names):
            raise JevError("vector of the wrong length", f"{show(cell)} for {len(self.names)} options")
        return shares

    def _ticks(self, cell: Json) -> list[float] | None:
        """Return one rater's share for each label, or None if they gave no answer."""
        is_gap = cell == "" and self._seen.has_lists and not self.separator  # there, no label is written []
        if cell is None or is_gap or (self._are_vectors and not self._labels(cell)):
            return None
        if self._are_vectors:
            return self._vector(cell)
        chosen = set(self._indices(cell))
        if not chosen and self.start is not None and any(map(label_text, cell if isinstance(cell, list) else [cell])):
            return None  # only -1 or n/a
        return [float(index in chosen) for index in range(len(self.names))]

    def _nouls(self, rated: list[list[float]], asked: str, raters: int) -> Iterator[tuple[str, JsonObject]]:
        for index, option in enumerate(self.names):
            question: JsonObject = {"type": "noul", "instructions": about(asked, option)}
            if isinstance(self.criteria, dict) and self.criteria.get(option) is not None:
                question["criteria"] = {"true": self.criteria[option]}
            if rated:
                share = sum(ticks[index] for ticks in rated) / len(rated)
                question |= {"label": bool(share)} if raters == 1 and share in (0, 1) else {"soft": share}
            yield f"{self.name}.{option}", question

    def _gold(self, cells: list[Json]) -> JsonObject:
        if self._are_vectors:
            weights = [sum(shares) for shares in zip(*(self._vector(cell) for cell in cells if self._labels(cell)))]
            is_one_hot = len(cells) == 1 and weights.count(0) == len(weights) - 1
            return {"label": self.names[weights.index(max(weights))]} if is_one_hot else {"soft": weights or None}
        votes = [index for cell in cells for index in self._indices(cell)]
        if len(votes) == 1 and len(cells) == 1 and (self.kind != "noul" or votes[0] in (0, 1)):
            return {"label": self.names[int(votes[0])] if self.kind == "choice" else votes[0]}
        if not votes:
            missed = [label for cell in cells for label in self._labels(cell) if label in self._unoffered]
            return {UNOFFERED: missed[0]} if missed else {}
        if self.kind == "noul":
            return {"soft": sum(votes) / len(votes)}
        return {
            "soft": [sum(shares) / len(votes) for shares in zip(*(spread(vote, len(self.names)) for vote in votes))]
        }

    def _marks(self, cells: list[Json]) -> list[float] | None:
        """Return the 0 or 1 in each class's column. An empty cell is 0, unless all are."""
        labels = [next(iter(self._labels(cell)), "") for cell in cells]
        if len(labels) != len(self.names) or set(self._classes) != set(self.names):
            raise JevError("vector of the wrong length", f"{len(labels)} columns for {len(self.names)} options")
        in_order = map(dict(zip(self._classes, labels)).__getitem__, self.names)
        marks = [label and not is_not_available(label) and _yes_or_no(label) for label in in_order]
        return [float(mark or 0) for mark in marks] if any(labels) else None

    def asks(self, row: JsonObject) -> Json:
        """Return the instructions. Those of an empty cell are the question's own."""
        cell = (
            cell_at(row, self.row_columns["instructions_column"]) if "instructions_column" in self.row_columns else None
        )
        if not is_blank(cell):
            return cell
        if not self.placeholders or not isinstance(self.instructions, str):
            return self.instructions

        def fill(match: re.Match[str]) -> str:
            if match[1] not in self.placeholders:
                return match[0]
            return "" if (value := cell_at(row, match[1])) is None else label_text(value)

        return PLACEHOLDER.sub(fill, self.instructions)

    def weight(self, row: JsonObject) -> JsonObject:
        """Return the field that gives a question the row's weight. An empty cell gives none."""
        if self.weight_column is None or is_blank(cell := cell_at(row, self.weight_column)):
            return {}
        number = cell if isinstance(cell, float) else number_in(label_text(cell))
        if number is None or not 0 <= number <= MAX_WEIGHT:
            raise bad_weight(cell)
        return {"weight": number}

    def find_placeholders(self, row: JsonObject) -> None:
        """Note the columns that the instructions name in braces. Other text in braces stays as it is."""
        for name in self.in_braces:
            if name not in self.placeholders and cell_at(row, name, ABSENT) is not ABSENT:
                self.placeholders.append(name)

    @cached_property
    def in_braces(self) -> list[str]:
        """Return what the instructions have in braces, which may be the names of columns."""
        return PLACEHOLDER.findall(self.instructions) if isinstance(self.instructions, str) else []

    def check_placeholders(self) -> None:
        """Refuse a label in the instructions. The type must be settled, since a multi's `{label}` is its own."""
        names = [name for name in self.in_braces if name != "label" or self.kind != "multi"]
        self.placeholders = [name for name in self.placeholders if name in names]
        if leaked := set(self.placeholders) & set(self.columns):
            detail = f"{show(sorted(leaked))} would be both a label and part of the instructions"
            raise JevError("wrong setting", detail, question=self.name)
        if unknown := [name for name in names if name not in self.placeholders and name.isidentifier()]:
            self._warn(f"there is no column {show(unknown[0])}, so its braces stay in the instructions.")

    def questions(self, row: JsonObject, labelled: bool = True) -> Iterator[tuple[str, JsonObject]]:
        cells = self._cells(row if labelled else {})
        marks = self._marks(cells) if self.one_hot else None
        if self.kind == "multi":
            rated = list(filter(None, [marks] if self.one_hot else map(self._ticks, cells)))
            yield from self._nouls(rated, as_text(self.asks(row)), 1 if self.one_hot else len(cells))
            return
        if marks and sum(marks) > 1:
            raise JevError("several classes in one row", "a choice has one; give `type: multi` if a row may have more")
        gold = (
            ({"label": self.names[marks.index(1)]} if marks and any(marks) else {})
            if self.one_hot
            else self._gold(cells)
        )
        criteria = {"criteria": self.criteria} if self.criteria else {}
        yield self.name, {"type": self.kind, "instructions": self.asks(row), **criteria, **gold}
