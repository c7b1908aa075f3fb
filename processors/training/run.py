"""`train`: a whole run, which trains, calibrates, evaluates, and puts the model in place."""

import contextlib
import gc
import math
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

from jev_dataset.corpus.sources import Described
from jev_dataset.display import note
from jev_dataset.errors import setting, warn
from jev_dataset.io.outputs import PathLike, writing
from jev_dataset.reader import Data

from ..evaluation.calibration import RunRecord
from ..preparing import TINY
from .callbacks import Publisher, quiet_libraries
from .checkpoints import Identity
from .closing import Closing
from .data import RunData
from .folder import STAGING, claimed, find_checkpoint, stored_identity
from .options import with_run_options
from .plan import Plan
from .recipe import Recipe, make_recipe
from .result import Run
from .setup import build_trainer, start_run

_EARLY_STEPS = 100
_SMALLEST_BUDGET = 128


def _record(plan: Plan) -> RunRecord:
    return RunRecord(
        backbone=plan.recipe.start,
        base_model=plan.recipe.start
        if plan.recipe.backbone != TINY and not os.path.exists(plan.recipe.start)
        else None,
        data=[source.name for source in plan.data.sources],
        data_commits=plan.data.commits,
        processor=asdict(plan.processor.settings),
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
        questions=None,
        untrained=None,
        held_out=None,
    )


def _fine_tune(trainer: Trainer, plan: Plan, staging: Path, record: RunRecord) -> None:
    """Train, save the model into `staging`, and note the run's figures in `record`."""
    recipe = plan.recipe
    data = plan.data
    arguments = plan.arguments
    checkpoint = find_checkpoint(plan.arguments)
    trainer.add_callback(identity := Identity(plan))
    if checkpoint:
        identity.check(checkpoint)
    output = trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if trainer.is_fsdp_enabled:
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model(str(staging))
    trainer.accelerator.wait_for_everyone()
    if recipe.early_stopping and output.global_step < trainer.state.max_steps and arguments.process_index == 0:
        note(f"Stopped early at step {output.global_step:,}, and kept the best checkpoint.")
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    record["steps"] = output.global_step
    record["epochs"] = trainer.state.epoch
    record["learning_rate"] = arguments.learning_rate
    record["seconds"] = output.metrics["train_runtime"]
    record["token_budget"] = data.budget if recipe.packing else None
    record["losses"] = [loss if math.isfinite(loss) else None for loss in losses]


class _TooManyTokens(Exception):
    """The device ran out of memory early in a run, which may start again with smaller packs."""


def _fit(recipe: Recipe, data: RunData, callbacks: Sequence[TrainerCallback], folder: Path) -> tuple[Plan, RunRecord]:
    """Stage the trained model."""
    began = time.monotonic()
    plan, model = start_run(recipe, data)
    record = _record(plan)
    stopping = [EarlyStoppingCallback(recipe.early_stopping)] if recipe.early_stopping else []

    def fine_tune(of_plan: Sequence[TrainerCallback]) -> None:
        trainer = build_trainer(plan, model, [*callbacks, *of_plan, *stopping])
        try:
            _fine_tune(trainer, plan, folder / STAGING, record)
        except torch.OutOfMemoryError as error:
            is_open = (
                recipe.token_budget is None and plan.arguments.world_size == 1 and not find_checkpoint(plan.arguments)
            )
            if is_open and trainer.state.global_step < _EARLY_STEPS and (data.budget or 0) >= 2 * _SMALLEST_BUDGET:
                raise _TooManyTokens from None
            advice = f"lower {setting('token_budget')}, or try {setting('gradient_checkpointing')}"
            raise OSError(f"the device ran out of memory; {advice}") from error

    plan.train(model, fine_tune)
    record["seconds"] = record["seconds"] or time.monotonic() - began
    return plan, record


def _release_memory() -> None:
    """Free the memory of a finished attempt.

    The trainer's objects refer to each other, so its model and optimizer wait for the collector.
    """
    gc.collect()
    torch.cuda.empty_cache()


@with_run_options
def train(
    data: Data | None = None,
    backbone: PathLike | None = None,
    output_dir: PathLike | None = None,
    *,
    source: Sequence[Described] = (),
    args: TrainingArguments | None = None,
    callbacks: Sequence[TrainerCallback] = (),
    **settings: object,
) -> Run | None:
    """Train a decision model, fit a temperature on the validation split, and score it on the test split.

    Args:
        data: Records with a train split, a table with `questions=`, or the folder that `encode` wrote. Of a single
            table, a part is held out to calibrate and score on. A question trains on its labels, and else on its
            teacher. A sentence encoder learns a choice that has neither from the texts alone.
        backbone: A Hub id, a folder, or "tiny". To go on from a trained model, give `init_from` in its place.
        source: More sources. Each is as for `jev_dataset.mix`, and may also have `weight` and `teacher_mix`.
        args: Used as they are, so none of our defaults for the rate, the epochs or the batch size applies.
        callbacks: For `Trainer`.
        settings: Those below, those for reading, encoding and loading, and any field of `TrainingArguments`.

    Returns:
        The run, with its `predictor` and its `evaluation`. With several processes, all but the first get None.

    >>> run = processors.train("data", backbone="tiny", tokenizer="bytes", output_dir="out", max_steps=3)
    >>> run.record["steps"], run.evaluation.summary["questions"]
    (3, 48)
    """
    recipe = make_recipe(data, source, args, {"backbone": backbone, "output_dir": output_dir, **settings})
    arguments = recipe.arguments
    with claimed(recipe) as folder, contextlib.ExitStack() as stack:
        resumed = stored_identity(find_checkpoint(arguments))
        run_data = RunData(recipe, resumed.get("data_commits", ()))
        publisher = Publisher(recipe)
        stack.callback(publisher.wait)
        staged = None
        run_data.budget = recipe.token_budget or resumed.get("token_budget")
        with quiet_libraries(arguments, any(source.is_large for source in run_data.sources)), writing(folder):
            while staged is None:
                try:
                    staged = _fit(recipe, run_data, [*callbacks, publisher], folder)
                except _TooManyTokens:
                    tokens = run_data.budget or 0
                    warn(f"The device ran out of memory with packs of {tokens:,} tokens. Starting again with half.")
                    run_data.budget = tokens // 2
                _release_memory()
            if arguments.process_index != 0:
                return None
            plan, record = staged
            with Closing(folder, recipe, run_data, record) as closing:
                predictor, scores = plan.finish(closing)
            run = closing.run(predictor, scores)
        publisher.publish(folder, run.predictor, run.record)
    return run
