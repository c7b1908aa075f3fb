"""A whole run: train, calibrate, evaluate, and put the model in place."""

import math
import os
import shutil
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jev_dataset import JevError, JevWarning
from jev_dataset.outputs import refuse_overwrite

from ..encoding.jev import JevProcessor
from ..evaluation.calibration import COLLAPSED, fit_temperatures, has_collapsed
from ..evaluation.summary import SummaryOptions, summarise
from ..prediction import Predictor
from ..saved import store_run, store_temperatures
from ..scoring import save_frequencies, score_model
from .data import RunData
from .recipe import Recipe
from .setup import build_trainer

_STAGING = ".model.partial"


def _check_output(recipe: Recipe, folder: Path) -> None:
    inputs = [recipe.backbone, recipe.init_from, *(source.data for source in recipe.sources)]
    refuse_overwrite(folder, [path for path in inputs if isinstance(path, str)])
    names = os.listdir(folder) if folder.exists() else []
    if JevProcessor.file_name not in names and any(not name.startswith(("checkpoint-", "runs", ".")) for name in names):
        raise FileExistsError(f"{folder} holds files that are not from a training run; choose another --output-dir")


def _checkpoint(arguments: Any) -> str | None:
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


def _score(predictor: Predictor, data: RunData, split: str, frequencies: Any) -> Any:
    if (records := data.records(split)) is None:
        return None
    try:
        return score_model(predictor, records, frequencies, f"Scoring {split}")
    except JevError as error:  # the model is trained; a fault in held-out data must not cost it
        warnings.warn(f"The {split} split was not scored: {error}", JevWarning, stacklevel=2)
        return None


def _finish(folder: Path, recipe: Recipe, data: RunData, device: str) -> dict[str, Any]:
    """Calibrate and evaluate the model as it was saved, so that the figures are those of what will be served."""
    options = {
        key: value for key, value in recipe.model_options.items() if key in ("trust_remote_code", "attn_implementation")
    }
    predictor, frequencies = Predictor.from_pretrained(folder, device, **options), data.frequencies()
    save_frequencies(frequencies, folder)
    scores = _score(predictor, data, "validation", frequencies)
    temperatures = fit_temperatures(scores[0]) if scores else {}
    store_temperatures(folder, predictor.model.config, temperatures)
    result: dict[str, Any] = {"temperatures": temperatures, "split": "validation" if scores else None, "metrics": None}
    split = recipe.eval_split or "test"
    if split != "validation" and (held_out := _score(predictor, data, split, frequencies)):
        scores, result["split"] = held_out, split
    if scores:
        calibrated = scores[0].tempered(temperatures)
        result["metrics"] = summarise(calibrated, scores[1], SummaryOptions())
        if has_collapsed(calibrated, scores[1]):
            warnings.warn(COLLAPSED, JevWarning, stacklevel=2)
    return result


def _move_in(staging: Path, folder: Path) -> None:
    """Nothing loads without a config, so the old one goes first and the new one comes last."""
    for pattern in ("config.json", "adapter_*", "model*.safetensors*", "tokenizer*.json", "vocab.json"):
        for stale in folder.glob(pattern):
            stale.unlink()
    for path in sorted(staging.iterdir(), key=lambda path: path.name.endswith("config.json")):
        os.replace(path, folder / path.name)
    staging.rmdir()


def train(recipe: Recipe, arguments: Any) -> dict[str, Any] | None:
    """Returns what the run did and how well; None on every process but the first."""
    folder = Path(arguments.output_dir)
    _check_output(recipe, folder)
    trainer, data = build_trainer(recipe, arguments)
    staging = folder / _STAGING
    if arguments.should_save:
        shutil.rmtree(staging, ignore_errors=True)
    output = trainer.train(resume_from_checkpoint=_checkpoint(arguments))
    if trainer.is_fsdp_enabled:
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    push, arguments.push_to_hub = arguments.push_to_hub, False  # the model is pushed once it is calibrated
    trainer.save_model(str(staging))
    trainer.accelerator.wait_for_everyone()
    if not trainer.is_world_process_zero():
        return None
    (staging / "training_args.bin").unlink(missing_ok=True)  # a pickle, which nothing here reads
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    result = {
        "backbone": recipe.init_from or recipe.backbone,
        "data": [source.name for source in data.sources],
        "processor": asdict(trainer.processing_class.settings),
        "steps": output.global_step,
        "epochs": trainer.state.epoch,
        "learning_rate": arguments.learning_rate,
        "token_budget": data.budget if recipe.packing else None,
        "seconds": output.metrics["train_runtime"],
        "losses": [loss if math.isfinite(loss) else None for loss in losses],
    }
    hub_id = getattr(trainer, "hub_model_id", None)
    del trainer
    result.update(_finish(staging, recipe, data, str(arguments.device)))
    store_run(staging, result)
    _move_in(staging, folder)
    if push:
        from huggingface_hub import upload_folder

        upload_folder(
            repo_id=str(hub_id),
            folder_path=folder,
            token=arguments.hub_token,
            ignore_patterns=["checkpoint-*", "runs/*"],
        )
    return {**result, "output_dir": str(folder)}
