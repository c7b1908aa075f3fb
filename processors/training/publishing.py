"""Pushes a run's model to the Hub. `Trainer` would also push a pickle of its arguments, with the token in it."""

import os
import tempfile
from pathlib import Path

from huggingface_hub import HfApi
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from jev_dataset.display.terminal import note
from jev_dataset.errors import setting, warn
from jev_dataset.hub import replacing

from ..artifacts.folder import RUN_FILE, TRAINED_ON_FILE, is_model_file
from ..predictor import Predictor
from .recipe import Recipe


class Publisher(TrainerCallback):
    """Takes the Hub's settings out of the arguments, so that `Trainer` neither pushes nor stores the token."""

    def __init__(self, recipe: Recipe) -> None:
        arguments = recipe.arguments
        self._api = HfApi(token=arguments.hub_token or recipe.hub.token)
        self._repo = ""
        self._revision = arguments.hub_revision
        self._local_base = bool(recipe.lora_rank) and os.path.isdir(recipe.start)
        wanted = arguments.push_to_hub
        arguments.push_to_hub = False
        arguments.hub_token = None
        if not wanted or arguments.process_index != 0:
            return
        if recipe.hub.trust_remote_code and os.path.isdir(recipe.start):
            raise ValueError("a model with code in a local folder would name that folder; push the backbone first")
        if arguments.hub_strategy in ("checkpoint", "all_checkpoints"):
            warn(f"Whatever {setting('hub_strategy')} says, only the model is pushed: a checkpoint holds pickles.")
        name = arguments.hub_model_id or Path(arguments.output_dir).absolute().name
        self._repo = self._api.create_repo(name, private=arguments.hub_private_repo, exist_ok=True).repo_id
        if self._revision:
            self._api.create_branch(self._repo, branch=self._revision, exist_ok=True)

    def _upload(self, folder: Path, also: tuple[str, ...], message: str) -> None:
        """Make one commit, which also removes what an earlier model left there."""
        files = {name: folder / name for name in os.listdir(folder) if is_model_file(name) or name in also}
        files.pop(TRAINED_ON_FILE, None)
        there = self._api.list_repo_files(self._repo, revision=self._revision)
        earlier = [name for name in there if is_model_file(name) or name in (RUN_FILE, "training_args.bin")]
        self._api.create_commit(self._repo, replacing(earlier, files), commit_message=message, revision=self._revision)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        midway = args.hub_strategy != "end" and state.global_step < state.max_steps
        if self._repo and midway and not self._local_base and any(folder.glob("*.safetensors")):
            try:
                self._upload(folder, (), f"Training in progress, step {state.global_step}")
            except Exception as error:  # whatever the network does, it must not cost the run
                warn(f"Step {state.global_step:,} was not pushed: {error}")

    def publish(self, folder: Path, predictor: Predictor) -> None:
        if not self._repo:
            return
        if not self._local_base:
            return self._upload(folder, (RUN_FILE, "README.md"), "End of training")
        note("The adapter's base is a local folder, so the merged model is pushed.")
        with tempfile.TemporaryDirectory(dir=folder, prefix=".merged.") as merged:
            predictor.save_pretrained(merged)
            self._upload(Path(merged), (RUN_FILE, "README.md"), "End of training")
