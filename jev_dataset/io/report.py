"""What `mix` did with each source. It travels with the corpus, in each split's `info` and in its folder."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from .. import markdown
from ..display import Block, Grid, Line, Result
from ..errors import JevError
from ..records.record import Splits
from .files import CORPUS_FILE
from .outputs import PathLike

REPORT_VERSION = 1
_LINE = re.compile(r'^\{"jev_corpus":.*', re.MULTILINE)  # of a description, which may join those of several data sets
_COUNTS = ("read", "excluded", "repeated", "capped", "kept")
_Data = TypeVar("_Data", bound=Splits)


def carried(data: object) -> list[str]:
    """Return the reports, as JSON text, that lie in a data set's `info`."""
    if isinstance(data, Mapping):
        return [text for split in data.values() for text in carried(split)]
    return _LINE.findall(getattr(getattr(data, "info", None), "description", ""))


@dataclass
class SourceCounts:
    """A record that was `read` is counted once more, under the first of the other counts that applies to it."""

    source: str
    split: str
    licence: str | None
    read: int = 0
    excluded: int = 0
    repeated: int = 0
    capped: int = 0
    kept: int = 0


@dataclass(repr=False)
class MixReport(Result):
    sources: list[SourceCounts]

    def to_dict(self) -> dict[str, Any]:
        return {"sources": list(map(asdict, self.sources))}

    def to_json(self) -> str:
        return json.dumps({"jev_corpus": REPORT_VERSION, **self.to_dict()}, ensure_ascii=False)

    def save(self, folder: PathLike) -> None:
        Path(folder, CORPUS_FILE).write_text(self.to_json() + "\n", encoding="utf-8")

    @classmethod
    def from_json(cls, text: str) -> "MixReport":
        try:
            saved = json.loads(text)
            if saved["jev_corpus"] != REPORT_VERSION:
                raise ValueError(f"it has format version {saved['jev_corpus']}")
            return cls(msgspec.convert(saved["sources"], list[SourceCounts]))
        except (ValueError, KeyError, TypeError) as error:
            raise JevError("unreadable file", str(error), CORPUS_FILE) from None

    @classmethod
    def of(cls, data: object) -> "MixReport | None":
        """Return the report of a corpus or of one of its splits. That of several corpora is merged."""
        return cls.of_texts(carried(data))

    @classmethod
    def of_texts(cls, texts: Iterable[str]) -> "MixReport | None":
        """Return one report from several as JSON. The same text counts once, since each split carries the whole."""
        reports = list(map(cls.from_json, dict.fromkeys(map(str.strip, texts))))
        return cls.merged(reports) if reports else None

    @classmethod
    def merged(cls, reports: Iterable["MixReport | None"]) -> "MixReport":
        """Return one report, in which the counts of the same source, split and licence are added up."""
        rows: dict[tuple[str, str, str | None], SourceCounts] = {}
        for counts in (counts for report in reports if report for counts in report.sources):
            key = counts.source, counts.split, counts.licence
            row = rows.setdefault(key, SourceCounts(*key))
            for name in _COUNTS:
                setattr(row, name, getattr(row, name) + getattr(counts, name))
        return cls(list(rows.values()))

    def attach(self, data: _Data) -> _Data:
        """Put the report in the `info` of a data set, a stream or each of a dict's, in the place of any other."""
        for split in data.values() if isinstance(data, Mapping) else [data]:
            split.info.description = f"{_LINE.sub('', split.info.description).strip()}\n\n{self.to_json()}".lstrip()
        return data

    def of_split(self, split: str) -> "MixReport":
        """Return the sources of one split, or all of them if the records have gone to a split of another name."""
        return MixReport([counts for counts in self.sources if counts.split == split] or self.sources)

    def licences(self) -> dict[str, str]:
        """Return the licence of each source that has one. The records of one source may have come under several."""
        stated: dict[str, dict[str | None, None]] = {}
        for counts in self.sources:
            stated.setdefault(counts.source, {})[counts.licence] = None
        return {name: "; ".join(text or "not stated" for text in texts) for name, texts in stated.items() if any(texts)}

    def to_markdown(self) -> str:
        rows = [
            [
                markdown.code(counts.source),
                counts.split,
                markdown.code(counts.licence) if counts.licence else "not stated",
                *(f"{getattr(counts, name):,}" for name in _COUNTS),
            ]
            for counts in self.sources
        ]
        return markdown.table(["source", "split", "licence", *_COUNTS], rows)

    def _blocks(self) -> Iterator[Block]:
        rows = [list(asdict(counts).values()) for counts in self.sources]
        yield Grid("Records by source", ["source", "split", "licence", *_COUNTS], rows)
        kept = dict.fromkeys((counts.split for counts in self.sources), 0)
        for counts in self.sources:
            kept[counts.split] += counts.kept
        yield Line("Kept " + ", ".join(f"{count:,} for {split}" for split, count in kept.items()) + ".")
