"""The bi-encoder's readout."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel

from jev_dataset.records.schema import Split

from ...attention.dense import as_boolean
from ...attention.host import on_device, spread
from ...attention.paths import Path
from ...attention.structure import dense_mask
from ...backbones.files import find_file
from ...collator import JevCollator
from ...model import PackedDecisionModel
from ...modeling.configuration import PackedDecisionConfig
from ...modeling.readout import Batch, HeadFit, Readout, Scores
from ...options import Hub
from ...processor import JevProcessor
from .frozen import Frozen, fit_table, read_frozen
from .head import SimilarityHead
from .pooling import PoolingConfig
from .reading import TextReader
from .sentences import SentenceEncoder, read_sentence_encoder
from .texts import parse_batch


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
