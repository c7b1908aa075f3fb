"""`show`: one record as the model sees it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
from typing_extensions import Unpack

from jev_dataset.display.results import Block, Line, Result
from jev_dataset.errors import JevError, setting
from jev_dataset.io.outputs import PathLike
from jev_dataset.io.reading import Entry
from jev_dataset.keywords import checks_keywords
from jev_dataset.reader import Data, Reader, rereadable
from jev_dataset.records.schema import to_table

from ..collator import EncodedRow
from ..encoding.stats import TokenStats
from ..layouts.markers import MARKER_NAMES
from ..layouts.rule import Structure, sees
from ..layouts.spans import find_spans
from ..options import TokenizingOptions
from ..preparing.choice import TINY, processor_of
from ..processor import JevProcessor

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
