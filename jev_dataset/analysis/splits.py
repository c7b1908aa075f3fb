"""`split`: assigns records to splits by a seeded hash, so that a record keeps its side when the file grows."""

import contextlib
import itertools
import os
import warnings
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from datasets import Dataset, DatasetDict
from typing_extensions import Unpack

from ..display.results import Written
from ..display.terminal import progress
from ..errors import JevError, JevWarning, setting, show, warn
from ..io.outputs import PathLike, staged_folder
from ..io.reading import Entry
from ..io.writing import record_writer
from ..keywords import checks_keywords
from ..reader import Data, Reader, ReadingOptions, rereadable
from ..records.record import Record, copy_digest, digest, group_of, is_blank, source_of, state_digest
from ..records.values import encode, loads

_HELD_OUT = -1
_FORMATS = ("jsonl", "jsonl.gz", "parquet")


class Splitter:
    """Records that share a state or a group, directly or through others, form one unit and go to one side.

    States that differ only in letter case or spacing count as one.

    A unit's side is the hash of its first record's group, or else state. Appending records therefore moves none,
    unless a new record joins two units or ties one to a held-out source.

    Args:
        group_by: A field of the record, with dots for nesting. By default `group_id` or `_meta.group_id`.
        hold_out: Sources that go to test whole.
    """

    def __init__(
        self, validation: float, test: float, seed: int = 0, group_by: str | None = None, hold_out: Sequence[str] = ()
    ) -> None:
        if min(validation, test) < 0 or validation + test >= 1:
            raise ValueError(
                f"the validation and test shares ({validation} and {test}) must leave something to train on"
            )
        self.validation = validation
        self.test = test
        self.seed = seed
        self.group_by = group_by
        self.hold_out = set(hold_out)
        self._parent: dict[int, int] = {}
        self._sides: dict[int, str] = {}

    def _group(self, record: Record) -> int | None:
        if self.group_by is None:
            value = group_of(record.extra)
        else:
            value = loads(record.extra or "{}")
            value |= {"state": loads(record.state)} if self.group_by.startswith("state.") else {}
            for key in [self.group_by] if self.group_by in value else self.group_by.split("."):
                value = value.get(key) if isinstance(value, dict) else None
        return None if is_blank(value) else digest(b"group" + encode(value))

    def _root(self, node: int) -> int:
        while (parent := self._parent.get(node, node)) != node:
            self._parent[node] = node = self._parent.get(parent, parent)
        return node

    def _join(self, one: int, other: int) -> None:
        low, high = sorted((self._root(one), self._root(other)))
        self._parent[high] = self._parent[low] = low

    def survey(self, records: Iterable[Record]) -> None:
        """Take the first pass over the records, which finds the units."""
        unseen = set(self.hold_out)
        grouped = False
        digests = array("q")
        for record in records:
            digests.extend((copy_digest(record.state), state_digest(record.state)))
            if (group := self._group(record)) is not None:
                grouped = True
                self._join(state_digest(record.state), group)
            if self.hold_out and (
                held := self.hold_out & {record.source, *(source_of(question.extra) for question in record.questions)}
            ):
                unseen -= held
                self._join(state_digest(record.state), _HELD_OUT)
        copies, states = np.unique(np.reshape(digests, (-1, 2)), axis=0).T
        for at in np.flatnonzero(copies[1:] == copies[:-1]):
            self._join(int(states[at]), int(states[at + 1]))
        if unseen:
            raise JevError("no such source", f"no record's 'source' is {show(sorted(unseen))}")
        if self.group_by and not grouped:
            raise JevError("no such field", f"no record has {show(self.group_by)}")

    def side(self, record: Record) -> str:
        """Return a record's split, in a second pass that has the same order as the first."""
        state = state_digest(record.state)
        unit = self._root(state)
        if unit == _HELD_OUT:
            return "test"
        draw = digest(f"{self.seed} {self._group(record) or state}".encode()) / (1 << 63)
        side = "test" if draw < self.test else "validation" if draw >= 1 - self.validation else "train"
        return self._sides.setdefault(unit, side) if state in self._parent else side


def _surveyed(splitter: Splitter, records: Dataset) -> Iterator[Record]:
    """Yield the records without their questions, once the splitter has seen them all."""

    def bare() -> Iterator[Record]:
        for table in records.select_columns(["state", "extra"]).with_format("arrow").iter(1000):
            yield from map(Record, table["state"].to_pylist(), itertools.repeat([]), table["extra"].to_pylist())

    splitter.survey(bare())
    return bare()


def units_of(records: Dataset) -> np.ndarray:
    """Return, for each record, a number that it shares with its copies and its group."""
    splitter = Splitter(0, 0)
    return np.array([splitter._root(state_digest(record.state)) for record in _surveyed(splitter, records)])


def _warn_of_skew(counts: Counter[str], shares: dict[str, float]) -> None:
    """Warn of a split that is far from its share.

    A split is skewed if it misses its share by a third, and by more than chance would with distinct records.
    """
    total = counts.total()
    gaps = {side: abs(counts[side] - share * total) for side, share in shares.items() if share}
    if any(gap > max(shares[side] * total / 3, 4 * (shares[side] * total) ** 0.5) for side, gap in gaps.items()):
        sizes = ", ".join(f"{side} {counts[side] / total:.0%} for {shares[side]:.0%}" for side in gaps)
        warn(f"The splits miss their shares ({sizes}), since copies of a text and the rows of a group stay together.")


def hold_out_rows(records: Dataset, share: float, seed: int) -> dict[str, list[int]]:
    """Return the rows of each split, with `share` of them in validation and as many in test."""
    splitter = Splitter(share, share, seed)
    rows = {"train": list[int](), "validation": [], "test": []}
    for number, record in enumerate(_surveyed(splitter, records)):
        rows[splitter.side(record)].append(number)
    _warn_of_skew(Counter({side: len(members) for side, members in rows.items()}), {"validation": share, "test": share})
    return rows


def _sides(reader: Reader, splitter: Splitter) -> Iterator[tuple[str, Entry]]:
    name = reader.choose("train")
    reader.survey()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", JevWarning)  # the second pass repeats them
        splitter.survey(entry.record for entry in progress(reader.good()[name], "Grouping"))
    for entry in progress(reader.good()[name], "Splitting"):
        yield splitter.side(entry.record), entry


def _write(sides: Iterator[tuple[str, Entry]], output: PathLike, extension: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    writers = {}
    with staged_folder(output) as folder, contextlib.ExitStack() as stack:
        for side, entry in sides:
            if side not in writers:
                writers[side] = stack.enter_context(record_writer(folder / f"{side}.{extension}"))
            writers[side](entry.record, entry.size)
            counts[side] += 1
    return counts


@checks_keywords
def split(
    data: Data,
    validation: float = 0.1,
    test: float | None = None,
    seed: int = 0,
    *,
    group_by: str | None = None,
    hold_out: str | Sequence[str] = (),
    output: PathLike | None = None,
    format: str = "jsonl",
    split: str | None = None,
    **reading: Unpack[ReadingOptions],
) -> DatasetDict | Written:
    """Split records into train, validation and test. No state and no group is ever on two sides.

    Args:
        validation, test: The approximate shares. `test` is 0.1 by default, or 0 with `hold_out`.
        seed: Of the hash that decides, so that records keep their side when the data grows.
        group_by: Keep records with the same value in this field together. By default it is `group_id`, or
            `_meta.group_id`.
        hold_out: Sources that go to test whole.
        output, format: Write the splits into this new folder, as "jsonl", "jsonl.gz" or "parquet".

    Returns:
        A `DatasetDict`; or, with `output`, the counts of what was written.

    >>> list(jev_dataset.split(records, validation=0.2, test=0.2, seed=0))
    ['train', 'validation', 'test']
    """
    if format not in _FORMATS:
        raise ValueError(f"{setting('format')} must be one of {', '.join(_FORMATS)}, not {format!r}")
    held = [hold_out] if isinstance(hold_out, str) else hold_out
    test = test if test is not None else 0.0 if held else 0.1
    reader = Reader(rereadable(data), split, **reading)
    sides = _sides(reader, Splitter(validation, test, seed, group_by, held))
    chosen = [] if output else [side for side, _ in sides]
    counts = _write(sides, output, format) if output else Counter(chosen)
    wanted = {"train": True, "validation": validation, "test": test or held}
    if empty := [side for side, share in wanted.items() if share and not counts[side]]:
        warn(f"No record fell to {' or '.join(empty)}: there are too few distinct states or groups.")
    else:
        _warn_of_skew(counts, {"validation": validation, "test": 0 if held else test})
    filled = [side for side in wanted if counts[side]]
    if output:
        return Written({side: counts[side] for side in filled}, os.fspath(output))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", JevWarning)
        records = reader.stored(reader.choose("train"))
    rows = {side: [row for row, assigned in enumerate(chosen) if assigned == side] for side in filled}
    return DatasetDict({side: records.select(rows[side]) for side in filled})
