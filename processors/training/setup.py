"""Builds a run's processor, model and stock `Trainer`."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from transformers import (
    AutoModel,
    LlamaConfig,
    PreTrainedModel,
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from jev_dataset.display import note
from jev_dataset.errors import pick, setting, warn
from jev_dataset.records.record import Split

from ..artifacts.folder import Artifacts
from ..backbones import Kind, UnsupportedBackbone, kind_of
from ..collator import JevCollator
from ..evaluation.metrics import compute_metrics
from ..methods import METHODS
from ..model import PackedDecisionModel
from ..modeling.loading import has_quick_bf16
from ..modeling.recording import Recorder
from ..options import EncodingOptions, Loading
from ..preparing import TINY, EncodedFolder, processor_for
from ..processor import JevProcessor, ProcessorOptions
from ..tuning import add_lora, load_model
from .callbacks import ProgressBar, is_verbose
from .checkpoints import stored_layout
from .data import RunData
from .devices import adjust_fsdp, tokens_that_fit
from .folder import find_checkpoint
from .plan import Choice, Plan
from .recipe import Recipe


def tiny_backbone(processor: JevProcessor, options: Mapping[str, object]) -> PreTrainedModel:
    config = LlamaConfig(
        vocab_size=processor.vocab_size,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=processor.settings.max_len,
        bos_token_id=processor.bos_token_id,
        eos_token_id=None,
    )
    return AutoModel.from_config(config, **options)


def _processor(recipe: Recipe, data: RunData, stored: EncodedFolder | None, encoding: EncodingOptions) -> JevProcessor:
    options: ProcessorOptions = {**recipe.hub.keywords(), **encoding}
    if recipe.init_from:
        return JevProcessor.from_pretrained(recipe.init_from, **options)
    if stored and recipe.backbone == TINY and (recipe.tokenizer or "bpe").startswith("bpe"):
        if recipe.tokenizer and "tokenizer" not in stored.manifest:
            warn(f"{stored.folder} keeps the tokenizer that it was encoded with; {setting('tokenizer')} is not used.")
        elif recipe.tokenizer and recipe.tokenizer != stored.manifest["tokenizer"]:
            encoded_with = setting("tokenizer", stored.manifest["tokenizer"] or "bytes")
            raise ValueError(f"{stored.folder} was encoded with {encoded_with}; encode it again, or leave that out")
        return JevProcessor.from_pretrained(stored.shards[0], **encoding)
    if stored and stored.prompt and not options.keys() & {"query_prompt", "document_prompt"}:
        options["prompt"] = stored.prompt
    readers = [source.reader for source in data.sources if not source.stored]
    return processor_for(recipe.start, readers, recipe.tokenizer, options)


def _set_dropout(backbone: torch.nn.Module, rate: float) -> None:
    for module in backbone.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = rate
        elif isinstance(getattr(module, "attention_dropout", None), float):
            vars(module)["attention_dropout"] = rate


def _model(recipe: Recipe, processor: JevProcessor) -> PackedDecisionModel:
    if recipe.init_from:
        model = load_model(
            recipe.init_from, processor, Loading(recipe.hub, {"dtype": torch.float32, **recipe.loading.weights})
        )
        if model.recorder.artifacts.policy.temperatures and recipe.arguments.process_index == 0:
            note(
                "The old temperature and thresholds do not suit new weights, so they are dropped. A validation split, "
                "or `calibrate` on fresh labels, fits them again."
            )
        model.name_or_path = recipe.init_from
    elif recipe.backbone == TINY:
        model = PackedDecisionModel.from_backbone(tiny_backbone(processor, recipe.loading.weights), processor)
    else:
        model = PackedDecisionModel.from_backbone(recipe.start, processor, **recipe.loading.keywords())
    model.check_processor(processor)
    _set_dropout(model.backbone, recipe.dropout)
    return model


def _choices(recipe: Recipe, data: RunData) -> Iterator[Choice]:
    """Yield the layouts that suit the run, the best first."""
    if recipe.backbone == TINY or kind_of(recipe.start, recipe.hub) is Kind.DECISION_MODEL:
        yield Choice(None, "it suits this backbone")
    samples = [source.sample() for source in data.sources]
    yield from filter(None, (method.plan_class().suggest(recipe, samples) for method in METHODS))


def _processor_and_model(recipe: Recipe, data: RunData) -> tuple[JevProcessor, PackedDecisionModel]:
    """Make the run's processor and model.

    Where the layout is left open, it is the first of the choices that the backbone proves able to take.
    """
    stored = next((source.stored for source in data.sources if source.stored), None)
    options: EncodingOptions = {
        **stored_layout(find_checkpoint(recipe.arguments)),
        **pick(EncodingOptions, stored.settings if stored else {}),
        **recipe.encoding,
    }
    is_open = "option_layout" not in options and not recipe.init_from
    for layout, reason, may_fail in _choices(recipe, data) if is_open else [Choice(None, "")]:
        try:
            processor = _processor(recipe, data, stored, {**options, "option_layout": layout} if layout else options)
            set_seed(recipe.arguments.seed)
            model = _model(recipe, processor)
        except UnsupportedBackbone:
            if may_fail:
                continue
            raise
        if reason and recipe.arguments.process_index == 0:
            note(f"The layout is {processor.option_layout}, since {reason} ({setting('option_layout')}).")
        return processor, model
    raise UnsupportedBackbone(f"no layout suits {recipe.start}")


def _choose_arithmetic(plan: Plan, model: PackedDecisionModel) -> None:
    arguments = plan.arguments
    recipe = plan.recipe
    is_open = not {"bf16", "fp16"} & recipe.given and arguments.mixed_precision == "no" and not arguments.fsdp
    on_cpu = arguments.device.type == "cpu" and has_quick_bf16(model.config.text_config.get_text_config().hidden_size)
    on_gpu = arguments.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if is_open and (on_cpu or on_gpu):
        plan.arguments = dataclasses.replace(arguments, bf16=True)
        plan.say("Training multiplies in bf16, which this device does natively; the weights stay as they are", "bf16")


def _trainable(recipe: Recipe, model: PackedDecisionModel, processor: JevProcessor) -> PackedDecisionModel:
    if recipe.lora_rank:
        return add_lora(model, processor, recipe.lora_rank, recipe.hub.revision)
    if recipe.freeze_backbone:
        model.backbone.requires_grad_(False)
    elif model.backbone.dtype != torch.float32:
        warn(f"Small updates are lost in 16-bit weights. Use {setting('bf16')}, which keeps fp32 master weights.")
    return model


def _optimizer(
    model: PackedDecisionModel, arguments: TrainingArguments, head_rate: float
) -> tuple[type, dict[str, Any]]:
    """Return trainer's own choice of optimizer, with a rate of its own for the head."""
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


def _settle(plan: Plan, model: PackedDecisionModel, packs: Split) -> float:
    """Fill in the arguments that the user left open, and say what was chosen. Returns the head's learning rate."""
    arguments = plan.arguments
    recipe = plan.recipe
    data = plan.data
    if recipe.packing and recipe.token_budget is None:
        plan.say(f"A pack holds up to {data.budget:,} tokens", "token_budget")
    if "num_train_epochs" not in recipe.given and arguments.max_steps < 1:
        packs_a_step = arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
        arguments.num_train_epochs = epochs = plan.epochs(len(packs) / packs_a_step)
        plan.say(f"Training for {epochs} epoch{'s' * (epochs > 1)}", "num_train_epochs")
    if "learning_rate" not in recipe.given:
        arguments.learning_rate = (
            1e-3
            if recipe.backbone == TINY
            else 3e-4
            if recipe.lora_rank
            else plan.learning_rate(model.config.text_config.get_text_config())
        )
        plan.say(f"The backbone's learning rate is {arguments.learning_rate:.2g}", "learning_rate")
    head_rate = recipe.head_learning_rate
    if head_rate is None:
        head_rate = plan.head_learning_rate()
    if recipe.head_learning_rate is None and list(model.head.parameters()):
        plan.say(f"The head's learning rate is {head_rate:.2g}", "head_learning_rate")
    arguments.remove_unused_columns = False  # the collator reads the columns that this run has added
    arguments.accelerator_config.dispatch_batches = False  # each rank has packs of its own lengths
    if arguments.device.type == "cuda" and arguments.dataloader_pin_memory:
        arguments.accelerator_config.non_blocking = True
    return head_rate


def _show_one_bar(trainer: Trainer, recipe: Recipe) -> None:
    for callback in list(trainer.callback_handler.callbacks):
        if type(callback) in (PrinterCallback, ProgressCallback) or type(callback).__name__.startswith("NotebookProg"):
            trainer.remove_callback(callback)
    trainer.add_callback(ProgressBar(hidden="disable_tqdm" in recipe.given and recipe.arguments.disable_tqdm))


def start_run(recipe: Recipe, data: RunData) -> tuple[Plan, PackedDecisionModel]:
    with recipe.arguments.main_process_first(desc="encoding"):  # the other ranks then find the sequences in the cache
        processor, model = _processor_and_model(recipe, data)
        plan = processor.method.plan_class()(recipe, data, processor)
        data.check_held_out(processor)
    trained_on = model.recorder.trained_on | data.training_states()
    model.recorder = Recorder(Artifacts(questions=data.question_set(), trained_on=trained_on))
    _choose_arithmetic(plan, model)
    plan.prepare(model)
    return plan, _trainable(recipe, model, processor)


def _budget(plan: Plan, ceiling: int, sample: pa.Table, lengths: np.ndarray) -> int:
    """Return the plan's budget. It may pass the ceiling by a half to fill its packs, so on a GPU it aims lower."""
    return plan.budget(sample, lengths, ceiling if plan.arguments.device.type == "cpu" else ceiling * 2 // 3)


def build_trainer(plan: Plan, model: PackedDecisionModel, callbacks: Sequence[TrainerCallback]) -> Trainer:
    arguments = plan.arguments
    recipe = plan.recipe
    data = plan.data
    processor = plan.processor
    budget = partial(_budget, plan, tokens_that_fit(model, arguments))
    with arguments.main_process_first(desc="packing"):
        packs = data.for_training(processor, plan.sequences, budget)
        validation = None if arguments.eval_strategy == "no" else data.for_validation(processor)
    head_rate = _settle(plan, model, packs)
    arguments.ignore_data_skip |= bool(data.stream and data.stream.is_resumed)
    static = arguments.torch_compile or model.verdict.path.needs_static_shapes
    collator = JevCollator(
        processor,
        recipe.shuffle_options and plan.shuffles_options,
        data.teacher_mix,
        max_options=recipe.max_options,
        drop_tokens=plan.drop_tokens or 0.0,
        pad_to_multiple_of=(data.budget or 128) if static else 1,
        seed=arguments.seed,
    )
    trainer = Trainer(
        model,
        arguments,
        data_collator=collator,
        callbacks=[collator, *filter(None, [data.stream]), *callbacks],
        processing_class=processor,
        train_dataset=packs,
        eval_dataset=validation,
        compute_metrics=compute_metrics,
        optimizer_cls_and_kwargs=_optimizer(model, arguments, head_rate),
    )
    if not is_verbose(arguments):
        _show_one_bar(trainer, recipe)
    adjust_fsdp(trainer)
    return trainer
