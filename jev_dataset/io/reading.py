"""From a file's values to validated records, in whichever dialect each is written."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..errors import JevError, setting, show, warn
from ..records.record import Record, RecordParser, id_in
from ..records.values import MAX_QUESTIONS, MAX_RECORD_BYTES, Json, JsonObject, rounding, too_deep, too_large
from . import dialects
from .dialects import DIALECTS
from .files import Item, from_objects

Asking = Callable[[JsonObject], JsonObject]


class Entry(NamedTuple):
    """One record of a file, or the reason why it is none."""

    file: str
    line: int
    text: str
    result: Record | JevError
    repeated_keys: tuple[str, ...] = ()
    rounded: tuple[str, ...] = ()
    stored_size: int = 0

    @property
    def size(self) -> int:
        return len(self.text) or self.stored_size

    @property
    def record(self) -> Record:
        if isinstance(self.result, JevError):
            raise self.result
        return self.result


def check_dialect(dialect: str | None) -> None:
    if dialect is not None and dialect not in DIALECTS:
        raise ValueError(f"{setting('dialect')} must be one of {', '.join(DIALECTS)}, not {dialect!r}")


def _groups(items: Iterable[Item], dialect: str | None) -> Iterator[tuple[list[Item], bool]]:
    """Yield the items of each record, and whether they are one-question rows."""
    group: list[Item] = []
    key = None
    size = 0
    refused = False
    for item in items:
        is_row = dialect in (None, "rows") and (
            isinstance(item.value, dict) if dialect else dialects.is_row(item.value)
        )
        try:
            own_key = dialects.row_group(item.value) if is_row else None
        except JevError as error:
            item = item._replace(value=error)
            is_row = False
            own_key = None
        if own_key is None or own_key != key:
            if group:
                yield group, True
            group = []
            size = 0
            refused = False
        key = own_key
        if not is_row:
            yield [item], False
        elif not refused:
            group.append(item)
            size += len(item.text)
            if len(group) > MAX_QUESTIONS or size > MAX_RECORD_BYTES:  # refused now, and its other rows passed over
                yield group, True
                group = []
                refused = True
    if group:
        yield group, True


def read_entries(
    items: Iterable[Item], file: str, dialect: str | None = None, asking: Asking | None = None
) -> Iterator[Entry]:
    """Yield an entry for each record. Bad records come as errors, for the caller to raise, skip or list.

    `asking` adds questions that are kept elsewhere to each record.
    """
    check_dialect(dialect)
    parse_canonical = RecordParser()
    parse = RecordParser(dialects.read_kev_question) if dialect in (None, "kev") else parse_canonical
    for group, are_rows in _groups(items, dialect):
        line, text, value, canonical, repeated, rounded = group[0]
        result: Record | JevError
        try:
            if are_rows:
                text = "\n".join(item.text for item in group)
                repeated = tuple(key for item in group for key in item.repeated_keys)
                rounded = tuple(number for item in group for number in item.rounded)
                if len(text) > MAX_RECORD_BYTES:
                    raise too_large()
                result = parse(dialects.read_rows([item.value for item in group]))
            elif isinstance(value, JevError):
                raise value
            elif not isinstance(value, dict):
                raise JevError("record is not an object", show(value))
            else:
                if type(value.get("questions")) is not dict and dialect != "jev":
                    value = dialects.reshape(value)
                value = asking(value) if asking else value
                result = parse_canonical(value) if canonical else parse(dialects.read_side_maps(value, dialect))
        except RecursionError:
            result = too_deep().at(file, line)
        except JevError as error:
            lines = {dialects.row_name(item.value, index): item.line for index, item in enumerate(group) if are_rows}
            for problem in (error, *error.others):
                problem.at(file, lines.get(problem.question or "", line))
            result = error.with_traceback(None)
            result.id = id_in(value) if isinstance(value, dict) else result.id
        yield Entry(file, line, text, result, repeated, rounded)


def noting_changes(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Yield the same entries, with a warning at the first repeated JSON key and at the first rounded number."""
    noted = noted_number = False
    for entry in entries:
        if entry.repeated_keys and not noted:
            noted = True
            place = f"{entry.file}, line {entry.line}: the key {show(entry.repeated_keys[0])}"
            warn(f"{place} is given twice, and its last value is read. `jev-dataset validate` lists all such keys.")
        if entry.rounded and not noted_number:
            noted_number = True
            warn(f"{entry.file}, line {entry.line}: {rounding(entry.rounded[0])}. `jev-dataset validate` lists more.")
        yield entry


def valid(entries: Iterable[Entry]) -> Iterator[tuple[Record, int]]:
    """Return each record with its size as text; the first bad one is raised."""
    return ((entry.record, entry.size) for entry in entries)


def parse_objects(
    values: Iterable[Json], name: str = "records", asking: Asking | None = None
) -> Iterator[tuple[Record, int]]:
    return valid(read_entries(from_objects(values), name, asking=asking))
