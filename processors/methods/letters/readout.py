"""The letters readout: an option's logit is the log-probability of its label. It has no weights of its own.

So a model is saved as the plain language model, with a `decision.json`, and stock transformers can serve it.
"""

import json
from typing import Any, cast

import numpy as np
import pyarrow as pa
from transformers import PreTrainedModel

from jev_dataset.errors import setting, warn
from jev_dataset.io.outputs import PathLike

from ... import ragged
from ...attention.host import on_device, on_host, spread
from ...attention.paths import Path
from ...backbones.files import find_file, reading
from ...backbones.foreign import DECISION_FILE
from ...modeling.configuration import PackedDecisionConfig
from ...modeling.readout import Batch, Scores
from ...options import Hub
from ...policy.policy import Policy
from ...processor import JevProcessor
from ...scorers.base import Logits
from ...scorers.packed import PackedScorer
from ..language.readout import LanguageReadout, token_log_probs
from .layout import LettersPrompt

_LEAST_MASS = 0.1


def _decision_field(name: PathLike, hub: Hub, field: str) -> dict[str, Any] | None:
    """Return a field of a model's `decision.json`, or None if it has no such file."""
    if not name or (path := find_file(name, DECISION_FILE, hub)) is None:
        return None
    with reading(path) as saved:
        return dict(saved.get(field) or {})


class LettersReadout(LanguageReadout):
    inputs = ("letter_ids",)
    saves_plain = True

    @classmethod
    def prepare(cls, backbone: PreTrainedModel, processor: JevProcessor, name: str, hub: Hub) -> dict[str, Any]:
        return {"labels": cast(LettersPrompt, processor.prompt).labels}

    @classmethod
    def plain_settings(cls, name: PathLike, hub: Hub) -> dict[str, Any] | None:
        labels = _decision_field(name, hub, "labels")
        return None if labels is None else {"labels": labels}

    @classmethod
    def temperatures(cls, name: PathLike, hub: Hub) -> dict[str, float]:
        return _decision_field(name, hub, "temperature") or {}

    def policy_files(self, config: PackedDecisionConfig, policy: Policy) -> dict[str, str]:
        saved = {"labels": getattr(config, "labels", {}), "temperature": policy.temperatures}
        return {DECISION_FILE: json.dumps(saved, indent=2) + "\n"}

    def forward(self, backbone: PreTrainedModel, path: Path, batch: Batch) -> Scores:
        decides = batch["decide_index"]
        numbers, questions, letters = on_host(batch["option_index"], decides, batch["letter_ids"])
        layers = batch.hidden_states(backbone, path)
        options = np.flatnonzero(numbers >= 0)
        sources = options - options % numbers.shape[1] + questions.ravel()[options]
        log_probs = token_log_probs(backbone, layers[-1], sources, letters.ravel()[options], batch.budget is None)
        return Scores(spread(log_probs, on_device(decides, options)[0], decides.shape), layers)


class LettersScorer(PackedScorer):
    """It warns once if an untrained model hardly answers by letter. Training says nothing of the other tokens."""

    _has_warned = False

    def score(self, table: pa.Table, first_record: int = 0, reverse: bool = False) -> Logits:
        logits = super().score(table, first_record, reverse)
        masses = ragged.sums(np.exp(logits.values), logits.columns.option_counts)[logits.answered]
        if not self._has_warned and len(masses) and masses.mean() < _LEAST_MASS and self.artifacts.is_untrained:
            self._has_warned = True
            warn(
                f"Only {masses.mean():.1%} of the model's probability falls on the letters, so its answers may mean "
                f"little. It may want to think or to write words first; try {setting('option_layout', 'likelihood')}."
            )
        return logits
