"""Encoded data sets on disk: one folder a shard, each of which appears whole, so that machines can share the work."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import datasets

from jev_dataset import load
from jev_dataset.outputs import staged_folder

from .encoding.jev import JevProcessor
from .encoding.settings import ENCODING_VERSION
from .encoding.stats import TokenStats
from .evaluation.baseline import Frequencies
from .scoring import FREQUENCIES_FILE, count_labels, read_frequencies, save_frequencies

_MANIFEST = "encoding.json"


def _identity(processor: JevProcessor) -> dict[str, Any]:
    return {"tokenizer": processor.plain.digest, "bos": processor.bos_token_id, **asdict(processor.settings)}


def write_shard(
    data: Any, processor: JevProcessor, folder: str, index: int, count: int, num_proc: int | None
) -> TokenStats:
    """Encode the `index`-th of `count` runs of each split. Held-out splits also keep their records, to score."""
    if not 0 <= index < count:
        raise ValueError(f"--shard-index must be from 0 to {count - 1}, not {index}")
    stats, parts = TokenStats(), {}
    for split, records in data.items():
        if (start := len(records) * index // count) < (stop := len(records) * (index + 1) // count):
            parts[split] = records.select(range(start, stop))
    with staged_folder(Path(folder, f"shard-{index:05d}-of-{count:05d}")) as shard:
        for split, rows in processor.encode_dataset(datasets.DatasetDict(parts), num_proc=num_proc).items():
            rows.to_parquet(shard / f"{split}.rows.parquet")
            stats += TokenStats.of(rows)
            if split != "train":
                parts[split].to_parquet(shard / f"{split}.records.parquet")
        save_frequencies(count_labels([parts["train"]] if "train" in parts else []), shard)
        processor.save_pretrained(shard)
        manifest = {
            "format_version": ENCODING_VERSION,
            "shards": count,
            "records": {split: len(records) for split, records in data.items()},
            "processor": _identity(processor),
        }
        (shard / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    return stats


def is_encoded(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and any(Path(source).glob(f"shard-*/{_MANIFEST}"))


class EncodedFolder:
    """A complete set of shards that were all encoded alike."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.shards = [path.parent for path in sorted(Path(folder).glob(f"shard-*/{_MANIFEST}"))]
        self.manifest, *others = (json.loads((shard / _MANIFEST).read_bytes()) for shard in self.shards)
        if (version := self.manifest.get("format_version")) != ENCODING_VERSION:
            raise ValueError(f"{folder} has format version {version}; this release reads {ENCODING_VERSION}")
        if any(other != self.manifest for other in others):
            raise ValueError(f"the shards in {folder} come from different data, settings or shard counts")
        if missing := set(range(self.manifest["shards"])) - {int(shard.name.split("-")[1]) for shard in self.shards}:
            raise ValueError(
                f"{folder} lacks shard {', '.join(map(str, sorted(missing)))} of {self.manifest['shards']}"
            )

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.manifest["processor"].items() if key not in ("tokenizer", "bos")}

    def check(self, processor: JevProcessor) -> None:
        stored, wanted = self.manifest["processor"], _identity(processor)
        if (stored["tokenizer"], stored["bos"]) != (wanted["tokenizer"], wanted["bos"]):
            raise ValueError(f"{self.folder} was encoded with another tokenizer; encode it again for this backbone")
        if changed := [f"{key} {stored[key]}, not {wanted[key]}" for key in stored if stored[key] != wanted[key]]:
            raise ValueError(f"{self.folder} was encoded with {'; '.join(changed)}")

    def _files(self, split: str, kind: str) -> list[str]:
        return [str(path) for shard in self.shards if (path := shard / f"{split}.{kind}.parquet").exists()]

    def rows(self, split: str) -> Any:
        files = self._files(split, "rows")
        return datasets.load_dataset("parquet", data_files=files, split="train") if files else None

    def records(self, split: str) -> Any:
        return load(files, split="train") if (files := self._files(split, "records")) else None

    def frequencies(self) -> Frequencies:
        total = Frequencies()
        for shard in self.shards:
            total.counts.update(read_frequencies(shard / FREQUENCIES_FILE).counts)
        return total
