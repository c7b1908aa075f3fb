"""Decides which records of each source stay. It holds a few numbers for each record, and no text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from ..analysis.copies import NONE, CopyIndex
from ..analysis.words import Words, words_of
from ..records.record import digest, state_digest
from ..records.schema import in_parts
from .sources import Source, drawn

SPLITS = ("train", "validation", "test")
_BATCH = 4000


class Fate(IntEnum):
    KEPT = 0
    EXCLUDED = 1
    REPEATED = 2
    CAPPED = 3


def tables_of(records: Dataset) -> Iterator[pa.Table]:
    return in_parts(records.with_format("arrow").iter(_BATCH))


def _record_digests(rows: pa.Table) -> np.ndarray:
    """Return a hash of each record's state, questions and answers. Names, ids and other fields play no part."""
    join: Any = pc.binary_join_element_wise  # its stub takes no plain separator
    asked: Any = rows["questions"].combine_chunks()
    questions = asked.flatten()
    parts = [questions.field(name).cast(pa.string()).cast(pa.binary()) for name in ("type", "instructions", "label")]
    for name in ("options", "descriptions", "soft", "teacher"):
        lists = questions.field(name)
        items = lists.values.view(pa.binary(8)) if name in ("soft", "teacher") else lists.values
        texts = pa.ListArray.from_arrays(lists.offsets, items.cast(pa.binary()).fill_null(b""))
        parts.append(pc.binary_join(texts, pa.scalar(b"\xfe")))
    spelled = join(*parts, pa.scalar(b"\xff"), null_handling="replace")
    offsets = pc.subtract(asked.offsets, asked.offsets[0])
    by_record: Any = pc.binary_join(pa.ListArray.from_arrays(offsets, spelled), pa.scalar(b"\xfd"))
    distinct = by_record.dictionary_encode()
    of_questions = np.fromiter(map(digest, distinct.dictionary.to_pylist()), np.int64)[distinct.indices.to_numpy()]
    states: list[Any] = rows["state"].to_pylist()
    return np.fromiter(map(state_digest, states), np.int64) ^ of_questions


@dataclass
class Part:
    """One split of one source. Each array has an entry for each of its records.

    Attributes:
        names, tasks: The sources that its records will name, and each record's place among those.
        splits: The place in `SPLITS` of the split that each record goes to.
        asked: The names of its questions, if the source has wordings.
    """

    source: Source
    name: str
    records: Dataset
    names: list[str] = field(init=False)
    tasks: np.ndarray = field(init=False)
    splits: np.ndarray = field(init=False)
    digests: np.ndarray = field(init=False)
    fates: np.ndarray = field(init=False)
    asked: set[str] = field(default_factory=set)

    def survey(self, split: str, excluded: CopyIndex | None) -> None:
        """Read the records once."""
        known: dict[str, int] = {}
        tasks = [np.zeros(0, np.int32)]
        digests = [np.zeros(0, np.int64)]
        for rows in tables_of(self.records):
            sources = pa.nulls(len(rows), pa.string()) if self.source.name else rows["source"].combine_chunks()
            distinct: Any = sources.fill_null(self.name).dictionary_encode()
            numbers = [known.setdefault(name, len(known)) for name in distinct.dictionary.to_pylist()]
            tasks.append(np.array(numbers, np.int32)[distinct.indices.to_numpy()])
            digests.append(_record_digests(rows))
            if self.source.wordings:
                self.asked.update(map(str, pc.struct_field(pc.list_flatten(rows["questions"]), "name").unique()))
        self.names = list(known)
        self.tasks = np.concatenate(tasks)
        self.digests = np.concatenate(digests)
        self.splits = np.full(len(self.tasks), SPLITS.index(split), np.int8)
        self.fates = np.zeros(len(self.tasks), np.int8)
        if excluded:
            self.fates[excluded.search(state_words(self.records)) != NONE] = Fate.EXCLUDED

    def hold_out(self, names: Sequence[str]) -> None:
        """Move the training records of these sources to validation."""
        is_held = np.array([self.name in names or name in names for name in self.names], bool)[self.tasks]
        self.splits[is_held & (self.splits == 0)] = SPLITS.index("validation")

    def kept(self, split: int) -> np.ndarray:
        return np.flatnonzero((self.fates == Fate.KEPT) & (self.splits == split))


def state_words(records: Dataset) -> Iterator[Words]:
    for rows in tables_of(records.select_columns("state")):
        states: list[Any] = rows["state"].to_pylist()
        yield words_of(states)


class Pool:
    """All the parts' records, end to end. The parts' own arrays become views of these."""

    def __init__(self, parts: Sequence[Part], seed: int) -> None:
        names = {name: None for part in parts for name in part.names}
        numbers = dict(zip(names, range(len(names))))
        sources = list({id(part.source): part.source for part in parts}.values())
        origins = {id(source): number for number, source in enumerate(sources)}
        self.seed = seed
        self.sources = sources
        tasks = [np.array([numbers[name] for name in part.names], np.int32)[part.tasks] for part in parts]
        self.tasks = np.concatenate(tasks)
        self.origins = np.repeat([origins[id(part.source)] for part in parts], [len(part.tasks) for part in parts])
        self.splits = np.concatenate([part.splits for part in parts])
        self.digests = np.concatenate([part.digests for part in parts])
        self.fates = np.concatenate([part.fates for part in parts])
        for part, fates in zip(parts, np.split(self.fates, np.cumsum([len(part.fates) for part in parts]))):
            part.fates = fates

    def drop_repeats(self) -> None:
        """Keep the first of equal records. One in test or validation counts as earlier than any in train."""
        rows = np.flatnonzero(self.fates == Fate.KEPT)
        rows = rows[np.argsort(-self.splits[rows], kind="stable")]
        self.fates[rows] = Fate.REPEATED
        self.fates[rows[np.unique(self.digests[rows], return_index=True)[1]]] = Fate.KEPT

    def _groups(self, keys: np.ndarray) -> list[np.ndarray]:
        """Return the kept rows of each key in each split."""
        rows = np.flatnonzero(self.fates == Fate.KEPT)
        both = keys[rows].astype(np.int64) * len(SPLITS) + self.splits[rows]
        order = np.argsort(both, kind="stable")
        return np.split(rows[order], np.flatnonzero(np.diff(both[order])) + 1) if len(rows) else []

    def _cap(self, rows: np.ndarray, most: int | None) -> None:
        self.fates[rows] = Fate.CAPPED
        self.fates[drawn(rows, most, [self.seed, int(self.origins[rows[0]])])] = Fate.KEPT

    def cap(self, most: int | None) -> None:
        """Apply each source's own cap, and `most` to those that have none. A cap holds for each split."""
        for rows in self._groups(self.origins):
            self._cap(rows, self.sources[self.origins[rows[0]]].max_records)
        for rows in self._groups(self.tasks):
            self._cap(rows, self.sources[self.origins[rows[0]]].max_records or most)

    def balance(self, power: float, size: int | None) -> None:
        """Keep training records in proportion to each source's size to this power, and never more than it has.

        Without a `size` for the whole, the smallest source stays whole.
        """
        groups = [rows for rows in self._groups(self.tasks) if self.splits[rows[0]] == 0]
        sizes = np.array(list(map(len, groups)))
        if not groups or (size is not None and size >= sizes.sum()):
            return
        weights = sizes**power
        scales = sizes / weights
        scale = scales.min()
        if size is not None:
            totals = [np.minimum(sizes, step * weights).sum() for step in np.sort(scales)]
            scale = np.interp(size, [0, *totals], [0, *np.sort(scales)])
        counts = np.diff(np.round(np.cumsum(np.minimum(sizes, scale * weights))), prepend=0)
        for rows, count in zip(groups, counts):
            self._cap(rows, int(count))
