"""What a table's cells hold: one cell's value, and what the first pass finds in a question's columns."""

import ast
import base64
import datetime
import math
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from ..errors import JevError, show
from ..records.questions import as_text
from ..records.values import MAX_OPTIONS, Json, JsonObject, loads

ABSENT: Any = object()
_NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][+-]?0?[0-9])?")  # so that "007" stays a name
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*" """.strip()
_ITEM = re.compile(rf"(?:np\.\w+\()?({_QUOTED}|[+-]?\d+\.?\d*(?:e[+-]?\d+)?|True|False|None|nan)\)?(?:\s*,\s*|\s+|$)")
_NOT_AVAILABLE = ("n/a", "nan", "na", "<na>")
_FORMULA_ERROR = re.compile(r"#N/A|#NAME\?|#(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC|ERROR)!|Err:5\d\d", re.IGNORECASE)


def plain(cell: Any) -> Json:
    """Return a cell as JSON. A missing value is None, bytes are base64, and whatever else JSON lacks is its text."""
    if isinstance(cell, str):
        return str(cell)
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, dict):
        return {as_text(plain(key)): plain(item) for key, item in cell.items()}
    if isinstance(cell, list | tuple | set | frozenset):
        return [plain(item) for item in (sorted(cell, key=str) if isinstance(cell, set | frozenset) else cell)]
    if cell is None or cell is pd.NA or cell is pd.NaT or (isinstance(cell, float) and math.isnan(cell)):
        return None
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    if isinstance(cell, bytes | bytearray):
        return base64.b64encode(cell).decode()
    return cell if isinstance(cell, int) or (isinstance(cell, float) and math.isfinite(cell)) else str(cell)


def number_in(text: str) -> float | None:
    text = unicodedata.normalize("NFKC", text)
    return float(text) if _NUMBER.fullmatch(text) else None


def look_of(label: str) -> str:
    """Return a form that is equal for labels that a reader would take for one."""
    folded = unicodedata.normalize("NFKC", label).casefold()
    return " ".join(folded.rstrip(". \u3002").split()) or folded


def is_not_available(label: str) -> bool:
    return look_of(label) in _NOT_AVAILABLE or is_dash(label) or is_formula_error(label)


def is_formula_error(label: str) -> bool:
    """Tell whether a spreadsheet saved this text for a formula that failed."""
    return bool(_FORMULA_ERROR.fullmatch(label))


def is_dash(label: str) -> bool:
    return label in ("-", "--", "\u2013", "\u2014")


def label_text(cell: Json) -> str:
    """Return a cell as a label. pandas turns a column of integers with a gap into floats, so 3.0 is "3"."""
    return as_text(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def _printed_list(text: str) -> list[Json] | None:
    """Read python's or numpy's way to print a list. numpy has no commas, and Python itself would read ['a' 'b'] as
    'ab'.
    """
    inside = text[1:-1].strip()
    at = 0
    items = list[Json]()
    if text[0] + text[-1] not in ("[]", "()", "{}") or (text[0] != "[" and not inside.startswith(("'", '"'))):
        return None
    while at < len(inside):
        if not (item := _ITEM.match(inside, at)):
            return None
        items.append(None if item[1] == "nan" else ast.literal_eval(item[1]))
        at = item.end()
    return items


def unpacked(cell: Json) -> Json:
    """Return the list or object that a text spells, as JSON or as pandas saves one; any other cell as it is."""
    if not isinstance(cell, str) or not (text := cell.strip()).startswith(("[", "{", "(")):
        return cell
    try:
        return loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of backslashes that escape nothing
            if (items := _printed_list(text)) is not None:
                return items
            return plain(ast.literal_eval(text)) if text.lstrip("[").startswith("{'") else cell
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell


def bracketed(text: str) -> list[str] | None:
    """Return the labels in a text such as `[late, torn]`, which has no quotes."""
    brackets = re.fullmatch(r"""\s*\[([^][{}'"]*)\]\s*""", text)
    return [part.strip() for part in brackets[1].split(",")] if brackets else None


class Votes(list[Json]):
    """Several raters' cells in one place."""


class Regions(list[Json]):
    """The different labels that one rater gave to parts of one text."""


def roots_of(path: str) -> Iterator[tuple[str, str | None]]:
    """Yield each key that a dotted path could start with, the longest first, and the rest of the path."""
    yield path, None
    yield from ((path[:at], path[at + 1 :]) for at in range(len(path) - 1, 0, -1) if path[at] == ".")


def cell_at(value: Json, path: str, default: Json = None) -> Json:
    """Return the field at a path such as `votes.0.desk` or `messages.-1.content`. A key that holds dots itself wins."""
    if isinstance(value, dict) and path in value:
        return value[path]
    value = unpacked(value)
    for key, rest in roots_of(path):
        if isinstance(value, Mapping) and key in value:
            inner = value[key]
        elif isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", key) and -len(value) <= int(key) < len(value):
            inner = value[int(key)]
        else:
            continue
        if (cell := inner if rest is None else cell_at(inner, rest, ABSENT)) is not ABSENT:
            return cell
    return default


def _share(cell: Json) -> float | None:
    number = number_in(cell.strip()) if isinstance(cell, str) else cell if isinstance(cell, int | float) else None
    return float(number) if number is not None and 0 <= number <= 1 else None


def shares_in(cells: list[Json]) -> list[float] | None:
    """Return the numbers of a vector, each from 0 to 1, or None for any other list."""
    shares = [share for cell in cells if (share := _share(cell)) is not None]
    return shares if len(shares) == len(cells) else None


class Survey:
    """
    Attributes:
        counts, places: How often each label was seen, and the file and line where it first was.
        lengths: The lengths of the lists, as long as each holds only numbers from 0 to 1; otherwise None.
        not_ids: Some list repeats a number or has a fraction, so it cannot be a list of class ids.
        most_true: The most cells of one row that say 1 or yes.
        sum_to_one: Every list is a distribution.
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.places: dict[str, tuple[str, int]] = {}
        self.lengths: set[int] | None = set()
        self.has_lists = self.has_fractions = self.not_ids = False
        self.sum_to_one = True
        self.most_true = 0

    def add_row(self, truths: list[int | None]) -> None:
        self.most_true = max(self.most_true, truths.count(1))

    def add_list(self, items: list[Json]) -> None:
        self.has_lists = True
        if self.lengths is None or (shares := shares_in(items)) is None:
            self.lengths = None
            return
        self.lengths.add(len(shares))
        self.not_ids |= len(set(shares)) < len(shares) or any(0 < share < 1 for share in shares)
        self.sum_to_one &= abs(sum(shares) - 1) < 0.02

    def add(self, label: str, place: tuple[str, int], may_be_rating: bool) -> None:
        labels = [label]
        if label not in self.counts and (number := number_in(label)) is not None and not number.is_integer():
            self.has_fractions = True
            if may_be_rating and len(self.counts) > 64:  # of mean ratings, only the range matters
                labels = [str(int(number // 1)), str(int(number // 1) + 1)]
        for text in labels:
            self.counts[text] += 1
            self.places.setdefault(text, place)
        if len(self.counts) > MAX_OPTIONS:
            raise JevError("too many options", f"over {MAX_OPTIONS:,} different cells, such as {show(label)}")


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


def _items(value: Json, path: str) -> list[Json]:
    """Return a list's items. `datasets` stores a list of objects as one object of lists, which is turned back."""
    if isinstance(value, Mapping) and value and all(isinstance(cells, list) for cells in value.values()):
        return list(_side_by_side({key: cells for key, cells in value.items() if isinstance(cells, list)}))
    if value is not None and value != "" and not isinstance(value, list):
        raise JevError("`each` is not a list", f"{show(path)} holds {show(value)}")
    return value if isinstance(value, list) else []


def _side_by_side(lists: Mapping[str, list[Json]]) -> Iterator[JsonObject]:
    if len(set(map(len, lists.values()))) > 1:
        raise JevError("lists of different lengths", show({name: len(items) for name, items in lists.items()}))
    return (dict(zip(lists, cells)) for cells in zip(*lists.values()))


def _within(scope: JsonObject, value: Json, path: str, whole: str) -> Iterator[JsonObject]:
    """Yield the scopes at `path` inside `value`, through whatever lists are on the way."""
    value = unpacked(value)
    if isinstance(value, list):
        for item in value:
            yield from _within({**scope, **item} if isinstance(item, Mapping) else scope, item, path, whole)
        return
    key, rest = next((root for root in roots_of(path) if isinstance(value, Mapping) and root[0] in value), ("", None))
    if not key or not isinstance(value, Mapping):
        raise JevError("no such column", f"`each` is {show(whole)}, and {show(value)} has no {show(path)}")
    inner = unpacked(value[key])
    if rest is not None:
        yield from _within({**scope, **inner} if isinstance(inner, Mapping) else scope, inner, rest, whole)
        return
    for item in _items(inner, whole):
        yield {**scope, key: item, whole: item, **(item if isinstance(item, Mapping) else {})}


def scopes_of(row: JsonObject, each: list[str]) -> list[JsonObject]:
    """Return the row once for each item, with the item's fields over those of whatever holds it."""
    if not each:
        return [row]
    if len(each) == 1:
        return list(_within(row, row, each[0], each[0]))
    if missing := [path for path in each if cell_at(row, path, ABSENT) is ABSENT]:
        raise JevError("no such column", f"`each` names {show(missing)}")
    lists = {path: _items(unpacked(cell_at(row, path)), path) for path in each}
    by_last_key = ({path.rpartition(".")[2]: item[path] for path in each} | item for item in _side_by_side(lists))
    return [{**row, **item} for item in by_last_key]
