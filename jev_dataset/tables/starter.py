"""What to say of a table that comes with no questions file: its columns, and a file to start from."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

import yaml

from ..errors import JevError, setting, show
from ..records.values import Json
from .cells import label_text
from .sheets import Wanted
from .sources import Table, TableSource

_ROWS, _COLUMNS, _QUESTIONS = 500, 100, 8


def _leaves(value: Json, path: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    if depth < 6 and isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}{key}.", depth + 1)
    elif depth < 6 and isinstance(value, list) and any(isinstance(item, dict) for item in value):
        yield from _leaves(dict(zip("012", value)), path, depth)
    elif value is not None and (text := label_text(value)):
        yield path[:-1], text


def needs_questions(source: TableSource) -> JevError:
    """The longest texts are taken for the state, and columns whose cells repeat for labels."""
    table, cells = Table(source, Wanted()), defaultdict(list)
    try:
        for _, row in itertools.islice(table, _ROWS):
            for path, text in _leaves(row):
                cells[path].append(text)
    except JevError as error:
        if not cells:
            advice = f"{error.detail}; a table also needs {setting('questions', 'questions.yaml')}".lstrip("; ")
            return JevError(error.cause, advice, error.file, error.line, fatal=True)
    state = max(cells, key=lambda path: sum(map(len, set(cells[path]))), default="COLUMN")
    others = [path for path in cells if path != state]
    repeating = [path for path in others if 1 < len(set(cells[path])) <= len(cells[path]) / 2]
    questions = {path: f"What is the {path}?" for path in (repeating or others[-1:] or ["COLUMN"])[:_QUESTIONS]}
    starter = yaml.safe_dump({"state": state, "questions": questions}, sort_keys=False, allow_unicode=True)
    names = ", ".join(map(show, list(table.columns)[:_COLUMNS]))
    advice = f"Say what they mean in a file like this one, and give it as {setting('questions', 'questions.yaml')}:"
    return JevError(
        "a table needs questions", f"its columns are {names}. {advice}\n\n{starter}", table.name, fatal=True
    )
