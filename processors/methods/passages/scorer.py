"""Scores with a bi-encoder that reads passages, and finds the ones that each answer rests on."""

import copy
from collections.abc import Iterator
from typing import cast

import numpy as np
import pyarrow as pa

from jev_dataset.records.record import Record
from jev_dataset.records.values import loads

from ... import ragged
from ...policy.answers import Evidence
from ...scorers.base import Logits
from ..biencoder.reading import Reading
from ..biencoder.scorer import CachedScorer
from ..biencoder.texts import QuestionBatch
from .assembly import PassageAssembly
from .splitting import Passage, fields
from .weighing import passage_weights

_SHOWN = 20


def _evidence(passages: list[Passage], weights: np.ndarray) -> Iterator[Evidence]:
    for at in np.argsort(-weights, kind="stable")[:_SHOWN].tolist():
        passage = passages[at].stripped()
        quoted = Evidence(text=passage.text, start=passage.start, end=passage.end, weight=float(weights[at]))
        yield quoted if passage.field is None else {**quoted, "field": passage.field}


class PassageScorer(CachedScorer):
    _explains = False

    def explaining(self) -> "PassageScorer":
        other = copy.copy(self)
        other._explains = True
        return other

    def _longest_whole(self) -> int:
        return min(super()._longest_whole(), vars(self.processor.prompt)["longest_whole"])

    def score_one(self, record: Record) -> Logits | None:
        return None if self._explains else super().score_one(record)

    def _read(self, sequences: pa.Table, logits: Logits) -> tuple[QuestionBatch, Reading, Logits]:
        """Read the states, and find the evidence if that is wanted.

        A state that is read whole has no weights of its own, so its fields share alike.
        """
        asked, reading, logits = super()._read(sequences, logits)
        if not self._explains:
            return asked, reading, logits
        best = ragged.offsets_of(asked.counts)[:-1] + ragged.argmaxima(reading.logits.cpu().numpy(), asked.counts)
        rows = reading.weights.values[reading.weights.rows[best]]
        starts = ragged.offsets_of(asked.passage_counts)
        records = ragged.owners(logits.columns.question_counts)
        states = logits.columns.states
        evidence: list[list[Evidence]] = [[] for _ in records]
        for question, state, row in zip(np.flatnonzero(logits.answered), asked.states, rows):
            if passages := cast(PassageAssembly, logits.assembly).passages.get(records[question]):
                weights = (
                    passage_weights(row[None], reading.passages[starts[state] : starts[state + 1]])[0].cpu().numpy()
                )
            else:
                passages = [passage for passage in fields(loads(states[records[question]])) if passage.text.strip()]
                weights = np.ones(len(passages)) / max(1, len(passages))
            evidence[question] = list(_evidence(passages, weights))
        return asked, reading, logits._replace(evidence=evidence)
