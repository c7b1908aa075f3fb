"""`train`: a whole run, which trains, calibrates, evaluates, and puts the model in place."""

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from huggingface_hub import upload_folder
from transformers import Trainer, TrainerCallback, TrainingArguments

from jev_dataset.errors import JevError, setting, warn
from jev_dataset.example import example_records
from jev_dataset.io.outputs import PathLike, refuse_overwrite
from jev_dataset.loading import Data

from ..encoding.frequencies import Frequencies, save_frequencies
from ..encoding.jev import JevProcessor
from ..evaluation.calibration import fit_temperatures, warn_of_collapse
from ..evaluation.card import RunRecord, store_run, store_temperatures
from ..evaluation.evaluate import Evaluation
from ..evaluation.scored import Scored
from ..evaluation.scoring import score_model
from ..evaluation.summary import SummaryOptions, summarise
from ..inference.predictor import Predictor
from .data import RunData
from .progress import calm
from .recipe import Recipe, make_recipe
from .result import EXAMPLE_MESSAGE, Run
from .setup import build_trainer
from .sharding import resuming_on_cpu_ranks

_STAGING = ".model.partial"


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


def _fit(trainer: Trainer, recipe: Recipe, data: RunData, staging: Path) -> RunRecord:
    """Train, and save the model into `staging`."""
    arguments = recipe.arguments
    if arguments.should_save:
        shutil.rmtree(staging, ignore_errors=True)
    with resuming_on_cpu_ranks(arguments):
        output = trainer.train(resume_from_checkpoint=_checkpoint(arguments))
    if trainer.is_fsdp_enabled:
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    push, arguments.push_to_hub = arguments.push_to_hub, False  # the model is pushed once it is calibrated
    trainer.save_model(str(staging))
    arguments.push_to_hub = push
    trainer.accelerator.wait_for_everyone()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return RunRecord(
        backbone=recipe.start,
        data=[source.name for source in data.sources],
        processor=asdict(trainer.processing_class.settings),
        steps=output.global_step,
        epochs=trainer.state.epoch,
        learning_rate=arguments.learning_rate,
        token_budget=data.budget if recipe.packing else None,
        seconds=output.metrics["train_runtime"],
        losses=[loss if math.isfinite(loss) else None for loss in losses],
        temperatures={},
        split=None,
        metrics=None,
    )


def _score(predictor: Predictor, data: RunData, split: str, frequencies: Frequencies) -> tuple[Scored, Scored] | None:
    if (records := data.records(split)) is None:
        return None
    try:
        return score_model(predictor, records, frequencies, f"Scoring {split}")
    except JevError as error:  # the model is trained; a fault in held-out data must not cost it
        warn(f"The {split} split was not scored: {error}")
        return None


def _finish(folder: Path, recipe: Recipe, data: RunData, record: RunRecord) -> Run:
    """Calibrate and evaluate the model as it was saved, so that the figures are those of what will be served."""
    options = {
        key: value for key, value in recipe.loading.items() if key in ("trust_remote_code", "attn_implementation")
    }
    predictor = Predictor.from_pretrained(folder, str(recipe.arguments.device), **options)
    run, frequencies = Run(recipe.arguments.output_dir, predictor, None, record), data.frequencies()
    predictor.model.name_or_path, predictor.name = run.output_dir, Path(run.output_dir).resolve().name
    save_frequencies(frequencies, folder)
    split, scores = "validation", _score(predictor, data, "validation", frequencies)
    record["temperatures"] = predictor.model.config.temperatures = fit_temperatures(scores[0]) if scores else {}
    store_temperatures(folder, predictor.model.config, record["temperatures"])
    wanted = recipe.eval_split or "test"
    if wanted != split and (held_out := _score(predictor, data, wanted, frequencies)):
        split, scores = wanted, held_out
    if scores:
        calibrated, baseline = scores[0].tempered(record["temperatures"]), scores[1]
        summary = summarise(calibrated, baseline, SummaryOptions())
        record["split"], record["metrics"] = split, summary
        run.evaluation = Evaluation(f"{predictor.name} on the {split} split", summary, calibrated, data.records(split))
        warn_of_collapse(calibrated, baseline)
    if recipe.example:
        run.example = predictor({**example_records()["test"][0], "state": EXAMPLE_MESSAGE})
    store_run(folder, record)
    return run


def _move_in(staging: Path, folder: Path) -> None:
    """Nothing loads without a config, so the old one goes first and the new one comes last."""
    for pattern in ("config.json", "adapter_*", "model*.safetensors*", "tokenizer*.json", "vocab.json"):
        for stale in folder.glob(pattern):
            stale.unlink()
    for path in sorted(staging.iterdir(), key=lambda path: path.name.endswith("config.json")):
        os.replace(path, folder / path.name)
    staging.rmdir()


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
    run_data, staging = RunData(recipe), folder / _STAGING
    with calm(arguments, any(each.is_large for each in run_data.sources)):
        trainer = build_trainer(recipe, run_data, callbacks)
        record, hub_id = _fit(trainer, recipe, run_data, staging), getattr(trainer, "hub_model_id", None)
        if not trainer.is_world_process_zero():
            return None
        del trainer
        (staging / "training_args.bin").unlink(missing_ok=True)  # a pickle, which nothing here reads
        run = _finish(staging, recipe, run_data, record)
    _move_in(staging, folder)
    if arguments.push_to_hub:
        ignored = ["checkpoint-*", "runs/*"]
        upload_folder(repo_id=str(hub_id), folder_path=folder, token=arguments.hub_token, ignore_patterns=ignored)
    return run
