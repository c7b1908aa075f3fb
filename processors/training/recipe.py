"""What a run is asked to do. `train` sorts its keywords into one `Recipe`, and every later step reads that."""

import copy
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TrainingArguments

from jev_dataset.corpus import sources as corpus
from jev_dataset.errors import pick, refuse_unknown, setting
from jev_dataset.example import example_records
from jev_dataset.reader import Data, ReadingOptions, rereadable
from jev_dataset.tables.sources import TableSource

from ..artifacts.thresholds import check_error_rate
from ..collator import refuse_label_smoothing
from ..evaluation.review import label_tables
from ..methods import FOR_FIXED_QUESTIONS
from ..modeling.recording import (
    HIGHER_IS_BETTER,
    LOWER_IS_BETTER,
    best_metric,
    data_parallel_refused,
    refuse_untested_engine,
    set_metric_direction,
)
from ..options import EncodingOptions, Hub, Loading, LoadingOptions, TokenizingOptions
from ..preparing import TINY
from .options import RunOptions

_EXAMPLE_BACKBONE = FOR_FIXED_QUESTIONS
_ARGUMENTS = {
    "warmup_steps": 0.1,
    "logging_steps": 20,
    "logging_nan_inf_filter": False,  # it waits for the device at every step, and hides a loss that is not finite
    "save_steps": 1000,
    "save_total_limit": 2,
    "report_to": "none",
}


@dataclass(frozen=True)
class TrainingSource(corpus.Source):
    """`weight` is the source's share of the training data; without weights, every record is seen once an epoch."""

    weight: float | None = None
    teacher_mix: float | None = None
    labels: Sequence[TableSource] = ()


def _source(described: Any) -> TrainingSource:
    source = corpus.Source.of(described, ("weight", "teacher_mix"))
    is_described = isinstance(described, Mapping) and "data" in described
    shares = {key: described.get(key) for key in ("weight", "teacher_mix")} if is_described else {}
    return TrainingSource(**vars(source), **shares)


@dataclass(frozen=True)
class Recipe(RunOptions):
    """What the user asked for. It never changes: a `Plan` holds the defaults that fill its gaps.

    Attributes:
        given: The fields of `arguments` that the user chose, and which no default may replace.
        reading, encoding, loading: The keywords for `Reader`, for the processor and for the backbone.
        names_sources: A record that has no source takes its source's name.
    """

    sources: list[TrainingSource]
    arguments: TrainingArguments
    given: frozenset[str]
    reading: ReadingOptions
    encoding: EncodingOptions
    loading: Loading
    names_sources: bool
    tokenizer: str | None

    @property
    def start(self) -> str:
        """Return the name of the model or the backbone that the run starts from."""
        return str(self.init_from or self.backbone)

    @property
    def hub(self) -> Hub:
        return self.loading.hub

    @property
    def reloading(self) -> Loading:
        """Return how to load what this run saved."""
        return self.loading.at(None)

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
        if self.shuffle_buffer is not None and (self.shuffle_buffer < 1 or not self.streaming):
            raise ValueError(f"{setting('shuffle_buffer')} is a number of records above 0, for {setting('streaming')}")
        if self.init_from and self.tokenizer:
            raise ValueError(f"{setting('init_from')} brings its own tokenizer, so it takes no {setting('tokenizer')}")
        if self.early_stopping is not None and self.early_stopping < 1:
            raise ValueError(f"{setting('early_stopping')} must be at least 1, not {self.early_stopping}")
        if self.class_weight not in (None, "balanced"):
            raise ValueError(f"{setting('class_weight')} can only be 'balanced', not {self.class_weight!r}")
        check_error_rate(self.error_rate or 0)
        check_error_rate(self.unfamiliar_rate or 0, "unfamiliar_rate")
        self._check_arguments()

    def _check_arguments(self) -> None:
        arguments = self.arguments
        refuse_label_smoothing(arguments)
        refuse_untested_engine(
            os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true",
            int(arguments.fsdp_config.get("version", 2)) if arguments.fsdp else None,
        )
        if arguments.n_gpu > 1:
            raise data_parallel_refused(arguments.n_gpu, "-m processors.cli train ...")
        if arguments.max_steps < 1 and not 0 < arguments.num_train_epochs < math.inf:
            raise ValueError(
                f"{setting('num_train_epochs')} must be a number above 0, not {arguments.num_train_epochs}"
            )
        if arguments.max_steps == 0 or arguments.max_steps < -1:
            raise ValueError(f"{setting('max_steps')} must be above 0, not {arguments.max_steps}")
        for name, rate in {
            "learning_rate": arguments.learning_rate,
            "head_learning_rate": self.head_learning_rate,
        }.items():
            if rate is not None and not 0 <= rate < math.inf:
                raise ValueError(f"{setting(name)} must be a number of at least 0, not {rate}")
        if (metric := best_metric(arguments)) and metric not in (
            known := ("loss", *HIGHER_IS_BETTER, *LOWER_IS_BETTER)
        ):
            raise ValueError(f"{setting('metric_for_best_model')} must be one of {', '.join(known)}, not {metric!r}")


def _field_names(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.init]


def _arguments(args: TrainingArguments | None, packing: bool, given: Mapping[str, object]) -> TrainingArguments:
    refuse_untested_engine(bool(given.get("deepspeed") or (args and args.deepspeed)), None)  # before it is imported
    if args is not None:
        return dataclasses.replace(args, **{"accelerator_config": copy.copy(args.accelerator_config), **given})
    if "output_dir" not in given:
        raise ValueError(f"give {setting('output_dir')}")
    sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 1 if packing else 8)
    # Without use_cpu, CPU ranks each train alone.
    device = {} if torch.accelerator.is_available() else {"use_cpu": True, "dataloader_pin_memory": False}
    return TrainingArguments(**{**_ARGUMENTS, **sizes, **given, **device})


def _for_early_stopping(given: Mapping[str, Any]) -> dict[str, Any]:
    """Validate after each epoch, or twenty times in a run of `max_steps`. Trainer must save whenever it validates."""
    steps = given.get("max_steps", -1)
    strategy = given.get("eval_strategy", "no")
    strategy = strategy if strategy != "no" else "steps" if steps > 0 or given.get("eval_steps") else "epoch"
    every = given.get("eval_steps") or (max(1, steps // 20) if steps > 0 else 0.05)
    timing = {"eval_steps": every, "save_steps": every} if strategy == "steps" else {}
    best = {"load_best_model_at_end": True, "metric_for_best_model": given.get("metric_for_best_model") or "nll"}
    return {"eval_strategy": strategy, "save_strategy": strategy, **timing, **best}


def make_recipe(
    data: Data | None,
    source: Sequence[corpus.Described],
    args: TrainingArguments | None,
    keywords: Mapping[str, Any],
) -> Recipe:
    settings = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in keywords.items()
        if value is not None
    }
    labels = label_tables(settings.get("labels", ()))
    if labels and data is None:
        raise ValueError(f"{setting('labels')} is for the data that was reviewed, so give that as the first argument")
    sources = ([] if data is None else [TrainingSource(rereadable(data), labels=labels)]) + list(map(_source, source))
    if settings.get("example"):
        if sources:
            raise ValueError(f"give data to train on or {setting('example')}, and not both")
        sources = [TrainingSource(example_records())]
        defaults: dict[str, Any] = {} if "init_from" in settings else {"backbone": _EXAMPLE_BACKBONE}
        if args is None:
            defaults |= {"output_dir": "jev-example"}
            if settings.get("backbone") != TINY and not settings.get("freeze_backbone"):
                defaults |= {"num_train_epochs": 3}
        settings = defaults | settings

    def group(names: Sequence[str]) -> dict[str, Any]:
        return {name: settings[name] for name in names if name in settings}

    run_options = group(_field_names(RunOptions))
    trainer = group(_field_names(TrainingArguments))
    refuse_unknown(
        "train",
        settings,
        {
            *_field_names(RunOptions),
            *_field_names(TrainingArguments),
            "labels",
            *TokenizingOptions.__annotations__,
            *LoadingOptions.__annotations__,
        },
    )
    reading = pick(ReadingOptions, settings)
    encoding = pick(EncodingOptions, settings)
    loading = Loading.of(settings)
    given = frozenset(trainer if args is None else _field_names(TrainingArguments))
    stopping = _for_early_stopping(vars(args) if args else trainer) if run_options.get("early_stopping") else {}
    arguments = _arguments(args, run_options.get("packing", True), {**trainer, **stopping})
    recipe = Recipe(
        sources, arguments, given, reading, encoding, loading, bool(source), settings.get("tokenizer"), **run_options
    )
    recipe.check()
    set_metric_direction(recipe.arguments, quietly="greater_is_better" not in given)
    return recipe
