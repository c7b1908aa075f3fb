"""Answers with a bi-encoder, which reads instructions and options once for good."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch.nn.functional import normalize

from jev_dataset.errors import show, warn
from jev_dataset.records.record import Record
from jev_dataset.records.schema import to_table
from jev_dataset.records.values import encode, loads

from .. import ragged
from ..batching.collator import JevCollator
from ..batching.packing import as_one_pack
from ..encoding.columns import Columns
from ..encoding.jev import JevProcessor
from ..encoding.stats import TokenStats
from ..modeling.biencoder.head import Lines
from ..modeling.biencoder.texts import Asked, find_asked
from ..modeling.model import PackedDecisionModel

_REQUESTS, _OPTIONS = 64, 1024  # how many sets of questions are kept ready, and the most options in one
_CHARACTERS = 1 << 16
_WARNINGS, _NAMED = 5, 3


class Ready(NamedTuple):
    """A request's questions, with all that does not depend on its state."""

    lines: Lines
    counts: np.ndarray
    kinds: np.ndarray
    tokens: int


class Remembering:
    """What it remembers is dropped as soon as the model's weights change. Call it in eval mode, with no gradient."""

    def __init__(self, model: PackedDecisionModel, processor: JevProcessor, budget: int | None) -> None:
        self.model, self.processor, self.budget = model, processor, budget
        self._vectors: dict[int, torch.Tensor] = {}
        self._ready: dict[bytes, Ready | None] = {}
        self._modules = list(model.modules())
        self._weights: list[tuple[int, int]] = []
        self._warned: set[str] = set()

    def _forget_if_stale(self) -> None:
        tensors = (each for module in self._modules for each in module._parameters.values() if each is not None)
        weights = [(tensor.data_ptr(), tensor._version) for tensor in tensors] + [(self.model.training_passes, 0)]
        if weights != self._weights:
            self._vectors, self._ready, self._weights = {}, {}, weights

    def _asked(self, sequences: pa.Table, columns: Columns, answered: np.ndarray) -> Asked:
        batch = JevCollator(self.processor)([as_one_pack(sequences)])
        asked = find_asked(*(batch[name] for name in ("input_ids", "position_ids", "roles", "option_index")))
        if self.model.config.learnt_pairs and len(self._warned) < _WARNINGS:
            self._warn_of_new(asked, columns, np.flatnonzero(answered))
        return asked

    def _warn_of_new(self, asked: Asked, columns: Columns, numbers: np.ndarray) -> None:
        is_new, starts = self.model.head.look_up(asked).slots == 0, ragged.offsets_of(asked.counts)
        questions = np.unique(asked.question_of[is_new])
        for question, name in zip(questions, columns.questions.field("name").take(numbers[questions]).to_pylist()):
            if name in self._warned or len(self._warned) >= _WARNINGS:
                continue
            self._warned.add(name)
            new = is_new[starts[question] : starts[question + 1]]
            names = np.array(columns.questions.field("options")[numbers[question]].as_py(), "O")[new]
            listed = ", ".join(map(show, names[:_NAMED])) + ", ..." * (len(names) > _NAMED)
            what = "with this wording" if new.all() else f"with the option{'s' * (len(names) > 1)} {listed}"
            warn(
                f"The model was not trained on the question {show(name)} {what}, so it goes by the text alone. "
                "If you reworded something, restore its wording to get back what was learnt for it."
            )

    def logits(self, sequences: pa.Table, columns: Columns, answered: np.ndarray) -> np.ndarray:
        self._forget_if_stale()
        asked = self._asked(sequences, columns, answered)
        return self.model.text_reader(self.budget, self._vectors).logits(asked).cpu().numpy()

    def _prepare(self, record: Record) -> Ready | None:
        assembly = self.processor.assemble(to_table([record]))
        sequences, columns = assembly.table(self.processor.features, 0), assembly.columns
        stats = TokenStats.of(sequences)
        if stats.losses() or len(sequences) > 1:
            return None
        asked = self._asked(sequences, columns, np.ones(stats.questions, bool))
        reader = self.model.text_reader(self.budget, self._vectors)
        lines, _ = reader.lines(asked, self.model.head.look_up(asked), asked.states[:0])
        return Ready(lines, asked.counts, asked.kinds, int(assembly.question_sizes.sum()))

    def request(self, record: Record) -> tuple[np.ndarray, Ready, int] | None:
        """One record's logits and its count of tokens, with no table on the way. None if anything must be warned of."""
        processor, frame = self.processor, self.processor.frame
        if len(record.state) > _CHARACTERS:
            return None
        ids = processor.plain([processor.prompt.state(loads(record.state))])[0]
        if not 0 < len(ids) <= processor.settings.max_state or sum(len(q.options) for q in record.questions) > _OPTIONS:
            return None
        if 10 * (ids == processor.plain.unknown_id).sum() > len(ids):
            return None
        self._forget_if_stale()
        key = encode([question[:5] for question in record.questions])
        if len(self._ready) >= _REQUESTS:
            self._ready = {}
        known = self._ready  # another thread may replace it
        if key not in known:
            known[key] = self._prepare(record)
        ready, limit = known[key], processor.settings.max_positions or processor.settings.max_len
        if ready is None or len(ids) + frame.size > limit or 1 + len(ids) + ready.tokens > processor.settings.max_len:
            return None
        framed = np.array([*frame.before, *ids.tolist(), *frame.after])
        vector = normalize(self.model.text_reader().embed(framed, np.array([len(framed)]), np.ones(1, bool)))
        logits = ready.lines.logits(vector, torch.zeros_like(ready.lines.own))
        return logits.cpu().numpy(), ready, 1 + len(ids) + ready.tokens
