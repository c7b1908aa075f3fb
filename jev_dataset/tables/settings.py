"""The questions file: which columns are the state and the questions, and how to read the table."""

import codecs
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from typing import Any, TypeAlias

import yaml

from ..errors import JevError, show
from ..io.outputs import PathLike
from ..records.values import Json, parse_json

Questions: TypeAlias = Mapping[str, Json] | Sequence[Json]
State: TypeAlias = str | Sequence[str]


@dataclass(frozen=True)
class Format:
    """How one file was saved. docs/tables.md describes each setting."""

    header: Sequence[str] | None = None
    quoting: str | None = None
    encoding: str | None = None
    sheet: str | int | None = None
    quote: str | None = None
    rows: str | None = None

    def __post_init__(self) -> None:
        names = isinstance(self.header, list | tuple) and self.header and all(isinstance(n, str) for n in self.header)
        if self.header is not None and not names:
            raise JevError("wrong setting", f"`header` is a list of column names, not {show(self.header)}")
        if self.quoting not in (None, "none", "minimal"):
            raise JevError("wrong setting", f"`quoting` is none or minimal, not {show(self.quoting)}")
        if self.quote is not None and not (isinstance(self.quote, str) and len(self.quote) == 1 and self.quote.strip()):
            raise JevError("wrong setting", f"`quote` is one character, not {show(self.quote)}")
        if not isinstance(self.rows, str | None):
            raise JevError("wrong setting", f"`rows` is the key that holds the rows, not {show(self.rows)}")
        try:
            codecs.encode("", self.encoding or "utf-8").decode(self.encoding or "utf-8")
        except (LookupError, TypeError):
            raise JevError("wrong setting", f"`encoding` is {show(self.encoding)}, which Python lacks") from None


@dataclass(frozen=True)
class TableSettings:
    """Without a `state`, the questions are jev questions, to be asked of records that hold only their state."""

    state: State | None
    questions: Questions
    format: Format = field(default_factory=Format)
    id: str | None = None
    group: str | None = None
    beside: Mapping[str, str] = field(default_factory=dict)
    weight_column: str | None = None

    @property
    def state_columns(self) -> list[str]:
        return [self.state] if isinstance(self.state, str) else list(self.state or ())

    def to_dict(self) -> dict[str, Json]:
        given = {**vars(self.format), "id": self.id, "group": self.group, "beside": dict(self.beside) or None}
        given["weight_column"] = self.weight_column
        given = {name: value for name, value in given.items() if value is not None}
        return {**given, "state": self.state, "questions": self.questions}


class TextLoader(yaml.BaseLoader):
    """Leaves `no` and `007` as text, and refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Json]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a key is given twice", problem_mark=node.start_mark)
        return mapping


class _SettingsLoader(TextLoader):
    """It also reads a bare null as nothing."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null") else node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Json]:
        mapping = super().construct_mapping(node, deep)
        for key, value in node.value:
            if key.value in ("separator", "quote") and mapping[key.value] is None:
                problem = f"`{key.value}` is empty; a sign such as # needs quotes around it"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=value.start_mark)
        return mapping


def read_settings(path: str) -> Json:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return parse_json(file.read()) if path.lower().endswith(".json") else yaml.load(file, _SettingsLoader)
    except UnicodeDecodeError:
        raise JevError("bytes that are not UTF-8", "save the file as UTF-8") from None
    except yaml.YAMLError as error:
        raise JevError("broken YAML", " ".join(str(error).split())) from None


def _is_task(content: Mapping[str, Any], unknown: set[str], known: list[str]) -> bool:
    """Tell whether a file describes a task, and has whole jev questions among other keys. A typing slip is not that."""
    asked = content["questions"]
    specs = asked.values() if isinstance(asked, Mapping) else [None]
    is_whole = all(isinstance(spec, Mapping) and "type" in spec for spec in specs)
    is_slip = any(get_close_matches(str(key).lower(), known, cutoff=0.75) for key in unknown)
    return is_whole and "state" not in content and not is_slip


def _from_content(content: Any) -> TableSettings:
    """Read the content of a questions file. Content without the key `questions` is just the questions."""
    if not isinstance(content, Mapping) or "questions" not in content:
        content = {"questions": content}
    of_format = [setting.name for setting in fields(Format)]
    known = ["state", "questions", "id", "group", "beside", "weight_column", *of_format]
    unknown = set(content) - set(known)
    if unknown and not _is_task(content, unknown, known):
        raise JevError("unknown setting", f"{show(sorted(unknown))}; the settings are {', '.join(known)}")
    state = content.get("state")
    questions = content["questions"]
    if not questions or not isinstance(questions, Mapping | Sequence):
        raise JevError("no questions", "name at least one under `questions`")
    if not all(isinstance(name, str) for name in (state if isinstance(state, list | tuple) else [state or ""])):
        raise JevError("wrong setting", f"`state` is a column or a list of columns, not {show(state)}")
    if wrong := [name for name in ("id", "group", "weight_column") if not isinstance(content.get(name), str | None)]:
        raise JevError("wrong setting", f"`{wrong[0]}` is one column, not {show(content[wrong[0]])}")
    beside = content.get("beside") or {}
    names = beside.values() if isinstance(beside, Mapping) else [None]
    if not all(isinstance(name, str) and name and os.path.basename(name) == name for name in names):
        raise JevError("wrong setting", f"`beside` names a file in the table's folder for a column, not {show(beside)}")
    saved_as = Format(**{name: content.get(name) for name in of_format})
    return TableSettings(
        state, questions, saved_as, content.get("id"), content.get("group"), beside, content.get("weight_column")
    )


def settings_of(questions: PathLike | Questions, state: State | None = None) -> TableSettings:
    """Read the settings from a YAML or JSON file, or from the same content in Python. `state` overrides the file's."""
    if not isinstance(questions, str | os.PathLike):
        is_whole = isinstance(questions, Mapping) and ("state" in questions or not state)
        settings = _from_content(questions if is_whole else {"questions": questions})
    else:
        try:
            settings = _from_content(read_settings(os.fspath(questions)))
        except JevError as error:
            raise error.at(os.fspath(questions)) from None
    return replace(settings, state=state or settings.state)
