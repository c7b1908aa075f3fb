"""The builder behind `load_dataset("jev", ...)`."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.data_files import DataFilesDict, DataFilesList

from .errors import JevError, warn
from .io.columnar import ColumnCheck, batches_of, open_stored, row_by_row
from .io.digests import files_digest
from .io.doubts import Doubt, Doubts
from .io.names import is_data_file, is_sheet
from .io.outputs import writing
from .io.pieces import Piece, cut, read_piece
from .io.reading import Entry, check_dialect, noting_changes
from .io.skips import Skips, check_on_error
from .io.sources import display_name, pin
from .records.record import Record
from .records.schema import FEATURES, SCHEMA, to_tables


@dataclass
class JevConfig(datasets.BuilderConfig):
    """Options of `load_dataset("jev", ...)`.

    Args:
        dialect: Read every record in this dialect. By default each record's own fields decide.
        on_error: "raise" stops at the first bad record. "skip" leaves bad records out, and warns how many and where.
    """

    dialect: str | None = None
    on_error: str = "raise"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_dialect(self.dialect)
        check_on_error(self.on_error)


class _Notes:
    """What a read has to say. It is stored beside the cache, so that other processes and later loads say it too."""

    def __init__(self) -> None:
        self.skips = Skips()
        self.doubts = Doubts()

    def warn(self) -> None:
        self.skips.warn()
        self.doubts.warn()

    def store(self, prefix: str, piece: Piece) -> None:
        digest = hashlib.sha256(repr(piece).encode()).hexdigest()[:16]
        note = {"order": [piece.name, piece.start], **vars(self.skips), "questions": self.doubts.questions}
        text = json.dumps({**note, "doubts": list(self.doubts.by_kind.values())})
        Path(f"{prefix}-{digest}.notes").write_text(text, encoding="utf-8")

    @classmethod
    def stored_in(cls, folder: str) -> "_Notes":
        total = cls()
        names = [name for name in os.listdir(folder) if name.endswith(".notes")]
        notes = [json.loads(Path(folder, name).read_bytes()) for name in names]
        for note in sorted(notes, key=lambda note: note["order"]):
            total.skips = Skips(total.skips.count + note["count"], total.skips.first + note["first"])
            total.doubts.questions += note["questions"]
            for doubt in note["doubts"]:
                total.doubts.note(Doubt(*doubt))
        return total


class Jev(datasets.ArrowBasedBuilder):
    BUILDER_CONFIG_CLASS = JevConfig
    hash: str

    def __init__(self, *args: object, data_files: DataFilesDict | None = None, **kwargs: Any) -> None:
        if isinstance(data_files, DataFilesDict):  # pinned here, so that the commit is part of the cache's key
            data_files = DataFilesDict(
                {
                    split: DataFilesList([pin(name, kwargs.get("token")) for name in files], files.origin_metadata)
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
            paths = dl_manager.download(names)
            pieces = [Piece(display_name(name), str(path)) for name, path in zip(names, paths)]
            if stored and (processes := dl_manager.download_config.num_proc or 1) > len(pieces):
                pieces = [piece for whole in pieces for piece in cut(whole, processes)]
            notes = f"{self._output_dir}/{split}" if stored else None
            splits.append(datasets.SplitGenerator(name=split, gen_kwargs={"pieces": pieces, "notes": notes}))
        return splits

    def _from_entries(self, entries: Iterator[Entry], notes: _Notes, has_lines: bool) -> Iterator[pa.Table]:
        entries = noting_changes(entries)
        taken = list[Entry]()

        def records() -> Iterator[tuple[Record, int]]:
            for entry in notes.skips.filter(entries) if self.config.on_error == "skip" else entries:
                taken.append(entry)
                yield entry.record, entry.size

        for table in to_tables(records()):
            for entry in () if notes.doubts.passes(table) else taken:
                notes.doubts.add(entry.record, entry.file, entry.line if has_lines else None)
            taken.clear()
            yield table

    def _from_columns(self, parquet: pq.ParquetFile, name: str, notes: _Notes) -> Iterator[pa.Table]:
        check = ColumnCheck()
        before = 0
        try:
            for batch in batches_of(parquet):
                if (records := check.records(batch)) is None:
                    yield from self._from_entries(row_by_row(batch, name, before), notes, True)
                else:
                    table = pa.Table.from_batches([batch]).cast(SCHEMA)
                    for line, record in () if notes.doubts.passes(table) else enumerate(records, before + 1):
                        notes.doubts.add(record, name, line)
                    yield table
                before += len(batch)
        except JevError:
            raise
        except (OSError, ValueError, pa.ArrowException) as error:
            raise JevError("unreadable file", str(error), name, fatal=True) from None

    def _tables(self, piece: Piece, notes: _Notes) -> Iterator[pa.Table]:
        if is_sheet(piece.name):
            raise JevError("a table needs questions", "read it with jev_dataset.from_table", piece.name, fatal=True)
        with open(piece.path, "rb") as file:  # datasets swaps `open` in this module for one that streams
            if self.config.dialect != "rows" and (parquet := open_stored(file)):
                yield from self._from_columns(parquet, piece.name, notes)
            else:
                yield from self._from_entries(read_piece(file, piece, self.config.dialect), notes, not piece.start)

    def _generate_tables(self, pieces: list[Piece], notes: str | None) -> Iterator[tuple[str, pa.Table]]:
        for number, piece in enumerate(pieces):
            of_file = _Notes()
            for index, table in enumerate(self._tables(piece, of_file)):
                yield f"{number}_{index}", table
            if notes is None:
                of_file.warn()
            else:
                of_file.store(notes, piece)

    def _prepare_split(self, split_generator: datasets.SplitGenerator, *args: object, **kwargs: object) -> None:
        super()._prepare_split(split_generator, *args, **kwargs)
        if not split_generator.split_info.num_examples:
            _Notes.stored_in(self._output_dir).warn()
            names = ", ".join(piece.name for piece in split_generator.gen_kwargs["pieces"])
            raise JevError("no records", file=names)

    def as_dataset(self, *args: object, **kwargs: object) -> datasets.Dataset | datasets.DatasetDict:
        _Notes.stored_in(self.cache_dir).warn()
        return super().as_dataset(*args, **kwargs)


def register() -> None:
    """Make "jev" a packaged builder. `datasets` has no public registry; this is our one use of its private table.

    The hash is part of the cache's path, so that a change to any reader here leads to a fresh read.
    """
    from datasets.packaged_modules import _PACKAGED_DATASETS_MODULES

    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    _PACKAGED_DATASETS_MODULES["jev"] = (__name__, hashlib.sha256(code).hexdigest()[:16])
