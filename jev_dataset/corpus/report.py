"""What `mix` did with each source. It travels with the corpus, in each split's `info` and in its folder."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from ..display import markdown
from ..display.results import Block, Line, Result, Table
from ..errors import JevError
from ..io.names import CORPUS_FILE

REPORT_VERSION = 1
_MARK = '{"jev_corpus":'
_COUNTS = ("read", "excluded", "repeated", "capped", "kept")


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

    @classmethod
    def of(cls, data: object) -> "MixReport | None":
        """Return the report that a corpus, one of its splits or its folder carries, if it has one."""
        if isinstance(data, Mapping):
            return next(filter(None, map(cls.of, data.values())), None)
        text = getattr(getattr(data, "info", None), "description", "")
        if isinstance(data, str | os.PathLike) and (path := Path(data, CORPUS_FILE)).is_file():
            text = path.read_text("utf-8")
        if not text.startswith(_MARK):
            return None
        try:
            saved = json.JSONDecoder().raw_decode(text)[0]
            if saved["jev_corpus"] != REPORT_VERSION:
                raise ValueError(f"it has format version {saved['jev_corpus']}")
            return cls(msgspec.convert(saved["sources"], list[SourceCounts]))
        except (ValueError, KeyError) as error:
            raise JevError("unreadable file", str(error), CORPUS_FILE) from None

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
        yield Table("Records by source", ["source", "split", "licence", *_COUNTS], rows)
        kept = dict.fromkeys((counts.split for counts in self.sources), 0)
        for counts in self.sources:
            kept[counts.split] += counts.kept
        yield Line("Kept " + ", ".join(f"{count:,} for {split}" for split, count in kept.items()) + ".")
