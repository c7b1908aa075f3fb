"""Other tools' files as rows. Each function reads one kind; the table code does the rest."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..errors import JevError, show
from ..io.files import is_json_or_parquet, is_sheet, split_word
from ..io.sources import display_name, walk
from ..records.values import MAX_RECORD_BYTES, Json, too_large
from .cells import ABSENT, Regions, Votes, cell_at
from .sheets import Rows, Wanted, lines_of

_LABEL = re.compile(r"(?<!\S)__label__(\S+)")
_ENTITY = re.compile(r"\[([^]]+)\](?:\([^)]+\)|\{[^}]+\}|\[\{.*?\}\])")  # Rasa's three ways to mark one
_NLU = re.compile(r"""["']?nlu["']? *:""")
_HEAD = 1 << 16


class Lines(NamedTuple):
    """A column's file, and how many of its lines belong to the tables before and after this one."""

    path: str
    before: int = 0
    after: int = 0


def paths_beside(table: str, beside: Mapping[str, str]) -> dict[str, str]:
    """Return each column's file. `{split}` in its name stands for the word that names the split in the table's."""
    word = split_word(table) or "{split}"
    folder = os.path.dirname(table)
    return {column: os.path.join(folder, name.replace("{split}", word)) for column, name in beside.items()}


def check_sharing(path: str, splits: set[str], tables: Sequence[str]) -> None:
    """Refuse one file for several tables, unless they are of one split and their order is plain."""
    by_number = sorted(tables, key=lambda table: re.sub(r"\d+", lambda number: number[0].zfill(20), table))
    if len(splits) > 1:
        detail = f"it would serve {show(sorted(splits))}; give each its own, with {{split}} in the name under `beside`"
        raise JevError("one file for several splits", detail, display_name(path))
    if list(tables) == sorted(tables) != by_number:
        detail = (
            f"`beside` would give its lines to {show(list(map(display_name, tables)))}; pad their numbers with zeros"
        )
        raise JevError("tables in no clear order", detail, display_name(path))


def with_column(rows: Rows, column: str, lines: Lines, encoding: str | None) -> Rows:
    """Yield the rows with one more cell. Blank lines at the end of the file belong to no row."""
    name = display_name(lines.path)
    count = lines.before
    try:
        with open(lines.path, encoding=encoding or "utf-8-sig") as file:
            texts = itertools.islice(file, lines.before, None)
            for count, (line, row) in enumerate(rows, lines.before + 1):
                if not (text := next(texts, "")):
                    total = count + sum(1 for _ in rows) + lines.after
                    raise JevError("file of another length", f"{count - 1:,} lines for {total:,} rows", name)
                if isinstance(row, Mapping) and column in row:
                    raise JevError("column named twice", f"the table has {show(column)} already", name)
                yield line, {**row, column: text.rstrip("\n")} if isinstance(row, Mapping) else row
            if not lines.after and (more := sum(1 for text in texts if text.strip())):
                raise JevError("file of another length", f"{count + more:,} lines for {count:,} rows", name)
    except UnicodeError:
        raise JevError("bytes that are not UTF-8", "save the file as UTF-8, or set `encoding`", name) from None


def _fasttext(path: str, wanted: Wanted) -> Rows:
    for number, line in enumerate(lines_of(path, wanted.format.encoding), 1):
        if line.strip():
            labels = _LABEL.findall(line)
            text = " ".join(filter(None, map(str.strip, _LABEL.split(line)[::2])))
            yield number, {"text": text, "label": labels if len(labels) > 1 else next(iter(labels), None)}


def _fields(node: yaml.Node | None, path: str) -> dict[str, yaml.Node]:
    """Return the entries of a YAML mapping. A YAML reader would drop the first of two that have one key."""
    fields = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if str(key.value) in fields:
            raise JevError("key given twice", show(key.value), path, key.start_mark.line + 1)
        fields[str(key.value)] = value
    return fields


def _rasa_examples(examples: yaml.Node, source: list[str], path: str) -> Iterator[tuple[int, object]]:
    """Yield each example with its line. A block is read as it was typed, since `>` would join its lines."""
    first = examples.start_mark.line + 1
    if isinstance(examples, yaml.SequenceNode):
        for example in examples.value:
            yield example.start_mark.line + 1, _fields(example, path).get("text", example).value
        return
    is_block = isinstance(examples, yaml.ScalarNode) and examples.style in ("|", ">")
    if not is_block and (not isinstance(examples, yaml.ScalarNode) or examples.end_mark.line >= first):
        raise JevError("examples are not a list", "put each on a line of its own, under `examples: |`", path, first)
    lines = examples.value.split("\n")
    if isinstance(examples, yaml.ScalarNode) and examples.style == ">":
        lines = source[first : examples.end_mark.line + bool(examples.end_mark.column)]
    for number, line in enumerate(map(str.strip, lines), first + is_block):
        if line and not line.startswith("-"):
            raise JevError("example without a dash", f"{show(line)}; Rasa would leave it out", path, number)
        if line:
            yield number, line[1:]


def _rasa(path: str, wanted: Wanted) -> Rows:
    source = list(lines_of(path, wanted.format.encoding))
    try:
        blocks = _fields(yaml.compose("".join(source), yaml.BaseLoader), path).get("nlu")
    except yaml.YAMLError as error:
        raise JevError("broken YAML", " ".join(str(error).split()), path) from None
    for block in blocks.value if isinstance(blocks, yaml.SequenceNode) else ():
        fields = _fields(block, path)
        if "intent" not in fields and fields.keys() & {"synonym", "regex", "lookup"}:
            continue
        if missing := [key for key in ("intent", "examples") if key not in fields]:
            detail = f"it has {show(list(fields))}, and no `{missing[0]}`"
            raise JevError("not an intent with examples", detail, path, block.start_mark.line + 1)
        if unknown := fields.keys() - {"intent", "examples", "metadata"}:
            raise JevError("unknown key", show(min(unknown)), path, block.start_mark.line + 1)
        intent = fields["intent"].value
        examples = list(_rasa_examples(fields["examples"], source, path))
        if not examples:
            raise JevError("intent without examples", show(intent), path, block.start_mark.line + 1)
        for number, text in examples:
            if not isinstance(text, str) or not isinstance(intent, str):
                raise JevError("example is not text", "put it in quotes, or under `examples: |`", path, number)
            yield number, {"text": _ENTITY.sub(r"\1", text).strip(), "intent": intent}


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
    """Return the reader of a local file or folder that says by itself what its states and its labels are."""
    if os.path.isdir(path):
        return Tool(_class_folders, "label")
    if is_json_or_parquet(path) or is_sheet(path) or not os.path.isfile(path):
        return None
    try:
        lines = (line.removeprefix("\xef\xbb\xbf") for line in lines_of(path, "latin-1"))
        if path.lower().endswith((".yml", ".yaml")):
            return Tool(_rasa, "intent") if any(map(_NLU.match, lines)) else None
        head = "".join(itertools.islice(lines, 200))[:_HEAD]
    except (JevError, OSError):
        return None
    is_fasttext = _LABEL.search(head) and not head.lstrip().startswith(("{", "["))
    return Tool(_fasttext, "label") if is_fasttext else None


def _lists(value: Json, path: str = "") -> Iterator[tuple[str, list[Json]]]:
    for key, item in value.items() if isinstance(value, dict) and path.count(".") < 3 else ():
        if isinstance(item, list) and item and isinstance(item[0], dict):
            yield path + key, item
        yield from _lists(item, f"{path}{key}.")


def rows_under_key(document: Json, wanted: Wanted, path: str) -> list[Json] | None:
    """Return the rows in a file that is one JSON object, or None if that object is itself the only row."""
    if key := wanted.format.rows:
        if not isinstance(listed := cell_at(document, key), list):
            raise JevError(
                "no such key", f"`rows` is {show(key)}, and the lists are {show(dict(_lists(document)).keys())}", path
            )
        return listed

    def fits(row: Json) -> bool:
        return all(cell_at(row, name, ABSENT) is not ABSENT for name in wanted.needed[:1])

    if fits(document) and (wanted.needed or ".json" not in Path(path.lower()).suffixes):
        return None
    lists = {key: rows for key, rows in _lists(document) if fits(rows[0])}
    rows: Any = document.items() if isinstance(document, Mapping) else ()
    is_keyed = bool(rows) and all(isinstance(row, Mapping) and fits(row) for _, row in rows)
    if is_keyed and (wanted.needed or (len(rows) > 1 and len(lists) != 1)):
        return [{"key" if "id" in row else "id": key, **row} for key, row in rows]
    if len(lists) > 1:
        raise JevError(
            "several lists fit", f"choose one of {show(list(lists))} with `rows` in the questions file", path
        )
    return next(iter(lists.values()), None)


def _control_value(result: Mapping[str, Any]) -> Json:
    value = (result.get("value") or {}).get(result.get("type"))
    value = [" > ".join(branch) for branch in value] if result.get("type") == "taxonomy" and value else value
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _one_vote(regions: list[Json]) -> Json:
    """Return an annotation's vote. One annotation is one vote, however many regions of the text it marks."""
    if all(value == regions[0] for value in regions):
        return regions[0]
    labels = [label for value in regions for label in (value if isinstance(value, list) else [value])]
    return Regions(label for place, label in enumerate(labels) if label not in labels[:place])


def label_studio_controls(row: Mapping[str, Any]) -> dict[str, Json]:
    """Return what each control of a Label Studio task holds, by its name. Cancelled annotations do not count."""
    controls: dict[str, Votes] = {}
    for annotation in row["annotations"] if isinstance(row.get("annotations"), list) else ():
        counts = isinstance(annotation, dict) and not annotation.get("was_cancelled")
        results = annotation.get("result") if counts else ()
        regions: dict[str, list[Json]] = {}
        for result in results if isinstance(results, list) else ():
            if isinstance(result, dict) and result.get("type") in ("choices", "rating", "number", "taxonomy"):
                regions.setdefault(str(result.get("from_name")), []).append(_control_value(result))
        for name, values in regions.items():
            controls.setdefault(name, Votes()).append(_one_vote(values))
    return {name: votes if len(votes) > 1 else votes[0] for name, votes in controls.items()}
