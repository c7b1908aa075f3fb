"""The config of a `PackedDecisionModel`."""

import copy
from typing import Any, TypedDict

from transformers import AutoConfig, PreTrainedConfig

from jev_dataset.records.values import JsonObject

from .biencoder.pooling import PoolingConfig

MODEL_VERSION = 2  # only a bi-encoder needs it, so other models are still written as version 1


class RemoteCode(TypedDict):
    name: str
    revision: str | None


class PackedDecisionConfig(PreTrainedConfig):
    """A backbone's config, and what the decision model adds to it.

    Args:
        text_config: The backbone's config. That of a backbone with remote code stays a dict until it is trusted.
        pointer_size: The width of the head's keys and queries.
        temperatures: By question type. `Predictor` divides the logits by them.
        remote_code: The `name` and `revision` of the repository that holds the backbone's code, if it needs any.
        pooling, learnt_pairs: Of a bi-encoder: how a text becomes a vector, and how many options its table holds.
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
        self.remote_code, self.format_version = remote_code, MODEL_VERSION if pooling else format_version
        self.pooling, self.learnt_pairs = pooling, learnt_pairs
        super().__init__(**kwargs)
