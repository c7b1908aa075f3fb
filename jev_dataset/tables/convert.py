"""`from_table`: a record for each row of an ordinary table."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import datasets

from ..errors import JevError, show, warn
from ..io.files import Item, from_objects
from ..io.notes import RecordWarnings, check_on_error, good_entries, no_records, read_whole
from ..io.reading import Entry, read_entries, valid
from ..records.record import id_in, to_dataset
from ..records.values import Json, JsonObject
from .cells import ABSENT, cell_at, roots_of, scopes_of
from .columns import Column
from .own_options import OwnOptions, Voted
from .settings import Format, Questions, State, TableSettings
from .sheets import Wanted
from .sources import Table, TableSource, share_lines
from .tools import paths_beside

Labels = Literal["needed", "optional", "ignored"]
Unknown = Literal["raise", "add", "note"]
_RESERVED = ("state", "questions", "assets", "jev_format")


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


def state_in(row: JsonObject, state: State) -> Json:
    cells = {name: cell_at(row, name) for name in ([state] if isinstance(state, str) else state)}
    if all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells.values()):
        raise JevError("no state", f"{show(state)} is empty")
    return (
        cells[state] if isinstance(state, str) else {name: "" if cell is None else cell for name, cell in cells.items()}
    )


def _column(name: str, spec: Json) -> Column:
    column = Column(name, spec)
    if column.votes:
        return Voted(name, spec)
    return OwnOptions(name, spec) if column.has_own_options or column.best else column


def columns_of(questions: Questions) -> list[Column]:
    if isinstance(questions, Mapping):
        return [_column(name, spec) for name, spec in questions.items()]
    if not all(isinstance(name, str) for name in questions):
        raise JevError("wrong setting", "a table's `questions` are keyed by name, or are a list of its label columns")
    return [Column(str(name), None) for name in ([questions] if isinstance(questions, str) else questions)]


def questions_alone(questions: Questions) -> JsonObject:
    """Return the jev questions that a table's settings give, where those say what the options are."""
    columns = columns_of(questions)
    for column in columns:
        if column.varies:
            raise JevError("no fixed question", "each row words it", question=column.name)
        column.settle(None, False)
    return {name: question for column in columns for name, question in column.questions({})}


def _asked(column: Column, row: JsonObject, labelled: bool) -> Iterator[tuple[str, JsonObject]]:
    """Yield a row's questions. Those of `each` have their item's number behind the column's name."""
    for number, scope in enumerate(scopes_of(row, column.each), 1):
        for name, question in column.questions(scope, labelled):
            numbered = f"{column.name}.{number}{name.removeprefix(column.name)}" if column.each else name
            yield numbered, question | column.weight(scope) if labelled and column.weight_column else question


def _own(sources: Sequence[TableSource], settings: TableSettings) -> list[TableSource]:
    """Return the sources without the files that only stand beside one of them."""
    files = [source for source in sources if isinstance(source, str)]
    beside = {path for file in files for path in paths_beside(file, settings.beside).values()}
    return [source for source in sources if not (isinstance(source, str) and source in beside)]


class Conversion:
    """The tables of each split, as records. Making one takes a first pass, which gives all splits the same options.

    Args:
        labels: "optional" lets a label column be missing, as long as the settings say what its options are.
            "ignored" also leaves the labels unread, for a job that only answers.
        unknown: What becomes of a label that is none of the options: an error, a new option, or a note in its question.
        learns_unlabelled: Even where labels are needed, a question that gives its own options needs no column.
    """

    def __init__(
        self,
        sources: Mapping[str, Sequence[TableSource]],
        settings: TableSettings,
        labels: Labels = "needed",
        unknown: Unknown = "raise",
        learns_unlabelled: bool = False,
    ) -> None:
        if not settings.state or not settings.questions:
            raise ValueError("name the column or columns of the state, and at least one question")
        self.state = settings.state
        self.columns = columns_of(settings.questions)
        for column in self.columns:
            column.weight_column = column.weight_column or settings.weight_column
        self._reads_labels = labels != "ignored"
        self._keys = {field: name for field, name in (("id", settings.id), ("group_id", settings.group)) if name}
        self._hidden: set[tuple[str, str]] = set()  # the splits and questions whose labels are all -1
        shown = settings.state_columns
        of_row = [column for column in self.columns if not column.each]
        labelled = [name for column in of_row for name in column.columns]
        lists = [path for column in self.columns for path in column.each]
        inputs = [name for column in of_row for name in column.inputs]
        weights = [column.weight_column for column in of_row if column.weight_column]
        optional = [*labelled, *weights, *self._keys.values()]
        braced = [name for column in self.columns for name in column.in_braces]
        whole = [column for column in of_row if learns_unlabelled and (column.criteria or column.kind == "noul")]
        spared = {column.name for column in whole if list(column.columns) == [column.name]}
        needed = [name for name in optional if labels == "needed" and name not in spared]
        wanted = Wanted(shown + inputs + needed, optional + lists + braced, settings.format)
        self.tables = {
            split: [Table(source, wanted, f"{split} table", settings.beside) for source in _own(parts, settings)]
            for split, parts in sources.items()
        }
        share_lines(self.tables)
        tables = [table for parts in self.tables.values() for table in parts]
        self._survey(needs_labels=labels == "needed")
        for table in tables:
            paths = [name for name in labelled + lists if name not in table.columns]
            inside = [name for name in paths for root, _ in roots_of(name) if root in shown]
            if leaked := {*inside, *set(shown) & set(labelled + lists)}:
                raise ValueError(f"{sorted(leaked)} would be both a label and part of the state")
        self._labelled = {*labelled, *lists}
        self._used = {*shown, *labelled, *lists, *inputs, *weights}
        for column in self.columns:
            try:
                if labels == "needed":
                    column.refuse_counts()
                self._settle(column, tables, unknown)
            except JevError as error:
                raise error.at(tables[0].name) from None
        questions = {column.name: column.settings() for column in self.columns}
        beside = {column: name for column, name in settings.beside.items() if "{split}" in name}  # of any later table
        self.settled = replace(settings, questions=questions, beside=beside)

    def keep(self, paths: Iterable[str]) -> None:
        """Let these columns stay fields of the records, even if the state or a question has them. Labels never stay."""
        self._used -= {root for path in paths for root, _ in roots_of(path)} - self._labelled

    def _survey(self, needs_labels: bool) -> None:
        """Show each question its cells. A split whose only label is -1 has none, so those are not shown."""
        surveys = [ColumnSurvey(column, self._reads_labels) for column in self.columns]
        for split, tables in self.tables.items():
            for table in tables:
                for line, row in table:
                    for survey in surveys:
                        survey.add(row, table.name, line)
            self._hidden |= {(split, survey.column.name) for survey in surveys if survey.end_split()}
        for survey in surveys:
            survey.check_found(needs_labels, next(table.name for tables in self.tables.values() for table in tables))

    def _settle(self, column: Column, tables: list[Table], unknown: Unknown) -> None:
        first = column.columns[0]
        categories = list({name: None for table in tables for name in table.categories.get(first, ())})
        column.names_classes = first == tables[0].named_classes
        column.settle(categories, first in tables[0].ordered)
        column.check_placeholders()
        if unknown != "raise" and not column.votes:
            column.allow_unknown(unknown == "add")
        unread = tables[0].columns.keys() - self._used
        if len(column.names) > 1 and not column.one_hot and not column.votes and set(column.names) <= unread:
            advice = f"If they hold each row's own options, give `criteria_columns: [{', '.join(column.names[:8])}]`"
            warn(f"Question {show(column.name)}: its options name columns that no model sees. {advice}.")

    def _record(self, row: JsonObject, split: str) -> JsonObject:
        state = state_in(row, self.state)
        questions = JsonObject()
        for column in self.columns:
            try:
                labelled = self._reads_labels and (split, column.name) not in self._hidden
                for name, question in _asked(column, row, labelled):
                    if questions.setdefault(name, question) is not question:
                        raise JevError("question asked twice", show(name))
            except JevError as error:
                raise error.at(question=column.name) from None
        others = {key: cell for key, cell in row.items() if key not in self._used}
        for field, name in self._keys.items():  # another column of this field's name makes way
            others = {
                f"column {key}" if key.lower() == field else key: cell
                for key, cell in others.items()
                if key != name or key.lower() != field
            }
            others |= {} if (cell := cell_at(row, name, ABSENT)) is ABSENT else {field: cell}
        renamed = {f"column {key}" if key in _RESERVED else key: cell for key, cell in others.items()}
        return {**renamed, "state": state, "questions": questions}

    def has_row_first(self) -> bool:
        """Tell whether each table starts with a row whose labels fit, and so not with a header."""
        for table in (table for parts in self.tables.values() for table in parts):
            _, row = next(iter(table))
            labelled = [column for column in self.columns if column.columns[0] in row]
            try:
                for column in labelled:
                    dict(_asked(column, row, True))
            except JevError:
                return False
            if not labelled:
                return False
        return True

    def _items(self, table: Table, split: str) -> Iterator[Item]:
        for line, row in table:
            try:
                (item,) = from_objects([self._record(row, split)])
            except JevError as error:
                item = Item(line, "", error)
            if isinstance(item.value, JevError):
                item.value.at(*table.place_of(line, row))
                item.value.id = cell_at(row, self._keys["id"]) if "id" in self._keys else id_in(row)
            yield item._replace(line=line)

    def entries(self, split: str) -> Iterator[Entry]:
        for table in self.tables[split]:
            yield from read_entries(self._items(table, split), table.name, "jev")


def as_saved_now(convert: Callable[[TableSettings], Conversion], remembered: TableSettings) -> Conversion:
    """Read a later file with a model's settings. Its encoding, header and so on apply only if it cannot do without."""
    given = {name: value for name, value in vars(remembered.format).items() if value is not None}
    errors = []
    for names in (names for count in range(len(given) + 1) for names in itertools.combinations(given, count)):
        try:
            conversion = convert(replace(remembered, format=Format(**{name: given[name] for name in names})))
        except JevError as error:
            errors.append(error)
            continue
        if "header" not in names or conversion.has_row_first():
            if names:
                warn(f"The file is read as the training table was: {show({name: given[name] for name in names})}.")
            return conversion
    raise errors[0]


def from_table(
    table: TableSource | Mapping[str, TableSource],
    state: State,
    questions: Questions,
    on_error: str = "raise",
    *,
    header: Sequence[str] | None = None,
    quoting: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    quote: str | None = None,
    rows: str | None = None,
    id: str | None = None,
    group: str | None = None,
    beside: Mapping[str, str] | None = None,
    weight_column: str | None = None,
) -> datasets.Dataset | datasets.DatasetDict:
    """Make a jev data set from ordinary data. docs/tables.md has every setting.

    Args:
        table: A CSV, Excel, JSON or Parquet file, a DataFrame, a `Dataset`, a list of dicts, or a dict of splits.
        state: The column that is the state, or a list of columns that make it an object.
        questions: Question name → its instructions, or its settings; or just a list of label columns.
        on_error: "raise", or "skip" bad rows with a warning that counts them.
        header, quoting, encoding, sheet, quote, rows: How the file was saved.
        id, group: The columns that name each row, and the rows that a split keeps together.
        beside: Column → a file in the table's folder that has a line for each row.
        weight_column: The column with the `weight` of each row's questions.

    Returns:
        A `Dataset`, or a `DatasetDict` for a dict of splits. Other columns are kept as extra fields.

    >>> rows = [{"text": "Where is it?", "team": "shipping"}, {"text": "Refund me!", "team": "billing"}]
    >>> data = jev_dataset.from_table(rows, state="text", questions={"team": "Which team?"})
    >>> jev_dataset.to_record(data[0])["questions"]["team"]["label"]
    'shipping'
    """
    check_on_error(on_error)
    sources = table if isinstance(table, Mapping) else {"the": table}
    saved_as = Format(header, quoting, encoding, sheet, quote, rows)
    settings = TableSettings(state, questions, saved_as, id, group, beside or {}, weight_column)
    conversion = Conversion({split: [source] for split, source in sources.items()}, settings)
    made = {}
    for split in sources:
        if_empty = no_records(None, split if isinstance(table, Mapping) else None)
        entries = read_whole(conversion.entries(split), RecordWarnings(from_table=True), on_error, if_empty)
        made[split] = to_dataset(valid(good_entries(entries)))
    return datasets.DatasetDict(made) if isinstance(table, Mapping) else made["the"]
