"""The letters readout: an option's logit is the log-probability of its label. It has no weights of its own.

So a model is saved as the plain language model, with a `decision.json`, and stock transformers can serve it.
"""

import json
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from jev_dataset.errors import setting, warn
from jev_dataset.io.outputs import PathLike

from ... import ragged
from ...backbones.files import find_file, reading
from ...decisions.policy import Policy
from ...encoding.jev import JevProcessor
from ...layouts.letters import DECISION_FILE
from ...options import Hub
from ..attention.paths import Path
from ..configuration import PackedDecisionConfig
from .base import Batch, Scores
from .language import LanguageReadout, token_log_probs

_LEAST_MASS, _PREFIX = 0.1, "backbone."


def decision_settings(name: PathLike, hub: Hub) -> dict[str, Any]:
    """What a model's `decision.json` says, as fields of our config."""
    if not name or (path := find_file(name, DECISION_FILE, hub)) is None:
        return {}
    with reading(path) as saved:
        return {"temperatures": dict(saved.get("temperature") or {}), "labels": dict(saved.get("labels") or {})}


class Letters(LanguageReadout):
    inputs = ("letter_ids",)
    _checks_mass = False  # training on the letters alone says nothing of the other tokens

    @classmethod
    def prepare(cls, backbone: PreTrainedModel, processor: JevProcessor, name: str, hub: Hub) -> dict[str, Any]:
        return decision_settings(name, hub)

    def initialize(self, *_: object, **__: object) -> None:
        self._checks_mass = True

    def save(
        self, model: PreTrainedModel, folder: PathLike, as_usual: Callable[..., None], options: dict[str, Any]
    ) -> None:
        if weights := options.pop("state_dict", None):
            options["state_dict"] = {name.removeprefix(_PREFIX): tensor for name, tensor in weights.items()}
        model.backbone.save_pretrained(folder, **{**options, "save_original_format": True})
        for name, text in self.stored_policy(pathlib.Path(folder), model.config, model.policy).items():
            pathlib.Path(folder, name).write_text(text, encoding="utf-8")

    def stored_policy(self, folder: pathlib.Path, config: PackedDecisionConfig, policy: Policy) -> dict[str, str]:
        if (folder / "adapter_config.json").exists():
            return super().stored_policy(folder, config, policy)
        saved = {"labels": getattr(config, "labels", {}), "temperature": policy.temperatures}
        return {DECISION_FILE: json.dumps(saved, indent=2) + "\n"}

    def inspect(self, logits: np.ndarray, counts: np.ndarray) -> None:
        if self._checks_mass and len(counts) and (mass := ragged.sums(np.exp(logits), counts).mean()) < _LEAST_MASS:
            self._checks_mass = False
            warn(
                f"Only {mass:.1%} of the model's probability falls on the letters, so its answers may mean little. "
                f"It may want to think or to write words first; try {setting('option_layout', 'likelihood')}."
            )

    def forward(self, backbone: PreTrainedModel, path: Path, batch: Batch) -> Scores:
        layers, is_option, decides = (
            batch.hidden_states(backbone, path),
            batch["option_index"] >= 0,
            batch["decide_index"],
        )
        sources = (decides + decides.shape[1] * torch.arange(len(decides), device=decides.device)[:, None])[is_option]
        found = token_log_probs(backbone, layers[-1], sources, batch["letter_ids"][is_option], batch.budget is None)
        return Scores(found.new_zeros(is_option.shape).masked_scatter(is_option, found), layers)
