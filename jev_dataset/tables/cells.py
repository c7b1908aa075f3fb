"""What one cell holds: a number, a list or an object saved as text, or a nested field."""

import ast
import base64
import datetime
import math
import re
import unicodedata
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from ..records.labels import as_text
from ..records.values import Json, loads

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
