"""`split`: assigns records to splits by a seeded hash, so that a record keeps its side when the file grows."""

import contextlib
import os
import warnings
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from datasets import Dataset, DatasetDict
from typing_extensions import Unpack

from ..display import Written, progress
from ..errors import JevError, JevWarning, checks_keywords, setting, show, warn
from ..io.outputs import PathLike, check_new_folder, staged_folder
from ..io.reading import Entry
from ..io.writing import record_writer
from ..reader import Data, Reader, ReadingOptions, rereadable
from ..records.record import Record, digest, group_of, is_blank, source_of, state_digest
from ..records.values import encode, loads
from .copies import units
from .words import States

_SIDES = ("train", "validation", "test")
_FORMATS = ("jsonl", "jsonl.gz", "parquet")


def _group(record: Record, group_by: str | None) -> int | None:
    if group_by is None:
        value = group_of(record.extra)
    else:
        value = loads(record.extra or "{}")
        value |= {"state": loads(record.state)} if group_by.startswith("state.") else {}
        for key in [group_by] if group_by in value else group_by.split("."):
            value = value.get(key) if isinstance(value, dict) else None
    return None if is_blank(value) else digest(b"group" + encode(value))


class Units:
    """Records that are near copies or share a group, directly or through others, form one unit and go to one side.

    A unit's side is the hash of its first record's group, or else state. Appending records therefore moves none,
    unless the new ones change a unit.

    Args:
        records: Each with the name of its source.
        group_by: A field of the record, with dots for nesting. By default `group_id` or `_meta.group_id`.
        hold_out: Sources that go to test whole.

    Attributes:
        firsts: For each record, the first one of its unit.
    """

    def __init__(
        self, records: Iterable[tuple[Record, str]], group_by: str | None = None, hold_out: Sequence[str] = ()
    ) -> None:
        wanted = set(hold_out)
        unseen = set(hold_out)
        is_grouped = False
        states = States()
        self._keys = array("q")
        self._held = array("q")
        for record, source in records:
            if wanted and (held := wanted & {source, *(source_of(question.extra) for question in record.questions)}):
                unseen -= held
                self._held.append(len(self._keys))
            group = _group(record, group_by)
            is_grouped |= group is not None
            self._keys.append(group or state_digest(record.state))
            states.add(record.state, source)
        if unseen:
            raise JevError("no such source", f"no record's 'source' is {show(sorted(unseen))}")
        if group_by and not is_grouped:
            raise JevError("no such field", f"no record has {show(group_by)}")
        self.firsts = units(states, np.asarray(self._keys))

    @classmethod
    def of(cls, records: Dataset) -> "Units":
        tables = records.select_columns(["state", "extra", "source"]).with_format("arrow").iter(1000)
        rows = (row for table in tables for row in table.to_pylist())
        return cls((Record(row["state"], [], row["extra"]), row["source"] or "") for row in rows)

    def sides(self, validation: float, test: float, seed: int) -> np.ndarray:
        """Return each record's place in `_SIDES`."""
        draws = np.fromiter((digest(f"{seed} {key}".encode()) for key in self._keys), np.int64)[self.firsts] / 2**63
        is_held = np.isin(self.firsts, self.firsts[self._held])
        return np.where(is_held | (draws < test), 2, draws >= 1 - validation)


def units_of(records: Dataset) -> np.ndarray:
    """Return, for each record, a number that it shares with its copies and its group."""
    return Units.of(records).firsts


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
    sides = Units.of(records).sides(share, share, seed)
    rows = {side: np.flatnonzero(sides == place).tolist() for place, side in enumerate(_SIDES)}
    _warn_of_skew(Counter({side: len(members) for side, members in rows.items()}), {"validation": share, "test": share})
    return rows


def _write(entries: Iterable[Entry], sides: np.ndarray, folder: Path, extension: str) -> None:
    with contextlib.ExitStack() as stack:
        paths = {side: folder / f"{_SIDES[side]}.{extension}" for side in np.unique(sides)}
        writers = {side: stack.enter_context(record_writer(path)) for side, path in paths.items()}
        for entry, side in zip(entries, sides, strict=True):
            writers[side](entry.record, entry.size)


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
    """Split records into train, validation and test. Near copies and the records of a group stay on one side.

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
    if min(validation, test) < 0 or validation + test >= 1:
        raise ValueError(f"the validation and test shares ({validation} and {test}) must leave something to train on")
    if output:
        check_new_folder(output)
    reader = Reader(rereadable(data), split, **reading)
    name = reader.choose("train")
    records = (entry.record for entry in progress(reader.entries(name), "Grouping"))
    sides = Units(((record, record.source) for record in records), group_by, held).sides(validation, test, seed)
    counts = Counter({_SIDES[side]: int(count) for side, count in enumerate(np.bincount(sides)) if count})
    if empty := [side for side, share in zip(_SIDES, (True, validation, test or held)) if share and not counts[side]]:
        warn(f"No record fell to {' or '.join(empty)}: there are too few distinct states or groups.")
    else:
        _warn_of_skew(counts, {"validation": validation, "test": 0 if held else test})
    report = reader.report
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", JevWarning)  # the first pass gave them
        if not output:
            stored = reader.stored(name)
            parts = DatasetDict({side: stored.select(np.flatnonzero(sides == _SIDES.index(side))) for side in counts})
            return report.attach(parts) if report else parts
        with staged_folder(output) as folder:
            _write(progress(reader.entries(name), "Splitting"), sides, folder, format)
            if report:
                report.save(folder)
    return Written(dict(counts), os.fspath(output))
