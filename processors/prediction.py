"""`Predictor`: requests in, System One responses out."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from jev_dataset import JevWarning
from jev_dataset.reading import parse_objects
from jev_dataset.schema import FEATURES, to_tables

from . import backbones, ragged
from .answers import to_answer
from .batching import options as option_orders
from .batching.bins import fill_bins
from .batching.packing import join_rows
from .collator import JevCollator
from .encoding.columns import Columns
from .encoding.jev import JevProcessor
from .encoding.stats import TokenStats
from .evaluation.scored import temper
from .modeling.adapters import load_model

_RECORDS = 256


class Logits(NamedTuple):
    """One table's raw logits, one an option. `answered` is False for a question that the processor skipped."""

    columns: Columns
    values: np.ndarray
    answered: np.ndarray
    tokens: np.ndarray
    stats: TokenStats


class _Reversing(JevCollator):
    def _order(self, counts: np.ndarray, kinds: np.ndarray, targets: np.ndarray, entropy: list[int]) -> np.ndarray:
        return option_orders.reversed_order(counts, kinds)


def tables_of(records: Any) -> Iterator[pa.Table]:
    """Small tables, from a loaded data set or stream, or from records in any dialect."""
    if getattr(records, "features", None) == FEATURES:
        return records.with_format("arrow").iter(_RECORDS)
    return to_tables(parse_objects(records))


class Predictor:
    """Answers records, with the packing, the attention and the tokens that training used.

    Args:
        model: A `PackedDecisionModel`, with or without an adapter. Its config's temperatures are applied.
        budget: Tokens in one forward pass. The default suits the model's device.
    """

    def __init__(self, model: Any, processor: JevProcessor, budget: int | None = None) -> None:
        if processor.vocab_size > model.get_input_embeddings().weight.shape[0]:
            raise ValueError("this processor has tokens that the model lacks; use the one that it was trained with")
        self.model, self.processor, self.budget = model, processor, budget
        self.name = os.path.basename(os.path.normpath(model.name_or_path or "jev_packed"))

    @classmethod
    def from_pretrained(
        cls, name: str | os.PathLike[str], device: str | None = None, budget: int | None = None, **options: Any
    ) -> "Predictor":
        """From a folder or a Hub id. An adapter is merged into its base. `options` go to `from_pretrained`."""
        try:
            place = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"cannot use the device {device!r}: {error}") from None
        processor = JevProcessor.from_pretrained(name, **backbones.hub_options(options))
        model = load_model(name, processor, **options).to(place)
        model.name_or_path = os.fspath(name)
        return cls(model, processor, budget)

    def save_pretrained(self, directory: str | os.PathLike[str]) -> None:
        self.model.save_pretrained(directory)
        self.processor.save_pretrained(directory)

    def _run(self, rows: pa.Table, reverse: bool) -> np.ndarray:
        """The logits of encoded rows, in the order of their options."""
        device, flex = self.model.device, self.model.verdict.path.name == "flex"
        budget = self.budget or (1024 if device.type == "cpu" else 16384)
        collator = (_Reversing if reverse else JevCollator)(self.processor, pad_to_multiple_of=budget if flex else 1)
        counts = rows["gold"].combine_chunks().value_lengths().to_numpy()
        starts, logits = ragged.offsets_of(counts), np.zeros(counts.sum())
        bins = fill_bins(rows["input_ids"].combine_chunks().value_lengths().to_pylist(), budget)
        packed = join_rows(rows, bins)
        training = self.model.training
        self.model.eval()
        try:
            for index, members in enumerate(bins):
                batch = collator([{name: packed[name][index].values.to_numpy() for name in packed.column_names}])
                del batch["labels"]
                with torch.no_grad():
                    found = self.model(**{name: values.to(device) for name, values in batch.items()}).logits.cpu()
                shown = batch["option_index"] >= 0
                places = ragged.ranges(starts[members], counts[members])
                logits[places[batch["option_index"][shown].numpy()]] = found[shown].numpy()
        finally:
            self.model.train(training)
        if not np.isfinite(logits).all():
            raise ValueError("the model gave logits that are not finite; its training may have diverged")
        return logits

    def logits(self, table: pa.Table, first_record: int = 0, reverse: bool = False) -> Logits:
        """The raw logits for a table of records. `reverse` shows choices' and nouls' options last to first."""
        assembly = self.processor.assemble(table)
        rows, columns = assembly.table(self.processor.features, first_record), assembly.columns
        stats, numbers = rows["stats"].combine_chunks(), rows["question_ids"].combine_chunks()
        record_of = np.cumsum(stats.field("processed").to_numpy()) - 1
        first_questions = ragged.offsets_of(columns.question_counts)[record_of]
        answered = np.zeros(len(columns.kinds), bool)
        answered[np.repeat(first_questions, numbers.value_lengths().to_numpy()) + numbers.flatten().to_numpy()] = True
        values = np.zeros(columns.option_counts.sum())
        values[np.repeat(answered, columns.option_counts)] = self._run(rows, reverse)
        tokens = np.bincount(record_of, stats.field("num_tokens").to_numpy()).astype(np.int64)
        return Logits(columns, values, answered, tokens, TokenStats.of(rows))

    def stream_logits(self, tables: Iterable[pa.Table]) -> Iterator[Logits]:
        """`logits` for each table, with one warning at the end that totals whatever did not fit."""
        stats = TokenStats()
        for table in tables:
            found = self.logits(table, stats.processed)
            stats += found.stats
            yield found
        if stats.losses():
            warnings.warn(stats.losses(), JevWarning, stacklevel=2)

    def probabilities(self, found: Logits) -> list[list[float] | None]:
        """Each question's calibrated probabilities; None if it was skipped."""
        counts = found.columns.option_counts
        flat = np.exp(temper(found.values, counts, found.columns.kinds, self.model.config.temperatures)).tolist()
        edges = ragged.offsets_of(counts).tolist()
        return [flat[start:stop] if kept else None for start, stop, kept in zip(edges, edges[1:], found.answered)]

    def responses(self, found: Logits) -> Iterator[dict[str, Any]]:
        probabilities = iter(self.probabilities(found))
        for questions, tokens in zip(found.columns.table["questions"].to_pylist(), found.tokens.tolist()):
            asked = zip(questions, probabilities)
            answers = {question["name"]: to_answer(question, shares) for question, shares in asked if shares}
            yield {"model": self.name, "answers": answers, "usage": {"input_tokens": tokens, "output_tokens": 0}}

    def stream(self, records: Any) -> Iterator[dict[str, Any]]:
        """One response a record, in order and in bounded memory."""
        for found in self.stream_logits(tables_of(records)):
            yield from self.responses(found)

    def __call__(self, records: Any) -> Any:
        """The response to one record; for a list or a data set of records, a list of responses."""
        return list(self.stream([records]))[0] if isinstance(records, Mapping) else list(self.stream(records))
