"""What the two processors share: a tokenizer, a place in `map`, and a file on disk."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets import Features
from datasets.fingerprint import Hasher
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from typing_extensions import Unpack

from jev_dataset import JevError
from jev_dataset.corpus.editing import MapOptions, for_split
from jev_dataset.errors import checks_keywords, setting, show, warn
from jev_dataset.io.edited import conformed, in_arrow
from jev_dataset.io.outputs import writing
from jev_dataset.records.record import FEATURES, KEY_COLUMNS, Split, Splits
from jev_dataset.records.values import JsonObject

from ..backbones import check_config, check_reachable, check_version, find_file, reading, refuse_foreign
from ..migrations import upgrade_processor
from ..options import LOCAL, Hub
from . import small_tokenizers  # noqa: F401  (they register with AutoTokenizer)
from .assembly import ENCODING_VERSION, PROCESSOR_VERSION
from .columns import RecordBatch
from .stats import TokenStats, records_of
from .tokenizing import PlainText

_READ_BY_COLLATOR = ("labels", "targets", "teacher_mix", "class_weights")
_BATCH_BYTES = 16 << 20


def column_of(records: pa.Table, name: str) -> Any:
    """Return a column of the records. Those of format 1 lack the key columns, which their fields give."""
    return records[name] if name in records.column_names else conformed(records)[name]


def kept_features(data: Split, keep: Sequence[str], encoded: Features) -> dict[str, Any]:
    if not keep:
        return {}
    known = {**{name: FEATURES[name] for name in KEY_COLUMNS}, **(data.features or {})}
    if missing := [name for name in keep if name not in known]:
        raise ValueError(f"{setting('keep')} names {show(missing)}, and the columns are {show(list(known))}")
    if taken := [name for name in keep if name in encoded or name in _READ_BY_COLLATOR]:
        raise ValueError(f"{setting('keep')} names {show(taken)}, which means something else in a sequence; rename it")
    return {name: known[name] for name in keep}


def load_tokenizer(
    name: str | os.PathLike[str], hub: Hub, config: PreTrainedConfig | None = None
) -> PreTrainedTokenizerBase:
    return AutoTokenizer.from_pretrained(name, config=config, **hub.keywords())


def warning_of_losses(encoded: Splits) -> Splits:
    is_stored = isinstance(encoded, datasets.Dataset | datasets.DatasetDict)
    if is_stored and (losses := TokenStats.of(encoded).losses()):
        warn(losses)
    return encoded


class MappedProcessor:
    model_input_names = ["input_ids"]
    file_name: str
    tokenizer: PreTrainedTokenizerBase
    features: datasets.Features
    _plain: PlainText | None = None
    _has_warned = False

    def encode_batch(self, batch: RecordBatch, indices: list[int] | None = None) -> pa.Table:
        """Return the sequences of one batch, without a warning.

        `indices` lets an error say which record it is about.
        """
        raise NotImplementedError

    def _saved_settings(self) -> JsonObject:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """Return what `map` fingerprints: the settings, the tokenizer and the version, and nothing that use changes."""
        state = {name: value for name, value in sorted(vars(self).items()) if not name.startswith("_")}
        return {**state, "version": ENCODING_VERSION}

    def _fingerprint(self, data: datasets.Dataset, *arguments: Any) -> str:
        """Return the key of the cache of encoded sequences.

        `map` would pickle a tokenizer's merges one by one in Python, which takes over a second for each split.
        """
        state = self.__getstate__()
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            state["tokenizer"] = backend.to_str(), self.tokenizer.all_special_ids, self.tokenizer.unk_token_id
        return Hasher.hash([data._fingerprint, type(self).__name__, self.features, state, arguments])

    def _encode_and_warn(self, batch: RecordBatch, indices: list[int] | None = None) -> pa.Table:
        table = self.encode_batch(batch, indices)
        if not self._has_warned and (losses := TokenStats.of(table).losses()):
            self._has_warned = True
            warn(f"{losses} That is one batch; TokenStats.of(encoded) gives the totals.")
        return table

    def __call__(self, batch: RecordBatch, indices: list[int] | None = None) -> RecordBatch:
        """Encode a batch inside `map(processor, batched=True, remove_columns=...)`."""
        table = self._encode_and_warn(batch, indices)
        return table.to_pydict() if isinstance(batch, dict) else table

    def _carrying(self, batch: pa.Table, indices: list[int], features: datasets.Features, warns: bool) -> pa.Table:
        """Encode a batch, and give each sequence its record's cell of every further column in `features`."""
        table = (self._encode_and_warn if warns else self.encode_batch)(batch, indices)
        for name in list(features)[table.num_columns :]:
            table = table.append_column(name, column_of(batch, name).take(records_of(table)))
        return table

    def _map(
        self, data: Splits, batch_size: int | None, options: Mapping[str, object], keep: Sequence[str] = ()
    ) -> Splits:
        if isinstance(data, Mapping):
            encoded: Any = type(data)()
            for name, split in data.items():
                try:
                    encoded[name] = self._map(split, batch_size, for_split(options, name), keep)
                except JevError as error:
                    error.file = ", ".join(filter(None, [f"the {name} split", error.file]))
                    error.split = name
                    raise
            return encoded
        data = in_arrow(data, keep)
        features = datasets.Features({**self.features, **kept_features(data, keep, self.features)})
        is_stream = isinstance(data, datasets.IterableDataset)
        fixed = {"batched": True, "with_indices": True, "features": features}
        fixed["fn_kwargs"] = {"features": features, "warns": is_stream}
        if is_stream:
            return data.map(self._carrying, batch_size=batch_size or 1000, **fixed).with_format(None)
        if not len(data):  # `map` would call nothing, and leave the columns as they are
            return datasets.Dataset(features.arrow_schema.empty_table())
        batch_size = batch_size or max(1, min(1000, _BATCH_BYTES * data.data.num_rows // (data.data.nbytes + 1)))
        options = {"desc": "Encoding", "remove_columns": data.column_names, **options}
        options = {"new_fingerprint": self._fingerprint(data, batch_size, options, list(keep)), **options}
        with writing(os.path.dirname(data.cache_files[0]["filename"]) if data.cache_files else "the encoded data"):
            return data.map(self._carrying, batch_size=batch_size, **fixed, **options).with_format(None)

    @checks_keywords
    def encode_dataset(self, data: Splits, batch_size: int | None = None, **map_options: Unpack[MapOptions]) -> Splits:
        """Encode a `Dataset`, a stream, or a dict of either, and warn once with the totals of what did not fit.

        `map_options` are those of `Dataset.map`.
        """
        return warning_of_losses(self._map(data, batch_size, map_options))

    def save_pretrained(self, directory: str | os.PathLike[str], **_: object) -> None:
        Path(directory).mkdir(parents=True, exist_ok=True)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(directory)
        saved = {
            "format_version": PROCESSOR_VERSION,
            "has_tokenizer": self.tokenizer is not None,
            **self._saved_settings(),
        }
        Path(directory, self.file_name).write_text(json.dumps(saved, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def _read(cls, name: str | os.PathLike[str], hub: Hub = LOCAL) -> tuple[PreTrainedTokenizerBase, dict[str, Any]]:
        path = find_file(name, cls.file_name, hub)
        if path is None:
            check_reachable(name, cls.file_name, hub)
            refuse_foreign(name, hub)
            raise FileNotFoundError(f"{name} has no {cls.file_name}; was it saved with its {cls.__name__}?")
        with reading(path) as saved:
            upgrade_processor(saved, check_version(path, saved, PROCESSOR_VERSION))
            has_tokenizer = saved.pop("has_tokenizer")
        # Our config says nothing of the tokenizer, and the model checks it.
        config = PreTrainedConfig() if check_config(name, hub) == "jev_packed" else None
        return load_tokenizer(name, hub, config) if has_tokenizer else None, saved
