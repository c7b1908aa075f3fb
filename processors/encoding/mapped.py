"""What the two processors share: a tokenizer, a place in `map`, and a file on disk."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from transformers import AutoTokenizer

from jev_dataset import JevError, JevWarning

from ..backbones import find_file
from ..tokenization import byte, restricted  # noqa: F401  (they register with AutoTokenizer)
from ..tokenization.plain import PlainText
from ..tokenization.transport import restore_tables, split_tables
from .settings import ENCODING_VERSION
from .stats import TokenStats
from .workers import can_share_out, share_out

_BATCH_BYTES = 16 << 20


def load_tokenizer(name: str | os.PathLike[str], **hub: Any) -> Any:
    return AutoTokenizer.from_pretrained(name, **{"trust_remote_code": False, **hub})


class MappedProcessor:
    model_input_names = ["input_ids"]
    file_name: str
    tokenizer: Any
    features: datasets.Features
    _plain: PlainText | None = None
    _has_warned = False

    def encode_batch(self, batch: Any, indices: list[int] | None = None) -> pa.Table:
        """The rows of one batch, without a warning. `indices` lets an error say which record it is about."""
        raise NotImplementedError

    def _saved_settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """What `map` fingerprints: the settings, the tokenizer and the version, and nothing that use changes."""
        state = {name: value for name, value in sorted(vars(self).items()) if name not in ("_plain", "_has_warned")}
        state["tokenizer"], tables = split_tables(self.tokenizer)
        return {**state, "tables": tables, "version": ENCODING_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        restore_tables(self.tokenizer, vars(self).pop("tables", {}))

    def _encode_and_warn(self, batch: Any, indices: list[int] | None = None) -> pa.Table:
        table = self.encode_batch(batch, indices)
        if not self._has_warned and (losses := TokenStats.of(table).losses()):
            self._has_warned = True
            warnings.warn(
                f"{losses} That is one batch; TokenStats.of(encoded) gives the totals.", JevWarning, stacklevel=2
            )
        return table

    def __call__(self, batch: Any, indices: list[int] | None = None) -> Any:
        """Encode a batch inside `map(processor, batched=True, remove_columns=...)`."""
        table = self._encode_and_warn(batch, indices)
        return table.to_pydict() if isinstance(batch, dict) else table

    def _map(self, data: Any, batch_size: int | None, options: dict[str, Any]) -> Any:
        if isinstance(data, Mapping):
            encoded: Any = type(data)()
            for name, split in data.items():
                try:
                    encoded[name] = self._map(split, batch_size, options)
                except JevError as error:
                    error.file, error.split = f"the {name} split, {error.file}", name
                    raise
            return encoded
        data, fixed = data.with_format("arrow"), {"batched": True, "with_indices": True, "features": self.features}
        if isinstance(data, datasets.IterableDataset):
            return data.map(self._encode_and_warn, batch_size=batch_size or 1000, **fixed).with_format(None)
        batch_size = batch_size or max(1, min(1000, _BATCH_BYTES * data.data.num_rows // (data.data.nbytes + 1)))
        shared = list(options) == ["num_proc"] and (options["num_proc"] or 1) > 1 and can_share_out(data)
        run = share_out if shared else type(data).map
        options = {"desc": "Encoding", "remove_columns": data.column_names, **options}
        return run(data, self.encode_batch, batch_size=batch_size, **fixed, **options).with_format(None)

    def encode_dataset(self, data: Any, batch_size: int | None = None, **map_options: Any) -> Any:
        """Encode a `Dataset`, a stream, or a dict of either, and warn once with the totals of what did not fit.

        `map_options` are those of `Dataset.map`. With `num_proc` alone, workers take small shards as they become free.
        """
        encoded = self._map(data, batch_size, map_options)
        stored = isinstance(encoded, datasets.Dataset | datasets.DatasetDict)
        if stored and (losses := TokenStats.of(encoded).losses()):
            warnings.warn(losses, JevWarning, stacklevel=2)
        return encoded

    def save_pretrained(self, directory: str | os.PathLike[str], **_: Any) -> None:
        Path(directory).mkdir(parents=True, exist_ok=True)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(directory)
        saved = {
            "format_version": ENCODING_VERSION,
            "has_tokenizer": self.tokenizer is not None,
            **self._saved_settings(),
        }
        Path(directory, self.file_name).write_text(json.dumps(saved, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def _read(cls, name: str | os.PathLike[str], hub: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        path = find_file(name, cls.file_name, hub)
        if path is None:
            raise FileNotFoundError(f"{name} has no {cls.file_name}; was it saved with its {cls.__name__}?")
        saved = json.loads(Path(path).read_bytes())
        if (version := saved.pop("format_version", None)) != ENCODING_VERSION:
            raise ValueError(f"{path} has format version {version}; this release reads {ENCODING_VERSION}")
        return load_tokenizer(name, **hub) if saved.pop("has_tokenizer") else None, saved
