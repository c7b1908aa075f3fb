"""What a run is asked to do. `train` sorts its keywords into one `Recipe`, and every later step reads that."""

import copy
import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainingArguments

from jev_dataset.errors import setting
from jev_dataset.example import example_records
from jev_dataset.loading import READING, Data

from ..backbones.files import hub_options
from ..encoding.choice import TINY
from ..encoding.settings import Settings

_EXAMPLE_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
_LOADING = ("revision", "trust_remote_code", "dtype", "attn_implementation", "token")
_ARGUMENTS = {
    "warmup_steps": 0.1,
    "logging_steps": 20,
    "logging_nan_inf_filter": False,  # it waits for the device at every step, and hides a loss that is not finite
    "save_steps": 1000,
    "save_total_limit": 2,
    "report_to": "none",
}


@dataclass(frozen=True)
class Source:
    """`weight` is the source's share of the training data; without weights, every record is seen once an epoch."""

    data: Data
    weight: float | None = None
    teacher_mix: float | None = None


@dataclass
class Recipe:
    """A run's settings. None asks for a default.

    Attributes:
        given: The fields of `arguments` that the user chose, and which no default may replace.
        reading, encoding, loading: The keywords for `Reader`, for the processor and for the backbone.
    """

    sources: list[Source]
    arguments: TrainingArguments
    given: frozenset[str] = frozenset()
    reading: dict[str, Any] = field(default_factory=dict)
    encoding: dict[str, Any] = field(default_factory=dict)
    loading: dict[str, Any] = field(default_factory=dict)
    example: bool = False
    backbone: str | None = None
    init_from: str | None = None
    tokenizer: str | None = None
    streaming: bool = False
    packing: bool = True
    token_budget: int | None = None
    shuffle_options: bool = True
    teacher_mix: float | None = None
    max_options: int | None = None
    lora_rank: int | None = None
    freeze_backbone: bool = False
    dropout: float = 0.0
    drop_tokens: float | None = None
    head_learning_rate: float | None = None
    eval_split: str | None = None

    @property
    def start(self) -> str:
        """The name of the model or the backbone that the run starts from."""
        return str(self.init_from or self.backbone)

    @property
    def hub(self) -> dict[str, Any]:
        return hub_options(**self.loading)

    def check(self) -> None:
        if not self.sources:
            raise ValueError(f"give data to train on, or {setting('example')}")
        if bool(self.backbone) == bool(self.init_from):
            raise ValueError(f"give either {setting('backbone')} or {setting('init_from')}")
        if self.backbone == TINY and self.lora_rank:
            raise ValueError(f"{setting('lora_rank')} needs a pretrained backbone")
        if self.freeze_backbone and self.lora_rank:
            raise ValueError(f"give {setting('freeze_backbone')} or {setting('lora_rank')}, and not both")
        if self.streaming and self.arguments.max_steps < 1:
            raise ValueError(f"{setting('streaming')} needs {setting('max_steps')}, since a stream has no length")
        if self.arguments.label_smoothing_factor:
            name = setting("label_smoothing_factor")
            raise ValueError(f"{name} would replace the loss with one over tokens; use `soft` labels")


def _field_names(kind: type) -> list[str]:
    return [each.name for each in dataclasses.fields(kind) if each.init]


def _arguments(args: TrainingArguments | None, packing: bool, **given: Any) -> TrainingArguments:
    if args is not None:
        return dataclasses.replace(args, **{"accelerator_config": copy.copy(args.accelerator_config), **given})
    if "output_dir" not in given:
        raise ValueError(f"give {setting('output_dir')}")
    sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 1 if packing else 8)
    # Without use_cpu, CPU ranks each train alone.
    device = {} if torch.accelerator.is_available() else {"use_cpu": True, "dataloader_pin_memory": False}
    return TrainingArguments(**{**_ARGUMENTS, **sizes, **given, **device})


def make_recipe(
    data: Data | None,
    source: Sequence[Data | Mapping[str, Data | float]],
    args: TrainingArguments | None,
    **keywords: Any,
) -> Recipe:
    settings = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in keywords.items()
        if value is not None
    }
    described: list[Any] = list(source)
    sources = [] if data is None else [Source(data)]
    sources += [Source(**each) if isinstance(each, Mapping) and "data" in each else Source(each) for each in described]
    if settings.get("example"):
        if sources:
            raise ValueError(f"give data to train on or {setting('example')}, and not both")
        sources = [Source(example_records())]
        defaults: dict[str, Any] = {} if "init_from" in settings else {"backbone": _EXAMPLE_BACKBONE}
        if args is None:
            defaults |= {"output_dir": "jev-example"}
            if settings.get("backbone") != TINY and not settings.get("freeze_backbone"):
                defaults |= {"num_train_epochs": 3}
        settings = defaults | settings

    def group(names: Sequence[str]) -> dict[str, Any]:
        return {name: settings[name] for name in names if name in settings}

    own, trainer = group(_field_names(Recipe)[6:]), group(_field_names(TrainingArguments))
    reading, encoding, loading = group(READING), group(_field_names(Settings)), group(_LOADING)
    if unknown := settings.keys() - {*own, *trainer, *reading, *encoding, *loading}:
        raise TypeError(f"train() got an unexpected keyword argument {min(unknown)!r}")
    given = frozenset(trainer if args is None else _field_names(TrainingArguments))
    recipe = Recipe(
        sources, _arguments(args, own.get("packing", True), **trainer), given, reading, encoding, loading, **own
    )
    recipe.check()
    return recipe
