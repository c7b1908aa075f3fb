"""Notices label columns that may hold counts of votes, which would otherwise be read as raters or as class ids."""

from ..records.values import Json, JsonObject
from .cells import label_text, number_in


def _whole(cell: Json) -> int | None:
    number = number_in(label_text(cell)) if isinstance(cell, str | int | float) else None
    return int(number) if number is not None and number >= 0 and number.is_integer() else None


class CountCheck:
    """Show it each row's cells. It tells whether they always add up to one total, or to another column."""

    def __init__(self) -> None:
        self._is_open = True
        self._rows = 0
        self._totals: set[int] = set()
        self._widths: set[int] = set()
        self._equal_columns: set[str] | None = None
        self.highest = 0

    def add(self, cells: list[Json], row: JsonObject, own_columns: list[str]) -> None:
        if not self._is_open:
            return
        numbers = [0 if cell in (None, "") else _whole(cell) for cell in cells]
        counts = [number for number in numbers if number is not None]
        if len(counts) < len(numbers) or len(self._widths) > 1:
            self._is_open = False
        elif total := sum(counts):
            self._rows += 1
            self._totals.add(total)
            self._widths.add(len(counts))
            self.highest = max(self.highest, *counts)
            names = row.keys() - set(own_columns) if self._equal_columns is None else self._equal_columns
            self._equal_columns = {name for name in names if _whole(row.get(name)) == total}
            self._is_open = len(self._totals) == 1 or bool(self._equal_columns)

    def total(self) -> str | None:
        """Return what the cells add up to, in words, if they may be counts."""
        if not self._is_open or self._rows < 2 or max(self._totals) < 2 or len(self._widths) > 1 or self._widths == {1}:
            return None
        return f"the column {min(self._equal_columns)!r}" if self._equal_columns else str(max(self._totals))
