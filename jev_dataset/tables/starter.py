"""What to say of a table that comes with no questions file: its columns, and a file to start from."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import yaml

from ..errors import JevError, setting, show
from ..records.values import Json
from .cells import label_text
from .sheets import Wanted
from .sources import Table, TableSource
from .tools import label_studio_controls

_ROWS = 500
_COLUMNS = 100
_QUESTIONS = 8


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


def needs_questions(source: TableSource) -> JevError:
    """Return the error for a table that nothing describes, with a questions file to start from.

    Texts that nearly every row has are taken for the state, and columns whose cells repeat for labels.
    """
    table = Table(source, Wanted())
    cells = defaultdict(list)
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
    filled = [path for path in cells if len(cells[path]) >= 0.9 * max(map(len, cells.values()))]
    longest = max(filled, key=lambda path: sum(map(len, set(cells[path]))), default="COLUMN")
    state = [path for path in filled if path == longest or _is_prose(cells[path])] or [longest]
    others = [path for path in cells if path not in state and (path in filled or not _is_prose(cells[path]))]
    repeating = [path for path in others if 1 < len(set(cells[path])) <= len(cells[path]) / 2]
    questions = {path: f"What is the {path}?" for path in (repeating or others[-1:] or ["COLUMN"])[:_QUESTIONS]}
    style: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": 1000}
    starter = yaml.safe_dump({"state": state}, default_flow_style=None, **style) if len(state) > 1 else ""
    starter += yaml.safe_dump({**({} if starter else {"state": longest}), "questions": questions}, **style)
    names = ", ".join(map(show, list(table.columns)[:_COLUMNS]))
    advice = f"Say what they mean in a file like this one, and give it as {setting('questions', 'questions.yaml')}:"
    return JevError(
        "a table needs questions", f"its columns are {names}. {advice}\n\n{starter}", table.name, fatal=True
    )
