"""One record: validated into the stored form, and back to the canonical one."""

import hashlib
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

from ..errors import JevError, show
from .labels import as_text
from .questions import Question, canonical_question, parse_question
from .values import MAX_QUESTIONS, Json, JsonObject, checked_dumps, encode, loads, too_deep

FORMAT_VERSION = 1
_MEMO_BYTES = 4 << 20
BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\u200c\u200d\u2060\ufeff"


class Record(NamedTuple):
    state: str
    questions: list[Question]
    extra: str | None

    @property
    def source(self) -> str:
        return source_of(self.extra) or source_of(self.questions[0].extra)

    def canonical(self) -> dict[str, Any]:
        record = {} if self.extra is None else loads(self.extra)
        record["state"] = loads(self.state)
        record["questions"] = {question.name: canonical_question(question) for question in self.questions}
        return record


def check_version(version: Json) -> None:
    if version != FORMAT_VERSION:
        detail = f"{show(version)}; this release reads version {FORMAT_VERSION}, so upgrade jev-dataset"
        raise JevError("unknown format version", detail, fatal=True)


def _unformatted(value: Any, field: str = "") -> Any:
    """Return a value as Python's own types. Other formats hold arrays, write a null as NaN, and make labels floats."""
    if isinstance(value, Mapping):
        return {key: _unformatted(item, key) for key, item in value.items()}
    if "float32" in str(getattr(value, "dtype", "")):  # the shortest decimals, so that 0.1 stays 0.1
        value = np.asarray(value).astype(str).astype(float)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return [_unformatted(item) for item in value]
    if value is pd.NA or value != value:
        return None
    return int(value) if field == "label" and value is not None else value


def to_record(row: Any) -> dict[str, Any]:
    """Return the canonical record of one row of a loaded data set, with its order, JSON types and extra fields.

    The data set may have any format. Those of numpy and torch have already rounded weights to 32 bits.

    >>> jev_dataset.to_record(jev_dataset.load(records)["train"][0]) == records[0]
    True
    """
    if isinstance(row, pa.Table | pd.DataFrame):
        if len(row) != 1:
            raise ValueError(f"to_record takes one row, not {len(row)}")
        row = row.to_pylist()[0] if isinstance(row, pa.Table) else row.iloc[0]
    if "jev_format" not in row:
        raise JevError("not a row of a jev data set", f"its columns are {show(list(row))}")
    if type(row["jev_format"]) is not int or isinstance(row, pd.Series):
        row = {name: _unformatted(row[name]) for name in ("state", "questions", "extra", "jev_format")}
    check_version(row["jev_format"])
    return Record(row["state"], [Question(**question) for question in row["questions"]], row["extra"]).canonical()


def digest(data: bytes) -> int:
    """Return a hash of 63 bits, so that 5 million distinct values collide about once in a million files."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big") >> 1


def state_digest(state: str) -> int:
    """Return a digest that is equal for states that differ at most in the order of their keys, which would still leak
    across a split.
    """
    return digest(msgspec.json.encode(loads(state), order="sorted") if state[0] in "{[" else state.encode())


def _folded(value: Json) -> Json:
    if isinstance(value, str):
        return " ".join(unicodedata.normalize("NFKC", value).casefold().split())
    if isinstance(value, dict):
        return {key: _folded(item) for key, item in value.items()}
    return list(map(_folded, value)) if isinstance(value, list) else value


def copy_digest(state: str) -> int:
    """Return a digest that is equal for copies: states that differ at most in letter case, spacing, Unicode form or the
    order of keys.

    Models store these digests, so the rule can never change.
    """
    return digest(msgspec.json.encode(_folded(loads(state)), order="sorted"))


def is_blank(value: Json) -> bool:
    """Tell whether a state or a cell holds nothing but nulls, spaces and invisible characters."""
    if isinstance(value, dict | list):
        return all(map(is_blank, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, str) and not value.strip(BLANKS))


def group_of(extra: str | None) -> Json:
    """Return a record's `group_id`, in any letter case, or its `_meta.group_id`.

    None if it has none, or a blank one.
    """
    fields = loads(extra) if extra and '"group_id"' in extra.lower() else {}
    meta = fields["_meta"] if isinstance(fields.get("_meta"), dict) else {}
    groups = (value for level in (fields, meta) for key, value in level.items() if key.lower() == "group_id")
    return next((value for value in groups if not is_blank(value)), None)


def source_of(extra: str | None) -> str:
    """Return where a record or a question says that it comes from, given its `extra`; empty if it does not say."""
    fields = loads(extra) if extra and ('"source"' in extra or '"src"' in extra) else {}
    source = fields.get("source", fields.get("src"))
    if source is None and isinstance(meta := fields.get("_meta"), dict):
        source = meta.get("source")
    return "" if source is None else as_text(source)


def id_of(extra: str | None) -> Json:
    """Return a record's `id`, which a table's header may spell in any case, or None if it has none."""
    fields = loads(extra) if extra and '"id"' in extra.lower() else {}
    return id_in(fields)


def id_in(fields: Mapping[str, Any]) -> Json:
    return next((fields[key] for key in ("id", "ID", "Id") if key in fields), None)


class RecordParser:
    """Validates records. Most data sets ask the same questions of every state, so each is validated once.

    Args:
        adapt: Rewrites a question of another dialect before it is validated.
    """

    def __init__(self, adapt: Callable[[Json], Json] = lambda question: question) -> None:
        self._adapt = adapt
        self._memo: dict[bytes, Question] = {}
        self._memo_bytes = 0

    def __call__(self, value: JsonObject) -> Record:
        state = value.get("state")
        questions = value.get("questions")
        if state is None:
            raise JevError("no state", f"the record's fields are {show(list(value))}")
        if value.get("assets"):
            raise JevError("unsupported assets", "images in 'assets' are not supported")
        if not questions:
            raise JevError("no questions", f"the record's fields are {show(list(value))}")
        if not isinstance(questions, dict):
            raise JevError("questions are not an object", f"{show(questions)}; key each question by its name")
        if len(questions) > MAX_QUESTIONS:
            raise JevError("too many questions", f"{len(questions):,}; the limit is {MAX_QUESTIONS:,}")
        try:
            known = self._memo.get
            parsed = [known(encode(item)) or self._parse(item) for item in questions.items()]
        except RecursionError:
            raise too_deep() from None
        except JevError:
            raise self._problems(questions) from None
        extra = None
        if list(value) != ["state", "questions"]:
            extra = checked_dumps({**value, "state": None, "questions": None}, 1)
        return Record(checked_dumps(state, 2), parsed, extra)

    def _problems(self, questions: JsonObject) -> JevError:
        problems = []
        for item in questions.items():
            try:
                self._parse(item)
            except JevError as error:
                problems.append(error)
        problems[0].others = problems[1:]
        return problems[0]

    def _parse(self, item: tuple[str, Json]) -> Question:
        try:
            question = parse_question(item[0], self._adapt(item[1]))
        except JevError as error:
            raise error.at(question=item[0]) from None
        if self._memo_bytes > _MEMO_BYTES:
            self._memo.clear()
            self._memo_bytes = 0
        key = encode(item)
        self._memo[key] = question
        self._memo_bytes += len(key)
        return question
