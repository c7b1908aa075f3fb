"""Other tools' files as rows. Each function reads one kind; the table code does the rest."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..errors import JevError, show
from ..io.names import is_json_or_parquet, is_sheet
from ..io.sources import display_name, walk
from ..records.values import MAX_RECORD_BYTES, Json, too_large
from .cells import ABSENT, Votes, cell_at
from .sheets import Rows, Wanted, lines_of

_LABEL = re.compile(r"(?<!\S)__label__(\S+)")
_ENTITY = re.compile(r"\[([^]]+)\](?:\([^)]+\)|\{[^}]+\}|\[\{.*?\}\])")  # Rasa's three ways to mark one
_HEAD = 1 << 16


def _fasttext(path: str, wanted: Wanted) -> Rows:
    for number, line in enumerate(lines_of(path, wanted.format.encoding), 1):
        if line.strip():
            labels = _LABEL.findall(line)
            text = " ".join(filter(None, map(str.strip, _LABEL.split(line)[::2])))
            yield number, {"text": text, "label": labels if len(labels) > 1 else next(iter(labels), None)}


def _rasa(path: str, wanted: Wanted) -> Rows:
    def field(node: yaml.Node | None, name: str) -> Any:
        pairs = node.value if isinstance(node, yaml.MappingNode) else ()
        return next((value for key, value in pairs if key.value == name), None)

    try:
        blocks = field(yaml.compose("".join(lines_of(path, wanted.format.encoding)), yaml.BaseLoader), "nlu")
    except yaml.YAMLError as error:
        raise JevError("broken YAML", " ".join(str(error).split()), path) from None
    for block in blocks.value if isinstance(blocks, yaml.SequenceNode) else ():
        if (intent := field(block, "intent")) is None:  # a synonym, a regex or a lookup table
            continue
        examples, found = field(block, "examples"), []
        for each in examples.value if isinstance(examples, yaml.SequenceNode) else ():
            found.append((each.start_mark.line + 1, (field(each, "text") or each).value))
        lines = examples.value.split("\n") if isinstance(examples, yaml.ScalarNode) else ()
        for number, line in enumerate(lines, (examples or block).start_mark.line + 2):
            if line.strip() and not line.lstrip().startswith("-"):
                raise JevError("example without a dash", f"{show(line)}; Rasa would leave it out", path, number)
            found += [(number, line.lstrip()[1:])] * bool(line.strip())
        for number, text in found:
            if not isinstance(text, str) or not isinstance(intent.value, str):
                raise JevError("example is not text", "put it in quotes, or under `examples: |`", path, number)
            yield number, {"text": _ENTITY.sub(r"\1", text).strip(), "intent": intent.value}


def _class_folders(path: str, wanted: Wanted) -> Rows:
    files = (
        file for file in walk(path) if os.path.dirname(file) != path and not file.endswith(("Thumbs.db", "desktop.ini"))
    )
    for number, file in enumerate(files, 1):
        name = Path(file).relative_to(path)
        if os.path.getsize(file) > MAX_RECORD_BYTES:
            raise too_large().at(display_name(file))
        text = "".join(lines_of(display_name(file), wanted.format.encoding)).replace("\r\n", "\n")
        yield number, {"id": name.as_posix(), "text": text.rstrip("\n"), "label": name.parts[0]}


class Tool(NamedTuple):
    """Its rows have the column `text`, and class names in the column `label`."""

    read: Callable[[str, Wanted], Rows]
    label: str


def tool_of(path: str) -> Tool | None:
    """The reader of a local file or folder that says by itself what its states and its labels are."""
    if os.path.isdir(path):
        return Tool(_class_folders, "label")
    if is_json_or_parquet(path) or is_sheet(path) or not os.path.isfile(path):
        return None
    try:
        head = "".join(itertools.islice(lines_of(path, "latin-1"), 200))[:_HEAD].removeprefix("\xef\xbb\xbf")
    except (JevError, OSError):
        return None
    if path.lower().endswith((".yml", ".yaml")) and re.search(r"(^|[\r\n])nlu:", head):
        return Tool(_rasa, "intent")
    is_fasttext = _LABEL.search(head) and not head.lstrip().startswith(("{", "["))
    return Tool(_fasttext, "label") if is_fasttext else None


def _lists(value: Json, path: str = "") -> Iterator[tuple[str, list[Json]]]:
    for key, item in value.items() if isinstance(value, dict) and path.count(".") < 3 else ():
        if isinstance(item, list) and item and isinstance(item[0], dict):
            yield path + key, item
        yield from _lists(item, f"{path}{key}.")


def rows_under_key(document: Json, wanted: Wanted, path: str) -> list[Json] | None:
    """The rows in a file that is one JSON object; None if that object is itself the only row."""
    if key := wanted.format.rows:
        if not isinstance(found := cell_at(document, key), list):
            raise JevError(
                "no such key", f"`rows` is {show(key)}, and the lists are {show(dict(_lists(document)).keys())}", path
            )
        return found

    def fits(row: Json) -> bool:
        return all(cell_at(row, name, ABSENT) is not ABSENT for name in wanted.needed[:1])

    if fits(document) and (wanted.needed or ".json" not in Path(path.lower()).suffixes):
        return None
    lists = {key: rows for key, rows in _lists(document) if fits(rows[0])}
    if len(lists) > 1:
        raise JevError(
            "several lists fit", f"choose one of {show(list(lists))} with `rows` in the questions file", path
        )
    return next(iter(lists.values()), None)


def _control_value(result: Mapping[str, Any]) -> Json:
    value = (result.get("value") or {}).get(result.get("type"))
    value = [" > ".join(each) for each in value] if result.get("type") == "taxonomy" and value else value
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def label_studio_controls(row: Mapping[str, Any]) -> dict[str, Json]:
    """What each control of a Label Studio task holds, by its name. Cancelled annotations do not count."""
    found: dict[str, Votes] = {}
    for annotation in row["annotations"] if isinstance(row.get("annotations"), list) else ():
        results = (
            annotation.get("result") if isinstance(annotation, dict) and not annotation.get("was_cancelled") else ()
        )
        for result in results if isinstance(results, list) else ():
            if isinstance(result, dict) and result.get("type") in ("choices", "rating", "number", "taxonomy"):
                found.setdefault(str(result.get("from_name")), Votes()).append(_control_value(result))
    return {name: votes if len(votes) > 1 else votes[0] for name, votes in found.items()}
