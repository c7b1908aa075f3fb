"""`map` and `to_pandas`: records as plain data, without their stored form."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypedDict

import pandas as pd
import pyarrow as pa
from datasets import Dataset, DatasetDict, DatasetInfo, IterableDataset, IterableDatasetDict
from datasets.fingerprint import Hasher
from typing_extensions import Unpack

from ..errors import JevError, checks_keywords, show
from ..io.edited import holds_rows, in_arrow, settled
from ..io.files import from_objects
from ..io.reading import read_entries
from ..reader import Data, Reader, ReadingOptions
from ..records.questions import Question
from ..records.record import FEATURES, FORMAT_VERSION, SCHEMA, Record, Splits, id_of, to_record, to_table
from ..records.values import Json, loads

PlainRecord = dict[str, Any]
Edit = Callable[[PlainRecord], Mapping[str, Any] | Sequence[Mapping[str, Any]] | None]
_RESULT = "the result of `map`"
_COLUMNS = ["id", "source", "state", "question", "type", "instructions", "options", "label", "soft"]


class MapOptions(TypedDict, total=False):
    """The keywords of `Dataset.map` that may be chosen. A stream has no use for them."""

    num_proc: int | None
    keep_in_memory: bool
    load_from_cache_file: bool | None
    cache_file_name: str | None
    writer_batch_size: int | None
    new_fingerprint: str | None
    suffix_template: str
    desc: str | None


def for_split(options: Mapping[str, Any], split: str) -> dict[str, Any]:
    """Return the options with a cache of the split's own, since it would otherwise be given another split's rows."""
    own = dict(options)
    if own.get("cache_file_name"):
        stem, extension = os.path.splitext(own["cache_file_name"])
        own["cache_file_name"] = f"{stem}-{split}{extension}"
    if own.get("new_fingerprint"):
        own["new_fingerprint"] = Hasher.hash([own["new_fingerprint"], str(split)])
    return own


def _results(result: object) -> list[Any]:
    if result is None or isinstance(result, Mapping):
        return [] if result is None else [dict(result)]
    if isinstance(result, list | tuple | Iterator):
        return list(result)
    raise JevError("record is not an object", f"{show(result)}; return a record, a list of records, or None")


def _edit_batch(rows: pa.Table, indices: list[int], function: Edit, version: int) -> pa.Table:
    """Return the edited records of one batch. `version` is there to be part of the cache's key."""
    results = []
    origins = []
    for index, row in zip(indices, rows.to_pylist()):
        try:
            record = to_record(row)
        except JevError as error:
            raise error.at("the input of `map`", index + 1) from None
        result = function(record)
        try:
            items = list(from_objects(_results(result)))
        except JevError as error:
            raise error.at(_RESULT, index + 1) from None
        results += items
        origins += [index + 1] * len(items)
    numbered = (item._replace(line=line) for item, line in zip(results, origins))
    return to_table([entry.record for entry in read_entries(numbered, _RESULT, "jev")])


@checks_keywords
def map_records(data: Data, function: Edit, *, batch_size: int = 1000, **options: Unpack[MapOptions]) -> Splits:
    """Edit records as plain dicts, with the cache, the processes, the progress bar and the streaming of `Dataset.map`.

    Args:
        data: A `Dataset`, a stream, or a dict of either. Anything else is loaded first.
        function: It gets a record, and returns a record, a list of records, or None to drop it.
        options: Those of `Dataset.map`, such as `num_proc`. Each of several splits adds its name to `cache_file_name`.

    Raises:
        JevError: If a result is no valid record. Its `line` is the row that the function was given, from 1.

    >>> data = jev_dataset.load(records, split="train")
    >>> edited = jev_dataset.map(data, lambda record: {**record, "source": "tickets"})
    >>> edited[0]["source"]
    'tickets'
    """
    if isinstance(data, DatasetDict | IterableDatasetDict):
        by_split = type(data)()
        for name, split in data.items():
            try:
                by_split[name] = map_records(split, function, batch_size=batch_size, **for_split(options, name))
            except JevError as error:
                error.file = f"{error.file} on the {name} split"
                error.split = name
                raise
        return by_split
    if not isinstance(data, Dataset | IterableDataset) or not holds_rows(data):
        loaded = Reader(data).load()
        is_one = isinstance(data, Dataset | IterableDataset)
        return map_records(loaded["train"] if is_one else loaded, function, batch_size=batch_size, **options)
    fixed = {"batched": True, "batch_size": batch_size, "with_indices": True, "features": FEATURES}
    fixed["fn_kwargs"] = {"function": function, "version": FORMAT_VERSION}
    rows = in_arrow(data)
    if isinstance(rows, IterableDataset):
        return rows.map(_edit_batch, **fixed).with_format(None)
    if not len(rows):
        return Dataset(SCHEMA.empty_table(), DatasetInfo(data.info.description, features=FEATURES))
    options.setdefault("desc", "Editing")
    return rows.map(_edit_batch, remove_columns=rows.column_names, **fixed, **options).with_format(None)


def _question_rows(record: Record, source: str | None) -> Iterator[list[Any]]:
    shared = [id_of(record.extra), source, loads(record.state)]
    for question in record.questions:
        options: list[Json] = list(question.options)
        if question.type == "score":
            options = [loads(level or "null") for level in question.descriptions]
        elif question.type == "noul":
            options = [False, True]
        right = question.right_option
        label = right if right is None or question.type == "score" else options[right]
        instructions = loads(question.instructions or "null")
        yield [*shared, question.name, question.type, instructions, options, label, question.soft]


@checks_keywords
def to_pandas(data: Data, *, split: str | None = None, **reading: Unpack[ReadingOptions]) -> pd.DataFrame:
    """Return a row for each question, with plain values. Data of several splits also gets the column `split`.

    A `label` is as in a record: a choice's option, a score's place among its levels, or a noul's truth. Where a
    question has `soft`, it is the likeliest one.

    >>> jev_dataset.to_pandas(records)[["question", "type"]].head(2).values.tolist()
    [['team', 'choice'], ['angry', 'noul']]
    """
    splits = Reader(data, split, **reading).load(streaming=True)
    frames = {}
    for name, records in splits.items():
        rows: list[list[Any]] = []
        for table in map(settled, records.with_format("arrow").iter(1000)):
            for row in table.to_pylist():
                questions = [Question(**question) for question in row["questions"]]
                rows += _question_rows(Record(row["state"], questions, row["extra"]), row["source"])
        frames[name] = pd.DataFrame(rows, columns=_COLUMNS, dtype=object)
    if len(frames) == 1:
        return next(iter(frames.values()))
    return pd.concat([frame.assign(split=name) for name, frame in frames.items()], ignore_index=True)
