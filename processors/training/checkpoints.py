"""A checkpoint knows its run's data and settings, and only that run resumes from it."""

import json
from dataclasses import asdict, fields
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from jev_dataset.errors import setting, warn
from jev_dataset.records.values import JsonObject

from ..backbones import public_name
from ..options import EncodingOptions
from ..processor import JevProcessor
from .folder import CHECKPOINT_FILE, stored_identity
from .options import RunOptions
from .plan import Plan

# A resumed run must have every option of the recipe and of `TrainingArguments` as before, apart from these.
_MAY_CHANGE = (
    *("max_steps", "num_train_epochs", "early_stopping", "*resume*", "restore_*", "ignore_data_skip"),  # its length
    *("init_from", "output_dir", "*save_*", "*hub*", "enable_jit_checkpoint"),  # where its files are
    *("*eval*", "*_metrics", "do_*", "prediction_loss_only", "error_rate", "unfamiliar_rate"),  # how it is scored
    *("log*", "report_to", "run_name", "project", "trackio_*", "disable_tqdm", "debug", "include_*"),  # what it says
    *("bf16", "fp16", "tf32", "*_checkpointing*", "torch_*", "*liger*", "use_*", "full_determinism"),  # how it computes
    *("dataloader_[mnp]*", "ddp_*", "fsdp*", "deepspeed", "accelerator_config", "parallelism_config", "local_rank"),
)


def stored_layout(checkpoint: Path | None) -> EncodingOptions:
    path = checkpoint and checkpoint / JevProcessor.file_name
    return {"option_layout": json.loads(path.read_bytes())["option_layout"]} if path and path.exists() else {}


def _compared(kind: type, values: dict[str, Any]) -> JsonObject:
    """Return the values of a dataclass's fields, without those that may change."""
    names = (field.name for field in fields(kind) if field.init)
    return {name: values[name] for name in names if not any(fnmatch(name, free) for free in _MAY_CHANGE)}


class Identity(TrainerCallback):
    def __init__(self, plan: Plan) -> None:
        recipe = plan.recipe
        data = plan.data
        processor = plan.processor
        identity: JsonObject = {
            "format_version": 1,
            **_compared(RunOptions, vars(recipe)),
            **_compared(TrainingArguments, plan.arguments.to_dict()),
            **asdict(processor.settings),
            # What the run has made of an option takes its place.
            "data": [[source.digest(), source.source.weight, source.source.teacher_mix] for source in data.sources],
            "data_commits": data.commits,
            "backbone": public_name(recipe.start),
            "revision": recipe.hub.revision,
            "subfolder": recipe.hub.subfolder,
            "dtype": str(recipe.loading.weights.get("dtype", "float32")).removeprefix("torch."),
            "tokenizer": processor.plain.digest,
            "prompt": processor.prompt_settings(),
            "token_budget": data.budget,
            "teacher_mix": data.teacher_mix,
            "drop_tokens": plan.drop_tokens,
            "world_size": plan.arguments.world_size,
        }
        self._text = json.dumps(identity, indent=2) + "\n"

    def check(self, checkpoint: Path) -> None:
        stored = stored_identity(checkpoint)
        present = json.loads(self._text)
        changed = [
            f"other {name}" if name in ("data", "tokenizer") else f"{name} {stored[name]}, not {value}"
            for name, value in present.items()
            if stored.get(name, value) != value and name != "data_commits"  # another commit may have the same data
        ]
        if changed:
            advice = f"To start from its weights, use {setting('init_from')}"
            raise ValueError(f"{checkpoint} is from another run, which had {'; '.join(changed)}. {advice}.")
        if present.keys() - stored.keys():
            warn(f"{checkpoint} does not give all of its settings, so it is taken to be from this run.")

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if args.should_save:
            Path(args.output_dir, f"checkpoint-{state.global_step}", CHECKPOINT_FILE).write_text(
                self._text, encoding="utf-8"
            )
