"""One record: validated into the stored form, with the Arrow schema of that, and back to the canonical one."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
from datasets import Dataset, DatasetDict, DatasetInfo, Features, IterableDataset, IterableDatasetDict, List, Value

from ..errors import JevError, show
from .questions import Question, as_text, canonical_question, parse_question
from .values import MAX_QUESTIONS, Json, JsonObject, checked_dumps, encode, loads, too_deep

FORMAT_VERSION = 2
KEY_COLUMNS = ("id", "source", "group")
_CORE_COLUMNS = ("state", "questions", "extra", "jev_format")
_MEMO_BYTES = 4 << 20
_SHORT_TEXT = 1 << 14  # letters; a longer text is folded in pieces, to spare memory
_WHOLE_WORDS = re.compile(r"\S.{0,65536}\S*", re.DOTALL)  # split one by one, since words take ten times a text's memory
BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\u200c\u200d\u2060\ufeff"
Split: TypeAlias = Dataset | IterableDataset
Splits: TypeAlias = Split | DatasetDict | IterableDatasetDict
FEATURES = Features(
    {
        "id": Value("string"),
        "source": Value("string"),
        "group": Value("string"),
        "state": Value("string"),
        "questions": List(
            {
                "name": Value("string"),
                "type": Value("string"),
                "instructions": Value("string"),
                "options": List(Value("string")),
                "descriptions": List(Value("string")),
                "label": Value("int32"),
                "soft": List(Value("float64")),
                "teacher": List(Value("float64")),
                "extra": Value("string"),
            }
        ),
        "extra": Value("string"),
        "jev_format": Value("int8"),
    }
)
SCHEMA = FEATURES.arrow_schema
QUESTION_TYPE = SCHEMA.field("questions").type.value_type
_TABLE_ROWS = 1000
_TABLE_BYTES = 16 << 20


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


class Keys(NamedTuple):
    """The text of a record's columns `id`, `source` and `group`. Its `extra` keeps their JSON types and order."""

    id: str | None = None
    source: str | None = None
    group: str | None = None


def damaged(what: str) -> JevError:
    advice = "A stock `map` sees the stored form; edit records with `jev_dataset.map`, which gives them as plain dicts"
    return JevError("damaged rows", f"{what}. {advice}")


def check_version(version: Json) -> None:
    if version is None:
        raise damaged("a row has no format version")
    if version not in range(1, FORMAT_VERSION + 1):
        detail = f"{show(version)}; this release reads up to version {FORMAT_VERSION}, so upgrade jev-dataset"
        raise JevError("unknown format version", detail, fatal=True)


def _text(value: Json) -> str | None:
    return None if value is None else as_text(value)


def keys_of(extra: str | None, first_question_extra: str | None = None) -> Keys:
    """Return a record's key columns. A record that names no source has that of its first question."""
    if extra is None and first_question_extra is None:
        return _NO_KEYS
    fields = loads(extra or "{}")
    source = _source_in(fields) or source_of(first_question_extra)
    group = group_of(extra)
    return Keys(_text(id_in(fields)), source or None, _text(fields.get("group") if group is None else group))


def edited_extra(extra: str | None, first_question_extra: str | None, columns: Mapping[str, Any]) -> str | None:
    """Return a record's `extra` with the columns that were added to its row, and with the key columns that differ.

    A null in an added column adds nothing, since joining data sets fills the gaps with nulls.
    """
    keys = keys_of(extra, first_question_extra)._asdict()
    changes = {name: value for name, value in columns.items() if value != keys.get(name)}
    if not changes:
        return extra
    fields = loads(extra) if extra else {"state": None, "questions": None}
    names = {
        "id": next((key for key in fields if key.lower() == "id"), "id"),
        "source": "src" if "src" in fields and "source" not in fields else "source",
        "group": next((key for key in fields if key.lower() == "group_id"), "group_id"),
    }
    if keys["group"] is not None and group_of(extra) is None:
        names["group"] = "group"
    for name, value in changes.items():
        if value is None:
            fields.pop(names[name], None)
        else:
            fields[names.get(name, name)] = value
    return checked_dumps(fields, 1) if len(fields) > 2 else None


_NO_KEYS = Keys()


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

    A column that was added becomes a field. The data set may have any format, but those of numpy and torch
    have already rounded weights to 32 bits.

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
        row = {name: _unformatted(value) for name, value in row.items()}
    check_version(row["jev_format"])
    try:
        questions = [Question(**question) for question in row["questions"]]
        others = {name: row[name] for name in row if name not in _CORE_COLUMNS}
        extra = edited_extra(row["extra"], questions[0].extra if questions else None, others)
        return Record(row["state"], questions, extra).canonical()
    except JevError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise damaged(f"a row is not in the stored form ({error})") from None


def digest(data: bytes) -> int:
    """Return a hash of 63 bits, so that 5 million distinct values collide about once in a million files."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big") >> 1


def state_digest(state: str) -> int:
    """Return a digest that is equal for states that differ at most in the order of their keys, which would still leak
    across a split.
    """
    return digest(msgspec.json.encode(loads(state), order="sorted") if state[0] in "{[" else state.encode())


def _folded(value: Json) -> Json:
    if isinstance(value, str) and len(value) < _SHORT_TEXT:
        return " ".join(unicodedata.normalize("NFKC", value).casefold().split())
    if isinstance(value, str):
        pieces = (unicodedata.normalize("NFKC", piece[0]).casefold() for piece in _WHOLE_WORDS.finditer(value))
        return " ".join(" ".join(piece.split()) for piece in pieces)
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
    if not extra or '"group_id"' not in extra.lower():
        return None
    fields = loads(extra)
    meta = fields["_meta"] if isinstance(fields.get("_meta"), dict) else {}
    groups = (value for level in (fields, meta) for key, value in level.items() if key.lower() == "group_id")
    return next((value for value in groups if not is_blank(value)), None)


def source_of(extra: str | None) -> str:
    """Return where a record or a question says that it comes from, given its `extra`; empty if it does not say."""
    return _source_in(loads(extra)) if extra and ('"source"' in extra or '"src"' in extra) else ""


def _source_in(fields: Mapping[str, Any]) -> str:
    source = fields.get("source", fields.get("src"))
    if source is None and isinstance(meta := fields.get("_meta"), dict):
        source = meta.get("source")
    return "" if source is None else as_text(source)


def id_of(extra: str | None) -> Json:
    """Return a record's `id`, which a table's header may spell in any case, or None if it has none."""
    fields = loads(extra) if extra and '"id"' in extra.lower() else {}
    return id_in(fields)


def id_in(fields: Mapping[str, Any]) -> Json:
    return fields["id"] if "id" in fields else fields.get("ID", fields.get("Id"))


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


def to_table(records: Sequence[Record]) -> pa.Table:
    """Return records as Arrow. Each distinct question crosses from Python once; Arrow makes the copies."""
    questions = list(chain.from_iterable(record.questions for record in records))
    identities = list(map(id, questions))
    distinct = list(dict(zip(identities, questions)).values())
    indices = pa.array(identities, pa.uint64()).dictionary_encode().indices
    offsets = pa.array(accumulate((len(record.questions) for record in records), initial=0), pa.int32())
    keys = [keys_of(record.extra, record.questions[0].extra if record.questions else None) for record in records]
    columns = [
        *(pa.array([of_record[place] for of_record in keys], pa.string()) for place in range(len(KEY_COLUMNS))),
        pa.array([record.state for record in records], pa.string()),
        pa.ListArray.from_arrays(offsets, pa.array(distinct, QUESTION_TYPE).take(indices)),
        pa.array([record.extra for record in records], pa.string()),
        pa.array([FORMAT_VERSION] * len(records), pa.int8()),
    ]
    return pa.Table.from_arrays(columns, schema=SCHEMA)


def in_parts(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield the same records, in tables that are bounded in bytes too."""
    for table in tables:
        if len(table) > 1 and table.nbytes > _TABLE_BYTES:
            yield from in_parts([table.slice(0, len(table) // 2), table.slice(len(table) // 2)])
        else:
            yield table


class TableBuffer:
    """Collects records into tables of bounded size."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._size = 0

    def add(self, record: Record, size: int) -> bool:
        """Take a record and its size as text, and say whether the buffer is now full."""
        self.records.append(record)
        self._size += size
        return len(self.records) >= _TABLE_ROWS or self._size >= _TABLE_BYTES

    def take(self) -> pa.Table:
        records = self.records
        self.records = []
        self._size = 0
        return to_table(records)


def to_tables(sized_records: Iterable[tuple[Record, int]]) -> Iterator[pa.Table]:
    buffer = TableBuffer()
    for record, size in sized_records:
        if buffer.add(record, size):
            yield buffer.take()
    if buffer.records:
        yield buffer.take()


def to_dataset(sized_records: Iterable[tuple[Record, int]]) -> Dataset:
    """Return records in memory. They are named by their bytes, since `datasets` would pickle them to find a name."""
    table = pa.concat_tables(list(to_tables(sized_records)) or [SCHEMA.empty_table()])
    content = hashlib.blake2b(digest_size=16)
    for batch in table.to_batches():
        content.update(batch.serialize())
    return Dataset(table, DatasetInfo(features=FEATURES), fingerprint=content.hexdigest())
