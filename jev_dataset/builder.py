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
from datasets.data_files import DataFilesDict, DataFilesList

from .errors import JevError, warn
from .io.digests import files_digest
from .io.outputs import writing
from .io.pieces import Piece, cut, read_piece
from .io.reading import Entry, check_dialect, noting_changes, valid
from .io.skips import Skips, check_on_error
from .io.sources import display_name, is_data_file, pin
from .records.schema import FEATURES, to_tables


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


class Jev(datasets.ArrowBasedBuilder):
    BUILDER_CONFIG_CLASS = JevConfig
    hash: str

    def __init__(self, *args: Any, data_files: DataFilesDict | None = None, **kwargs: Any) -> None:
        if isinstance(data_files, DataFilesDict):  # pinned here, so that the commit is part of the cache's key
            data_files = DataFilesDict(
                {
                    split: DataFilesList([pin(name, kwargs.get("token")) for name in files], files.origin_metadata)
                    for split, files in data_files.items()
                }
            )
        super().__init__(*args, data_files=data_files, **kwargs)
        self._code_hash = self.hash

    def download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        """`datasets` knows a local file by its time stamp, which `cp -p` keeps. Streams never come here."""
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

    def _entries(self, piece: Piece) -> Iterator[Entry]:
        with open(piece.path, "rb") as file:  # datasets swaps `open` in this module for one that streams
            yield from read_piece(file, piece, self.config.dialect)

    def _generate_tables(self, pieces: list[Piece], notes: str | None) -> Iterator[tuple[str, pa.Table]]:
        for number, piece in enumerate(pieces):
            skips = Skips()
            entries = noting_changes(self._entries(piece))
            if self.config.on_error == "skip":
                entries = skips.filter(entries)
            for index, table in enumerate(to_tables(valid(entries))):
                yield f"{number}_{index}", table
            if notes is None:
                skips.warn()
            elif skips.count:  # stored beside the cache, so that other processes and later loads report it too
                digest = hashlib.sha256(repr(piece).encode()).hexdigest()[:16]
                note = {"order": [piece.name, piece.start], "count": skips.count, "first": skips.first}
                Path(f"{notes}-{digest}.skipped").write_text(json.dumps(note), encoding="utf-8")

    def _prepare_split(self, split_generator: datasets.SplitGenerator, *args: Any, **kwargs: Any) -> None:
        super()._prepare_split(split_generator, *args, **kwargs)
        if not split_generator.split_info.num_examples:
            self._skips(self._output_dir).warn()
            names = ", ".join(piece.name for piece in split_generator.gen_kwargs["pieces"])
            raise JevError("no records", file=names)

    def as_dataset(self, *args: Any, **kwargs: Any) -> datasets.Dataset | datasets.DatasetDict:
        self._skips(self.cache_dir).warn()
        return super().as_dataset(*args, **kwargs)

    @staticmethod
    def _skips(folder: str) -> Skips:
        notes = [
            json.loads(Path(folder, name).read_bytes()) for name in os.listdir(folder) if name.endswith(".skipped")
        ]
        notes.sort(key=lambda note: note["order"])
        return Skips(sum(note["count"] for note in notes), [line for note in notes for line in note["first"]])


def register() -> None:
    """Make "jev" a packaged builder. `datasets` has no public registry; this is our one use of its private table.

    The hash is part of the cache's path, so that a change to any reader here leads to a fresh read.
    """
    from datasets.packaged_modules import _PACKAGED_DATASETS_MODULES

    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    _PACKAGED_DATASETS_MODULES["jev"] = (__name__, hashlib.sha256(code).hexdigest()[:16])
