"""`TrainedOn`: the hashes of the states that a model has learnt from, which must not vouch for it.

Anyone who has them can confirm a guessed text. So they stay in the model's folder, and are never pushed or exported.
"""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..policy import arrays

UNKNOWN = -1  # the digest of a state that was encoded before sequences had one
TRAINED_ON_VERSION = 1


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
        saved = {
            "format_version": TRAINED_ON_VERSION,
            "is_whole": self.is_whole,
            "digests": arrays.to_json(self.digests, "<i8"),
        }
        return json.dumps(saved) + "\n"

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "TrainedOn":
        return cls(arrays.from_json(saved["digests"]), bool(saved["is_whole"]))
