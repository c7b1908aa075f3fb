"""Shows one question the rows of every split, before it is settled."""

from ..errors import JevError, show
from ..records.values import JsonObject
from .cells import ABSENT, cell_at
from .columns import Column
from .own_options import OwnOptions
from .scopes import scopes_of


class ColumnSurvey:
    """Labels of -1 are held back until their split shows another label, since otherwise they are none."""

    def __init__(self, column: Column, reads_labels: bool) -> None:
        self.column = column
        has_own = isinstance(column, OwnOptions)
        self._observes = (
            reads_labels or column.has_own_keys or not (column.kind == "noul" or column.criteria or has_own)
        )
        self._may_hide = not has_own
        self._has_labels = has_own
        self._held: list[tuple[JsonObject, str, int]] = []
        self._first_error: JevError | None = None
        self._missing = [*column.columns, *column.inputs] if column.each else []

    def add(self, row: JsonObject, file: str, line: int) -> None:
        column = self.column
        try:
            scopes = scopes_of(row, column.each)
        except JevError as error:
            self._first_error = self._first_error or error.at(file, line, column.name)
            return  # the row is refused when it is read
        for scope in scopes:
            column.find_placeholders(scope)
            if self._missing:
                self._missing = [path for path in self._missing if cell_at(scope, path, ABSENT) is ABSENT]
            if self._observes:
                self._observe(scope, file, line)

    def _observe(self, scope: JsonObject, file: str, line: int) -> None:
        if not self._has_labels:
            is_hidden = self.column.says_minus_one(scope)
            if is_hidden:
                self._held = self._held or [(scope, file, line)]
                return
            if is_hidden is not None:
                self._has_labels = True
                while self._held:
                    self.column.observe(*self._held.pop())
        self.column.observe(scope, file, line)

    def end_split(self) -> bool:
        """Tell whether the split's only label was -1, and start the next."""
        is_hidden = bool(self._held)
        self._held = []
        self._has_labels = not self._may_hide
        return is_hidden

    def check_found(self, needs_labels: bool, file: str) -> None:
        """Refuse a column of `each` that no item has."""
        missing = [path for path in self._missing if needs_labels or path not in self.column.columns]
        if missing and self._first_error:
            raise self._first_error
        if missing:
            raise JevError("no such column", f"no item of `each` has {show(missing)}", file, question=self.column.name)
