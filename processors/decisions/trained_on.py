"""`TrainedOn`: the hashes of the states that a model has learnt from, which must not vouch for it.

Anyone who has them can confirm a guessed text. So they stay in the model's folder, and are never pushed or exported.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from jev_dataset.io.outputs import PathLike

from ..backbones.files import check_version, find_file, reading
from ..options import LOCAL, Hub
from . import arrays
from .policy import POLICY_FILE

TRAINED_ON_FILE = "_jev_trained_on.json"  # `Trainer` pushes no file whose name starts with an underscore
UNKNOWN = -1  # the digest of a state that was encoded before sequences had one
_VERSION = 1


@dataclass(frozen=True, eq=False)
class TrainedOn:
    """The sorted `copy_digest`s of a model's training states. Unless it `is_whole`, the model has seen others too."""

    digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    is_whole: bool = True

    def __len__(self) -> int:
        return len(self.digests)

    def __or__(self, other: "TrainedOn") -> "TrainedOn":
        return TrainedOn(np.union1d(self.digests, other.digests), self.is_whole and other.is_whole)

    @classmethod
    def of(cls, digests: np.ndarray) -> "TrainedOn":
        distinct = np.unique(digests).astype(np.int64)
        return cls(distinct[distinct > 0], UNKNOWN not in distinct[:1])

    def holds(self, digests: np.ndarray) -> np.ndarray:
        """Tell for each digest whether the model was trained on its state."""
        return np.isin(digests, self.digests)

    def to_json(self) -> str:
        saved = {"format_version": _VERSION, "is_whole": self.is_whole, "digests": arrays.to_json(self.digests, "<i8")}
        return json.dumps(saved) + "\n"

    def save(self, folder: PathLike) -> None:
        Path(folder, TRAINED_ON_FILE).write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def read(cls, name: PathLike, hub: Hub = LOCAL) -> "TrainedOn":
        """Read a model's record. Version 1 of the policy held it, and a published copy has none."""
        if path := find_file(name, TRAINED_ON_FILE, hub):
            with reading(path) as saved:
                check_version(path, saved, _VERSION)
                return cls(arrays.from_json(saved["digests"]), bool(saved["is_whole"]))
        if path := find_file(name, POLICY_FILE, hub):
            with reading(path) as saved:
                if saved.get("format_version") == 1:
                    digests = arrays.from_json(saved["trained_on"])
                    return cls(digests, is_whole=len(digests) > 0)
        return cls(is_whole=False)
