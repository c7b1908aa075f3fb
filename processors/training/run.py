"""`train`: a whole run, which trains, calibrates, evaluates, and puts the model in place."""

import math
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from huggingface_hub import create_repo, upload_folder
from transformers import Trainer, TrainerCallback, TrainingArguments

from jev_dataset.errors import setting
from jev_dataset.io.outputs import PathLike, refuse_overwrite
from jev_dataset.loading import Data

from ..encoding.jev import JevProcessor
from ..evaluation.card import RunRecord
from .closing import finish
from .data import RunData
from .defaults import SOFTENING
from .progress import calm
from .recipe import Recipe, make_recipe
from .result import Run
from .setup import Start, build_trainer, make_start
from .sharding import resuming_on_cpu_ranks

_STAGING, _FROZEN = ".model.partial", ".frozen.partial"


def _check_output(recipe: Recipe, folder: Path) -> None:
    inputs = [recipe.start, *(source.data for source in recipe.sources)]
    refuse_overwrite(folder, [path for path in inputs if isinstance(path, str | os.PathLike)])
    names = os.listdir(folder) if folder.exists() else []
    if JevProcessor.file_name not in names and any(not name.startswith(("checkpoint-", "runs", ".")) for name in names):
        advice = f"choose another {setting('output_dir')}"
        raise FileExistsError(f"{folder} holds files that are not from a training run; {advice}")


def _checkpoint(arguments: TrainingArguments) -> str | None:
    """The checkpoint to resume from. "last" passes over one that a kill left unfinished."""
    asked = arguments.resume_from_checkpoint
    if str(asked).lower() not in ("last", "true"):
        return None if str(asked).lower() in ("none", "false") else asked
    finished = [
        path.parent
        for path in Path(arguments.output_dir).glob("checkpoint-*/trainer_state.json")
        if path.stat().st_size
    ]
    return str(max(finished, key=lambda path: int(path.name.split("-")[1]))) if finished else None


def _record(recipe: Recipe, data: RunData, start: Start) -> RunRecord:
    return RunRecord(
        backbone=recipe.start,
        data=[source.name for source in data.sources],
        processor=asdict(start.processor.settings),
        steps=0,
        epochs=0.0,
        learning_rate=0.0,
        token_budget=None,
        seconds=0.0,
        losses=[],
        temperatures={},
        split=None,
        metrics=None,
        frozen=None,
    )


def _save(start: Start, folder: Path, arguments: TrainingArguments) -> None:
    if arguments.should_save:
        start.model.save_pretrained(folder)
        start.processor.save_pretrained(folder)


def _fine_tune(trainer: Trainer, recipe: Recipe, data: RunData, staging: Path, record: RunRecord) -> None:
    """Train, save the model into `staging`, and note the run's figures in `record`."""
    arguments = recipe.arguments
    with resuming_on_cpu_ranks(arguments):
        output = trainer.train(resume_from_checkpoint=_checkpoint(arguments))
    if trainer.is_fsdp_enabled:
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    push, arguments.push_to_hub = arguments.push_to_hub, False  # the model is pushed once it is calibrated
    trainer.save_model(str(staging))
    arguments.push_to_hub = push
    trainer.accelerator.wait_for_everyone()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    record["steps"], record["epochs"] = output.global_step, trainer.state.epoch
    record["learning_rate"], record["seconds"] = arguments.learning_rate, output.metrics["train_runtime"]
    record["token_budget"] = data.budget if recipe.packing else None
    record["losses"] = [loss if math.isfinite(loss) else None for loss in losses]


def _fit(recipe: Recipe, data: RunData, callbacks: Sequence[TrainerCallback], folder: Path) -> RunRecord:
    """Save the trained model in the staging folder, and a bi-encoder's frozen fit beside it."""
    arguments, began = recipe.arguments, time.monotonic()
    start = make_start(recipe, data)
    record = _record(recipe, data, start)
    if arguments.should_save:
        for name in (_STAGING, _FROZEN):
            shutil.rmtree(folder / name, ignore_errors=True)
    asks_for_steps = arguments.max_steps > 0 or "num_train_epochs" in recipe.given
    if recipe.freeze_backbone and start.fit and start.fit.covered == 1 and not asks_for_steps:
        _save(start, folder / _STAGING, arguments)
        record["seconds"] = time.monotonic() - began
        return record
    if start.fit and start.fit.pairs:
        _save(start, folder / _FROZEN, arguments)
        if not (recipe.freeze_backbone or recipe.init_from):
            start.model.head.table.data *= SOFTENING
    _fine_tune(build_trainer(recipe, data, start, callbacks), recipe, data, folder / _STAGING, record)
    return record


def _move_in(staging: Path, folder: Path) -> None:
    """Nothing loads without a config, so the old one goes first and the new one comes last."""
    for pattern in ("config.json", "adapter_*", "model*.safetensors*", "tokenizer*.json", "vocab.json"):
        for stale in folder.glob(pattern):
            stale.unlink()
    for path in sorted(staging.iterdir(), key=lambda path: path.name.endswith("config.json")):
        os.replace(path, folder / path.name)
    staging.rmdir()


def _push(folder: Path, arguments: TrainingArguments) -> None:
    name, token = arguments.hub_model_id or folder.absolute().name, arguments.hub_token
    repo = create_repo(name, token=token, private=arguments.hub_private_repo, exist_ok=True).repo_id
    upload_folder(repo_id=repo, folder_path=folder, token=token, ignore_patterns=["checkpoint-*", "runs/*"])


def train(
    data: Data | None = None,
    backbone: PathLike | None = None,
    output_dir: PathLike | None = None,
    *,
    source: Sequence[Data | Mapping[str, Data | float]] = (),
    args: TrainingArguments | None = None,
    callbacks: Sequence[TrainerCallback] = (),
    **settings: Any,
) -> Run | None:
    """Train a decision model, fit a temperature on the validation split, and score it on the test split.

    Args:
        data: Records with a train split, or the folder that `encode` wrote.
        backbone: A Hub id, a folder, or "tiny". To go on from a trained model, give `init_from` in its place.
        source: More sources. Each is data, or a dict with `data`, and optionally `weight` and `teacher_mix`.
        args: Used as they are, so none of our defaults for the rate, the epochs or the batch size applies.
        callbacks: For `Trainer`.
        settings: The flags of `jev-dataset train` as keywords, and any field of `TrainingArguments`.
            docs/training.md describes them.

    Returns:
        The run, with its `predictor` and its `evaluation`. With several processes, all but the first get None.

    >>> run = processors.train("data", backbone="tiny", tokenizer="bytes", output_dir="out", max_steps=3)
    >>> run.record["steps"], run.evaluation.summary["questions"]
    (3, 48)
    """
    recipe = make_recipe(data, source, args, backbone=backbone, output_dir=output_dir, **settings)
    arguments, folder = recipe.arguments, Path(recipe.arguments.output_dir)
    _check_output(recipe, folder)
    run_data = RunData(recipe)
    with calm(arguments, any(each.is_large for each in run_data.sources)):
        record = _fit(recipe, run_data, callbacks, folder)
        if arguments.process_index != 0:
            return None
        (folder / _STAGING / "training_args.bin").unlink(missing_ok=True)  # a pickle, which nothing here reads
        run, kept = finish(folder / _STAGING, folder / _FROZEN, recipe, run_data, record)
    _move_in(kept, folder)
    for name in (_STAGING, _FROZEN):
        shutil.rmtree(folder / name, ignore_errors=True)
    if arguments.push_to_hub:
        _push(folder, arguments)
    return run
