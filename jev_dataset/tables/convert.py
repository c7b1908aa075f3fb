"""`from_table`: a record for each row of an ordinary table."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import datasets

from ..errors import JevError, show, warn
from ..io.doubts import Doubts
from ..io.files import Item, from_objects
from ..io.reading import Entry, read_entries, valid
from ..io.skips import check_on_error, good_entries
from ..records.record import id_in
from ..records.schema import to_dataset
from ..records.values import Json, JsonObject
from .cells import ABSENT, cell_at, roots_of
from .columns import Column
from .own_options import OwnOptions
from .settings import Format, Questions, State, TableSettings
from .sheets import Wanted
from .sources import Table, TableSource

Labels = Literal["needed", "optional", "ignored"]
Unknown = Literal["raise", "add", "note"]
_RESERVED = ("state", "questions", "assets", "jev_format")


def state_in(row: JsonObject, state: State) -> Json:
    cells = {name: cell_at(row, name) for name in ([state] if isinstance(state, str) else state)}
    if all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells.values()):
        raise JevError("no state", f"{show(state)} is empty")
    return (
        cells[state] if isinstance(state, str) else {name: "" if cell is None else cell for name, cell in cells.items()}
    )


def columns_of(questions: Questions) -> list[Column]:
    if isinstance(questions, Mapping):
        columns = [Column(name, spec) for name, spec in questions.items()]
        return [
            OwnOptions(column.name, questions[column.name])
            if column.row_columns.keys() - {"instructions_column"}
            else column
            for column in columns
        ]
    if not all(isinstance(name, str) for name in questions):
        raise JevError("wrong setting", "a table's `questions` are keyed by name, or are a list of its label columns")
    return [Column(str(name), None) for name in ([questions] if isinstance(questions, str) else questions)]


def questions_alone(questions: Questions) -> JsonObject:
    """Return the jev questions that a table's settings give, where those say what the options are."""
    columns = columns_of(questions)
    for column in columns:
        if column.row_columns:
            raise JevError("no fixed question", "each row words it", question=column.name)
        column.settle(None, False)
    return {name: question for column in columns for name, question in column.questions({})}


class Conversion:
    """The tables of each split, as records. Making one takes a first pass, which gives all splits the same options.

    Args:
        labels: "optional" lets a label column be missing, as long as the settings say what its options are.
            "ignored" also leaves the labels unread, for a job that only answers.
        unknown: What becomes of a label that is none of the options: an error, a new option, or a note in its question.
    """

    def __init__(
        self,
        sources: Mapping[str, Sequence[TableSource]],
        settings: TableSettings,
        labels: Labels = "needed",
        unknown: Unknown = "raise",
    ) -> None:
        if not settings.state or not settings.questions:
            raise ValueError("name the column or columns of the state, and at least one question")
        self.state = settings.state
        self.columns = columns_of(settings.questions)
        shown = settings.state_columns
        labelled = [name for column in self.columns for name in column.columns]
        inputs = [name for column in self.columns for name in column.inputs]
        self._used = {*shown, *labelled, *inputs}
        self._reads_labels = labels != "ignored"
        self._keys = {field: name for field, name in (("id", settings.id), ("group_id", settings.group)) if name}
        optional = [*labelled, *self._keys.values()]
        wanted = Wanted(shown + inputs + optional * (labels == "needed"), optional, settings.format)
        is_settled = [
            column.kind == "noul" or column.criteria or isinstance(column, OwnOptions) for column in self.columns
        ]
        observed = [column for column, settled in zip(self.columns, is_settled) if self._reads_labels or not settled]
        self.tables = {
            split: [Table(source, wanted, f"{split} table") for source in parts] for split, parts in sources.items()
        }
        tables = [table for parts in self.tables.values() for table in parts]
        for table in tables:
            for line, row in table:
                for column in observed:
                    column.observe(row, table.name, line)
            inside = [
                name for name in labelled if name not in table.columns for root, _ in roots_of(name) if root in shown
            ]
            if leaked := {*inside, *set(shown) & set(labelled)}:
                raise ValueError(f"{sorted(leaked)} would be both a label and part of the state")
        for column in self.columns:
            first = column.columns[0]
            categories = list({name: None for table in tables for name in table.categories.get(first, ())})
            try:
                column.names_classes = first == tables[0].named_classes
                column.settle(categories, first in tables[0].ordered)
                if unknown != "raise":
                    column.allow_unknown(unknown == "add")
            except JevError as error:
                raise error.at(tables[0].name) from None
            if (
                len(column.names) > 1
                and not column.one_hot
                and set(column.names) <= tables[0].columns.keys() - self._used
            ):
                advice = (
                    f"If they hold each row's own options, give `criteria_columns: [{', '.join(column.names[:8])}]`"
                )
                warn(f"Question {show(column.name)}: its options name columns that no model sees. {advice}.")
        self.settled = replace(settings, questions={column.name: column.settings() for column in self.columns})

    def _record(self, row: JsonObject) -> JsonObject:
        state = state_in(row, self.state)
        questions = JsonObject()
        for column in self.columns:
            try:
                for name, question in column.questions(row, self._reads_labels):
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
                    dict(column.questions(row))
            except JevError:
                return False
            if not labelled:
                return False
        return True

    def _items(self, table: Table) -> Iterator[Item]:
        for line, row in table:
            try:
                (item,) = from_objects([self._record(row)])
            except JevError as error:
                item = Item(line, "", error)
            if isinstance(item.value, JevError):
                item.value.at(*table.place_of(line, row))
                item.value.id = cell_at(row, self._keys["id"]) if "id" in self._keys else id_in(row)
            yield item._replace(line=line)

    def entries(self, split: str) -> Iterator[Entry]:
        for table in self.tables[split]:
            yield from read_entries(self._items(table), table.name, "jev")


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
) -> datasets.Dataset | datasets.DatasetDict:
    """Make a jev data set from ordinary data. docs/tables.md has every setting.

    Args:
        table: A CSV, Excel, JSON or Parquet file, a DataFrame, a `Dataset`, a list of dicts, or a dict of splits.
        state: The column that is the state, or a list of columns that make it an object.
        questions: Question name → its instructions, or its settings; or just a list of label columns.
        on_error: "raise", or "skip" bad rows with a warning that counts them.
        header, quoting, encoding, sheet, quote, rows: How the file was saved.
        id, group: The columns that name each row, and the rows that a split keeps together.

    Returns:
        A `Dataset`, or a `DatasetDict` for a dict of splits. Other columns are kept as extra fields.

    >>> rows = [{"text": "Where is it?", "team": "shipping"}, {"text": "Refund me!", "team": "billing"}]
    >>> data = jev_dataset.from_table(rows, state="text", questions={"team": "Which team?"})
    >>> jev_dataset.to_record(data[0])["questions"]["team"]["label"]
    'shipping'
    """
    check_on_error(on_error)
    sources = table if isinstance(table, Mapping) else {"the": table}
    settings = TableSettings(state, questions, Format(header, quoting, encoding, sheet, quote, rows), id, group)
    conversion = Conversion({split: [source] for split, source in sources.items()}, settings)
    made = {}
    for split in sources:
        entries = Doubts(from_table=True).watching(good_entries(conversion.entries(split), on_error))
        made[split] = to_dataset(valid(entries))
    return datasets.DatasetDict(made) if isinstance(table, Mapping) else made["the"]
