"""`encode`: encoded data sets on disk. Each shard is a folder that appears whole, so machines can share the work."""

import glob
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet as pq
from typing_extensions import Unpack

from jev_dataset import load
from jev_dataset.display.results import Block, Line, Result
from jev_dataset.display.terminal import note
from jev_dataset.errors import setting
from jev_dataset.io.digests import files_digest
from jev_dataset.io.outputs import PathLike, refuse_overwrite, staged_folder
from jev_dataset.keywords import checks_keywords
from jev_dataset.reader import Data, Reader, rereadable
from jev_dataset.records.values import JsonObject

from ..artifacts.frequencies import FREQUENCIES_FILE, Frequencies, count_labels
from ..backbones.files import check_version, reading
from ..encoding.assembly import sequence_features
from ..encoding.stats import TokenStats
from ..layouts.prompts import Prompt, prompt_of
from ..migrations import upgrade_manifest, upgrade_sequences
from ..options import TokenizingOptions
from ..processor import JevProcessor
from .choice import processor_of

_MANIFEST = "encoding.json"
_MANIFEST_VERSION = 3
_DIFFERENCES = {"digests": "other data", "shards": "another number of shards", "processor": "other settings"}


def _identity(processor: JevProcessor) -> JsonObject:
    prompt: JsonObject = {"prompt": described} if (described := processor.prompt_settings()) else {}
    prompt |= {"renames": json.loads(json.dumps(processor.renames))} if processor.renames else {}
    return {"tokenizer": processor.plain.digest, "bos": processor.bos_token_id, **asdict(processor.settings), **prompt}


def _manifest(
    data: datasets.DatasetDict, reader: Reader, processor: JevProcessor, count: int, fitted: str | None
) -> JsonObject:
    return {
        "format_version": _MANIFEST_VERSION,
        "shards": count,
        "records": {split: len(records) for split, records in data.items()},
        "digests": {split: reader.digest(split) for split in data},
        "processor": _identity(processor),
        "tokenizer": fitted,
    }


def _read_manifest(shard: Path) -> dict[str, Any]:
    with reading(shard / _MANIFEST) as saved:
        upgrade_manifest(saved, check_version(shard / _MANIFEST, saved, _MANIFEST_VERSION))
        return saved


def _load_sequences(files: list[str]) -> datasets.Dataset:
    # The name makes the content part of the cache's key.
    stored = datasets.load_dataset(
        "parquet", files_digest(files), data_files=list(map(glob.escape, files)), split="train"
    )
    features = datasets.Features({**sequence_features(0), "input_ids": stored.features["input_ids"]})
    if stored.features == features:
        return stored
    return (
        stored.with_format("arrow")
        .map(upgrade_sequences, batched=True, features=features, fn_kwargs={"schema": features.arrow_schema})
        .with_format(None)
    )


def _finished_shards(folder: PathLike, manifest: JsonObject) -> list[Path]:
    """Return the shards that an earlier run wrote. One from anything else is an error."""
    manifests = sorted(Path(folder).glob(f"shard-*/{_MANIFEST}"))
    for path in manifests:
        stored = _read_manifest(path.parent)
        if changed := [words for key, words in _DIFFERENCES.items() if stored.get(key) != manifest[key]]:
            raise FileExistsError(f"{path.parent} was encoded from {changed[0]}; choose another folder, or remove it")
    return [path.parent for path in manifests]


def _write_shard(
    data: datasets.DatasetDict,
    processor: JevProcessor,
    folder: Path,
    index: int,
    manifest: dict[str, Any],
    num_proc: int | None,
) -> TokenStats:
    """Encode the `index`-th run of each split. Held-out splits also keep their records, to score."""
    count = manifest["shards"]
    stats = TokenStats()
    parts = {}
    for split, records in data.items():
        if (start := len(records) * index // count) < (stop := len(records) * (index + 1) // count):
            parts[split] = records.select(range(start, stop))
    with staged_folder(folder) as shard:
        for split, encoded in processor.encode_dataset(datasets.DatasetDict(parts), num_proc=num_proc).items():
            encoded.to_parquet(shard / f"{split}.rows.parquet")
            stats += TokenStats.of(encoded)
            if split != "train":
                parts[split].to_parquet(shard / f"{split}.records.parquet")
        training = [parts["train"]] if "train" in parts else []
        count_labels(training).save(shard)
        processor.save_pretrained(shard)
        (shard / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    return stats


def is_encoded(source: Data) -> bool:
    return isinstance(source, str | os.PathLike) and any(Path(source).glob(f"shard-*/{_MANIFEST}"))


class EncodedFolder:
    """A complete set of shards that were all encoded alike."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = folder
        self.shards = [path.parent for path in sorted(Path(folder).glob(f"shard-*/{_MANIFEST}"))]
        self.manifest, *others = map(_read_manifest, self.shards)
        if any(other != self.manifest for other in others):
            raise ValueError(f"the shards in {folder} come from different data, settings or shard counts")
        if missing := set(range(self.manifest["shards"])) - {int(shard.name.split("-")[1]) for shard in self.shards}:
            raise ValueError(
                f"{folder} lacks shard {', '.join(map(str, sorted(missing)))} of {self.manifest['shards']}"
            )

    @property
    def settings(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in self.manifest["processor"].items()
            if key not in ("tokenizer", "bos", "prompt", "renames")
        }

    @property
    def prompt(self) -> Prompt | None:
        """Return the prompt that the records were encoded with, unless it is the default."""
        described = self.manifest["processor"].get("prompt")
        return prompt_of(described) if described else None

    def check(self, processor: JevProcessor) -> None:
        stored = self.manifest["processor"]
        wanted = _identity(processor)
        if (stored["tokenizer"], stored["bos"]) != (wanted["tokenizer"], wanted["bos"]):
            raise ValueError(f"{self.folder} was encoded with another tokenizer; encode it again for this backbone")
        if stored.get("renames") != wanted.get("renames"):
            raise ValueError(
                f"{self.folder} was encoded with other names for the options; encode it again for this model"
            )
        if changed := [
            f"{key} {stored[key]}, not {wanted.get(key)}" for key in stored if stored[key] != wanted.get(key)
        ]:
            raise ValueError(f"{self.folder} was encoded with {'; '.join(changed)}")

    def _files(self, split: str, kind: str) -> list[str]:
        return [str(path) for shard in self.shards if (path := shard / f"{split}.{kind}.parquet").exists()]

    def sequences(self, split: str) -> datasets.Dataset | None:
        alike = itertools.groupby(self._files(split, "rows"), pq.read_schema)
        parts = [_load_sequences(list(files)) for _, files in alike]
        return datasets.concatenate_datasets(parts) if parts else None

    def digest(self, split: str) -> str:
        return self.manifest.get("digests", {}).get(split) or files_digest(self._files(split, "rows"))

    def records(self, split: str) -> datasets.Dataset | None:
        return load(files, split="train") if (files := self._files(split, "records")) else None

    def frequencies(self) -> Frequencies:
        total = Frequencies()
        for shard in self.shards:
            total.update(Frequencies.read(shard / FREQUENCIES_FILE))
        return total


@dataclass(repr=False)
class Encoded(Result):
    output: str
    token_stats: TokenStats

    def to_dict(self) -> dict[str, Any]:
        return {"output": self.output, "token_stats": vars(self.token_stats)}

    def _blocks(self) -> Iterator[Block]:
        stats = self.token_stats
        yield Line(f"Encoded {stats.processed:,} records as {stats.num_tokens:,} tokens in {self.output}")


@checks_keywords
def encode(
    data: Data,
    backbone: PathLike,
    output: PathLike,
    *,
    num_shards: int = 1,
    shard_index: int | None = None,
    **options: Unpack[TokenizingOptions],
) -> Encoded:
    """Encode records once, into a folder that `train` takes as it is. A rerun writes only the missing shards.

    Args:
        num_shards, shard_index: Machines can share the work, each with its own index. By default all are written.
        options: For reading the data, and for the processor.

    >>> processors.encode("data", "tiny", "encoded", num_shards=2).token_stats.processed
    80
    """
    reader = Reader.of(rereadable(data), None, options)
    if num_shards < 1 or not 0 <= (shard_index or 0) < num_shards:
        raise ValueError(f"{setting('shard_index')} must be from 0 to {num_shards - 1}, not {shard_index}")
    refuse_overwrite(output, [reader.name, backbone])
    splits = reader.load()
    processor = processor_of(backbone, reader, options)
    stats = TokenStats()
    manifest = _manifest(splits, reader, processor, num_shards, options.get("tokenizer"))
    finished = _finished_shards(output, manifest)
    with reader.locating():
        for index in range(num_shards) if shard_index is None else [shard_index]:
            shard = Path(output, f"shard-{index:05d}-of-{num_shards:05d}")
            if shard in finished:
                note(f"{shard} is there already.")
                stats = sum(
                    (TokenStats.of(pq.read_table(path, columns=["stats"])) for path in shard.glob("*.rows.parquet")),
                    stats,
                )
            else:
                stats += _write_shard(splits, processor, shard, index, manifest, reader.num_proc)
    return Encoded(os.fspath(output), stats)
