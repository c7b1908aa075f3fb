"""A model of passages exports only as a plain bi-encoder, before it has learnt to weigh them."""

from typing import cast

from jev_dataset.display.terminal import note

from ...backbones.errors import UnsupportedBackbone
from ...model import PackedDecisionModel
from ...processor import JevProcessor
from ..biencoder.graph import SimilarityGraph
from .layout import PassagePrompt
from .readout import PassageReadout


class PassagesGraph(SimilarityGraph):
    @classmethod
    def longest_state(cls, model: PackedDecisionModel, processor: JevProcessor) -> int:
        whole = cast(PassagePrompt, processor.prompt).longest_whole
        if processor.settings.max_state <= whole:
            return processor.settings.max_state
        if cast(PassageReadout, model.head).weighs_passages:
            reason = "a tokenizer.json cannot split a text into passages; `serve` takes the model as it is"
            raise UnsupportedBackbone(f"the passages layout cannot be exported to ONNX, since {reason}")
        note(
            f"An export cannot split a state into passages, so it cuts one at {whole:,} tokens, and sends it to review."
        )
        return whole
