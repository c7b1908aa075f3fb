"""`from_table`: a record for each row of an ordinary table."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import datasets
import yaml

from ..errors import JevError, show
from ..io.files import Item, from_objects
from ..io.reading import Entry, read_entries, valid
from ..io.skips import check_on_error, good_entries
from ..records.schema import to_dataset
from ..records.values import Json, JsonObject
from .columns import Column
from .sources import Table, TableSource

Questions: TypeAlias = Mapping[str, Json] | Sequence[str]
_RESERVED = ("state", "questions", "assets", "jev_format")


def _record(row: JsonObject, state: str | Sequence[str], columns: list[Column], used: set[str]) -> JsonObject:
    cells = {name: row.get(name) for name in ([state] if isinstance(state, str) else state)}
    if all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells.values()):
        raise JevError("no state", f"{show(state)} is empty")
    questions: JsonObject = {}
    for column in columns:
        try:
            for name, question in column.questions(row):
                if questions.setdefault(name, question) is not question:
                    raise JevError("question asked twice", show(name))
        except JevError as error:
            raise error.at(question=column.name) from None
    others = {f"column {key}" if key in _RESERVED else key: cell for key, cell in row.items() if key not in used}
    return {**others, "state": cells[state] if isinstance(state, str) else cells, "questions": questions}


def _entries(table: Table, state: str | Sequence[str], columns: list[Column]) -> Iterator[Entry]:
    def items() -> Iterator[Item]:
        for line, row in table:
            try:
                (item,) = from_objects([_record(row, state, columns, set(table.wanted))])
            except JevError as error:
                yield Item(line, "", error)
            else:
                yield item._replace(line=line)

    return read_entries(items(), table.name, "jev")


def table_entries(
    tables: Mapping[str, TableSource], state: str | Sequence[str] | None, questions: Questions
) -> dict[str, Iterator[Entry]]:
    """Each split's records. A first pass over all splits gives them the same options."""
    if not state or not questions:
        raise ValueError("name the column or columns of the state, and at least one question")
    if not isinstance(questions, Mapping):
        questions = dict.fromkeys([questions] if isinstance(questions, str) else questions)
    columns = [Column(name, spec) for name, spec in questions.items()]
    shown = [state] if isinstance(state, str) else list(state)
    labels = [name for column in columns for name in column.columns]
    if leaked := set(shown) & set(labels):
        raise ValueError(f"{sorted(leaked)} would be both a label and part of the state")
    opened = {split: Table(source, shown + labels, f"{split} table") for split, source in tables.items()}
    for table in opened.values():
        for line, row in table:
            for column in columns:
                column.observe(row, table.name, line)
    first = next(iter(opened.values()))
    for column in columns:
        try:
            column.settle(first.categories.get(column.columns[0]), column.columns[0] in first.ordered)
        except JevError as error:
            raise error.at(first.name) from None
    return {split: _entries(table, state, columns) for split, table in opened.items()}


def from_table(
    table: TableSource | Mapping[str, TableSource],
    state: str | Sequence[str],
    questions: Questions,
    on_error: str = "raise",
) -> datasets.Dataset | datasets.DatasetDict:
    """Make a jev data set from ordinary data. docs/tables.md has every setting.

    Args:
        table: A CSV, JSON Lines or Parquet file, a DataFrame, a `Dataset`, a list of dicts, or a dict of splits.
        state: The column that is the state, or a list of columns that make it an object.
        questions: Question name → its instructions, or its settings; or just a list of label columns.
        on_error: "raise", or "skip" bad rows with a warning that counts them.

    Returns:
        A `Dataset`, or a `DatasetDict` for a dict of splits. Other columns are kept as extra fields.

    >>> rows = [{"text": "Where is it?", "team": "shipping"}, {"text": "Refund me!", "team": "billing"}]
    >>> data = jev_dataset.from_table(rows, state="text", questions={"team": "Which team?"})
    >>> jev_dataset.to_record(data[0])["questions"]["team"]["label"]
    'shipping'
    """
    check_on_error(on_error)
    splits = table_entries(table if isinstance(table, Mapping) else {"the": table}, state, questions)
    made = datasets.DatasetDict(
        {split: to_dataset(valid(good_entries(entries, on_error))) for split, entries in splits.items()}
    )
    return made if isinstance(table, Mapping) else made["the"]


class _TextLoader(yaml.BaseLoader):
    """Leaves `no` and `007` as text, reads a bare null as nothing, and refuses a repeated key."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null") else node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Json]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a key is given twice", problem_mark=node.start_mark)
        return mapping


def read_questions(path: str) -> tuple[str | list[str] | None, Questions]:
    """The `state` and the `questions` of a YAML file. A file without those two keys is just the questions."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            found = yaml.load(file, _TextLoader)
    except UnicodeDecodeError:
        raise JevError("bytes that are not UTF-8", "save the file as UTF-8", path) from None
    except yaml.YAMLError as error:
        raise JevError("broken YAML", " ".join(str(error).split()), path) from None
    if not isinstance(found, dict) or "questions" not in found:
        return None, found
    if unknown := set(found) - {"state", "questions"}:
        raise JevError("unknown setting", f"{show(sorted(unknown))}; the file holds `state` and `questions`", path)
    return found.get("state"), found["questions"]
