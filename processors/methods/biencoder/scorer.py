"""Scores with a bi-encoder, whose instructions and options are read once and then cached."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch.nn.functional import normalize

from jev_dataset.records.record import Record, is_blank
from jev_dataset.records.schema import to_table
from jev_dataset.records.values import loads

from ... import ragged
from ...collator import JevCollator
from ...encoding.columns import State
from ...encoding.identity import as_asked
from ...model import PackedDecisionModel
from ...packing import as_one_pack
from ...processor import JevProcessor
from ...scorers.base import Logits
from ...scorers.modes import answering
from ...scorers.packed import PackedScorer
from .head import OptionWeights
from .reading import Reading, state_vectors
from .readout import head_of, text_reader
from .texts import QuestionBatch, parse_batch

_REQUESTS = 64  # the sets of questions that are cached
_OPTIONS = 1024  # the most options in a cached set
_CHARACTERS = 1 << 16


class _Prepared(NamedTuple):
    """A request's questions, with all that does not depend on its state."""

    weights: OptionWeights
    logits: Logits


class CachedScorer(PackedScorer):
    """The cache is dropped as soon as the model's weights change."""

    def __init__(self, model: PackedDecisionModel, processor: JevProcessor, budget: int | None) -> None:
        super().__init__(model, processor, budget)
        self._vectors: dict[int, torch.Tensor] = {}
        self._prepared: dict[str, _Prepared | None] = {}
        self._modules = list(model.modules())
        self._weights: list[tuple[int, int]] = []

    def _drop_if_stale(self) -> None:
        tensors = (
            parameter for module in self._modules for parameter in module._parameters.values() if parameter is not None
        )
        weights = [(tensor.data_ptr(), tensor._version) for tensor in tensors] + [
            (head_of(self.model).training_passes, 0)
        ]
        if weights != self._weights:
            self._vectors = {}
            self._prepared = {}
            self._weights = weights

    def _parsed(self, sequences: pa.Table, logits: Logits) -> tuple[QuestionBatch, Logits]:
        asked = parse_batch(JevCollator(self.processor)([as_one_pack(sequences)]))
        untrained = logits.scored
        untrained[logits.scored] = head_of(self.model).look_up(asked).slots == 0
        return asked, logits._replace(untrained=untrained if self.model.config.learnt_pairs else None)

    def _read(self, sequences: pa.Table, logits: Logits) -> tuple[QuestionBatch, Reading, Logits]:
        self._drop_if_stale()
        asked, logits = self._parsed(sequences, logits)
        return asked, text_reader(self.model, self.budget, self._vectors).read(asked), logits

    def _run(self, sequences: pa.Table, logits: Logits, reverse: bool) -> Logits:
        """Score the sequences. The order of options cannot matter."""
        asked, reading, logits = self._read(sequences, logits)
        logits.values[logits.scored] = reading.logits.cpu().numpy()
        vectors = np.zeros((len(logits.states), reading.passages.shape[1]), np.float32)
        asking, first = np.unique(ragged.owners(logits.columns.question_counts)[logits.answered], return_index=True)
        vectors[asking] = state_vectors(reading.passages, asked.passage_counts).cpu().numpy()[asked.states[first]]
        return logits._replace(vectors=vectors)

    def _longest_whole(self) -> int:
        settings = self.processor.settings
        return min(settings.max_state, (settings.max_positions or 1 << 30) - self.processor.layout.frame.size)

    def _prepare(self, record: Record, state_size: int) -> _Prepared | None:
        sequences, logits = self.encode(to_table([record]), 0)
        if logits.stats.losses() or len(sequences) > 1:
            return None
        asked, logits = self._parsed(sequences, logits)
        reader = text_reader(self.model, self.budget, self._vectors)
        weights, _ = reader.weights(asked, head_of(self.model).look_up(asked), asked.states[:0])
        return _Prepared(weights, logits._replace(tokens=logits.tokens - state_size))

    def score_one(self, record: Record) -> Logits | None:
        """Score one request from the cache. No table is made on the way, unless something must be cut and counted."""
        processor = self.processor
        frame = self.processor.layout.frame
        if len(record.state) > _CHARACTERS or sum(len(question.options) for question in record.questions) > _OPTIONS:
            return None
        ids = processor.plain([processor.prompt.state(state := loads(record.state))])[0]
        if not 0 < len(ids) <= self._longest_whole() or 10 * (ids == processor.plain.unknown_id).sum() > len(ids):
            return None
        with answering(self.model):
            self._drop_if_stale()
            key = as_asked(record.questions)
            if len(self._prepared) >= _REQUESTS:
                self._prepared = {}
            cache = self._prepared  # another thread may replace it
            prepared = cache[key] if key in cache else cache.setdefault(key, self._prepare(record, len(ids)))
            if prepared is None or len(ids) + prepared.logits.tokens[0] > processor.settings.max_len:
                return None
            framed = np.array([*frame.before, *ids.tolist(), *frame.after])
            vector = normalize(text_reader(self.model).embed(framed, np.array([len(framed)]), np.ones(1, bool)))
            every = head_of(self.model).row_logits(prepared.weights.values, vector, np.ones(1))
            values = prepared.weights.logits(every)[0].cpu().numpy()
        states = [State(is_blank(state), "", len(ids))]
        return prepared.logits._replace(
            values=values, tokens=prepared.logits.tokens + len(ids), states=states, vectors=vector.cpu().numpy()
        )
