"""`mix`: one corpus from many sources, balanced, without repeats, and without copies of the evaluation sets."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import DatasetDict
from typing_extensions import Unpack

from ..analysis.copies import CopyIndex
from ..analysis.words import Words
from ..display.terminal import progress
from ..errors import JevError, setting, show
from ..io.names import CORPUS_FILE, kind_of_split
from ..io.outputs import PathLike, check_new_folder, staged_folder
from ..io.storing import store
from ..keywords import checks_keywords, pick
from ..reader import ReadingOptions
from ..records.schema import SCHEMA
from . import variations
from .report import MixReport, SourceCounts
from .selection import SPLITS, Fate, Part, Pool, state_words, tables_of
from .sources import Described, Source, check_count, read_corpus

_POWERS = {None: 1.0, "sqrt": 0.5}
_BLOCK_BYTES = 32 << 20  # of the sources' records, which are read and shuffled together


class Corpus(DatasetDict):
    """A `DatasetDict` with a `report` of what was read, excluded, repeated, capped and kept of each source."""

    @property
    def report(self) -> MixReport:
        return MixReport.of(self) or MixReport([])

    def to_dict(self) -> dict[str, Any]:
        return self.report.to_dict()

    def show(self, file: IO[str] | None = None) -> None:
        self.report.show(file)

    def write_json(self, file: IO[str]) -> None:
        self.report.write_json(file)


@dataclass(frozen=True)
class _Rules:
    max_records: int | None = None
    balance: str | None = None
    size: int | None = None
    exclude: "Described | Sequence[Described]" = ()
    hold_out: Sequence[str] = ()
    derive_nouls: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("max_records", self.max_records)
        check_count("size", self.size)
        if self.balance not in list(_POWERS):
            raise ValueError(f"{setting('balance')} can only be 'sqrt', not {show(self.balance)}")
        if not 0 <= self.derive_nouls <= 1:
            raise ValueError(f"{setting('derive_nouls')} must be between 0 and 1, not {self.derive_nouls}")
        if self.seed < 0:
            raise ValueError(f"{setting('seed')} must not be negative")


def _sources(described: "Described | Sequence[Described]") -> list[Source]:
    """Return the sources in a list. Anything else, and a list of records, is one source."""
    is_list = isinstance(described, list | tuple)
    listed: Any = described if is_list else [described]
    are_records = any(isinstance(item, Mapping) and "state" in item and "data" not in item for item in listed)
    return list(map(Source.of, [described] if is_list and are_records else listed))


def _index(sources: Sequence[Source], reading: ReadingOptions) -> CopyIndex | None:
    parts: list[Words] = []
    for source in sources:
        reader = source.reader(reading)
        reader.labels = "optional"
        for split in [source.split] if source.split else reader.splits:
            parts += state_words(reader.stored(split))
    return CopyIndex(Words.join(parts)) if parts else None


def _read(sources: Sequence[Source], reading: ReadingOptions, excluded: CopyIndex | None) -> Iterator[Part]:
    if twice := [name for name, count in Counter(source.name for source in sources).items() if name and count > 1]:
        raise JevError("wrong setting", f"two sources have the name {show(twice[0])}")
    for number, source in enumerate(progress(sources, "Reading", unit="sources"), 1):
        reader = source.reader(reading)
        name = source.name or source.default_name(number)
        asked = set[str]()
        for split in [source.split] if source.split else reader.splits:
            kind = "train" if source.split else kind_of_split(split)
            if kind is None:
                detail = f"{show(split)} is no kind of train, validation or test; choose one with `split`"
                raise JevError("unknown split", detail, name)
            part = Part(source, name, reader.stored(split))
            part.survey(kind, excluded)
            asked |= part.asked
            yield part
        if unknown := sorted(source.wordings.keys() - asked):
            raise JevError("wrong setting", f"`wordings` names {show(unknown)}, which no record asks", name)


def _report(parts: Sequence[Part]) -> MixReport:
    rows: dict[tuple[str, int, str | None], SourceCounts] = {}
    for part in parts:
        shape = (len(part.names), len(SPLITS), len(Fate))
        cells = np.ravel_multi_index((part.tasks, part.splits, part.fates), shape)
        counts = np.bincount(cells, minlength=np.prod(shape)).reshape(shape)
        for task, split in np.argwhere(counts.any(2)).tolist():
            name = part.names[task]
            licence = part.source.licence
            row = rows.setdefault((name, split, licence), SourceCounts(name, SPLITS[split], licence))
            row.read += int(counts[task, split].sum())
            for fate in Fate:
                vars(row)[fate.name.lower()] += int(counts[task, split, fate])
    return MixReport(sorted(rows.values(), key=lambda row: SPLITS.index(row.split)))


def _blocks(parts: Sequence[Part], split: int, rules: _Rules) -> Iterator[pa.Table]:
    """Yield a split's records. Each block has a like share of every source, shuffled, so that a stream is mixed too."""
    kept = [(part, rows) for part in parts if len(rows := part.kept(split))]
    count = 1 + sum(part.records.data.nbytes for part, _ in kept) // _BLOCK_BYTES
    random = np.random.default_rng([rules.seed, split])
    for block in range(count if kept else 0):
        tables = []
        for part, rows in kept:
            chosen = rows[len(rows) * block // count : len(rows) * (block + 1) // count]
            if len(chosen):
                table = part.records.with_format("arrow")[int(chosen[0]) : int(chosen[-1]) + 1].take(chosen - chosen[0])
                table = variations.named(table.cast(SCHEMA), part.name, replace=bool(part.source.name))
                tables.append(variations.reworded(table, part.source.wordings, random))
        if tables:
            joined = pa.concat_tables(tables)
            shuffled = joined.take(random.permutation(len(joined)))
            varied = variations.with_nouls(shuffled, rules.derive_nouls if split == 0 else 0, random)
            yield from (varied.slice(start, 1000) for start in range(0, len(varied), 1000))


def _save(corpus: Corpus, output: PathLike) -> None:
    with staged_folder(output) as folder:
        for name, records in corpus.items():
            with pq.ParquetWriter(folder / f"{name}.parquet", SCHEMA, compression="zstd") as writer:
                for table in tables_of(records):
                    writer.write_table(table.cast(SCHEMA))
        Path(folder, CORPUS_FILE).write_text(corpus.report.to_json() + "\n", encoding="utf-8")


@checks_keywords
def mix(
    sources: PathLike | Sequence[Described],
    output: PathLike | None = None,
    *,
    max_records: int | None = None,
    balance: str | None = None,
    size: int | None = None,
    exclude: "Described | Sequence[Described] | None" = None,
    hold_out: Sequence[str] | None = None,
    derive_nouls: float | None = None,
    seed: int | None = None,
    **reading: Unpack[ReadingOptions],
) -> Corpus:
    """Build one corpus from many sources. docs/corpus.md has the rules.

    Args:
        sources: Each is data, or a dict with `data` and any of `name`, `max_records`, `licence`, `split`, `wordings`
            and the reading options. It may also be a YAML file that has the sources and the keywords below.
        output: A new folder for the corpus, as Parquet.
        max_records: The cap of each source that has none of its own.
        balance: With "sqrt", each source's share of the training records follows the square root of its size.
        size: The most training records in all.
        exclude: Evaluation sets. A record goes if its state is a near copy of one in them.
        hold_out: The names of the sources that go to validation whole.
        derive_nouls: The share of labelled training choices that also give a yes/no question about one option.
        seed: It decides every draw. The default is 0.
        reading: For the sources that do not say otherwise.

    >>> corpus = jev_dataset.mix([{"data": "data", "name": "tickets", "max_records": 10, "licence": "MIT"}])
    >>> corpus.num_rows, corpus.report.sources[0].kept
    ({'train': 10, 'validation': 10, 'test': 10}, 10)
    """
    settings = read_corpus(sources) if isinstance(sources, str | os.PathLike) else {"sources": sources}
    given = {"max_records": max_records, "balance": balance, "size": size, "exclude": exclude, "hold_out": hold_out}
    given |= {"derive_nouls": derive_nouls, "seed": seed, **reading}
    settings |= {name: value for name, value in given.items() if value is not None}
    reading = pick(ReadingOptions, settings)
    rules = _Rules(**{name: value for name, value in settings.items() if name != "sources" and name not in reading})
    if output:
        check_new_folder(output)
    listed = _sources(settings["sources"])
    if not listed:
        raise JevError("no sources", "give at least one")
    parts = list(_read(listed, reading, _index(_sources(rules.exclude), reading)))
    held_out = [rules.hold_out] if isinstance(rules.hold_out, str) else list(rules.hold_out)
    names = {name: None for part in parts for name in (part.name, *part.names)}
    if unknown := [name for name in held_out if name not in names]:
        raise JevError("no such source", f"{setting('hold_out')} names {show(unknown)}; there are {show(list(names))}")
    for part in parts:
        part.hold_out(held_out)
    pool = Pool(parts, rules.seed)
    pool.drop_repeats()
    pool.cap(rules.max_records)
    pool.balance(_POWERS[rules.balance], rules.size)
    report = _report(parts)
    corpus = Corpus()
    for split, name in enumerate(SPLITS):
        if any(len(part.kept(split)) for part in parts):
            corpus[name] = store(_blocks(parts, split, rules))
            corpus[name].info.description = report.to_json()
    if not corpus:
        raise JevError("no records", f"nothing was kept:\n{report!r}")
    if output:
        _save(corpus, output)
    return corpus
