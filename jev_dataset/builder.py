"""The builder behind `load_dataset("jev", ...)`."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets.data_files import DataFilesDict, DataFilesList

from .errors import JevError, warn
from .io.edited import with_source
from .io.files import is_data_file, is_sheet
from .io.notes import Notes, RecordWarning, check_on_error, good_entries, no_records
from .io.outputs import files_digest, writing
from .io.pieces import ColumnCheck, Piece, divide, footer_of, is_stored, parquet_batches, read_piece, row_by_row
from .io.reading import Entry, check_dialect
from .io.remote import Pins
from .io.sources import check_finished, display_name
from .records.record import FEATURES, SCHEMA, Record, to_tables

_PIECE_BYTES = 1 << 20  # a smaller piece is not worth a process


@dataclass
class JevConfig(datasets.BuilderConfig):
    """Options of `load_dataset("jev", ...)`.

    Args:
        dialect: Read every record in this dialect. By default each record's own fields decide.
        on_error: "raise" stops at the first bad record. "skip" leaves bad records out, and warns how many and where.
        sources: For some of the files, the source that their records take if they name none.
    """

    dialect: str | None = None
    on_error: str = "raise"
    sources: dict[str, str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_dialect(self.dialect)
        check_on_error(self.on_error)


def _store(notes: Notes, prefix: str, piece: Piece) -> None:
    """Keep a piece's notes beside the cache, so that other processes and later loads say them too."""
    digest = hashlib.sha256(repr(piece).encode()).hexdigest()[:16]
    note = [piece.name, piece.start, notes.skipped, notes.first_skipped, notes.warnings.questions]
    Path(f"{prefix}-{digest}.notes").write_text(json.dumps([*note, *notes.warnings.by_kind.values()]), encoding="utf-8")


def _stored_notes(folder: str) -> Notes:
    total = Notes()
    stored = (json.loads(Path(folder, name).read_bytes()) for name in os.listdir(folder) if name.endswith(".notes"))
    for _, _, skipped, first_skipped, questions, *warnings in sorted(stored, key=lambda note: note[:2]):
        total.update(Notes(skipped=skipped, first_skipped=first_skipped))
        total.warnings.questions += questions
        for warning in warnings:
            total.warnings.note(RecordWarning(*warning))
    return total


class Jev(datasets.ArrowBasedBuilder):
    BUILDER_CONFIG_CLASS = JevConfig
    hash: str

    def __init__(self, *args: object, data_files: DataFilesDict | None = None, **kwargs: Any) -> None:
        if isinstance(data_files, DataFilesDict):  # pinned here, so that the commit is part of the cache's key
            pin = Pins(kwargs.get("token"))
            data_files = DataFilesDict(
                {
                    split: DataFilesList(list(map(pin, files)), files.origin_metadata)
                    for split, files in data_files.items()
                }
            )
        super().__init__(*args, data_files=data_files, **kwargs)
        self._code_hash = self.hash

    def download_and_prepare(self, *args: object, **kwargs: object) -> None:
        """Prepare the data set, with the content of its files in the cache's key.

        `datasets` knows a local file by its time stamp, which `cp -p` keeps. Streams never come here.
        """
        content = files_digest(name for names in self.config.data_files.values() for name in names)
        self.hash = f"{self._code_hash}-{content}"
        self._cache_dir = self._output_dir = self._build_cache_dir()
        if os.path.exists(os.path.join(self._cache_dir, datasets.config.DATASET_INFO_FILENAME)):
            self.info = datasets.DatasetInfo.from_directory(self._cache_dir)
        else:
            self.info.splits = None
        with writing(self._cache_dir):
            super().download_and_prepare(*args, **kwargs)

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo(features=FEATURES)

    def _split_generators(self, dl_manager: datasets.DownloadManager) -> list[datasets.SplitGenerator]:
        stored = not isinstance(dl_manager, datasets.StreamingDownloadManager)
        splits = []
        for split, files in self.config.data_files.items():
            names = [name for name in files if is_data_file(name)] or list(files)
            if strays := [name for name in files if name not in names]:
                warn(f"Not read, as they are not data files: {', '.join(strays)}")
            if self.config.data_dir or len(names) > 1:
                check_finished(names, self.token)
            sources = self.config.sources or {}
            pieces = [
                Piece(display_name(name), str(path), is_coarse=True, source=sources.get(name))
                for name, path in zip(names, dl_manager.download(names))
            ]
            if stored and (processes := dl_manager.download_config.num_proc or 1) > len(pieces):
                sizes = [os.path.getsize(piece.path) for piece in pieces]
                shares = divide(pieces, sizes, max(1, min(processes, sum(sizes) // _PIECE_BYTES)))
                pieces = [piece for share in shares for piece in share]
            notes = f"{self._output_dir}/{split}" if stored else None
            splits.append(datasets.SplitGenerator(name=split, gen_kwargs={"pieces": pieces, "notes": notes}))
        return splits

    def _generate_more_gen_kwargs(self, pieces: list[Piece], notes: str | None) -> Iterator[dict[str, object]]:
        """Give a stream's `reshard` a shard for each row group, so that `shuffle` can mix many of them."""
        for piece in pieces:
            with open(piece.path, "rb") as file:
                footer = footer_of(file) if piece.is_whole else None
            shares = divide([piece], [1], footer.num_row_groups or 1) if footer else [[piece]]
            yield {"pieces": [piece for share in shares for piece in share], "notes": notes}

    def _from_entries(self, entries: Iterator[Entry], notes: Notes) -> Iterator[pa.Table]:
        taken = list[Entry]()

        def records() -> Iterator[tuple[Record, int]]:
            for entry in good_entries(notes.checked(entries, self.config.on_error)):
                taken.append(entry)
                yield entry.record, entry.size

        for table in to_tables(records()):
            for entry in () if notes.warnings.passes(table) else taken:
                notes.warnings.add(entry.record, entry.file, entry.line or None)
            taken.clear()
            yield table

    def _from_columns(
        self, batches: Iterable[tuple[int, pa.RecordBatch]], name: str, notes: Notes
    ) -> Iterator[pa.Table]:
        check = ColumnCheck()
        for before, batch in batches:
            if (records := check.records(batch)) is None:
                yield from self._from_entries(row_by_row(batch, name, before), notes)
            else:
                table = pa.Table.from_batches([batch]).cast(SCHEMA)
                for line, record in () if notes.warnings.passes(table) else enumerate(records, before + 1):
                    notes.warnings.add(record, name, line)
                yield table

    def _tables(self, piece: Piece, notes: Notes) -> Iterator[pa.Table]:
        if is_sheet(piece.name):
            raise JevError("a table needs questions", "read it with jev_dataset.from_table", piece.name, fatal=True)
        with open(piece.path, "rb") as file:  # datasets swaps `open` in this module for one that streams
            if self.config.dialect != "rows" and (footer := footer_of(file)) and is_stored(footer):
                for table in self._from_columns(parquet_batches(file, footer, piece), piece.name, notes):
                    yield with_source(table, piece.source) if piece.source else table
            else:
                yield from self._from_entries(read_piece(file, piece, self.config.dialect), notes)

    def _generate_tables(self, pieces: list[Piece], notes: str | None) -> Iterator[tuple[str, pa.Table]]:
        for number, piece in enumerate(pieces):
            of_file = Notes()
            for index, table in enumerate(self._tables(piece, of_file)):
                yield f"{number}_{index}", table
            if notes is None:
                of_file.warn()
            else:
                _store(of_file, notes, piece)

    def _prepare_split(self, split_generator: datasets.SplitGenerator, *args: object, **kwargs: object) -> None:
        super()._prepare_split(split_generator, *args, **kwargs)
        if not split_generator.split_info.num_examples:
            _stored_notes(self._output_dir).warn()
            names = dict.fromkeys(piece.name for piece in split_generator.gen_kwargs["pieces"])
            raise no_records(", ".join(names), split_generator.name)

    def as_dataset(self, *args: object, **kwargs: object) -> datasets.Dataset | datasets.DatasetDict:
        _stored_notes(self.cache_dir).warn()
        return super().as_dataset(*args, **kwargs)


def register() -> None:
    """Make "jev" a packaged builder. `datasets` has no public registry; this is our one use of its private table.

    The hash is part of the cache's path, so that a change to any reader here leads to a fresh read.
    """
    from datasets.packaged_modules import _PACKAGED_DATASETS_MODULES

    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    _PACKAGED_DATASETS_MODULES["jev"] = (__name__, hashlib.sha256(code).hexdigest()[:16])
