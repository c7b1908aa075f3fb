"""The Arrow schema that every record is stored in."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import TypeAlias

import pyarrow as pa
from datasets import Dataset, DatasetDict, DatasetInfo, Features, IterableDataset, IterableDatasetDict, List, Value

from .record import FORMAT_VERSION, KEY_COLUMNS, Record, keys_of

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
