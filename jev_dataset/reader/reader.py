"""`Reader`: any source of records or any table, read entry by entry or as Arrow."""

import copy
import glob
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias, TypeVar

import datasets
import pandas as pd
import pyarrow as pa
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict
from datasets.data_files import DataFilesList

from ..display import note
from ..errors import JevError, pick, setting
from ..io import dialects
from ..io.edited import holds_rows, settled, settled_stream
from ..io.files import CORPUS_FILE, PART, is_data_file, is_sheet, kind_of_split
from ..io.notes import Notes, RecordWarnings, check_on_error, good_entries, no_records, read_whole
from ..io.outputs import PathLike, check_file, digest_of, is_address, refuse_overwrite, store
from ..io.reading import Asking, Entry, check_dialect, valid
from ..io.remote import Token, commit_of, content_digest, read_text
from ..io.report import MixReport, carried
from ..io.sources import ALL_CONFIGS, is_hub_id, read_job, walk
from ..records.record import SCHEMA, Split, in_parts, to_dataset, to_tables
from ..records.values import Json, encode
from ..tables.asking import DefaultQuestions, jev_questions
from ..tables.convert import Conversion, Labels, Unknown, as_saved_now, columns_of
from ..tables.settings import Questions, State, TableSettings, settings_of
from ..tables.starter import needs_questions
from ..tables.tools import Tool, paths_beside, tool_of
from .parts import Part, ReadingOptions, is_table, parts_of, with_own_split
from .scanning import WHOLE, FileScanner, RowScanner, Scanner, Shard, TableScanner, parse_split

Returned = TypeVar("Returned")
Data: TypeAlias = (
    PathLike | Split | pd.DataFrame | Iterable[PathLike] | Iterable[Json] | Mapping[str, "Data"] | Mapping[str, Json]
)


def _literally(paths: list[str]) -> list[str]:
    """Protect paths from being read as patterns.

    `datasets` would take a path for a pattern, and pass over a link to a folder. It leaves its own lists alone.
    """
    if any("://" in path for path in paths):
        return [path if "://" in path else glob.escape(path) for path in paths]
    return DataFilesList(paths, [()] * len(paths))


def rereadable(source: Data) -> Data:
    """Return the same source, with a list in place of a generator, for a job that reads it twice."""
    if isinstance(source, dict) and "state" not in source:
        return {name: rereadable(part) for name, part in source.items()}
    return list(source) if isinstance(source, Iterator) else source


class Purpose(NamedTuple):
    """What a job needs of its data.

    Attributes:
        defaults: A model's questions and table settings, for data that does not bring its own.
        labels, unknown_labels, learns_unlabelled: What it needs of the labels, as for `Conversion`.
        table: Settings that were settled together with other tables, in place of any that were given.
    """

    defaults: DefaultQuestions = DefaultQuestions()
    labels: Labels = "needed"
    unknown_labels: Unknown = "raise"
    learns_unlabelled: bool = False
    table: TableSettings | None = None


ANY_JOB = Purpose()


class Reader:
    """A source of records, and the options to read it with. These are keywords of every function that takes `data`.

    Args:
        split: Read this split alone, or a slice of it such as "train[:100]".
        config, data_revision, token: Which part and commit of a Hub data set, and the right to read it.
        dialect, on_error, num_proc, questions, state: As in `load`.
        purpose: What the job needs of the data.
    """

    def __init__(
        self,
        source: Data,
        split: str | None = None,
        purpose: Purpose = ANY_JOB,
        *,
        config: str | None = None,
        data_revision: str | None = None,
        dialect: str | None = None,
        on_error: str = "raise",
        num_proc: int | None = None,
        token: Token = None,
        questions: PathLike | Questions | None = None,
        state: State | None = None,
    ) -> None:
        check_dialect(dialect)
        check_on_error(on_error)
        self.path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        self.name = self.path or "records"
        self.source = source
        self.split, self._slice = parse_split(split)
        self.questions_file = os.fspath(questions) if isinstance(questions, str | os.PathLike) else None
        self.given = purpose.table or (None if questions is None else settings_of(questions, state))
        self.state = state
        self.purpose = purpose
        self._loaded: dict[str, Split] = {}
        self._scanners: dict[str, Scanner] = {}
        self._shard = WHOLE
        self._notes: Notes | None = None
        self.config = config
        self.revision = data_revision
        self.token = token
        self.dialect = dialect
        self.on_error = on_error
        self.num_proc = num_proc

    @classmethod
    def of(cls, source: Data, split: str | None, options: Mapping[str, object], purpose: Purpose = ANY_JOB) -> "Reader":
        """Return a reader with those of a function's options that concern reading."""
        return cls(source, split, purpose, **pick(ReadingOptions, options))

    @cached_property
    def parts(self) -> dict[str, Part]:
        """Return what each split is read from."""
        source = self.source
        names_state = bool(self.given and self.given.state)
        if names_state and self.path and is_hub_id(self.path):  # an ordinary data set, with its class labels
            if self.config == ALL_CONFIGS:
                raise ValueError(f"{self.path} is read as a table, so name one config; `mix` joins several")
            source = datasets.load_dataset(self.path, self.config, revision=self.revision, token=self.token)
        left_out = self.questions_file and os.path.abspath(self.questions_file)
        by_split = parts_of(source, self.config, self.revision, self.token, names_state, left_out)
        is_missing = self.split and self.split not in by_split and kind_of_split(self.split)
        if is_missing and (regrouped := with_own_split(by_split, str(self.split))):
            return regrouped
        is_lone_table = names_state and self.split and list(by_split) == ["train"] and not isinstance(source, Mapping)
        return {self.split: by_split["train"]} if self.split and is_lone_table else by_split

    @property
    def files(self) -> dict[str, list[str]]:
        """Return the files of each split that is not in memory."""
        return {split: part.files for split, part in self.parts.items() if part.files}

    @property
    def splits(self) -> list[str]:
        return list(self.parts)

    @cached_property
    def _has_table(self) -> bool:
        return any(is_table(part, self.purpose.defaults) for part in self.parts.values())

    @cached_property
    def table(self) -> TableSettings | None:
        """Return how the source is read as a table, or None if it holds records."""
        if self.purpose.table:
            return self.purpose.table
        remembered = self.purpose.defaults.as_table()
        files = next(iter(self.files.values()), [""])
        if tool := tool_of(files[0]):
            return self._of_tool(tool, remembered)
        if self.given is None:
            return (
                replace(remembered, state=self.state or remembered.state)
                if remembered and (self.state or self._has_table)
                else None
            )
        if not self.given.state and not (remembered and self._has_table):
            return None
        return self.purpose.defaults.completed(
            replace(self.given, state=self.given.state or (remembered.state if remembered else None))
        )

    def _of_tool(self, tool: Tool, remembered: TableSettings | None) -> TableSettings:
        """Return the settings for another tool's file. Such a source knows its columns."""
        given = self.given or TableSettings("text", remembered.questions if remembered else {tool.label: None})
        questions = {column.name: column.settings() for column in columns_of(given.questions)}
        for settings in questions.values() if len(questions) == 1 else ():
            settings["columns"] = [tool.label]
        return self.purpose.defaults.completed(replace(given, state=given.state or "text", questions=questions))

    @cached_property
    def conversion(self) -> Conversion | None:
        if self.table is None:
            return None
        sources = {split: part.files or [part.rows] for split, part in self.parts.items()}
        unknown = self.purpose.unknown_labels if self.purpose.defaults.questions else "raise"
        may_lack = self.given is None and self.purpose.labels == "needed"  # a later export need not have every question
        labels = "optional" if may_lack else self.purpose.labels
        convert = partial(
            Conversion, sources, labels=labels, unknown=unknown, learns_unlabelled=self.purpose.learns_unlabelled
        )
        return convert(self.table) if self.given else as_saved_now(convert, self.table)

    @property
    def settled(self) -> TableSettings | None:
        """Return how the source was read, if it is a table."""
        return self.conversion.settled if self.conversion else None

    @cached_property
    def asking(self) -> Asking | None:
        if self.given is None:
            return (
                partial(
                    self.purpose.defaults.ask,
                    labelled=self.purpose.labels != "ignored",
                    unknown=self.purpose.unknown_labels,
                )
                if self.purpose.defaults.questions
                else None
            )
        try:
            return partial(
                dialects.with_questions,
                shared=jev_questions(self.given.questions),
                labelled=self.purpose.labels != "ignored",
            )
        except JevError as error:
            raise error.at(self.questions_file) from None

    def survey(self) -> None:
        """Take a table's first pass now. One that nothing describes is refused, with a file to start from."""
        if self.conversion is None and self._has_table:
            part = next(part for part in self.parts.values() if is_table(part, self.purpose.defaults))
            if self.given is None or any(map(is_sheet, part.files)):
                raise needs_questions(part.files[0] if part.files else part.rows)

    def warnings(self) -> RecordWarnings:
        return RecordWarnings(self.purpose.labels == "needed", self.table is not None)

    def _wanted(self, split: str | None = None) -> list[str]:
        split = split or self.split
        if split is not None and split not in self.splits:
            raise JevError("no such split", f"{split!r} is not one of {self.splits}", self.path)
        return [split] if split else self.splits

    @property
    def wanted(self) -> list[str]:
        """Return the split that was asked for, or else all of them."""
        return self._wanted()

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

    def scanner(self, split: str) -> Scanner:
        """Return what reads a split entry by entry."""
        if split not in self._scanners:
            part = self.parts[split]
            if self.conversion:
                scanner: Scanner = TableScanner(self.conversion, split)
            elif part.files:
                scanner = FileScanner(part, self.dialect, self.asking, self.token, by_column=not self.given)
            else:
                scanner = RowScanner(part.rows, f"{split} records", self.dialect, self.asking)
            self._scanners[split] = scanner
        return self._scanners[split]

    def span(self, split: str) -> range:
        """Return the numbers of the split's entries that this reader takes, as its slice and its shard choose them."""
        scanner = self.scanner(split)
        numbers = self._slice.among(scanner) if self._slice else range(sys.maxsize)
        return numbers if self._shard.is_whole else self._shard.of(range(scanner.count)[numbers.start : numbers.stop])

    def known_count(self, split: str) -> int | None:
        """Return about how many entries this reader takes, if that is cheap to know."""
        if (count := self.scanner(split).known_count) is None:
            return None
        taken = self._slice.among(self.scanner(split)) if self._slice else range(count)
        return len(self._shard.of(range(count)[taken.start : taken.stop]))

    @property
    def is_first_shard(self) -> bool:
        return self._shard.number == 0

    def scan(self, split: str) -> Iterator[Entry]:
        """Yield a split's entries, good and bad, in one pass that leaves nothing in the cache."""
        try:
            self.survey()
        except JevError as error:
            error.fatal = True
            yield Entry(error.file or self.name, error.line or 0, "", error)
            return
        scanner = self.scanner(split)
        yield from scanner.between(self.span(split)) if self._slice else scanner.shard(self._shard)

    def entries(self, split: str, keeps_bad: bool = False, of_unlabelled: bool = True) -> Iterator[Entry]:
        """Yield a split's entries, and warn at their end. A bad one is raised, or else skipped or kept in place."""
        if self._notes:
            checked = self._notes.warnings.watching(self._notes.checked(self.scan(split), self.on_error))
        else:
            checked = read_whole(
                self.scan(split), self.warnings(), self.on_error, no_records(self.path, split), of_unlabelled
            )
        yield from checked if keeps_bad else good_entries(checked)

    def shard(self, shard: Shard, notes: Notes) -> "Reader":
        """Return a reader of one shard of each split. It may be empty, and adds to `notes` in place of warning."""
        other = copy.copy(self)
        other._shard = shard
        other._notes = notes
        other._loaded = {}
        return other

    def in_processes(self, split: str, work: Callable[["Reader", str], Returned]) -> list[Returned]:
        """Return what `work` makes of each of `num_proc` shards of a split, in their order. They run side by side."""
        if (count := self.num_proc or 1) == 1 or self._has_table or not self.scanner(split).is_divisible:
            return [work(self, split)]
        shards = [self.shard(Shard(index, count, True, True), Notes(self.warnings())) for index in range(count)]
        notes = Notes(self.warnings())
        made = []
        with ProcessPoolExecutor(count) as pool:
            for result, of_shard in pool.map(partial(_work_on, work, split), shards):
                made.append(result)
                notes.update(of_shard)
        notes.warn(of_unlabelled=True)
        return made

    @property
    def _is_partial(self) -> bool:
        return bool(self._slice) or not self._shard.is_whole

    def _is_rewritten(self, split: str) -> bool:
        """Tell whether the split's records are other than what its files hold."""
        if self.table or self.given or self._is_partial:
            return True
        return bool(self.purpose.defaults.questions) and self.scanner(split).lacks_questions

    def _without_builder(self, split: str, cache_dir: str | None) -> Split:
        rows = self.parts[split].rows
        if self.given or self._is_partial or not holds_rows(rows):
            records = valid(self.entries(split, of_unlabelled=False))
            return store(to_tables(records), cache_dir) if self.parts[split].files else to_dataset(records)
        if isinstance(rows, IterableDataset):
            return settled_stream(rows)

        def tables() -> Iterator[pa.Table]:
            return in_parts(rows.with_format("arrow").iter(1000))

        is_kept = rows.features.arrow_schema.equals(SCHEMA) and all(settled(table) is table for table in tables())
        if is_kept and not self.parts[split].is_saved:  # or `map` would write its cache into the user's folder
            return rows
        return store(map(settled, tables()), cache_dir)

    def load(
        self, split: str | None = None, streaming: bool = False, cache_dir: str | None = None
    ) -> DatasetDict | IterableDatasetDict:
        wanted = self._wanted(split)
        loaded = dict[str, Split]()
        self.survey()
        if files := {name: self.files[name] for name in wanted if name in self.files and not self._is_rewritten(name)}:
            loaded |= datasets.load_dataset(
                "jev",
                data_files={name: _literally(paths) for name, paths in files.items()},
                streaming=streaming,
                num_proc=None if streaming else self.num_proc,
                cache_dir=cache_dir,
                token=self.token,
                dialect=self.dialect,
                on_error=self.on_error,
                sources={path: config for name in files for path, config in self.parts[name].configs.items()} or None,
            )
        for name in (name for name in wanted if name not in files):
            if name not in self._loaded:
                self._loaded[name] = self._without_builder(name, cache_dir)
            part = self._loaded[name]
            loaded[name] = part.to_iterable_dataset() if streaming and isinstance(part, Dataset) else part
        streams = any(isinstance(part, IterableDataset) for part in loaded.values())
        for name in wanted:
            if self.report and loaded[name] is not self.parts[name].rows:  # that one is the user's own, and has it
                self.report.attach(loaded[name])
        return (IterableDatasetDict if streams else DatasetDict)({name: loaded[name] for name in wanted})

    def stored(self, split: str) -> Dataset:
        """Return one split with a length and an index, even if the source is a stream."""
        part = self.load(split)[split]
        return part if isinstance(part, Dataset) else to_dataset(valid(self.scan(split)))

    def _inputs(self, split: str) -> list[str]:
        """Return every file that a split is read from."""
        paths = self.parts[split].files
        beside = self.given.beside if self.given else {}
        inputs = [file for path in paths for file in (walk(path) if os.path.isdir(path) else [path])]
        return inputs + [file for path in paths for file in paths_beside(path, beside).values()]

    @cached_property
    def report(self) -> MixReport | None:
        """Return what `mix` reported of these records. It lies beside their files, or in their `info`."""
        files = list(itertools.chain(*self.files.values()))
        is_folder = self.path and not is_data_file(self.path) and not is_sheet(self.path)
        of_splits = (
            path for path in files if is_folder or (kind_of_split(os.path.basename(path)) and not is_address(path))
        )
        texts: list[str | None] = [text for part in self.parts.values() for text in carried(part.rows)]
        for folder in dict.fromkeys(map(os.path.dirname, of_splits)):
            job = read_job(folder, self.token) if any(map(PART.search, files)) else None
            texts.append(job["report"] if job else read_text(f"{folder}/{CORPUS_FILE}", self.token))
        return MixReport.of_texts(filter(None, texts))

    @property
    def commit(self) -> str | None:
        """Return the commit that the source is read at, if all of it is at one commit of the Hub."""
        commits = {commit_of(path) for paths in self.files.values() for path in paths}
        return commits.pop() if len(commits) == 1 else None

    def digest(self, split: str) -> str:
        """Return a digest that changes with a split's content and with how it is read.

        No remote file is fetched for it. Of a stream in memory, only the start counts.
        """
        part = self.parts[split]
        if part.files:
            content = digest_of(content_digest(path, self.token).encode() for path in self._inputs(split))
        elif isinstance(part.rows, Dataset):
            tables = (table.combine_chunks() for table in part.rows.with_format("arrow").iter(1000))
            content = digest_of(batch.serialize() for table in tables for batch in table.to_batches())
        else:
            entries = itertools.islice(self.scan(split), 1000 if isinstance(part.rows, IterableDataset) else None)
            content = digest_of(entry.text.encode(errors="replace") for entry in entries)
        if self._is_rewritten(split) or part.configs:
            settings = self.settled or self.given
            asked = settings.to_dict() if settings else self.purpose.defaults.questions
            content = digest_of([encode([content, asked, self._slice, list(part.configs.values())])])
        return content + (f"-{self.dialect}" if self.dialect else "")

    def protect(self, output: PathLike, *others: PathLike | None) -> None:
        """Refuse an output that cannot be written, or is a file of the source, another input, or a file in one."""
        inputs = [path for path in (self.path, self.questions_file, *others) if path]
        if is_address(output):
            unpinned = (path.replace(f"@{commit_of(path)}", "") for paths in self.files.values() for path in paths)
            if os.fspath(output) in [*inputs, *unpinned]:
                raise ValueError(f"{output} is also an input; choose another output")
            return
        check_file(output)
        if os.path.isfile(os.path.realpath(output)):
            folders = [path for path in others if path and os.path.isdir(path)]
            inputs += [os.path.join(folder, name) for folder in folders for name in os.listdir(folder)]
            inputs += [file for split in self.parts for file in self._inputs(split)]
        refuse_overwrite(output, inputs)

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Give an error its file and line.

        Rows in Arrow do not know their lines. For an error that knows its record's number, read the file again.
        """
        try:
            yield
        except JevError as error:
            if error.record is not None and self.files:
                with suppress(OSError, StopIteration):
                    located = self.shard(self._shard._replace(has_all_lines=True), Notes())
                    entries = good_entries(located.scan(error.split or self._wanted()[0]))
                    entry = next(itertools.islice(entries, error.record, None))
                    error.file = entry.file
                    error.line = entry.line
            raise


def _work_on(work: Callable[[Reader, str], Returned], split: str, shard: Reader) -> tuple[Returned, Notes]:
    return work(shard, split), shard._notes or Notes()
