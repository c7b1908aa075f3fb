"""How long a data set's parts are in tokens, and which limits would hold all of it."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from .. import ragged
from ..markers import SCORE
from .jev import JevProcessor
from .stats import TokenStats


def _histogram(counts: Counter[int]) -> dict[str, Any]:
    lengths = np.array(sorted(counts))
    times = np.array([counts[length] for length in lengths.tolist()])
    running, bins = np.cumsum(times), Counter[int]()
    for length, count in zip(lengths.tolist(), times.tolist()):
        bins[1 << max(length - 1, 0).bit_length()] += count
    marks = {
        name: int(lengths[np.searchsorted(running, share * running[-1])])
        for name, share in (("median", 0.5), ("p99", 0.99))
    }
    return {"mean": float(lengths @ times / running[-1]), **marks, "max": int(lengths[-1]), "up_to": dict(bins)}


class Lengths:
    """Lengths are counted before any cut; `stats` counts what the processor's limits would do."""

    def __init__(self, processor: JevProcessor) -> None:
        self.processor, self.stats, self._positions = processor, TokenStats(), 0
        self._counts: dict[str, Counter[int]] = {name: Counter() for name in ("state", "option", "question", "record")}

    def add(self, table: pa.Table) -> None:
        parts = self.processor.assemble(table)
        self.stats += TokenStats.of(parts.table(self.processor.features))
        columns, states, options = parts.columns, parts.lengths[parts.states], parts.lengths[parts.options]
        frame = 2 + parts.lengths[parts.instructions]
        questions = frame + ragged.sums(options + 2, columns.option_counts)
        records = parts.opening + states + ragged.sums(questions, columns.question_counts)
        for counts, lengths in zip(self._counts.values(), (states, options, questions, records)):
            counts.update(lengths.tolist())
        apart = (columns.kinds != SCORE) & (self.processor.option_layout == "isolated")
        spans = np.where(apart, frame + ragged.maxima(options + 2, columns.option_counts), questions)
        self._positions = max(self._positions, int((parts.opening + states[parts.record_of] + spans).max()))

    def summary(self) -> dict[str, Any]:
        fitting = {
            limit: max(1, *self._counts[part])
            for limit, part in (("max_len", "record"), ("max_state", "state"), ("max_option", "option"))
        }
        return {
            "lengths": {name: _histogram(counts) for name, counts in self._counts.items()},
            "limits": vars(self.processor.settings),
            "token_stats": vars(self.stats),
            "limits_that_fit": {**fitting, "max_positions": self._positions},
        }
