"""`mix`: one corpus from many sources, balanced, without repeats, and without copies of the evaluation sets."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import DatasetDict
from typing_extensions import Unpack

from ..errors import JevError, checks_keywords, pick, setting, show, warn
from ..io.files import kind_of_split
from ..io.outputs import PathLike, check_new_folder, staged_file, staged_folder, store
from ..io.report import MixReport, SourceCounts
from ..reader import Purpose, ReadingOptions
from ..records.record import SCHEMA, id_of
from ..records.values import JsonObject, encode, loads
from . import selection
from .selection import EVALUATION, SPLITS, Candidates, SourceSplit, Status, tables_of
from .sources import Described, Source, check_count, names_of, read_corpus
from .words import States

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
    hold_out: str | Sequence[str] = ()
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


def _parts(sources: Sequence[Source], reading: ReadingOptions, seed: int, are_excluded: bool) -> Iterator[SourceSplit]:
    for source, name in zip(sources, names_of(sources)):
        reader = source.reader(reading, Purpose(labels="optional" if are_excluded else "needed"))
        for split in reader.wanted:
            kind = "train" if source.split or are_excluded else kind_of_split(split)
            if kind is None:
                detail = f"{show(split)} is no kind of train, validation or test; choose one with `split`"
                raise JevError("unknown split", detail, name)
            yield SourceSplit(source, name, reader, split, EVALUATION if are_excluded else SPLITS.index(kind), seed)


def _check_names(parts: Sequence[SourceSplit], held_out: set[str]) -> None:
    """Refuse the wordings of a question that no record asks, and holding out a source that is not there."""
    asked = {(part.name, question) for part in parts for question in part.asked}
    for part in parts:
        if unknown := [question for question in part.source.wordings if (part.name, question) not in asked]:
            raise JevError("wrong setting", f"`wordings` names {show(unknown)}, which no record asks", part.name)
    names = {name: None for part in parts for name in (part.name, *dict(part.names))}
    if unknown := sorted(held_out - names.keys()):
        raise JevError("no such source", f"{setting('hold_out')} names {show(unknown)}; there are {show(list(names))}")


def _select(parts: Sequence[SourceSplit], rules: _Rules, scratch: str) -> Candidates:
    """Read the parts, and decide each record's status. A part that may lose most of its records is not stored yet."""
    held_out = {rules.hold_out} if isinstance(rules.hold_out, str) else set(rules.hold_out)
    states = States() if held_out or any(part.place for part in parts) else None
    for part in parts:
        is_capped = part.source.max_records or rules.max_records or (not part.place and (rules.size or rules.balance))
        if is_capped or part.place == EVALUATION:
            sum(map(len, part.survey(states)))
        else:
            part.store_all(states, scratch)
        part.hold_out(held_out)
    _check_names([part for part in parts if part.place != EVALUATION], held_out)
    pool = Candidates(parts, rules.seed)
    pool.drop_copies(states)
    pool.drop_repeats()
    pool.cap(rules.max_records)
    pool.balance(_POWERS[rules.balance], rules.size)
    while pool.drop_copies(states):  # among fewer states, a passage may no longer pass for boilerplate
        pass
    return pool


def _report(parts: Sequence[SourceSplit]) -> MixReport:
    rows = []
    for part in (part for part in parts if part.place != EVALUATION):
        shape = (len(part.names), len(SPLITS), len(Status))
        cells = np.ravel_multi_index((part.tasks, part.splits, part.statuses), shape)
        counts = np.bincount(cells, minlength=np.prod(shape)).reshape(shape)
        for task, split in np.argwhere(counts.any(2)).tolist():
            name, licence = part.names[task]
            by_status = {status.name.lower(): int(counts[task, split, status]) for status in Status}
            rows.append(SourceCounts(name, SPLITS[split], licence, sum(by_status.values()), **by_status))
    return MixReport.merged([MixReport(sorted(rows, key=lambda row: SPLITS.index(row.split)))])


def _write_copies(parts: Sequence[SourceSplit], pool: Candidates, path: PathLike) -> None:
    """Write a line for each excluded record, with the record that it copies."""

    def described(number: int, prefix: str) -> JsonObject:
        place = int(np.searchsorted(pool.starts, number, "right")) - 1
        part = parts[place]
        row = number - pool.starts[place]
        (record,) = part.take(np.array([row])).to_pylist()
        fields = {"source": part.names[part.tasks[row]][0], "split": part.split, "id": id_of(record["extra"])}
        return {prefix + key: value for key, value in (fields | {"state": loads(record["state"])}).items()}

    with staged_file(path) as staged, open(staged, "wb") as file:
        for copy, original in sorted(pool.matches.items()):
            file.write(encode(described(copy, "") | described(original, "matched_")) + b"\n")


def _blocks(parts: Sequence[SourceSplit], split: int, rules: _Rules) -> Iterator[pa.Table]:
    """Yield a split's records. Each block has a like share of every source, shuffled, so that a stream is mixed too."""
    kept = [(part, rows) for part in parts if len(rows := part.kept(split))]
    count = 1 + sum(part.records.data.nbytes for part, _ in kept) // _BLOCK_BYTES
    random = np.random.default_rng([rules.seed, split])
    for block in range(count if kept else 0):
        tables = []
        for part, rows in kept:
            chosen = rows[len(rows) * block // count : len(rows) * (block + 1) // count]
            if len(chosen):
                tables.append(selection.named(part.take(chosen), part.name, replace=bool(part.source.name)))
        if tables:
            joined = pa.concat_tables(tables)
            shuffled = joined.take(random.permutation(len(joined)))
            varied = selection.with_nouls(shuffled, rules.derive_nouls if split == 0 else 0, random)
            yield from (varied.slice(start, 1000) for start in range(0, len(varied), 1000))


def _save(corpus: Corpus, output: PathLike) -> None:
    with staged_folder(output) as folder:
        for name, records in corpus.items():
            with pq.ParquetWriter(folder / f"{name}.parquet", SCHEMA, compression="zstd") as writer:
                for table in tables_of(records):
                    writer.write_table(table.cast(SCHEMA))
        corpus.report.save(folder)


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
    copies: PathLike | None = None,
    **reading: Unpack[ReadingOptions],
) -> Corpus:
    """Build one corpus from many sources. docs/corpora.md has the rules.

    Args:
        sources: Each is data, or a dict with `data` and any of `name`, `max_records`, `licence`, `split`, `wordings`
            and the reading options. It may also be a YAML file that has the sources and the keywords below.
        output: A new folder for the corpus, as Parquet.
        max_records: The cap of each source that has none of its own.
        balance: With "sqrt", each source's share of the training records follows the square root of its size.
        size: The most training records in all.
        exclude: Evaluation sets. A record goes if its state is a near copy of one in them, or in a later split.
        hold_out: The names of the sources that go to validation whole.
        derive_nouls: The share of labelled training choices that also give a yes/no question about one option.
        seed: It decides every draw. The default is 0.
        copies: A JSON Lines file for the excluded records' states, each beside the one that it copies.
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
    parts = [*_parts(listed, reading, rules.seed, False), *_parts(_sources(rules.exclude), reading, rules.seed, True)]
    for part in parts if copies else ():
        part.reader.protect(copies or "", sources if isinstance(sources, str | os.PathLike) else None)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        pool = _select(parts, rules, scratch)
        is_wanted = pool.statuses == Status.KEPT
        if copies:
            is_wanted[[*pool.matches, *pool.matches.values()]] = True
        for part, of_part in zip(parts, np.split(is_wanted, pool.starts[1:])):
            part.store_only(of_part, scratch)
        splits = np.unique(pool.splits[pool.statuses == Status.KEPT]).tolist()
        report = _report(parts)
        corpus = report.attach(Corpus({SPLITS[split]: store(_blocks(parts, split, rules)) for split in splits}))
        if corpus and output:
            _save(corpus, output)
        if copies:
            _write_copies(parts, pool, copies)
    if not corpus:
        raise JevError("no records", f"nothing was kept:\n{report!r}")
    if emptied := [f"{row.source} ({row.split})" for row in report.sources if row.excluded and not row.kept]:
        warn(f"Nothing is left of {show(emptied)} without its near copies, which {setting('copies')} lists.")
    return corpus
