"""How a bi-encoder answers: its readout, its scorer with a cache of the questions, and its graph for ONNX."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import torch
from safetensors.torch import load_file
from torch.nn.functional import normalize, pad
from transformers import PreTrainedModel

from jev_dataset.records.record import Record, Split, is_blank, to_table
from jev_dataset.records.values import loads

from ... import ragged
from ...attention.masks import as_boolean, dense_mask, on_device, spread
from ...attention.paths import Path, run_backbone
from ...backbones import find_file
from ...collator import JevCollator
from ...deploy.graph import Cut, Graph, Outputs
from ...encoding.columns import State
from ...encoding.identity import as_asked
from ...model import PackedDecisionModel
from ...modeling.configuration import PackedDecisionConfig
from ...modeling.readout import Batch, HeadFit, Readout, Scores
from ...options import Hub
from ...packing import as_one_pack
from ...processor import JevProcessor
from ...scorers.base import Logits
from ...scorers.packed import PackedScorer, answering
from .frozen import Frozen, fit_table, read_frozen
from .head import OptionWeights, Reading, SimilarityHead, TextReader, state_vectors
from .layout import SentenceEncoder, read_sentence_encoder
from .texts import PoolingConfig, QuestionBatch, parse_batch

_REQUESTS = 64  # the sets of questions that are cached
_OPTIONS = 1024  # the most options in a cached set
_CHARACTERS = 1 << 16


class Similarity(SimilarityHead, Readout):
    settings = {"pooling": PoolingConfig}
    inputs = ("roles",)
    reads_texts_apart = True
    reader = TextReader
    training_passes = 0  # tells a cache of updates that leave no trace, such as a fused optimizer's

    @classmethod
    def prepare(cls, backbone: PreTrainedModel, processor: JevProcessor, name: str, hub: Hub) -> dict[str, Any]:
        encoder = read_sentence_encoder(name, hub) if name else SentenceEncoder()
        prefixes = [processor.prompt.state_prefix, getattr(processor.prompt, "option_prefix", "")]
        prefixes = [prefix.lower() if encoder.lower_case else prefix for prefix in prefixes]
        sizes = (len(processor.layout.frame.before) + processor.plain(prefixes)[1]).tolist()
        skipped = [size if prefix and not encoder.pools_prefix else 0 for prefix, size in zip(prefixes, sizes)]
        pooling = PoolingConfig(modes=encoder.pooling, layers=encoder.layers, skipped=skipped, width=encoder.width)
        return {"pooling": pooling}

    @torch.no_grad()
    def initialize(self, backbone: PreTrainedModel, processor: JevProcessor, name: str, hub: Hub) -> None:
        """Give the head its first weights. The head starts as the cosine between the encoder's own vectors."""
        self.start()
        for number, layer in enumerate(self.pooling.settings["layers"]):
            if layer["kind"] == "dense":
                for key, values in load_file(str(find_file(name, f"{layer['path']}/model.safetensors", hub))).items():
                    self.pooling.get_buffer(f"{key.removeprefix('linear.')}_{number}").copy_(values)

    def make_room(self, config: PackedDecisionConfig, stored: Mapping[str, torch.Tensor]) -> None:
        self.set_table(stored["keys"][1:].numpy(), stored["table"][1:])
        config.learnt_pairs = len(self.keys) - 1

    def fit(self, model: PreTrainedModel, collator: JevCollator, encoded: Split) -> HeadFit:
        frozen = read_frozen(text_reader(model), collator, encoded)
        return self.fit_frozen(model.config, frozen) if frozen else HeadFit(0, 0, 0.0)

    def fit_frozen(self, config: PackedDecisionConfig, frozen: Frozen) -> HeadFit:
        fit_table(self, frozen)
        config.learnt_pairs = len(self.keys) - 1
        return HeadFit(frozen.sequences, len(frozen.keys), frozen.covered)

    def forward(self, backbone: PreTrainedModel, path: Path, batch: Batch) -> Scores:
        if batch.every_layer:
            raise ValueError("a bi-encoder has no hidden states for a batch, since it reads a repeated text only once")
        if batch.mask is not None and not torch.equal(as_boolean(batch.mask), dense_mask(batch.structure)):
            raise ValueError("a bi-encoder reads each text on its own, and cannot follow a mask of your own")
        self.training_passes += torch.is_grad_enabled()
        asked = parse_batch(batch.tensors)
        logits = self.reader(backbone, path, self, batch.budget).read(asked).logits
        return Scores(spread(logits, on_device(logits, asked.places)[0], batch["input_ids"].shape))


def head_of(model: PackedDecisionModel) -> Similarity:
    """Return a bi-encoder's head. An adapter's wrapper stands in for it."""
    return cast(Similarity, model.head)


def text_reader(
    model: PackedDecisionModel, budget: int | None = None, cache: dict[int, torch.Tensor] | None = None
) -> TextReader:
    head = head_of(model)
    return head.reader(model.backbone, model.verdict.path, head, budget or model.default_budget, cache)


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


class SimilarityGraph(Graph):
    """The options are constants, so the graph reads only the states."""

    head: Similarity

    def __init__(self, model: PackedDecisionModel, batch: Mapping[str, torch.Tensor], cut: Cut) -> None:
        super().__init__(model, batch, cut)
        self.filler = cut.filler
        asked = parse_batch(batch)
        self.weights, _ = text_reader(model).weights(asked, head_of(model).look_up(asked), asked.states[:0])

    def _read(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Outputs:
        if self.filler is not None:  # with no frame, an empty text is read as one such token
            input_ids = pad(input_ids, (0, 1), value=self.filler)
            attention_mask = pad(attention_mask, (0, 1))
            first = input_ids[:, :1].masked_fill(attention_mask[:, :1] == 0, self.filler)
            input_ids = torch.cat([first, input_ids[:, 1:]], 1)
            attention_mask = pad(attention_mask[:, 1:], (1, 0), value=1)
        hidden = run_backbone(self.backbone, False, input_ids=input_ids, attention_mask=attention_mask)[-1]
        sizes = attention_mask.sum(1)
        vectors = normalize(self.head.pooling(hidden, sizes, sizes > 0))
        rows = self.weights.values[:, : self.head.size + 1]  # the rest of a row is for weighing passages
        return self.weights.logits(SimilarityHead.row_logits(self.head, rows, vectors, np.ones(0))), vectors
