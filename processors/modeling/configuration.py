"""The config of a `PackedDecisionModel`."""

import copy
from typing import Any, TypedDict

import msgspec
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig

from jev_dataset.records.values import JsonObject

from ..backbones.files import public_name
from ..decisions.policy import Thresholds
from .biencoder.pooling import PoolingConfig

MODEL_VERSION = 3  # the newest; a model is written as the oldest version that can hold it


class RemoteCode(TypedDict):
    """A repository and its commit. Its config may name code in another one, whose commit is `code_revision`."""

    name: str
    revision: str | None
    code_revision: str | None


class PackedDecisionConfig(PreTrainedConfig):
    """A backbone's config, and what the decision model adds to it.

    Args:
        text_config: The backbone's config. That of a backbone with remote code stays a dict until it is trusted.
        pointer_size: The width of the head's keys and queries.
        temperatures: By question type. `Predictor` divides the logits by them.
        thresholds: An error rate, and for each question the lowest top probability that needs no review.
        remote_code: The `name` and `revision` of the repository that holds the backbone's code, if it needs any.
        readout: The name of the model's readout. Older folders have none, and only one of theirs has a `pooling`.
        pooling, learnt_pairs: How a text becomes a vector, and how many options the readout's table holds.
    """

    model_type = "jev_packed"
    sub_configs = {"text_config": AutoConfig}
    keys_to_ignore_at_inference = ["hidden_states"]

    def __init__(
        self,
        text_config: PreTrainedConfig | JsonObject | None = None,
        pointer_size: int = 256,
        temperatures: dict[str, float] | None = None,
        remote_code: RemoteCode | None = None,
        format_version: int = 1,
        pooling: PoolingConfig | None = None,
        learnt_pairs: int = 0,
        thresholds: Thresholds | None = None,
        readout: str | None = None,
        **kwargs: Any,
    ) -> None:
        if format_version not in range(1, MODEL_VERSION + 1):
            raise ValueError(
                f"this model has format version {format_version}; this release reads up to {MODEL_VERSION}"
            )
        self.remote_text_config = kwargs.pop("remote_text_config", None)
        if isinstance(text_config, dict):
            if remote_code:
                self.remote_text_config, text_config = text_config, None
            else:
                text_config = AutoConfig.for_model(**text_config)
        self.text_config = copy.deepcopy(text_config)
        self.pointer_size, self.temperatures = pointer_size, temperatures or {}
        self.remote_code, self.format_version = remote_code, format_version
        self.readout = readout or ("similarity" if pooling else "pointer")
        self.pooling, self.learnt_pairs, self.thresholds = pooling, learnt_pairs, thresholds
        super().__init__(**kwargs)

    def to_dict(self) -> dict[str, Any]:
        found = super().to_dict()
        if (found.get("text_config") or {}).get("_name_or_path"):
            found["text_config"]["_name_or_path"] = public_name(found["text_config"]["_name_or_path"])
        return found


def check_saved(saved: dict[str, Any]) -> None:
    """Raise a `TypeError` or a `KeyError` unless our fields of a `config.json` are whole."""
    if saved.get("model_type") != PackedDecisionConfig.model_type:
        return
    fields = {
        "pointer_size": int,
        "learnt_pairs": int,
        "temperatures": dict[str, Any] | None,
        "thresholds": Thresholds | None,
    }
    try:
        for name, kind in {**fields, "pooling": PoolingConfig | None}.items():
            if name in saved:
                msgspec.convert(saved[name], kind)
        PackedDecisionConfig(
            saved.get("text_config") or saved["remote_text_config"], remote_code=saved.get("remote_code")
        )
    except (ValueError, StrictDataclassError) as error:
        raise TypeError(" ".join(str(error).split())[:300]) from None
