"""The Arrow schema that every record is stored in."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain

import pyarrow as pa
from datasets import Features, List, Value

from .records import FORMAT_VERSION, Record

FEATURES = Features(
    {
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
_QUESTION = SCHEMA.field("questions").type.value_type
_TABLE_ROWS = 1000
_TABLE_BYTES = 16 << 20


def to_table(records: Sequence[Record]) -> pa.Table:
    """Records as Arrow. Each distinct question crosses from Python once; Arrow makes the copies."""
    questions = list(chain.from_iterable(record.questions for record in records))
    identities = list(map(id, questions))
    distinct = list(dict(zip(identities, questions)).values())
    indices = pa.array(identities, pa.uint64()).dictionary_encode().indices
    offsets = pa.array(accumulate((len(record.questions) for record in records), initial=0), pa.int32())
    columns = [
        pa.array([record.state for record in records], pa.string()),
        pa.ListArray.from_arrays(offsets, pa.array(distinct, _QUESTION).take(indices)),
        pa.array([record.extra for record in records], pa.string()),
        pa.array([FORMAT_VERSION] * len(records), pa.int8()),
    ]
    return pa.Table.from_arrays(columns, schema=SCHEMA)


def to_tables(sized_records: Iterable[tuple[Record, int]]) -> Iterator[pa.Table]:
    """Tables of bounded size, from records paired with their size as text."""
    batch: list[Record] = []
    total = 0
    for record, size in sized_records:
        batch.append(record)
        total += size
        if len(batch) >= _TABLE_ROWS or total >= _TABLE_BYTES:
            yield to_table(batch)
            batch, total = [], 0
    if batch:
        yield to_table(batch)
