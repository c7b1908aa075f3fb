"""A checkpoint knows its run's data and settings, and only that run resumes from it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from jev_dataset.errors import setting, warn
from jev_dataset.records.values import JsonObject

from ..backbones.files import public_name
from ..model import PackedDecisionModel
from ..options import EncodingOptions, Loading
from ..processor import JevProcessor
from .plan import Plan

_FILE = "jev_checkpoint.json"
# The length of a run and its output folder are not among these.
_OF_RECIPE = "streaming packing shuffle_options max_options lora_rank freeze_backbone dropout head_learning_rate"
_OF_ARGUMENTS = (
    "seed data_seed learning_rate weight_decay optim lr_scheduler_type adam_beta1 adam_beta2 max_grad_norm "
    "per_device_train_batch_size gradient_accumulation_steps world_size"
)


def find_checkpoint(arguments: TrainingArguments) -> Path | None:
    """Return the checkpoint to resume from. "last" is the newest that a kill did not leave unfinished."""
    asked = arguments.resume_from_checkpoint
    if str(asked).lower() not in ("last", "true"):
        return None if str(asked).lower() in ("none", "false") else Path(asked)
    states = [
        path for path in Path(arguments.output_dir).glob("checkpoint-*/trainer_state.json") if path.stat().st_size
    ]
    if not states:
        return None
    newest = max(states, key=lambda path: path.stat().st_mtime_ns).parent
    same_run = [path.parent for path in states if stored_identity(path.parent) == stored_identity(newest)]
    return max(same_run, key=lambda path: int(path.name.split("-")[1]))


def stored_identity(checkpoint: Path | None) -> dict[str, Any]:
    """Return what a checkpoint says of its run. It is empty if there is no checkpoint, or that says nothing."""
    return json.loads((checkpoint / _FILE).read_bytes()) if checkpoint and (checkpoint / _FILE).exists() else {}


def stored_layout(checkpoint: Path | None) -> EncodingOptions:
    path = checkpoint and checkpoint / JevProcessor.file_name
    return {"option_layout": json.loads(path.read_bytes())["option_layout"]} if path and path.exists() else {}


class Identity(TrainerCallback):
    def __init__(self, plan: Plan) -> None:
        recipe = plan.recipe
        data = plan.data
        processor = plan.processor
        identity: JsonObject = {
            "format_version": 1,
            "data": [[source.digest(), source.source.weight, source.source.teacher_mix] for source in data.sources],
            "backbone": public_name(recipe.start),
            "tokenizer": processor.plain.digest,
            "token_budget": data.budget,
            **asdict(processor.settings),
            **{name: getattr(recipe, name) for name in _OF_RECIPE.split()},
            "teacher_mix": data.teacher_mix,
            "drop_tokens": plan.drop_tokens,
            **{name: getattr(plan.arguments, name) for name in _OF_ARGUMENTS.split()},
        }
        self._text = json.dumps(identity, indent=2) + "\n"

    def check(self, checkpoint: Path) -> None:
        if not (stored := stored_identity(checkpoint)):
            return warn(f"{checkpoint} does not say what it was trained on, so it is taken to be from this run.")
        present = json.loads(self._text)
        changed = [
            f"other {name}" if name in ("data", "tokenizer") else f"{name} {value}, not {present.get(name)}"
            for name, value in stored.items()
            if value != present.get(name)
        ]
        if changed:
            advice = f"To start from its weights, use {setting('init_from')}"
            raise ValueError(f"{checkpoint} is from another run, which had {'; '.join(changed)}. {advice}.")

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if args.should_save:
            Path(args.output_dir, f"checkpoint-{state.global_step}", _FILE).write_text(self._text, encoding="utf-8")


def load_renamed(model: PackedDecisionModel, checkpoint: Path, loading: Loading) -> None:
    """Load a checkpoint whose weights have other names.

    Older checkpoints hold some architectures' weights under other names, which `Trainer` would pass over.
    """
    stored: set[str] = set()
    for path in checkpoint.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            stored.update(file.keys())
    if {
        name if name.startswith(("backbone.", "head.")) else f"backbone.{name}" for name in stored
    } - model.state_dict().keys():
        model.load_state_dict(PackedDecisionModel.from_pretrained(checkpoint, **loading.keywords()).state_dict())
