"""`stats` with a backbone: how long a data set's parts are in tokens, and which limits would hold all of it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
from typing_extensions import Unpack

from jev_dataset import JevError
from jev_dataset.analysis.census import Counts, take_census
from jev_dataset.display.results import Block, Cell, Result, Table
from jev_dataset.errors import setting, warn
from jev_dataset.keywords import checks_keywords
from jev_dataset.reader import Data, Reader, rereadable
from jev_dataset.records.record import Record
from jev_dataset.records.schema import to_table
from jev_dataset.tables.sheets import Wanted
from jev_dataset.tables.sources import Table as Rows

from .. import ragged
from ..encoding.completion import CompletionProcessor
from ..encoding.mapped import load_tokenizer
from ..encoding.stats import TokenStats
from ..options import LOCAL, Hub, TokenizingOptions
from ..preparing.choice import TINY, processor_of
from ..processor import JevProcessor
from ..tokenization.byte import ByteTokenizer


class Histogram(TypedDict):
    mean: float
    median: int
    p99: int
    max: int
    up_to: dict[str, int]


def _histogram(counts: Counter[int]) -> Histogram:
    lengths = np.array(sorted(counts))
    times = np.array([counts[length] for length in lengths.tolist()])
    running = np.cumsum(times)
    bins = Counter[int]()
    for length, count in zip(lengths.tolist(), times.tolist()):
        bins[1 << max(length - 1, 0).bit_length()] += count
    median, p99 = lengths[np.searchsorted(running, np.array([0.5, 0.99]) * running[-1])].tolist()
    up_to = {str(edge): count for edge, count in bins.items()}
    return Histogram(mean=float(lengths @ times / running[-1]), median=median, p99=p99, max=max(counts), up_to=up_to)


class Lengths:
    """Lengths are counted before any cut; `stats` counts what the processor's limits would do."""

    def __init__(self, processor: JevProcessor) -> None:
        self.processor = processor
        self.stats = TokenStats()
        self._positions = 0
        self._counts: dict[str, Counter[int]] = {name: Counter() for name in ("state", "option", "question", "record")}

    def empty(self) -> "Lengths":
        return Lengths(self.processor)

    def update(self, other: "Lengths") -> None:
        self.stats += other.stats
        self._positions = max(self._positions, other._positions)
        for name, counts in other._counts.items():
            self._counts[name].update(counts)

    def add(self, records: list[Record]) -> None:
        parts = self.processor.assemble(to_table(records))
        self.stats += TokenStats.of(parts.table(self.processor.features))
        columns = parts.columns
        states = parts.whole_lengths[parts.states]
        options = parts.whole_lengths[parts.options]
        frame = 2 + parts.whole_lengths[parts.instructions]
        questions = frame + ragged.sums(options + 2, columns.option_counts)
        records = parts.opening + states + ragged.sums(questions, columns.question_counts)
        for counts, lengths in zip(self._counts.values(), (states, options, questions, records)):
            counts.update(lengths.tolist())
        needed = self.processor.layout.positions_needed(
            parts.opening + states[parts.record_of], frame, options + 2, columns.option_counts, columns.kinds
        )
        self._positions = max(self._positions, int(needed.max()))

    def histograms(self) -> dict[str, Histogram]:
        return {name: _histogram(counts) for name, counts in self._counts.items()}

    def limits_that_fit(self) -> dict[str, int]:
        parts = {"max_len": "record", "max_state": "state", "max_option": "option"}
        return {limit: max(1, *self._counts[part]) for limit, part in parts.items()} | {
            "max_positions": self._positions
        }


@dataclass(repr=False)
class TokenCounts(Result):
    """What `processors.stats` found. Of completions, it has only the `token_stats`."""

    token_stats: TokenStats
    counts: Counts | None = None
    lengths: dict[str, Histogram] = field(default_factory=dict)
    limits: dict[str, Cell] = field(default_factory=dict)
    limits_that_fit: dict[str, int] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        tokens = {"token_stats": vars(self.token_stats)}
        if self.counts is None:
            return tokens
        limits = {"limits": self.limits, "limits_that_fit": self.limits_that_fit}
        return {**self.counts.to_dict(), "lengths": self.lengths, **tokens, **limits}

    def _blocks(self) -> Iterator[Block]:
        if self.counts:
            yield from self.counts._blocks()
        for name, lengths in self.lengths.items():
            most = max(lengths["up_to"].values())
            title = (
                f"Tokens in each {name}: mean {lengths['mean']:.1f}, median {lengths['median']:,}, 99% within "
                f"{lengths['p99']:,}, longest {lengths['max']:,}"
            )
            bars = [(edge, count, "█" * round(40 * count / most)) for edge, count in lengths["up_to"].items()]
            yield Table(title, ["up to", "count", ""], bars)
        totals = list(vars(self.token_stats).items())
        yield Table("Token statistics under the present limits", ["counter", "total"], totals)
        if limits := [(name, self.limits[name], needed) for name, needed in self.limits_that_fit.items()]:
            yield Table("Limits", ["limit", "now", "would fit everything"], limits)


def _of_completions(data: Data, backbone: str | None, options: TokenizingOptions) -> TokenCounts:
    if unused := options.keys() - {"max_len", *vars(LOCAL)}:
        raise ValueError(f"{setting(min(unused))} does not apply to {setting('completions')}")
    max_len = options.get("max_len") or 1024
    tokenizer = None
    if backbone:
        tokenizer = ByteTokenizer() if backbone == TINY else load_tokenizer(backbone, Hub.of(options))
    processor = CompletionProcessor(tokenizer, max_len)
    total = TokenStats()
    pairs = Rows(data, Wanted(["context", "completion"]))
    for line, pair in pairs:
        try:
            total += processor.encode(pair.get("context"), pair.get("completion"))[1]
        except JevError as error:
            raise error.at(pairs.name, line) from None
    return TokenCounts(total)


@checks_keywords
def stats(
    data: Data,
    backbone: str | None = None,
    *,
    completions: bool = False,
    split: str | None = None,
    **options: Unpack[TokenizingOptions],
) -> TokenCounts:
    """Count as `jev_dataset.stats`, with token lengths, what the limits would cut or split, and limits that would fit.

    Args:
        backbone: A backbone, a trained model, or "tiny".
        completions: `data` is a table of context/completion pairs.
        options: For reading the data, and for the processor.

    >>> processors.stats("data", "tiny", max_state=40).token_stats.cut_texts
    80
    """
    if completions:
        return _of_completions(data, backbone, options)
    reader = Reader.of(rereadable(data), split, options)
    lengths = Lengths(processor_of(backbone or TINY, reader, {**options, "on_overflow": "skip"}))
    counts = take_census(reader, lengths)
    if unreadable := lengths.stats.unreadable():
        warn(unreadable)
    limits = vars(lengths.processor.settings)
    return TokenCounts(lengths.stats, counts, lengths.histograms(), limits, lengths.limits_that_fit())
