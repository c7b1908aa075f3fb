"""The config of a `PackedDecisionModel`."""

import copy
from typing import Any, TypedDict

import msgspec
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig

from jev_dataset.io.outputs import PathLike
from jev_dataset.records.values import JsonObject

from ..backbones import find_file, public_name, reading
from ..methods import METHODS
from ..migrations import upgrade_config
from ..options import Hub
from .output import NOT_GATHERED

MODEL_VERSION = 4


class RemoteCode(TypedDict):
    """A repository and its commit. Its config may name code in another one, whose commit is `code_revision`."""

    name: str
    revision: str | None
    code_revision: str | None


class PackedDecisionConfig(PreTrainedConfig):
    """A backbone's config, and what the decision model adds to it.

    Args:
        text_config: The backbone's config. That of a backbone with remote code stays a dict until it is trusted.
        remote_code: The `name` and `revision` of the repository that holds the backbone's code, if it needs any.
        learnt_pairs: How many options the readout has weights for.
        kwargs: `readout`, which names the model's method, that readout's `settings`, and transformers' own.
    """

    model_type = "jev_packed"
    sub_configs = {"text_config": AutoConfig}
    keys_to_ignore_at_inference = NOT_GATHERED

    def __init__(
        self,
        text_config: PreTrainedConfig | JsonObject | None = None,
        remote_code: RemoteCode | None = None,
        format_version: int = MODEL_VERSION,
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
                self.remote_text_config = text_config
                text_config = None
            else:
                text_config = AutoConfig.for_model(**text_config)
        self.text_config = copy.deepcopy(text_config)
        self.remote_code = remote_code
        self.learnt_pairs = learnt_pairs
        self.format_version = MODEL_VERSION
        upgrade_config(kwargs, format_version)
        self.readout = kwargs.pop("readout", None)
        super().__init__(**kwargs)

    def to_dict(self) -> dict[str, Any]:
        content = super().to_dict()
        if (content.get("text_config") or {}).get("_name_or_path"):
            content["text_config"]["_name_or_path"] = public_name(content["text_config"]["_name_or_path"])
        return content


def check_saved(name: PathLike, hub: Hub) -> None:
    """Name a damaged `config.json`, on which transformers would fail without naming it."""
    if path := find_file(name, "config.json", hub):
        with reading(path) as saved:
            _check_fields(saved)


def _check_fields(saved: dict[str, Any]) -> None:
    """Raise a `TypeError` or a `KeyError` unless our fields of a `config.json` are whole."""
    if saved.get("model_type") != PackedDecisionConfig.model_type:
        return
    saved = dict(saved)
    upgrade_config(saved, saved.get("format_version", 1))
    known = (method.readout_class().settings for method in METHODS if method.name == saved.get("readout"))
    fields = {"learnt_pairs": int, **next(known, {})}
    try:
        for name, kind in fields.items():
            if name in saved:
                msgspec.convert(saved[name], kind)
        PackedDecisionConfig(
            saved.get("text_config") or saved["remote_text_config"], remote_code=saved.get("remote_code")
        )
    except (ValueError, StrictDataclassError) as error:
        raise TypeError(" ".join(str(error).split())[:300]) from None
