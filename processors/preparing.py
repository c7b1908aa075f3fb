"""`encode`, and the processor for a backbone's name. Each shard appears whole, so machines can share the work."""

import glob
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet as pq
from transformers import PreTrainedTokenizerBase
from typing_extensions import Unpack

from jev_dataset import load
from jev_dataset.display import Block, Line, Result, note
from jev_dataset.errors import checks_keywords, pick, setting
from jev_dataset.io.outputs import PathLike, files_digest, is_address, refuse_overwrite
from jev_dataset.io.remote import Token, mirrored, names_in, open_for_ranges, read_text
from jev_dataset.reader import Data, Reader, rereadable
from jev_dataset.records.values import JsonObject
from jev_dataset.saving import ShardFolder

from . import methods
from .artifacts.frequencies import FREQUENCIES_FILE, Frequencies, count_labels
from .backbones import Kind, check_version, kind_of, reading
from .encoding.assembly import sequence_features
from .encoding.mapped import load_tokenizer
from .encoding.prompts import Prompt, prompt_of
from .encoding.small_tokenizers import GPT2, ByteTokenizer, RestrictedBPETokenizer
from .encoding.stats import TokenStats
from .migrations import upgrade_manifest, upgrade_sequences
from .options import LOCAL, Hub, TokenizingOptions
from .processor import JevProcessor, ProcessorOptions

TINY = "tiny"
_MANIFEST = "encoding.json"
_MANIFEST_VERSION = 3
_DIFFERENCES = {"digests": "other data", "shards": "another number of shards", "processor": "other settings"}


def _small_tokenizer(name: str, fitted_on: Sequence[Reader], hub: Hub = LOCAL) -> PreTrainedTokenizerBase:
    kind, _, rest = name.partition(":")
    if kind == "bytes":
        return ByteTokenizer()
    if kind != "bpe":
        return load_tokenizer(name, hub)
    size, _, base = rest.partition(":")
    if size and not size.isdigit():
        raise ValueError(f"expected bpe:SIZE or bpe:SIZE:BASE, not {name!r}")
    parts = {
        str(number): reader.load("train" if "train" in reader.splits else None, streaming=True)
        for number, reader in enumerate(fitted_on)
    }
    return RestrictedBPETokenizer.from_dataset(
        parts, int(size or 4096), load_tokenizer(base or GPT2, hub if base else replace(hub, revision=None))
    )


def processor_for(
    backbone: PathLike, fitted_on: Sequence[Reader], tokenizer: str | None, options: ProcessorOptions
) -> JevProcessor:
    """Return the processor of a backbone or a trained model.

    Args:
        tokenizer: For "tiny": "bytes", a name, or "bpe:SIZE[:BASE]", which is fitted on the given data.
    """
    hub = Hub.of(options)
    if backbone != TINY:
        if tokenizer is not None:
            raise ValueError(
                f"{setting('tokenizer')} goes with {setting('backbone', TINY)}; a pretrained backbone needs its own"
            )
        if kind_of(backbone, hub) is Kind.DECISION_MODEL:
            return JevProcessor.from_pretrained(backbone, **options)
        return JevProcessor.from_backbone(backbone, **options)
    if options.keys() & {"query_prompt", "document_prompt"}:
        raise ValueError(f"{setting('query_prompt')} and {setting('document_prompt')} are for a sentence encoder")
    settings: dict[str, Any] = {name: value for name, value in options.items() if name not in vars(hub)}
    # From scratch, a decoder stays at chance on choices whose options come in sequence and in a new order each epoch.
    settings.setdefault("option_layout", methods.general_layout(isolates_options=True))
    return JevProcessor(_small_tokenizer(tokenizer or "bytes", fitted_on, hub), **settings)


def processor_of(backbone: PathLike, reader: Reader, options: TokenizingOptions) -> JevProcessor:
    """Return the processor that a function's keywords ask for."""
    chosen = pick(ProcessorOptions, {**options, "tokenizer": None})
    return processor_for(backbone, [reader], options.get("tokenizer"), chosen)


def _identity(processor: JevProcessor) -> JsonObject:
    prompt: JsonObject = {"prompt": described} if (described := processor.prompt_settings()) else {}
    prompt |= {"renames": json.loads(json.dumps(processor.renames))} if processor.renames else {}
    return {"tokenizer": processor.plain.digest, "bos": processor.bos_token_id, **asdict(processor.settings), **prompt}


def _manifest(reader: Reader, processor: JevProcessor, count: int, fitted: str | None) -> JsonObject:
    return {
        "format_version": _MANIFEST_VERSION,
        "shards": count,
        "splits": reader.splits,
        "digests": {split: reader.digest(split) for split in reader.splits},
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


def _shard_name(index: int, count: int) -> str:
    return f"shard-{index:05d}-of-{count:05d}"


def _finished_shards(folder: ShardFolder, manifest: JsonObject) -> list[str]:
    """Return the shards that an earlier run wrote. One from anything else is an error."""
    names = (name for name in names_in(folder.address, folder.token) if name.startswith("shard-"))
    texts = {name: text for name in names if (text := read_text(folder.place_of(f"{name}/{_MANIFEST}"), folder.token))}
    for stored in map(json.loads, set(texts.values())):
        is_older = stored["format_version"] != _MANIFEST_VERSION
        upgrade_manifest(stored, check_version(folder.address, stored, _MANIFEST_VERSION))
        if changed := [words for key, words in _DIFFERENCES.items() if stored.get(key) != manifest[key]]:
            raise folder.refusal(changed[0])
        if is_older and len(texts) < folder.count:
            raise folder.refusal("shards that an earlier release cut in other places")
    return list(texts)


def _write_shard(reader: Reader, processor: JevProcessor, shard: Path, manifest: JsonObject) -> TokenStats:
    """Encode a reader's part of each split. Held-out splits also keep their records, to score."""
    stats = TokenStats()
    shard.mkdir()
    with tempfile.TemporaryDirectory(dir=shard.parent, ignore_cleanup_errors=True) as scratch:
        loaded = reader.load(cache_dir=scratch if manifest["shards"] != 1 else None)
        parts = datasets.DatasetDict({split: records for split, records in loaded.items() if len(records)})
        for split, encoded in processor.encode_dataset(parts, num_proc=reader.num_proc).items():
            encoded.to_parquet(shard / f"{split}.rows.parquet")
            stats += TokenStats.of(encoded)
            if split != "train":
                parts[split].to_parquet(shard / f"{split}.records.parquet")
        count_labels([parts["train"]] if "train" in parts else []).save(shard)
    processor.save_pretrained(shard)
    (shard / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    return stats


def _stats_of(shard: str, token: Token) -> Iterator[TokenStats]:
    for name in (name for name in names_in(shard, token) if name.endswith(".rows.parquet")):
        with open_for_ranges(f"{shard}/{name}", token) as file:
            yield TokenStats.of(pq.ParquetFile(file, pre_buffer=False).read(["stats"], use_threads=False))


def is_encoded(source: Data, token: Token = None) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    if is_address(source) and not os.fspath(source).startswith("http") and not Path(source).suffix:
        return any(re.fullmatch(r"shard-\d+-of-\d+", name) for name in names_in(os.fspath(source), token))
    return any(Path(source).glob(f"shard-*/{_MANIFEST}"))


class EncodedFolder:
    """A complete set of shards that were all encoded alike. One at an address is fetched into the cache."""

    def __init__(self, folder: PathLike, token: Token = None) -> None:
        self.folder = folder
        local = mirrored(os.fspath(folder), token) if is_address(folder) else Path(folder)
        self.shards = [path.parent for path in sorted(local.glob(f"shard-*/{_MANIFEST}"))]
        self.manifest, *others = map(_read_manifest, self.shards)
        if any(other != self.manifest for other in others):
            raise ValueError(f"the shards in {folder} come from different data, settings or shard counts")
        if missing := set(range(self.manifest["shards"])) - {int(shard.name.split("-")[1]) for shard in self.shards}:
            raise ValueError(
                f"{folder} lacks shard {', '.join(map(str, sorted(missing)))} of {self.manifest['shards']}"
            )

        self.splits: list[str] = self.manifest["splits"]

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
    num_shards: int | None = None,
    shard_index: int | None = None,
    **options: Unpack[TokenizingOptions],
) -> Encoded:
    """Encode records once, into a folder that `train` takes as it is. A rerun writes only the missing shards.

    Args:
        num_shards, shard_index: Machines can share the work, as for `jev_dataset.save`.
        options: For reading the data, and for the processor.

    >>> processors.encode("data", "tiny", "encoded", num_shards=2).token_stats.processed
    80
    """
    reader = Reader.of(rereadable(data), None, options)
    refuse_overwrite(output, [reader.name, backbone])
    folder = ShardFolder(output, num_shards, shard_index, reader.token)
    reader.survey()
    processor = processor_of(backbone, reader, options)
    manifest = _manifest(reader, processor, folder.count, options.get("tokenizer"))
    finished = _finished_shards(folder, manifest)
    stats = TokenStats()
    for index, of_shard in folder.readers(reader):
        if (name := _shard_name(index, folder.count)) in finished:
            note(f"{folder.place_of(name)} is there already.")
            stats = sum(_stats_of(folder.place_of(name), folder.token), stats)
        else:
            with of_shard.locating(), folder.writing(name, last=_MANIFEST) as shard:
                stats += _write_shard(of_shard, processor, shard, manifest)
    return Encoded(os.fspath(output), stats)
