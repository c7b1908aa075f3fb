"""What each split of a source is read from, which is files or rows in memory, and the keywords that say how."""

import itertools
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import JevError, pick
from ..io import dialects
from ..io.dialects import SIDE_MAPS
from ..io.files import is_named, is_sheet, read_items
from ..io.outputs import PathLike
from ..io.remote import Token
from ..io.sources import resolve
from ..tables.asking import DefaultQuestions
from ..tables.cells import roots_of
from ..tables.settings import Questions, State
from ..tables.tools import tool_of

_OF_RECORDS = {"state", "questions", "request"}
_OF_DIALECTS = {"request", "question", "type", *SIDE_MAPS}
_TRIED = 20


class ReadingOptions(TypedDict, total=False):
    """How to read the data.

    Attributes:
        questions, state: If the data is a table, what its columns mean, as in `load`.
        dialect: Read every record in this dialect, rather than recognise each.
        on_error: "raise" at the first bad record, or "skip" bad records with a warning that counts them.
        config, data_revision, token: Which part and commit of a Hub data set, and the right to read it.
        num_proc: The number of processes that read and encode.
    """

    questions: PathLike | Questions | None
    state: State | None
    dialect: str | None
    on_error: str
    config: str | None
    data_revision: str | None
    token: Token
    num_proc: int | None


def for_other_data(options: ReadingOptions) -> ReadingOptions:
    """Return the options that also suit a function's second source, such as its examples."""
    shared = ("questions", "state", "token", "on_error")
    return pick(ReadingOptions, {name: value for name, value in options.items() if name in shared})


class Part(NamedTuple):
    """A split's files, or else its rows.

    Attributes:
        is_saved: The rows are mapped from a folder that `save_to_disk` wrote.
        configs: The config of each file, where several configs were joined.
    """

    files: list[str]
    rows: Any = None
    is_saved: bool = False
    configs: Mapping[str, str] = {}


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _one_of(parts: dict[str, Part], split: str) -> Part:
    if len(parts) > 1 and split not in parts:
        raise JevError("no such split", f"the source given for {split!r} has the splits {list(parts)}")
    return parts.get(split) or next(iter(parts.values()))


def parts_of(
    source: Any,
    config: str | None = None,
    revision: str | None = None,
    token: Token = None,
    tables: bool = False,
    left_out: str | None = None,
) -> dict[str, Part]:
    """Return each split's part. `tables` and `left_out` are those of `resolve`."""
    if _is_path(source) and any(os.path.isfile(os.path.join(source, m)) for m in ("dataset_dict.json", "state.json")):
        saved = parts_of(datasets.load_from_disk(os.fspath(source)))
        return {split: part._replace(is_saved=True) for split, part in saved.items()}
    if isinstance(source, Mapping) and "state" in source:
        return {"train": Part([], [source])}
    if isinstance(source, Mapping):
        by_split = {split: parts_of(part, token=token, tables=tables) for split, part in source.items()}
        return {split: _one_of(parts, split) for split, parts in by_split.items()}
    if _is_path(source) or (isinstance(source, list | tuple) and source and _is_path(source[0])):
        parts: dict[str, Part] = {}
        for key, paths in resolve(source, config, revision, token, tables, left_out).items():
            split, _, of_config = key.partition("/")
            before = parts.get(split, Part([]))
            configs = {**before.configs, **dict.fromkeys(paths if of_config else (), of_config)}
            parts[split] = Part(before.files + paths, configs=configs)
        return parts
    return {"train": Part([], source.with_format(None) if isinstance(source, datasets.IterableDataset) else source)}


def with_own_split(parts: dict[str, Part], split: str) -> dict[str, Part] | None:
    """Return the parts with a split for the files that have its name, such as `dev_r1.jsonl`, if there are any."""
    files = [path for part in parts.values() for path in part.files if is_named(path, split)]
    others = {name: [path for path in part.files if path not in files] for name, part in parts.items()}
    configs = {path: config for part in parts.values() for path, config in part.configs.items()}
    regrouped = {name: Part(paths, configs=configs) for name, paths in {**others, split: files}.items() if paths}
    return regrouped if files else None


def _columns(path: str) -> set[str] | None:
    """Return the fields of a local file's first values, or None unless all of them are objects."""
    with open(path, "rb") as file:
        if file.read(4) == b"PAR1":
            try:
                return set(pq.read_schema(file).names)
            except (OSError, pa.ArrowException):
                return None
        file.seek(0)
        columns: set[str] = set()
        for item in itertools.islice(read_items(file), _TRIED):
            if getattr(item.value, "cause", None) == "number that is not finite":  # Python writes those
                item = item._replace(value=json.loads(item.text))
            if not isinstance(item.value, dict):
                return None
            if not _OF_RECORDS.isdisjoint(columns := columns | dialects.with_request(item.value).keys()):
                break
        return columns


def is_table(part: Part, defaults: DefaultQuestions) -> bool:
    """Tell whether a part is an ordinary table: it has none of a record's own fields, or the columns of a
    known table.
    """
    if any(map(is_sheet, part.files)) or (part.files and tool_of(part.files[0])):
        return True
    if isinstance(part.rows, pd.DataFrame):
        columns: set[str] | None = set(part.rows.columns)
    elif isinstance(part.rows, pa.Table | datasets.Dataset):
        columns = set(part.rows.column_names)
    else:
        is_local = bool(part.files) and "://" not in part.files[0]
        columns = _columns(part.files[0]) if is_local else None
    if not columns or "questions" in columns:
        return False
    is_columnar = isinstance(part.rows, pd.DataFrame) or any(path.lower().endswith(".parquet") for path in part.files)
    if defaults.questions and is_columnar and not defaults.table and columns.isdisjoint(_OF_DIALECTS):
        return True
    paths = defaults.table.state_columns if defaults.table else []
    has_known = all(any(root in columns for root, _ in roots_of(path)) for path in paths)
    return _OF_RECORDS.isdisjoint(columns) or (has_known and paths not in ([], ["state"]))
