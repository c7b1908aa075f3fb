"""Opens any source of records: as Arrow with `load`, or entry by entry with a `Reader`."""

import glob
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, TypeAlias

import datasets
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict
from datasets.utils.file_utils import xopen

from .display.terminal import note
from .errors import JevError, setting
from .io.digests import digest_of, files_digest
from .io.files import from_batches, from_objects, read_items
from .io.outputs import PathLike, refuse_overwrite
from .io.reading import Entry, check_dialect, noting_changes, read_entries, valid
from .io.skips import check_on_error, good_entries
from .io.sources import Token, display_name, resolve
from .records.record import check_version
from .records.schema import FEATURES, Split, Splits, to_dataset
from .records.values import Json

Data: TypeAlias = PathLike | Split | Iterable[PathLike] | Iterable[Json] | Mapping[str, "Data"] | Mapping[str, Json]
READING = ("config", "data_revision", "dialect", "on_error", "num_proc", "token")


def _holds_records(source: Data) -> bool:
    if isinstance(source, Mapping):
        return any(_holds_records(part) for part in source.values())
    if isinstance(source, list | tuple):
        return not source or not isinstance(source[0], str | os.PathLike)
    return not isinstance(source, str | os.PathLike)


def _saved(source: Data) -> Data:
    """The data set in a folder that `save_to_disk` wrote; any other source as it is."""
    marks = ("dataset_dict.json", "state.json")
    if isinstance(source, str | os.PathLike) and any(os.path.isfile(os.path.join(source, mark)) for mark in marks):
        return datasets.load_from_disk(os.fspath(source))
    return source


def _literal(path: str) -> str:
    return path if "://" in path else glob.escape(path)


def rereadable(source: Data) -> Data:
    """The same source, with a list in place of a generator, for a job that reads it twice."""
    if isinstance(source, dict) and "state" not in source:
        return {name: rereadable(part) for name, part in source.items()}
    return list(source) if isinstance(source, Iterator) else source


class Reader:
    """A source of records, and the options to read it with. These are keywords of every function that takes `data`.

    Args:
        split: Read this split alone.
        config, data_revision, token: Which part and commit of a Hub data set, and the right to read it.
        dialect, on_error, num_proc: As in `load`.
    """

    def __init__(
        self,
        source: Data,
        split: str | None = None,
        *,
        config: str | None = None,
        data_revision: str | None = None,
        dialect: str | None = None,
        on_error: str = "raise",
        num_proc: int | None = None,
        token: Token = None,
    ) -> None:
        check_dialect(dialect)
        check_on_error(on_error)
        self.path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        self.name = self.path or "records"
        self.source, self.split = _saved(source), split
        self.config, self.revision, self.token = config, data_revision, token
        self.dialect, self.on_error, self.num_proc = dialect, on_error, num_proc

    @classmethod
    def taking(cls, source: Data, split: str | None, options: dict[str, Any]) -> "Reader":
        """A reader that removes its own keywords from `options`. The token stays, since a model needs it too."""
        own = {name: options.pop(name) for name in READING if name in options and name != "token"}
        return cls(source, split, token=options.get("token"), **own)

    @cached_property
    def files(self) -> dict[str, list[str]]:
        """Each split's files; empty for records in memory."""
        return {} if _holds_records(self.source) else resolve(self.source, self.config, self.revision, self.token)

    @cached_property
    def _in_memory(self) -> Mapping[str, Split]:
        if isinstance(self.source, Mapping):
            return {"train": [self.source]} if "state" in self.source else self.source
        return {"train": self.source}

    @property
    def splits(self) -> list[str]:
        return list(self.files or self._in_memory)

    def _wanted(self, split: str | None = None) -> list[str]:
        split = split or self.split
        if split is not None and split not in self.splits:
            raise JevError("no such split", f"{split!r} is not one of {self.splits}", self.path)
        return [split] if split else self.splits

    def choose(self, preferred: str) -> str:
        """Settle on one split: the one that was asked for, the only one, or the preferred one."""
        if self.split is None and len(self.splits) > 1:
            if preferred not in self.splits:
                detail = f"{preferred!r} is not one of {self.splits}; choose with {setting('split')}"
                raise JevError("no such split", detail, self.path)
            note(f"Reading the {preferred} split; {setting('split')} chooses among {', '.join(self.splits)}.")
            self.split = preferred
        (self.split,) = self._wanted()
        return self.split

    def _entries(self, split: str) -> Iterator[Entry]:
        if not self.files:
            part = self._in_memory[split]
            if isinstance(part, Dataset):
                items = from_batches(part.features.arrow_schema, part.with_format("arrow").iter(256))
            else:
                items = from_objects(part)
            yield from read_entries(items, f"{split} records", self.dialect)
        download = datasets.DownloadConfig(token=self.token)
        for path in self.files.get(split, []):
            with xopen(path, "rb", download_config=download) if "://" in path else open(path, "rb") as file:
                yield from read_entries(read_items(file), display_name(path), self.dialect)

    def scan(self) -> dict[str, Iterator[Entry]]:
        """Each split's entries, good and bad, in one pass that leaves nothing in the cache."""
        return {split: self._entries(split) for split in self._wanted()}

    def good(self) -> dict[str, Iterator[Entry]]:
        """As `scan`, but a bad record is raised, or skipped on request."""
        scanned = self.scan().items()
        return {split: good_entries(noting_changes(entries), self.on_error, self.path) for split, entries in scanned}

    def _from_memory(self, split: str, streaming: bool) -> Split:
        part = self._in_memory[split]
        if not (isinstance(part, Dataset | IterableDataset) and part.features == FEATURES):
            part = to_dataset(valid(good_entries(self._entries(split), self.on_error)))
        elif isinstance(part, Dataset):
            for version in part.unique("jev_format"):
                check_version(version)
        return part.to_iterable_dataset() if streaming and isinstance(part, Dataset) else part

    def load(
        self, split: str | None = None, streaming: bool = False, cache_dir: str | None = None
    ) -> DatasetDict | IterableDatasetDict:
        wanted = self._wanted(split)
        if not self.files:
            parts = {name: self._from_memory(name, streaming) for name in wanted}
            streams = any(isinstance(part, IterableDataset) for part in parts.values())
            return IterableDatasetDict(parts) if streams else DatasetDict(parts)
        return datasets.load_dataset(
            "jev",
            data_files={name: list(map(_literal, self.files[name])) for name in wanted},
            streaming=streaming,
            num_proc=None if streaming else self.num_proc,
            cache_dir=cache_dir,
            token=self.token,
            dialect=self.dialect,
            on_error=self.on_error,
        )

    def stored(self, split: str) -> Dataset:
        """One split with a length and an index, even if the source is a stream."""
        part = self.load(split)[split]
        return part if isinstance(part, Dataset) else to_dataset(valid(self._entries(split)))

    def digest(self, split: str) -> str:
        """Changes with a split's content and with how it is read. Of a stream in memory, only the start counts."""
        part = None if self.files else self._in_memory[split]
        if part is None:
            content = files_digest(self.files[split])
        elif isinstance(part, Dataset):
            tables = (table.combine_chunks() for table in part.with_format("arrow").iter(1000))
            content = digest_of(batch.serialize() for table in tables for batch in table.to_batches())
        else:
            entries = itertools.islice(self._entries(split), 1000 if isinstance(part, IterableDataset) else None)
            content = digest_of(entry.text.encode(errors="replace") for entry in entries)
        return content + (f"-{self.dialect}" if self.dialect else "")

    def protect(self, output: PathLike, *others: PathLike | None) -> None:
        """Refuse an output that is one of the source's files, one of the other inputs, or a file in such a folder."""
        inputs = [path for path in (self.path, *others) if path]
        if os.path.isfile(output):
            folders = [path for path in others if path and os.path.isdir(path)]
            inputs += [os.path.join(folder, name) for folder in folders for name in os.listdir(folder)]
            inputs += itertools.chain(*self.files.values())
        refuse_overwrite(output, inputs)

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Rows in Arrow do not know their lines. For an error that knows its record's number, read the file again."""
        try:
            yield
        except JevError as error:
            if error.record is not None and self.files:
                with suppress(OSError, StopIteration):
                    entries = self._entries(error.split or self._wanted()[0])
                    good = (entry for entry in entries if not isinstance(entry.result, JevError))
                    entry = next(itertools.islice(good, error.record, None))
                    error.file, error.line = entry.file, entry.line
            raise


def load(
    source: Data,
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
) -> Splits:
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

    >>> jev_dataset.load("data").num_rows
    {'train': 48, 'validation': 16, 'test': 16}
    """
    reader = Reader(
        source,
        config=config,
        data_revision=revision,
        dialect=dialect,
        on_error=on_error,
        num_proc=num_proc,
        token=token,
    )
    loaded = reader.load(split, streaming, cache_dir)
    return loaded if split is None else loaded[split]
