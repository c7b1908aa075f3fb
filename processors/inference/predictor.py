"""`Predictor`: requests in, System One responses out."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, overload

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from datasets import Dataset, IterableDataset

from jev_dataset.errors import JevError, show, warn
from jev_dataset.io.reading import Entry, parse_objects
from jev_dataset.reader import Reader
from jev_dataset.records.questions import Question
from jev_dataset.records.record import Record, id_of
from jev_dataset.records.schema import FEATURES, Split, in_parts, to_tables
from jev_dataset.records.values import Json, JsonObject

from .. import ragged
from ..backbones.files import find_file, hub_options
from ..backbones.sentences import is_sentence_encoder
from ..batching import options as option_orders
from ..batching.bins import fill_bins
from ..batching.collator import JevCollator
from ..batching.packing import as_one_pack, join_sequences
from ..encoding.columns import Columns
from ..encoding.jev import JevProcessor
from ..encoding.stats import TokenStats
from ..layouts.options import BiEncoder
from ..modeling.adapters import load_model
from ..modeling.model import PackedDecisionModel
from .answers import Response, temper, to_answer
from .modes import answering
from .questions import Memory
from .remembering import Remembering
from .tabular import AnswerColumns

Records = Split | Iterable[Json]
_RECORDS = 256
LIMITS = ("max_len", "max_state", "max_option", "truncate", "on_overflow")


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


def _finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise ValueError("the model gave logits that are not finite; its training may have diverged")
    return logits


class Predictor:
    """Answers records, with the packing, the attention and the tokens that training used.

    Args:
        model: A `PackedDecisionModel`, with or without an adapter. Its config's temperatures are applied.
        budget: Tokens in one forward pass. The default suits the model's device.

    A model from `train` remembers its `questions`, so a request may be a text or `{"state": ...}` alone. If it has
    thresholds, each answer also says whether it `needs_review`.

    >>> predict = processors.Predictor.from_pretrained(model)
    >>> response = predict({"state": "I am furious.", "questions": {"angry": {"type": "noul"}}})
    >>> 0 <= response["answers"]["angry"]["noul"] <= 1
    True
    >>> list(predict("I am furious.")["answers"])
    ['team', 'angry', 'urgency']
    """

    def __init__(self, model: PackedDecisionModel, processor: JevProcessor, budget: int | None = None) -> None:
        model.check_processor(processor)
        self.model, self.processor, self.budget = model, processor, budget
        self.name = os.path.basename(os.path.normpath(model.name_or_path or "jev_packed"))
        self._remembering = Remembering(model, processor, budget) if model.reads_texts_apart else None
        self.memory = Memory()

    @property
    def questions(self) -> JsonObject | None:
        """The questions that the model was trained on, if they were a stable set."""
        return self.memory.known.questions

    @classmethod
    def from_pretrained(
        cls, name: str | os.PathLike[str], device: str | None = None, budget: int | None = None, **options: Any
    ) -> "Predictor":
        """From a folder or a Hub id. An adapter is merged into its base. `options` go to `from_pretrained`.

        A sentence-transformers encoder gives a bi-encoder that answers zero-shot. `max_len`, `max_state`, `max_option`,
        `truncate` and `on_overflow` override the saved processor's settings.
        """
        try:
            place = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"cannot use the device {device!r}: {error}") from None
        hub = hub_options(**options)
        limits = {key: options.pop(key) for key in LIMITS if key in options}
        as_encoder = options.pop("as_encoder", False)  # any backbone, of which only the vectors are wanted
        if as_encoder or (not find_file(name, JevProcessor.file_name, **hub) and is_sentence_encoder(name, **hub)):
            processor = JevProcessor.from_backbone(name, option_layout=BiEncoder.name, **hub, **limits)
            model = PackedDecisionModel.from_backbone(name, processor, **options)
            if not as_encoder:
                warn(
                    f"{name} is an untrained sentence encoder, so it answers zero-shot: its probabilities are "
                    "uncalibrated, and its answers to nouls and scores are poor."
                )
        else:
            processor = JevProcessor.from_pretrained(name, **hub, **limits)
            model = load_model(name, processor, **options)
        model.name_or_path = os.fspath(name)
        predictor = cls(model.to(place), processor, budget)
        predictor.memory = Memory.read(name, **hub)
        return predictor

    def save_pretrained(self, directory: str | os.PathLike[str]) -> None:
        self.model.save_pretrained(directory)
        self.processor.save_pretrained(directory)
        self.memory.save(directory)

    def _run(self, sequences: pa.Table, reverse: bool) -> np.ndarray:
        """The logits of sequences, in the order of their options."""
        device, static = self.model.device, self.model.verdict.path.needs_static_shapes
        budget = self.budget or self.model.default_budget
        collator = (_Reversing if reverse else JevCollator)(self.processor, pad_to_multiple_of=budget if static else 1)
        counts = ragged.lengths_of(sequences["gold"])
        starts, logits = ragged.offsets_of(counts), np.zeros(counts.sum())
        bins = fill_bins(ragged.lengths_of(sequences["input_ids"]).tolist(), budget)
        packed = join_sequences(sequences, bins)
        for index, members in enumerate(bins):
            batch = collator([as_one_pack(packed.slice(index, 1))])
            del batch["labels"], batch["targets"]
            found = self.model(**{name: values.to(device) for name, values in batch.items()}).logits.cpu()
            shown = batch["option_index"] >= 0
            places = ragged.ranges(starts[members], counts[members])
            logits[places[batch["option_index"][shown].numpy()]] = found[shown].numpy()
        return logits

    def logits(self, table: pa.Table, first_record: int = 0, reverse: bool = False) -> Logits:
        """The raw logits for a table of records. `reverse` shows choices' and nouls' options last to first."""
        assembly = self.processor.assemble(table)
        sequences, columns = assembly.table(self.processor.features, first_record), assembly.columns
        stats, numbers = sequences.flatten(), sequences["question_ids"]
        record_of = np.cumsum(stats["stats.processed"].to_numpy()) - 1
        first_questions = ragged.offsets_of(columns.question_counts)[record_of]
        answered = np.zeros(len(columns.kinds), bool)
        answered[np.repeat(first_questions, ragged.lengths_of(numbers)) + ragged.values_of(numbers)] = True
        if not self.model.config.learnt_pairs:  # a table of learnt options gives a more exact warning
            self.memory.warn_of_new(columns)
        values = np.zeros(columns.option_counts.sum())
        with answering(self.model):
            if self._remembering:  # where the order of options cannot matter
                found = self._remembering.logits(sequences, columns, answered)
            else:
                found = self._run(sequences, reverse)
        values[np.repeat(answered, columns.option_counts)] = _finite(found)
        tokens = np.bincount(record_of, stats["stats.num_tokens"].to_numpy()).astype(np.int64)
        return Logits(columns, values, answered, tokens, TokenStats.of(sequences))

    def stream_logits(self, tables: Iterable[pa.Table]) -> Iterator[Logits]:
        """`logits` for each table, with one warning at the end that totals whatever did not fit."""
        stats = TokenStats()
        for table in tables:
            found = self.logits(table, stats.processed)
            stats += found.stats
            yield found
        if stats.losses():
            warn(stats.losses())

    def _shares(self, logits: np.ndarray, counts: np.ndarray, kinds: np.ndarray) -> list[list[float]]:
        flat = np.exp(temper(logits, counts, kinds, self.model.config.temperatures)).tolist()
        return [flat[start:stop] for start, stop in itertools.pairwise(ragged.offsets_of(counts).tolist())]

    def probabilities(self, found: Logits) -> list[list[float] | None]:
        """Each question's calibrated probabilities; None if it was skipped."""
        every = self._shares(found.values, found.columns.option_counts, found.columns.kinds)
        return [shares if kept else None for shares, kept in zip(every, found.answered.tolist())]

    def _response(
        self, asked: Iterable[tuple[Question, list[float] | None]], tokens: int, extra: str | None
    ) -> Response:
        answers, thresholds = {}, self.model.config.thresholds
        for question, shares in asked:
            if shares:
                answers[question.name] = to_answer(question, shares)
            if shares and thresholds:
                lowest = thresholds["questions"].get(question.name)
                answers[question.name]["needs_review"] = lowest is None or max(shares) < lowest
        response = Response(model=self.name, answers=answers, usage={"input_tokens": tokens, "output_tokens": 0})
        if (own_id := id_of(extra)) is not None:
            response["id"] = own_id
        return response

    def responses(self, found: Logits) -> Iterator[Response]:
        which, questions = found.columns.asked()
        asked = zip(map(questions.__getitem__, which.tolist()), self.probabilities(found))
        counts, extras = found.columns.question_counts.tolist(), found.columns.table["extra"].to_pylist()
        for count, tokens, extra in zip(counts, found.tokens.tolist(), extras):
            yield self._response(itertools.islice(asked, count), tokens, extra)

    def _ask(self, record: JsonObject) -> JsonObject:
        if not (self.questions or record.get("questions")) and record.get("state") is not None:
            raise JevError("no questions", "this model has no fixed questions of its own, so a request must bring some")
        return self.memory.known.ask(record)

    def _tables(self, records: Records) -> Iterator[pa.Table]:
        """Small tables, from a loaded data set or stream, from records in any dialect, or from texts."""
        if isinstance(records, Dataset | IterableDataset) and records.features == FEATURES:
            return in_parts(records.with_format("arrow").iter(_RECORDS))
        requests = ({"state": each} if isinstance(each, str) else each for each in records)
        return to_tables(parse_objects(requests, asking=self._ask))

    def in_place(self, entries: Iterable[Entry]) -> Iterator[Response]:
        """A response for every entry. A bad one gets no answer, and `skipped` says why."""
        waiting: deque[Entry] = deque()

        def good() -> Iterator[tuple[Record, int]]:
            for entry in entries:
                waiting.append(entry)
                if not isinstance(entry.result, JevError) or entry.result.fatal:
                    yield entry.record, len(entry.text)

        def skipped() -> Iterator[Response]:
            while waiting and isinstance(error := waiting[0].result, JevError):
                waiting.popleft()
                yield {**self._response((), 0, None), "skipped": f"{error.cause}: {error.detail}"}

        for found in self.stream_logits(to_tables(good())):
            for response in self.responses(found):
                yield from skipped()
                asked = waiting.popleft().record.questions
                if missing := [each.name for each in asked if each.name not in response["answers"]]:
                    response["skipped"] = f"question does not fit, even alone: {show(missing)}"
                yield response
        yield from skipped()

    def _frame(self, frame: pd.DataFrame) -> pd.DataFrame:
        reader = Reader(frame, on_error="skip")
        reader.known, reader.labels = self.memory.known, "ignored"
        responses = list(self.in_place(reader.in_place("train"))) if len(frame) else []
        names = dict.fromkeys(name for response in responses for name in response["answers"]) or self.questions or {}
        added = AnswerColumns(list(map(str, frame.columns)), names, any("skipped" in each for each in responses))
        answers = pd.DataFrame(list(map(added.cells, responses)), frame.index, added.names)
        return pd.concat([frame, answers], axis=1)

    def _quickly(self, request: Mapping[str, Json]) -> Response | None:
        """A bi-encoder needs no table for one request, unless something in it must be cut and counted."""
        if not self._remembering:
            return None
        ((record, _),) = parse_objects([dict(request)], asking=self._ask)
        with answering(self.model):
            if (found := self._remembering.request(record)) is None:
                return None
        logits, ready, tokens = found
        return self._response(
            zip(record.questions, self._shares(_finite(logits), ready.counts, ready.kinds)), tokens, record.extra
        )

    def stream(self, records: Records) -> Iterator[Response]:
        """One response a record, in order and in bounded memory."""
        for found in self.stream_logits(self._tables(records)):
            yield from self.responses(found)

    @overload
    def __call__(self, records: str | Mapping[str, Json]) -> Response: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, records: pd.DataFrame) -> pd.DataFrame: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, records: Records) -> list[Response]: ...

    def __call__(
        self, records: str | Mapping[str, Json] | pd.DataFrame | Records
    ) -> Response | list[Response] | pd.DataFrame:
        """The response to one record or text; for a list or a data set of them, a list of responses.

        A DataFrame comes back with the answers as new columns. A row that cannot be read stays, with the reason.
        """
        if isinstance(records, pd.DataFrame):
            return self._frame(records)
        if not isinstance(records, str | Mapping):
            return list(self.stream(records))
        request = {"state": records} if isinstance(records, str) else records
        return self._quickly(request) or list(self.stream([request]))[0]
