"""Builds a run's processor, model and stock `Trainer`."""

import warnings
from typing import Any

import torch
from transformers import Trainer, set_seed

from .. import backbones
from ..collator import JevCollator
from ..encoding.jev import JevProcessor
from ..evaluation.metrics import compute_metrics
from ..modeling.adapters import add_lora, load_model
from ..modeling.model import PackedDecisionModel
from .data import RunData
from .recipe import Recipe, default_epochs, default_learning_rate
from .sharding import adjust_fsdp
from .tiny import TINY, make_processor, tiny_backbone


def _processor(recipe: Recipe, data: RunData) -> JevProcessor:
    hub = backbones.hub_options(recipe.model_options)
    stored = next((source.stored for source in data.sources if source.stored), None)
    options = {**(stored.settings if stored else {}), **recipe.processor_options}
    if recipe.init_from:
        return JevProcessor.from_pretrained(recipe.init_from, **hub, **options)
    if stored and recipe.backbone == TINY and (recipe.tokenizer or "bpe").startswith("bpe"):
        return JevProcessor.from_pretrained(stored.shards[0], **options)
    records = [source.splits["train"] for source in data.sources if not source.stored]
    return make_processor(str(recipe.backbone), recipe.tokenizer, records, options, hub)


def _set_dropout(backbone: torch.nn.Module, rate: float) -> None:
    for module in backbone.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = rate
        elif isinstance(getattr(module, "attention_dropout", None), float):
            module.attention_dropout = rate


def _model(recipe: Recipe, processor: JevProcessor) -> Any:
    options = recipe.model_options
    if recipe.init_from:
        model = load_model(recipe.init_from, processor, **{"dtype": torch.float32, **options})
        model.name_or_path, model.config.temperatures = recipe.init_from, {}
    elif recipe.backbone == TINY:
        if recipe.lora_rank:
            raise ValueError("--lora-rank needs a pretrained backbone")
        own = {key: value for key, value in options.items() if key not in backbones.HUB_OPTIONS}
        model = PackedDecisionModel.from_backbone(tiny_backbone(processor, **own), processor)
    else:
        model = PackedDecisionModel.from_backbone(recipe.backbone, processor, **options)
    _set_dropout(model.backbone, recipe.dropout)
    if recipe.lora_rank:
        return add_lora(model, processor, recipe.lora_rank, options.get("revision"))
    if model.backbone.dtype != torch.float32:
        warnings.warn(
            "Small updates are lost in 16-bit weights. Use --bf16, which keeps fp32 master weights.", stacklevel=2
        )
    return model


def _optimizer(model: Any, arguments: Any, head_rate: float) -> tuple[Any, dict[str, Any]]:
    """Trainer's own choice of optimizer, with a rate of its own for the head."""
    groups: dict[tuple[bool, bool], list[torch.nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            groups.setdefault(("backbone." not in name, parameter.dim() > 1), []).append(parameter)
    kind, options = Trainer.get_optimizer_cls_and_kwargs(arguments, model)
    options["params"] = [
        {
            "params": parameters,
            "lr": head_rate if in_head else arguments.learning_rate,
            "weight_decay": arguments.weight_decay if decays else 0.0,
        }
        for (in_head, decays), parameters in groups.items()
    ]
    return kind, options


def build_trainer(recipe: Recipe, arguments: Any) -> tuple[Trainer, RunData]:
    if recipe.streaming and arguments.max_steps < 1:
        raise ValueError("--streaming needs --max-steps, since a stream has no length")
    if arguments.label_smoothing_factor:
        raise ValueError("--label-smoothing-factor would replace the loss with one over tokens; use `soft` labels")
    with arguments.main_process_first(desc="encoding"):  # the other ranks then find the rows in the cache
        data = RunData(recipe)
        processor = _processor(recipe, data)
        set_seed(arguments.seed)
        model = _model(recipe, processor)
        readers = arguments.world_size * max(1, arguments.dataloader_num_workers)
        rows = data.training_rows(processor, arguments.seed, arguments.device.type == "cpu", readers)
        data.check_held_out(processor)
        validation = None if arguments.eval_strategy == "no" else data.validation_rows(processor)

    arguments.learning_rate = recipe.learning_rate or default_learning_rate(
        recipe, model.config.text_config.hidden_size
    )
    if recipe.epochs is None and not recipe.streaming:
        rows_a_step = arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
        arguments.num_train_epochs = default_epochs(len(rows) / rows_a_step, recipe.backbone == TINY)
    arguments.accelerator_config.dispatch_batches = False  # each rank packs its own rows, of its own lengths
    if arguments.device.type == "cuda" and arguments.dataloader_pin_memory:
        arguments.accelerator_config.non_blocking = True
    static = arguments.torch_compile or model.verdict.path.name == "flex"
    collator = JevCollator(
        processor,
        recipe.shuffle_options,
        recipe.teacher_mix,
        max_options=recipe.max_options,
        pad_to_multiple_of=(data.budget or 128) if static else 1,
        seed=arguments.seed,
    )
    trainer = Trainer(
        model,
        arguments,
        data_collator=collator,
        callbacks=[collator],
        processing_class=processor,
        train_dataset=rows,
        eval_dataset=validation,
        compute_metrics=compute_metrics,
        optimizer_cls_and_kwargs=_optimizer(
            model, arguments, recipe.head_learning_rate or 10 * min(arguments.learning_rate, 1e-4)
        ),
    )
    adjust_fsdp(trainer)
    return trainer, data
