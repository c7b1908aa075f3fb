"""The questions file: which columns are the state and the questions, and how to read the table."""

import codecs
import os
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from typing import Any, TypeAlias

import yaml

from ..errors import JevError, show
from ..io.outputs import PathLike
from ..records.questions import OTHER_NAMES, as_text, truth
from ..records.values import Json, JsonObject, parse_json
from .cells import label_text, look_of, number_in

_KEYS = ("column", "columns", "type", "instructions", "criteria", "start", "separator", "one_hot")
_SHAPE_KEYS = ("votes", "raters", "best", "each", "rename", "weight_column", "placeholders")
OWN_KEYS = ("instructions_column", "criteria_column", "criteria_columns")  # of a question that each row words itself
_TYPES = ("choice", "score", "noul", "multi")
Questions: TypeAlias = Mapping[str, Json] | Sequence[Json]
State: TypeAlias = str | Sequence[str]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+|\d+", look_of(re.sub("(?<=[a-z])(?=[A-Z])", " ", name))))


def _suggests(column: str, option: str) -> bool:
    """Tell whether a column's name holds an option's words, ends in the option, or abbreviates it, as `pos` does."""
    look = look_of(option)
    is_near = (
        len(word) > 2 and look.startswith(word) or len(look) > 2 and word.endswith(look) for word in _words(column)
    )
    return set() < _words(option) <= _words(column) or any(is_near)


def _names_in(value: Any) -> list[str]:
    return list(map(str, value)) if isinstance(value, list | tuple) else [] if value is None else [str(value)]


class ColumnSettings:
    """One entry of `questions`, as it was given. `row_columns` are the settings by which each row words it."""

    def __init__(self, name: str, spec: Any) -> None:
        def refuse(cause: str, detail: str) -> JevError:
            return JevError(cause, detail, question=name)

        spec = {"instructions": spec} if isinstance(spec, str) and spec else spec or {}
        if not isinstance(spec, Mapping) or set(spec) - {*_KEYS, *OWN_KEYS, *_SHAPE_KEYS}:
            raise refuse(
                "unknown setting", f"{show(spec)}; the settings are {', '.join(_KEYS + OWN_KEYS + _SHAPE_KEYS[:-1])}"
            )
        self.name = name
        self.instructions = name if spec.get("instructions") is None else spec["instructions"]
        self.votes = _names_in(spec.get("votes"))
        self.best = None if spec.get("best") is None else str(spec["best"])
        self.weight_column = None if spec.get("weight_column") is None else str(spec["weight_column"])
        self.each = _names_in(spec.get("each"))
        self.placeholders = _names_in(spec.get("placeholders"))  # the columns that the instructions name
        self.has_raters = bool(truth(spec.get("raters")))
        self.columns = _names_in(spec.get("columns") or spec.get("column") or self.votes or self.best or name)
        if self.votes and self.columns != self.votes:
            raise refuse("wrong setting", "`votes` takes the place of `column`, so give only one of them")
        kind = str(spec.get("type") or "").strip().lower()
        self.kind = OTHER_NAMES.get(kind, kind) or None
        if self.kind not in (None, *_TYPES):
            raise refuse("unknown type", f"{show(spec['type'])} is not one of {', '.join(_TYPES)}")
        self.criteria = spec.get("criteria")
        self.separator = spec.get("separator")
        if not isinstance(self.criteria, dict | list | None):
            raise refuse("criteria of the wrong shape", f"{show(self.criteria)} is not a list or an object")
        self.start = None if spec.get("start") is None else number_in(label_text(spec["start"]))
        self.numbers_are_texts = spec.get("start") == "text"
        if self.start is None and spec.get("start") is not None and not self.numbers_are_texts:
            raise refuse("start is not a number", show(spec["start"]))
        self.kind = self.kind or ("multi" if self.separator else None)
        self._read_renames(spec.get("rename") or {})
        self.names = [as_text(name) for name in self.criteria or ()]
        self.row_columns = {key: spec[key] for key in OWN_KEYS if spec.get(key)}
        if not all(isinstance(value, list if key.endswith("s") else str) for key, value in self.row_columns.items()):
            raise refuse(
                "wrong setting",
                f"{show(self.row_columns)}; `criteria_columns` is a list, and the others are one column",
            )
        self.one_hot = bool(truth(spec.get("one_hot")))

    def _read_renames(self, renames: Any) -> None:
        """Take the names under which the model is to know the classes. `criteria` may list the old or the new ones."""
        if not isinstance(renames, Mapping) or not all(isinstance(new, str) and new for new in renames.values()):
            detail = f"`rename` gives a class its new name, as in {{neg: negative}}, not {show(renames)}"
            raise JevError("wrong setting", detail, question=self.name)
        self.renames: dict[str, str] = {label_text(old): new for old, new in renames.items()}
        self._by_look = {look_of(old): new for old, new in self.renames.items()}
        if chained := [new for new in self.renames.values() if self.renames.get(new, new) != new]:
            raise JevError("wrong setting", f"`rename` has {show(chained[0])} on both sides", question=self.name)
        if self.renames and isinstance(self.criteria, dict):
            self.criteria = {self.renamed(name): text for name, text in self.criteria.items()}
        elif self.renames and self.criteria:
            self.criteria = [self.renamed(name) if isinstance(name, str) else name for name in self.criteria]

    def renamed(self, name: str) -> str:
        """Return a class's new name. An old one counts in any letter case, as labels do."""
        return self.renames.get(name) or self._by_look.get(look_of(name), name) if self.renames else name

    def option_named(self, name: str, options: list[str]) -> str:
        """Return the option that a column or a key is named for, in any letter case; or else the name itself."""
        name = self.renamed(name)
        alike = [name] if name in options else [option for option in options if look_of(option) == look_of(name)]
        return alike[0] if len(alike) == 1 else name

    def options_of_columns(self, options: list[str]) -> list[str]:
        """Return the option that each of the columns stands for: by name if all have one, and otherwise by place.

        A column's place is refused if its name suggests another.
        """
        named = [self.option_named(column, options) for column in self.columns]
        if set(named) <= set(options) or len(named) != len(options):
            return named
        for name, own in zip(named, options):
            hinted = [option for option in options if option not in named and _suggests(name, option)]
            if (suggested := [name] if name in options else hinted) and own not in suggested:
                detail = f"{show(name)} is in the place of {show(own)}, and its name suggests {show(suggested[0])}"
                advice = "List the columns in the options' order, or give each its option's name with `rename`"
                raise JevError("ambiguous column", f"{detail}. {advice}", question=self.name)
        return options

    @property
    def has_own_options(self) -> bool:
        return bool(self.row_columns.keys() - {"instructions_column"})

    @property
    def has_own_keys(self) -> bool:
        """Tell whether only the keys of an object of votes can name the options."""
        return len(self.votes) == 1 and not self.criteria and self.kind != "noul"

    @property
    def varies(self) -> bool:
        """Tell whether each row words the question itself."""
        return bool(self.row_columns or self.each or self.placeholders or self.has_own_keys)

    @property
    def inputs(self) -> list[str]:
        """Return the columns that word the question."""
        return [name for value in self.row_columns.values() for name in _names_in(value)] + self.placeholders

    def settings(self) -> JsonObject:
        """Return what was settled, as settings that give the same question on any table."""
        settled = {"columns": self.columns, "type": self.kind, "instructions": self.instructions}
        start = "text" if self.numbers_are_texts else self.start
        optional = {"criteria": self.criteria, "start": start, "separator": self.separator}
        shapes = {"one_hot": self.one_hot, "votes": self.votes, "raters": self.has_raters, "best": self.best}
        shapes |= {"each": self.each, "rename": self.renames, "placeholders": self.placeholders}
        shapes |= {"weight_column": self.weight_column}
        optional |= {key: value or None for key, value in shapes.items()}
        return {**settled, **self.row_columns, **{key: value for key, value in optional.items() if value is not None}}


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
