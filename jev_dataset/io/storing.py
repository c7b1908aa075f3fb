"""Keeps records that no file of records stands behind in the `datasets` cache, under a digest of their content."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import datasets
import pyarrow as pa
from datasets.table import MemoryMappedTable

from ..records.schema import FEATURES, SCHEMA
from .digests import file_digest
from .outputs import writing


def store(tables: Iterable[pa.Table], cache_dir: str | None = None) -> datasets.Dataset:
    root = Path(cache_dir or datasets.config.HF_DATASETS_CACHE, "jev-stored")
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as scratch, writing(root):
        new = Path(scratch, "records.arrow")
        with open(new, "wb") as file, pa.ipc.new_stream(file, SCHEMA) as writer:
            for table in tables:
                writer.write_table(table.cast(SCHEMA))
        digest = file_digest(new)
        if not (path := root / digest / new.name).exists():
            path.parent.mkdir(exist_ok=True)
            new.replace(path)
    table = MemoryMappedTable.from_file(str(path))
    return datasets.Dataset(table, datasets.DatasetInfo(features=FEATURES), fingerprint=digest)
