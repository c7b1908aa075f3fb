"""Answers beside their gold distributions: what every metric is computed from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .. import ragged
from ..inference.answers import temper


@dataclass(frozen=True)
class Scored:
    """Labelled questions, as flat arrays.

    Attributes:
        log_probs, gold: One entry an option.
        counts, kinds, records: One entry a question: its number of options, its type, and its record's index.
        tags: Further arrays with one entry a question, to group by.
    """

    log_probs: np.ndarray
    gold: np.ndarray
    counts: np.ndarray
    kinds: np.ndarray
    records: np.ndarray
    tags: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.counts)

    def select(self, chosen: np.ndarray) -> "Scored":
        """The questions that a mask or an array of indices picks."""
        options = ragged.ranges(ragged.offsets_of(self.counts)[:-1][chosen], self.counts[chosen])
        tags = {name: values[chosen] for name, values in self.tags.items()}
        return Scored(
            self.log_probs[options],
            self.gold[options],
            self.counts[chosen],
            self.kinds[chosen],
            self.records[chosen],
            tags,
        )

    @property
    def is_labelled(self) -> np.ndarray:
        return ragged.sums(self.gold, self.counts) > 0

    def labelled(self) -> "Scored":
        return self.select(self.is_labelled)

    def tempered(self, temperatures: dict[str, float]) -> "Scored":
        return replace(self, log_probs=temper(self.log_probs, self.counts, self.kinds, temperatures))

    @classmethod
    def join(cls, parts: Sequence["Scored"]) -> "Scored":
        names = ("log_probs", "gold", "counts", "kinds", "records")
        tags = {name: np.concatenate([part.tags[name] for part in parts]) for name in parts[0].tags}
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names}, tags=tags)
