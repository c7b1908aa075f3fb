"""One source of a run: its splits, and the rows that it holds out or that have no label."""

import contextlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset

from jev_dataset import JevError, mix
from jev_dataset.corpus.splits import hold_out_rows
from jev_dataset.display import note
from jev_dataset.errors import setting
from jev_dataset.io.files import kind_of_split
from jev_dataset.io.notes import no_records
from jev_dataset.io.outputs import digest_of
from jev_dataset.io.reading import valid
from jev_dataset.reader import Purpose, Reader
from jev_dataset.records.record import Split, in_parts, to_dataset
from jev_dataset.records.values import JsonObject, encode, loads
from jev_dataset.tables.asking import DefaultQuestions

from .. import ragged
from ..artifacts.frequencies import Frequencies, count_labels
from ..artifacts.questions import ORIGIN_FIELD
from ..encoding.columns import Columns
from ..evaluation.review import with_labels
from ..preparing import EncodedFolder, is_encoded
from ..processor import JevProcessor
from .recipe import Recipe, TrainingSource
from .streams import Blocks, ReadBlocks, Shuffled, StoredBlocks, blocks_wanted

SAMPLE = 1024
STREAM_SAMPLE = 20_000
_LARGE = 50 << 20  # bytes that take long enough to read to deserve a bar
_HELD_OUT_SHARE = 0.15  # for each of validation and test
_HELD_OUT_ROWS = 5000  # at most, for each
_SMALLEST_TABLE = 100  # a smaller one has no rows to spare


class Targets(NamedTuple):
    """Which training records have a label, which have that or a teacher, and how often each question has either."""

    has_label: np.ndarray
    has_target: np.ndarray
    by_name: Counter[str]


class LoadedSource:
    """One source's splits, whether it holds records or the sequences that `encode` wrote."""

    def __init__(self, source: TrainingSource, recipe: Recipe, defaults: DefaultQuestions, commit: str | None) -> None:
        """`commit` is the one that a resumed run began on. It takes the place of a branch, which may have moved."""
        asked = source.reading.get("data_revision") or recipe.reading.get("data_revision")
        if commit and not re.fullmatch(r"[0-9a-f]{40}", asked or ""):
            source = replace(source, reading={**source.reading, "data_revision": commit})
        self.source = source
        self.recipe = recipe
        purpose = Purpose(defaults, unknown_labels="add", learns_unlabelled=True)
        self.reader = source.reader(recipe.reading, purpose)
        place = self.reader.name
        self.stored = EncodedFolder(place, self.reader.token) if is_encoded(source.data, self.reader.token) else None
        self.commit = None if self.stored else self.reader.commit
        if source.max_records or source.wordings or source.split or source.name:
            if self.stored:
                raise ValueError(f"{place} is encoded already, so it takes only `weight` and `teacher_mix`")
            pinned = (
                replace(source, reading={**source.reading, "data_revision": self.commit}) if self.commit else source
            )
            corpus = mix([pinned], seed=recipe.arguments.seed, **recipe.reading)
            self.reader = Reader(corpus, None, purpose)
            if dropped := sum(counts.repeated + counts.excluded for counts in corpus.report.sources):
                note(f"{dropped:,} records of {source.name or place} repeat or nearly copy others, and are left out.")
        self.name = "the synthetic example" if recipe.example else source.name or place
        self.holds_out = True
        if "train" not in (names := self.stored.splits if self.stored else self.reader.splits):
            raise JevError("no train split", f"there are {list(names)}", self.name)
        if source.labels and (self.stored or recipe.streaming):
            raise ValueError(f"{setting('labels')} needs records that are not encoded, and no {setting('streaming')}")

    @cached_property
    def _reviewed(self) -> tuple[Dataset, np.ndarray]:
        """Return all the training records, and the numbers of those that took a label from `labels`."""
        records = self.reader.stored("train")
        return with_labels(records, self.source.labels) if self.source.labels else (records, np.zeros(0, int))

    @property
    def _train(self) -> Dataset:
        return self._reviewed[0]

    @property
    def is_one_table(self) -> bool:
        return not self.stored and self.reader.table is not None and self.reader.splits == ["train"]

    @property
    def is_streamed(self) -> bool:
        """Tell whether the training records are read on demand. Tables and data sets in memory need not be."""
        if self.stored or not self.recipe.streaming or self.reader.table:
            return False
        return bool(self.reader.parts["train"].files) or isinstance(self.reader.parts["train"].rows, IterableDataset)

    @cached_property
    def _loaded(self) -> Mapping[str, Split]:
        """Return the splits. Those such as `validation_matched` together stand in for one that is missing.

        Of a train split that is streamed, it is a sample from all over.
        """
        loaded = {} if self.stored else dict(self.reader.load(streaming=self.is_streamed))
        if self.source.labels:
            loaded["train"] = self._train
        if self.is_streamed:
            start = Shuffled(ReadBlocks(self.reader, blocks_wanted(1)), 0, 1, STREAM_SAMPLE, [0]).one_pass()
            loaded["train"] = to_dataset(valid(itertools.islice(start, STREAM_SAMPLE)))
            if not len(loaded["train"]):
                raise no_records(self.name, "train")
        for kind in {"validation", "test"} - loaded.keys():
            if names := [name for name in loaded if kind_of_split(name) == kind]:
                loaded[kind] = datasets.concatenate_datasets(list(map(self.reader.stored, names)))
        return loaded

    @cached_property
    def targets(self) -> Targets:
        """Return what the training records can teach. Streams and encoded data are not looked at."""
        flags = [np.ones((2, 0), bool)]
        by_name = Counter[str]()
        tables = () if self.stored or self.is_streamed else self._train.with_format("arrow").iter(8 * SAMPLE)
        for columns in map(Columns, in_parts(tables)):
            flags.append(np.stack([columns.has_label, columns.has_target]))
            is_known = ragged.sums(columns.gold + columns.teacher, columns.option_counts) > 0
            counts = columns.questions.field("name").filter(is_known).value_counts()
            by_name.update(dict(zip(counts.field("values").to_pylist(), counts.field("counts").to_pylist())))
        has_label, has_target = np.concatenate(flags, 1)
        return Targets(has_label, has_target, by_name)

    @property
    def has_target(self) -> np.ndarray:
        return self.targets.has_target

    def labelled(self) -> Dataset:
        """Return the training records that can be learnt from, before any is held out. With none, it is all of them."""
        records = self._train
        rows = np.flatnonzero(self.has_target)
        return records.select(rows) if 0 < len(rows) < len(records) else records

    def unlabelled(self, most: int) -> Dataset:
        rows = np.random.default_rng(0).permutation(np.flatnonzero(~self.has_target))[:most]
        return self._train.select(np.sort(rows))

    def mixed_sample(self, most: int) -> Dataset:
        """Return training records that are not held out, with or without a target. Labelled ones go in first."""
        held_out = [row for split, rows in self._rows.items() if split != "train" for row in rows]
        rows = np.random.default_rng(0).permutation(np.setdiff1d(np.arange(len(self.has_target)), held_out))
        return self._train.select(np.sort(rows[np.argsort(~self.targets.has_label[rows], kind="stable")[:most]]))

    @cached_property
    def splits(self) -> Mapping[str, Split]:
        if not self._rows:
            return self._loaded
        parts = {split: self._train.select(rows) for split, rows in self._rows.items()}
        return {**({} if self.is_one_table else self._loaded), **parts}

    @cached_property
    def _rows(self) -> dict[str, np.ndarray]:
        """Return the training rows that each split gets, unless training gets them all. A large table spares some.

        It spares none that `review` chose, since those are no random sample.
        """
        reviewed = self._reviewed[1] if self.source.labels else np.zeros(0, int)
        rows = np.setdiff1d(np.flatnonzero(self.has_target), reviewed)
        if self.is_one_table and self.holds_out and len(rows) >= _SMALLEST_TABLE:
            labelled = self._train.select(rows) if len(reviewed) else self.labelled()
            parts = hold_out_rows(labelled, min(_HELD_OUT_SHARE, _HELD_OUT_ROWS / len(rows)), 0)
            if all(parts.values()):
                sizes = f"{len(parts['validation']):,} to choose a model on and {len(parts['test']):,} to score it on"
                if self.recipe.arguments.process_index == 0:
                    note(f"Of the {len(rows):,} rows of {self.name}, some are held out: {sizes}. Both set thresholds.")
                splits = {split: rows[members] for split, members in parts.items()}
                return {**splits, "train": np.union1d(splits["train"], reviewed)}
        rows = np.union1d(rows, reviewed)
        return {"train": rows} if 0 < len(rows) < len(self.has_target) else {}

    @property
    def is_large(self) -> bool:
        files = [] if self.stored else list(itertools.chain(*self.reader.files.values()))
        return any("://" in path for path in files) or sum(map(os.path.getsize, files)) > _LARGE

    def records(self, split: str) -> Dataset | None:
        """Return a split's records, stored even when training streams, or None if there is no such split."""
        if self.stored:
            return self.stored.records(split)
        records = self.splits.get(split)
        return self.reader.stored(split) if isinstance(records, IterableDataset) else records

    def sequences(self, split: str, processor: JevProcessor) -> Dataset:
        if self.stored:
            self.stored.check(processor)
            return self.stored.sequences(split)
        if (records := self.records(split)) is None:
            return None
        with contextlib.nullcontext() if self.is_streamed and split == "train" else self.reader.locating():
            try:
                alone = datasets.DatasetDict({split: records})
                return processor.encode_dataset(alone, num_proc=self.reader.num_proc)[split]
            except JevError as error:
                if split in self._rows and error.record is not None:
                    error.split = "train"
                    error.record = int(self._rows[split][error.record])
                raise

    def blocks(self, processor: JevProcessor, readers: int) -> Blocks[Any]:
        """Return the training data for a stream: records, or sequences if it is encoded."""
        if self.is_streamed:
            return ReadBlocks(self.reader, blocks_wanted(readers))
        rows = self.sequences("train", processor) if self.stored else self.splits["train"]
        return StoredBlocks(rows, blocks_wanted(readers))

    def digest(self) -> str:
        if self.source.labels:
            labels = self._train.select(self._reviewed[1])["questions"][:]
            return digest_of([self.reader.digest("train").encode(), encode([self._reviewed[1].tolist(), labels])])
        return self.stored.digest("train") if self.stored else self.reader.digest("train")

    def sample(self) -> pa.Table:
        """Return some training records from all over."""
        records = self._loaded["train"]
        if isinstance(records, Dataset) and len(records) > SAMPLE:
            starts = np.linspace(0, len(records) - 32, SAMPLE // 32).astype(int).tolist()
            return pa.concat_tables([records.with_format("arrow")[start : start + 32] for start in starts])
        return next(iter(records.with_format("arrow").iter(SAMPLE)))

    def origin(self) -> JsonObject | None:
        """Return how the table was read that `label` made these records from, if it did."""
        extra = None if self.stored else self.sample()["extra"][0].as_py()
        return loads(extra or "{}").get(ORIGIN_FIELD)

    def frequencies(self) -> Frequencies:
        if self.stored:
            return self.stored.frequencies()
        return count_labels([self.splits["train"]])
