"""From a run's sources to its rows: loaded, encoded, mixed and packed."""

import itertools
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from jev_dataset import JevError, load

from ..batching.packing import pack, shown_lengths
from ..encoded import EncodedFolder, is_encoded
from ..encoding.jev import JevProcessor
from ..evaluation.baseline import Frequencies
from ..scoring import count_labels
from .recipe import Recipe, Source, default_budget
from .streams import by_reader, endless, share_of

_SAMPLE = 1024
_STREAM_LABELS = 20_000


def _append_teacher_mix(table: pa.Table, alpha: float) -> pa.Table:
    kinds = table["question_types"].combine_chunks()
    offsets = kinds.offsets.to_numpy()
    values = np.full(offsets[-1] - offsets[0], alpha, np.float32)
    return table.append_column("teacher_mix", pa.ListArray.from_arrays(offsets - offsets[0], values))


def _with_teacher_mix(rows: Any, alpha: float | None) -> Any:
    """Each question gets its source's α, which packing keeps. NaN leaves it to the collator's setting."""
    features = datasets.Features({**rows.features, "teacher_mix": datasets.List(datasets.Value("float32"))})
    options = {"batched": True, "features": features, "fn_kwargs": {"alpha": np.nan if alpha is None else alpha}}
    return rows.with_format("arrow").map(_append_teacher_mix, **options).with_format(None)


class LoadedSource:
    """One source's splits, whether it holds records or rows from `jev-dataset encode`."""

    def __init__(self, source: Source, recipe: Recipe) -> None:
        self.source, self.recipe = source, recipe
        self.name = source.data if isinstance(source.data, str) else "the synthetic example"
        self.stored = EncodedFolder(source.data) if is_encoded(source.data) else None
        self.splits = {} if self.stored else load(source.data, streaming=recipe.streaming, **recipe.load_options)
        if "train" not in (names := self.stored.manifest["records"] if self.stored else self.splits):
            raise JevError("no train split", f"there are {list(names)}", self.name)

    def records(self, split: str) -> Any:
        """A split's records, stored even when training streams; None if there is no such split."""
        if self.stored:
            return self.stored.records(split)
        if split in self.splits and self.recipe.streaming:
            return load(self.source.data, split=split, **self.recipe.load_options)
        return self.splits.get(split)

    def rows(self, split: str, processor: JevProcessor) -> Any:
        if self.stored:
            self.stored.check(processor)
            return self.stored.rows(split)
        if (records := self.records(split)) is None:
            return None
        num_proc = self.recipe.load_options.get("num_proc")
        return processor.encode_dataset(datasets.DatasetDict({split: records}), num_proc=num_proc)[split]

    def stream(self, processor: JevProcessor, reader: int, readers: int) -> Any:
        """One reader's training rows. Records are shared out before they are encoded."""
        if self.stored:
            return share_of(self.rows("train", processor).to_iterable_dataset(), reader, readers)
        return processor.encode_dataset(share_of(self.splits["train"], reader, readers))

    def frequencies(self) -> Frequencies:
        if self.stored:
            return self.stored.frequencies()
        return count_labels([self.splits["train"]], _STREAM_LABELS if self.recipe.streaming else None)


class RunData:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.sources = [LoadedSource(source, recipe) for source in recipe.sources]
        self.budget = recipe.token_budget

    def records(self, split: str) -> Any:
        found = [records for source in self.sources if (records := source.records(split)) is not None]
        return datasets.concatenate_datasets(found) if found else None

    def frequencies(self) -> Frequencies:
        total = Frequencies()
        for source in self.sources:
            total.counts.update(source.frequencies().counts)
        return total

    def _check_targets(self, loaded: LoadedSource, rows: Any) -> None:
        taught = loaded.source.teacher_mix is not None or self.recipe.teacher_mix is not None
        tables = itertools.islice(
            rows.with_format("arrow").iter(_SAMPLE), _STREAM_LABELS // _SAMPLE if self.recipe.streaming else None
        )
        columns = ("gold", "teacher") if taught else ("gold",)
        if not any(table[name].combine_chunks().flatten().to_numpy().any() for table in tables for name in columns):
            hint = " or a teacher" if taught else "; a teacher needs --teacher-mix"
            raise JevError("nothing to train on", f"no question has a label or a soft{hint}", loaded.name)

    def _mixed(self, parts: list[Any], seed: int) -> Any:
        sources = self.recipe.sources
        if any(source.teacher_mix is not None for source in sources):
            parts = [_with_teacher_mix(part, source.teacher_mix) for part, source in zip(parts, sources)]
        if self.recipe.streaming:
            parts = [endless(part, seed) for part in parts]
        elif len(parts) > 1 and any(source.weight for source in sources):
            parts = [part.shuffle(seed=seed) for part in parts]
        else:
            return datasets.concatenate_datasets(parts).shuffle(seed=seed)
        if len(parts) == 1:
            return parts[0]
        weights = np.array([source.weight or 1.0 for source in sources])
        shares = (weights / weights.sum()).tolist()
        return datasets.interleave_datasets(parts, shares, seed, stopping_strategy="all_exhausted")

    def _packed(self, rows: Any, processor: JevProcessor, on_cpu: bool) -> Any:
        recipe = self.recipe
        if not recipe.packing:
            return rows
        if self.budget is None:
            sample = next(iter(rows.with_format("arrow").iter(_SAMPLE)))
            lengths = shown_lengths(sample, processor.markers, processor.bos_token_id is not None, recipe.max_options)
            self.budget = default_budget(lengths.tolist(), None if recipe.streaming else len(rows), on_cpu)
        return pack(rows, processor, self.budget, recipe.max_options)

    def training_rows(self, processor: JevProcessor, seed: int, on_cpu: bool, readers: int = 1) -> Any:
        """`readers` is the number of ranks times the data loader's workers, which matters only to a stream."""
        streaming = self.recipe.streaming
        parts = [
            source.stream(processor, 0, 1) if streaming else source.rows("train", processor) for source in self.sources
        ]
        for source, part in zip(self.sources, parts):
            self._check_targets(source, part)
        if not streaming:
            return self._packed(self._mixed(parts, seed), processor, on_cpu)

        def build(reader: int) -> Any:
            shares = [source.stream(processor, reader, readers) for source in self.sources]
            return self._packed(self._mixed(shares, seed), processor, on_cpu)

        return by_reader(build, readers)

    def check_held_out(self, processor: JevProcessor) -> None:
        """Encode what the closing evaluation will read, so that a fault in it shows before training and not after."""
        for split in dict.fromkeys(["validation", self.recipe.eval_split or "test"]):
            found = [source.rows(split, processor) for source in self.sources]
            if split == self.recipe.eval_split and all(rows is None for rows in found):
                raise JevError("no such split", f"--eval-split {split}")

    def validation_rows(self, processor: JevProcessor) -> Any:
        found = [rows for source in self.sources if (rows := source.rows("validation", processor)) is not None]
        if not found:
            raise JevError("no validation split", "evaluating during training needs one; `jev-dataset split` makes it")
        rows = datasets.concatenate_datasets(found)
        return pack(rows, processor, self.budget) if self.recipe.packing and self.budget else rows
