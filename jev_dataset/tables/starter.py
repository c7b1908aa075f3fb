"""What to say of a table that comes with no questions file: its columns, and a file to start from."""

import itertools
import re
import string
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import yaml

from ..errors import JevError, setting, show
from ..records.values import Json
from .cells import label_text, unpacked
from .sheets import Wanted
from .sources import Table, TableSource
from .tools import label_studio_controls

_ROWS = 500
_COLUMNS = 100
_QUESTIONS = 8
_COUNTED = re.compile(r"(.*\D)\d{1,2}|(.*[-_ ]|op|)[A-Ha-h]|(.*[a-z])[A-H]")
_OPTIONS = re.compile(r"opt|choice|ans|ending|candidate|sol|alternative", re.IGNORECASE)
_LABEL = re.compile(r"label|answer|correct|gold|target", re.IGNORECASE)
_SOLUTION = re.compile(r"solution|support|answer", re.IGNORECASE)
_REASON = re.compile(
    r"rational|expla[in]|reason|justif|critique|thought|(?<![a-z])(why|cot)(?![a-z])"
    r"|(annotat|rater|reviewer|label|judge|gold)[a-z]*[-_ .]?(note|comment|feedback)",
    re.IGNORECASE,
)


class _Dumper(yaml.SafeDumper):
    """It writes a list on one line."""

    def represent_sequence(self, tag: str, sequence: Iterable[Any], flow_style: object = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, True)


def _leaves(value: Json, path: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    if depth < 6 and isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}{key}.", depth + 1)
    elif depth < 6 and isinstance(value, list) and any(isinstance(item, dict) for item in value):
        yield from _leaves(dict(zip("012", value)), path, depth)
    elif value is not None and (text := label_text(value)):
        yield path[:-1], text


def _is_prose(texts: list[str]) -> bool:
    """Tell whether cells are prose.

    They have several words each, and more different ones than labels have. The first text of a pair often comes thrice.
    """
    words = sum(len([word for word in text.split() if word[0].isalpha()]) for text in texts)
    return words >= 3 * len(texts) and (len(set(texts)) > 0.5 * len(texts) or len(set(texts)) > 100)


def _option_columns(cells: dict[str, list[str]]) -> list[str]:
    """Return the columns of texts whose names differ only in their last letter or number."""
    families = defaultdict(list)
    for path, texts in cells.items():
        if (match := _COUNTED.fullmatch(path)) and len(set(texts)) > min(2, len(texts) / 2):
            families[match[match.lastindex or 0]].append(path)
    return max((paths for paths in families.values() if len(paths) > 1), key=len, default=[])


def _names_a_place(label: str, options: list[str], names: list[str]) -> bool:
    places = [*map(str, range(-1, len(options) + 1)), *string.ascii_uppercase[: len(options)]]
    return label.upper() in places or label in options or label in names


class _Quiz(NamedTuple):
    label: str
    settings: dict[str, Any]
    option_columns: list[str]


def _own_options(cells: dict[str, list[str]]) -> _Quiz | None:
    """Return how to read the table, if each row seems to bring its own options."""
    shapes: list[tuple[dict[str, Any], list[str], list[list[str]]]] = []
    for path, texts in cells.items():
        lists = [options for text in texts if isinstance(options := unpacked(text), list) and len(options) > 1]
        if len(lists) == len(texts) and _OPTIONS.search(path):
            shapes.append(({"criteria_column": path}, [path], [list(map(label_text, options)) for options in lists]))
    if columns := _option_columns(cells):
        rows = itertools.zip_longest(*map(cells.__getitem__, columns), fillvalue="")
        if len(columns) > 2 or _OPTIONS.search(columns[0]) or len(columns[0]) == 1:
            shapes.append(({"criteria_columns": columns}, columns, list(map(list, rows))))
    for settings, columns, offered in shapes:
        others = [path for path in cells if path not in columns and len(cells[path]) == len(offered)]
        fitting = [path for path in others if all(map(_names_a_place, cells[path], offered, itertools.repeat(columns)))]
        if fitting:
            return _Quiz(max(fitting, key=lambda path: bool(_LABEL.search(path))), settings, columns)
    return None


def needs_questions(source: TableSource) -> JevError:
    """Return the error for a table that nothing describes, with a questions file to start from.

    Texts that nearly every row has are taken for the state, and columns whose cells repeat for labels.
    """
    table = Table(source, Wanted())
    cells: dict[str, list[str]] = defaultdict(list)
    try:
        for _, row in itertools.islice(table, _ROWS):
            for path, text in _leaves(
                {key: row[key] for key in row if key != "annotations" or not label_studio_controls(row)}
            ):
                cells[path].append(text)
    except JevError as error:
        if not cells:
            advice = f"{error.detail}; a table also needs {setting('questions', 'questions.yaml')}".lstrip("; ")
            return JevError(error.cause, advice, error.file, error.line, fatal=True)
    quiz = _own_options(cells)
    if quiz:
        cells = {path: texts for path, texts in cells.items() if path not in (quiz.label, *quiz.option_columns)}
    prose = [path for path in cells if _is_prose(cells[path])]
    reasons = [path for path in (cells if quiz else prose) if _REASON.search(path) or (quiz and _SOLUTION.search(path))]
    reasons = reasons if quiz or reasons != prose else []  # the only text is the state, whatever its name
    cells = {path: texts for path, texts in cells.items() if path not in reasons}
    filled = [path for path in cells if len(cells[path]) >= 0.9 * max(map(len, cells.values()))]
    longest = max(filled, key=lambda path: sum(map(len, set(cells[path]))), default="COLUMN")
    state = [path for path in filled if path == longest or _is_prose(cells[path])] or [longest]
    others = [path for path in cells if path not in state and (path in filled or not _is_prose(cells[path]))]
    repeating = [path for path in others if 1 < len(set(cells[path])) <= len(cells[path]) / 2]
    questions: dict[str, Any] = {
        path: f"What is the {path}?" for path in (repeating or others[-1:] or ["COLUMN"])[:_QUESTIONS]
    }
    if quiz:
        questions = {quiz.label: {"instructions": "Which answer is right?", **quiz.settings}}
    style: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": 1000}
    starter = yaml.safe_dump({"state": state}, default_flow_style=None, **style) if len(state) > 1 else ""
    starter += yaml.dump({**({} if starter else {"state": longest}), "questions": questions}, None, _Dumper, **style)
    if reasons:
        starter += f"# Left out, since they may give the answer away: {show(reasons)}\n"
    names = ", ".join(map(show, list(table.columns)[:_COLUMNS]))
    advice = f"Say what they mean in a file like this one, and give it as {setting('questions', 'questions.yaml')}:"
    return JevError(
        "a table needs questions", f"its columns are {names}. {advice}\n\n{starter}", table.name, fatal=True
    )
