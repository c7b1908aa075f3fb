"""`load`: any source of records, as a `DatasetDict`."""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import datasets
import pyarrow as pa
from datasets.utils.file_utils import xopen

from .builder import JevConfig
from .errors import JevError
from .files import from_batches, from_objects, read_items
from .reading import Entry, read_entries, valid
from .records import check_version
from .schema import FEATURES, to_tables
from .skips import Skips
from .sources import Token, display_name, resolve


def _holds_records(source: Any) -> bool:
    if isinstance(source, Mapping):
        return any(_holds_records(part) for part in source.values())
    if isinstance(source, list | tuple):
        return not source or not isinstance(source[0], str | os.PathLike)
    return not isinstance(source, str | os.PathLike)


def _saved(source: Any) -> Any:
    """The data set in a folder that `save_to_disk` wrote; any other source as it is."""
    marks = ("dataset_dict.json", "state.json")
    if isinstance(source, str | os.PathLike) and any(os.path.isfile(os.path.join(source, mark)) for mark in marks):
        return datasets.load_from_disk(os.fspath(source))
    return source


def _pick(splits: Mapping[str, Any], split: str | None) -> dict[str, Any]:
    if split is not None and split not in splits:
        raise JevError("no such split", f"{split!r} is not one of {list(splits)}")
    return {name: part for name, part in splits.items() if split in (None, name)}


def _in_memory(source: Any) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return {"train": [source]} if "state" in source else source
    return {"train": source}


def _object_entries(part: Any, name: str, dialect: str | None) -> Iterator[Entry]:
    if isinstance(part, datasets.Dataset):
        items = from_batches(part.features.arrow_schema, part.with_format("arrow").iter(256))
    else:
        items = from_objects(part)
    return read_entries(items, f"{name} records", dialect)


def _file_entries(files: list[str], dialect: str | None, token: Token) -> Iterator[Entry]:
    for path in files:
        remote = "://" in path
        with (
            xopen(path, "rb", download_config=datasets.DownloadConfig(token=token))
            if remote
            else open(path, "rb") as file
        ):
            yield from read_entries(read_items(file), display_name(path), dialect)


def scan(
    source: Any,
    *,
    config: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    dialect: str | None = None,
    token: Token = None,
) -> dict[str, Iterator[Entry]]:
    """Each split's entries, good and bad, in one pass that leaves nothing in the cache."""
    source = _saved(source)
    if _holds_records(source):
        return {name: _object_entries(part, name, dialect) for name, part in _pick(_in_memory(source), split).items()}
    files = _pick(resolve(source, config, revision, token), split)
    return {name: _file_entries(paths, dialect, token) for name, paths in files.items()}


def to_dataset(entries: Iterable[Entry], on_error: str = "raise") -> datasets.Dataset:
    skips = Skips()
    tables = list(to_tables(valid(skips.filter(entries) if on_error == "skip" else entries)))
    skips.warn()
    if not tables:
        raise JevError("no records")
    return datasets.Dataset(pa.concat_tables(tables), datasets.DatasetInfo(features=FEATURES))


def _from_memory(part: Any, name: str, options: JevConfig) -> Any:
    if isinstance(part, datasets.Dataset | datasets.IterableDataset) and part.features == FEATURES:
        if isinstance(part, datasets.Dataset):
            for version in part.unique("jev_format"):
                check_version(version)
        return part
    return to_dataset(_object_entries(part, name, options.dialect), options.on_error)


def load(
    source: Any,
    config: str | None = None,
    *,
    split: str | None = None,
    revision: str | None = None,
    streaming: bool = False,
    dialect: str | None = None,
    on_error: str = "raise",
    num_proc: int | None = None,
    cache_dir: str | None = None,
    token: Token = None,
) -> Any:
    """Load jev records in any dialect into one typed schema.

    Args:
        source: A file, a glob, a folder of splits, a Hub id, a list of files, a list of dicts, a `Dataset`, or a
            dict of these by split.
        config, revision, token: Which part and commit of a Hub data set, and the right to read it.
        split: Return this split alone.
        streaming: Read on demand and store nothing.
        dialect: Read every record in this dialect, rather than recognise each.
        on_error: "raise" a `JevError` at the first bad record, or "skip" bad records with a warning that counts them.
        num_proc, cache_dir: As in `load_dataset`.

    Returns:
        A `DatasetDict`, or a `Dataset` if `split` is given; their iterable counterparts when streaming.
    """
    options = JevConfig(dialect=dialect, on_error=on_error)
    source = _saved(source)
    if _holds_records(source):
        parts = {name: _from_memory(part, name, options) for name, part in _pick(_in_memory(source), split).items()}
        for name, part in parts.items():
            if streaming and isinstance(part, datasets.Dataset):
                parts[name] = part.to_iterable_dataset()
        streams = any(isinstance(part, datasets.IterableDataset) for part in parts.values())
        loaded = datasets.IterableDatasetDict(parts) if streams else datasets.DatasetDict(parts)
    else:
        files = _pick(resolve(source, config, revision, token), split)
        loaded = datasets.load_dataset(
            "jev",
            data_files={
                name: [path if "://" in path else glob.escape(path) for path in paths] for name, paths in files.items()
            },
            streaming=streaming,
            num_proc=None if streaming else num_proc,
            cache_dir=cache_dir,
            token=token,
            dialect=dialect,
            on_error=on_error,
        )
    return loaded if split is None else loaded[split]
