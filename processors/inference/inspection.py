"""`show`, `stats` and `check_backbone`: what a record, a data set and a backbone look like to a model."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
from transformers import AutoModel
from typing_extensions import Unpack

from jev_dataset.corpus.census import Counts, take_census
from jev_dataset.display import Block, Cell, Grid, Line, Result
from jev_dataset.errors import JevError, checks_keywords, setting, warn
from jev_dataset.io.outputs import PathLike
from jev_dataset.io.reading import Entry
from jev_dataset.reader import Data, Reader, rereadable
from jev_dataset.records.record import Record, to_table
from jev_dataset.tables.sheets import Wanted
from jev_dataset.tables.sources import Table as Rows

from .. import ragged
from ..attention.probe import Verdict, choose_path
from ..collator import EncodedRow
from ..encoding.completion import CompletionProcessor
from ..encoding.mapped import load_tokenizer
from ..encoding.rule import Structure, sees
from ..encoding.small_tokenizers import ByteTokenizer
from ..encoding.spans import MARKER_NAMES, find_spans
from ..encoding.stats import TokenStats
from ..modeling.loading import load_backbone
from ..options import LOCAL, Hub, Loading, LoadingOptions, TokenizingOptions
from ..preparing import TINY, processor_of
from ..processor import JevProcessor
from ..traits import position_limit, window_of

_COLOURS = {"state": "cyan", "instructions": "yellow", "option": "green", "decide": "magenta"}
_PICTURE = 64


class Segment(TypedDict):
    segment: str
    question: str | None
    start: int
    stop: int
    text: str


@dataclass
class Picture:
    """One sequence. `mask` has a line for each of `mask_tokens`, with a # for each of them that it sees."""

    arrays: dict[str, list[int]]
    tokens: list[str]
    segments: list[Segment]
    mask_tokens: list[int]
    mask: list[str]

    def lines(self) -> Iterator[Line]:
        positions = self.arrays["position_ids"]
        for part in self.segments:
            if part["segment"] == "instructions":
                yield Line(f"question {part['question']}", "bold")
            place = f"{positions[part['start']]}-{positions[part['stop'] - 1]}"
            text = part["text"].replace("\n", "\n" + " " * 13)
            yield Line(f"{place:>11}  {text}", _COLOURS[part["segment"]])
        title = f"The mask at {len(self.mask)} of {len(positions):,} tokens: each line shows what a token sees."
        yield Line(f"\n{title}", "bold")
        for upper, lower in itertools.zip_longest(self.mask[::2], self.mask[1::2], fillvalue="." * _PICTURE):
            yield Line("".join("·▄▀█"[2 * (top == "#") + (bottom == "#")] for top, bottom in zip(upper, lower)))


def _picture(sequence: EncodedRow, names: list[str], processor: JevProcessor) -> Picture:
    ids = np.array(sequence["input_ids"])
    marks = dict(zip(processor.markers, MARKER_NAMES))
    spans = find_spans(ids, processor.markers, processor.bos_token_id is not None)
    arrays, spans = processor.layout.arrange(ids, spans, np.array(sequence["question_types"]))
    ids = arrays["input_ids"]
    openers = {0: "state", **dict.fromkeys(spans.questions.tolist(), "instructions")}
    openers |= dict.fromkeys(spans.options.tolist(), "option") | dict.fromkeys(spans.decides.tolist(), "decide")
    segments = []
    for start, stop in itertools.pairwise([*sorted(openers), len(ids)]):
        is_option = openers[start] == "option"
        tokens = processor.layout.option_tokens(arrays, start, stop) if is_option else ids[start:stop].tolist()
        runs = itertools.groupby(tokens, marks.get)
        text = " ".join(mark or processor.tokenizer.decode(list(run)) for mark, run in runs)
        question = names[int(sequence["question_ids"][int(np.searchsorted(spans.decides, start))])] if start else None
        segments.append(Segment(segment=openers[start], question=question, start=start, stop=stop, text=text))
    first_viewer = arrays["part_start"] if processor.two_way else np.arange(len(ids))
    seen = Structure(first_viewer, arrays["last_viewer"], arrays["decide_index"], arrays["position_ids"])
    sampled = np.unique(np.linspace(0, len(ids) - 1, _PICTURE).round().astype(int))
    allowed = sees(sampled[:, None], None, seen.at(sampled)).tolist()
    return Picture(
        arrays={name: values.tolist() for name, values in arrays.items()},
        tokens=[marks.get(token) or processor.tokenizer.convert_ids_to_tokens(token) for token in ids.tolist()],
        segments=segments,
        mask_tokens=sampled.tolist(),
        mask=["".join(".#"[visible] for visible in line) for line in allowed],
    )


@dataclass(repr=False)
class Shown(Result):
    entry: Entry
    sequences: list[Picture]
    token_stats: TokenStats

    def to_dict(self) -> dict[str, Any]:
        fields = ("tokens", "segments", "mask_tokens", "mask")
        return {
            "file": self.entry.file,
            "line": self.entry.line,
            "record": self.entry.record.canonical(),
            "rows": [
                {**sequence.arrays, **{name: getattr(sequence, name) for name in fields}} for sequence in self.sequences
            ],
            "token_stats": vars(self.token_stats),
        }

    def _blocks(self) -> Iterator[Block]:
        place = f"{self.entry.file}, line {self.entry.line}"
        for number, picture in enumerate(self.sequences, 1):
            yield Line(f"{place}: sequence {number} of {len(self.sequences)}, with positions on the left", "bold")
            yield from picture.lines()
        if losses := self.token_stats.losses():
            yield Line(losses, "yellow")


@checks_keywords
def show(
    data: Data,
    index: int = 0,
    *,
    backbone: PathLike = TINY,
    split: str | None = None,
    **options: Unpack[TokenizingOptions],
) -> Shown:
    """Show one record as the model sees it: its tokens by segment, their positions, and the mask.

    Args:
        index: Which record, counting from 0.
        options: For reading the data, and for the processor.

    >>> processors.show(records).sequences[0].tokens[:2]
    ['<s>', '<state>']
    """
    reader = Reader.of(rereadable(data), split, options)
    name = reader.choose("train")
    entry = next(itertools.islice(reader.entries(name), index, None), None) if index >= 0 else None
    if entry is None:
        detail = f"{setting('index')} {index} is outside the data; it counts from 0"
        raise JevError("no such record", detail, reader.name)
    processor = processor_of(backbone, reader, options)
    with reader.locating():
        encoded = processor.encode_batch(to_table([entry.record]), [index])
    names = [question.name for question in entry.record.questions]
    return Shown(
        entry, [_picture(sequence, names, processor) for sequence in encoded.to_pylist()], TokenStats.of(encoded)
    )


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
            yield Grid(title, ["up to", "count", ""], bars)
        totals = list(vars(self.token_stats).items())
        yield Grid("Token statistics under the present limits", ["counter", "total"], totals)
        if limits := [(name, self.limits[name], needed) for name, needed in self.limits_that_fit.items()]:
            yield Grid("Limits", ["limit", "now", "would fit everything"], limits)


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


@dataclass(repr=False)
class BackboneCheck(Result):
    model_type: str
    verdict: Verdict
    window: int | None
    max_positions: int | None

    def to_dict(self) -> dict[str, Any]:
        path, error, leak, rejected = self.verdict
        return {
            "model_type": self.model_type,
            "path": path.name,
            "two_way": path.two_way,
            "window": self.window,
            "max_positions": self.max_positions,
            "isolated_options": path.isolates_options,
            "error": error,
            "leak": leak,
            "rejected": rejected,
        }

    def _blocks(self) -> Iterator[Block]:
        path, error, leak, rejected = self.verdict
        worded = {"path": f"{path.name}: {path.description}", "error": f"{error:.1e}", "leak": f"{leak:.1e}"}
        for name, value in {**self.to_dict(), **worded, "rejected": "; ".join(rejected) or None}.items():
            yield Line(f"{name.replace('_', ' '):<17}{'none' if value is None else value}")


@checks_keywords
def check_backbone(name: PathLike, **options: Unpack[LoadingOptions]) -> BackboneCheck:
    """Find a backbone's attention path, and measure its error against each question asked alone.

    Args:
        options: For `AutoModel.from_pretrained`.

    >>> processors.check_backbone(backbone).verdict.error < 1e-4
    True
    """
    backbone, _ = load_backbone(name, AutoModel, Loading.of(options))
    config = backbone.config
    verdict = choose_path(backbone)
    return BackboneCheck(config.model_type, verdict, window_of(config), position_limit(config, verdict.path.offset))
