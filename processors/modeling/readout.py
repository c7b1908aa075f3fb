"""The interface of a readout. A new one overrides `forward`, and whatever else differs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import AutoModel, PreTrainedModel

from jev_dataset.errors import setting
from jev_dataset.io.outputs import PathLike
from jev_dataset.records.record import Split

from ..artifacts.policy import Policy
from ..attention.paths import Path
from ..attention.per_question import Layers
from ..attention.probe import Verdict, choose_path
from ..collator import JevCollator
from ..encoding.rule import Structure
from ..options import Hub
from ..processor import JevProcessor
from .configuration import PackedDecisionConfig
from .loading import text_model


@dataclass
class Batch:
    """The collator's tensors by name. `budget` is the tokens that suit one call; None asks for exactly one call."""

    tensors: Mapping[str, torch.Tensor]
    structure: Structure[torch.Tensor]
    mask: torch.Tensor | None
    every_layer: bool
    budget: int | None

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.tensors[name]

    def hidden_states(self, backbone: PreTrainedModel, path: Path) -> Layers:
        return path.hidden_states(text_model(backbone), self["input_ids"], self.structure, self.mask, self.every_layer)


class Scores(NamedTuple):
    """`logits` is `[B, L]` in fp32, and 0 but where `option_index` is set."""

    logits: torch.Tensor
    hidden_states: Layers = ()


@dataclass(frozen=True)
class HeadFit:
    """How many sequences were read, how many options the table holds, and the share of questions that it covers."""

    sequences: int
    pairs: int
    covered: float


class Readout(torch.nn.Module):
    """It is a model's `head`, and is built from the model's config and the width of the backbone's output."""

    auto_class: type = AutoModel  # AutoModelForCausalLM where the language model's own head answers
    settings: Mapping[str, object] = {}  # the type of each field that it adds to the config
    saves_plain = False  # whether the model is saved as its backbone alone, since the readout has no weights
    reads_texts_apart = False  # whether no text sees another, so that the backbone need take no mask
    inputs: tuple[str, ...] = ()  # the tensors that its layouts add to a batch

    def __init__(self, config: PackedDecisionConfig, hidden_size: int) -> None:
        super().__init__()

    @classmethod
    def probe(cls, backbone: PreTrainedModel) -> Verdict:
        return choose_path(text_model(backbone), cls.reads_texts_apart)

    @classmethod
    def prepare(cls, backbone: PreTrainedModel, processor: JevProcessor, name: str, hub: Hub) -> dict[str, Any]:
        """Make a backbone ready for a new model, and return the readout's fields of the config."""
        return {}

    def initialize(self, backbone: PreTrainedModel, processor: JevProcessor, name: str, hub: Hub) -> None:
        """Give a new model's readout its first weights."""

    def make_room(self, config: PackedDecisionConfig, stored: Mapping[str, torch.Tensor]) -> None:
        """Take the shapes of an adapter's copy of this readout, before that is loaded."""

    def fit(self, model: PreTrainedModel, collator: JevCollator, encoded: Split) -> HeadFit:
        """Fit the readout on a frozen backbone, as `fit_head` describes."""
        layout = setting("option_layout", collator.processor.option_layout)
        raise ValueError(f"fit_head has nothing to fit in a model with {layout}")

    @classmethod
    def plain_settings(cls, name: PathLike, hub: Hub) -> dict[str, Any] | None:
        """Return the config's fields if `name` is a plain transformers model that this readout has saved."""
        return None

    @classmethod
    def temperatures(cls, name: PathLike, hub: Hub) -> dict[str, float]:
        """Return the temperatures that a plain model brings in a file of another library's."""
        return {}

    def policy_files(self, config: PackedDecisionConfig, policy: Policy) -> dict[str, str]:
        """Return the files in which another library looks for a part of the policy."""
        return {}

    def forward(self, backbone: PreTrainedModel, path: Path, batch: Batch) -> Scores:
        raise NotImplementedError
