"""A run's own callbacks: one progress bar, and a push to the Hub without `Trainer`'s pickle of the arguments."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import datasets
import transformers
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from jev_dataset.display import note
from jev_dataset.errors import setting, warn
from jev_dataset.io.remote import retrying

from ..artifacts.folder import CARD, RUN_FILE, TRAINED_ON_FILE, is_model_file, read_documents
from ..evaluation.calibration import RunRecord, run_files
from ..predictor import Predictor
from .recipe import Recipe

IN_PROGRESS = "in-progress"


def is_verbose(arguments: TrainingArguments) -> bool:
    return arguments.log_level in ("detail", "debug", "info")


@contextlib.contextmanager
def quiet_libraries(arguments: TrainingArguments, large_data: bool) -> Iterator[None]:
    """Set the libraries' bars for a run, and restore them. Those of `datasets` stay where reading takes long."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Trainer prints its logs
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        if not is_verbose(arguments):
            if transformers.logging.is_progress_bar_enabled():
                transformers.logging.disable_progress_bar()
                stack.callback(transformers.logging.enable_progress_bar)
            if datasets.is_progress_bar_enabled() and not large_data:
                datasets.disable_progress_bars()
                stack.callback(datasets.enable_progress_bars)
        yield


class ProgressBar(TrainerCallback):
    """One bar with the loss and the time left. In a log file it is drawn twice a minute."""

    def __init__(self, hidden: bool) -> None:
        self._hidden = hidden
        self._bar: tqdm | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            desc="Training",
            total=state.max_steps,
            initial=state.global_step,
            bar_format="{l_bar}{bar}| step {n_fmt}/{total_fmt}, {remaining} left{postfix}",
            mininterval=0.1 if watched else 30,
            maxinterval=60,
            disable=self._hidden or not state.is_world_process_zero,
        )

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._bar is not None:
            self._bar.update(state.global_step - self._bar.n)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: object
    ) -> None:
        if "eval_nll" in logs and state.is_world_process_zero:
            figures = f"accuracy {logs['eval_accuracy']:.3f}, NLL {logs['eval_nll']:.3f}"
            note(f"Step {state.global_step:,}: validation {figures}.")
        # The closing entry has the mean loss, which is all that a run shorter than one logging interval gets.
        if self._bar is not None and (
            "loss" in logs or ("train_loss" in logs and not getattr(self._bar, "postfix", ""))
        ):
            self._bar.set_postfix_str(f"loss {logs.get('loss', logs.get('train_loss')):.3f}", refresh=False)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._bar is not None:
            self._bar.close()


def _model_files(folder: Path) -> dict[str, Path]:
    return {name: folder / name for name in os.listdir(folder) if is_model_file(name) and name != TRAINED_ON_FILE}


class Publisher(TrainerCallback):
    """Takes the Hub's settings out of the arguments, so that `Trainer` neither pushes nor stores the token.

    Only the finished model goes to the run's branch. The steps on the way go to a branch of their own, from a thread,
    since the other ranks would wait for an upload.
    """

    def __init__(self, recipe: Recipe) -> None:
        arguments = recipe.arguments
        self._api = HfApi(token=arguments.hub_token or recipe.hub.token)
        self._repo = ""
        self._revision = arguments.hub_revision
        self._local_base = bool(recipe.lora_rank) and os.path.isdir(recipe.start)
        self._thread = ThreadPoolExecutor(1)
        self._midway: Future[None] | None = None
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

    def _commit(self, folder: Path, branch: str | None, message: str, run: RunRecord | None = None) -> None:
        """Make one commit, which also removes what an earlier model left. The owner's part of the card stays."""
        head = self._api.model_info(self._repo, revision=branch).sha
        there = self._api.list_repo_files(self._repo, revision=head)
        files: dict[str, Path | bytes] = dict(_model_files(folder))
        if run:
            documents = read_documents(folder)
            if CARD in there:
                paths = {
                    name: self._api.hf_hub_download(self._repo, name, revision=head)
                    for name in {CARD, RUN_FILE} & {*there}
                }
                documents = {name: Path(path).read_bytes().decode("utf-8-sig") for name, path in paths.items()}
            files |= {name: text.encode() for name, text in run_files(documents, run).items()}
        earlier = (name for name in there if is_model_file(name) or name in (RUN_FILE, "training_args.bin"))
        operations: list[CommitOperation] = [CommitOperationDelete(name) for name in earlier if name not in files]
        operations += (CommitOperationAdd(name, content) for name, content in files.items())
        self._api.create_commit(self._repo, operations, commit_message=message, revision=branch, parent_commit=head)

    def _push_step(self, held: Path, step: int) -> None:
        branch = f"{self._revision}-{IN_PROGRESS}" if self._revision else IN_PROGRESS
        try:
            self._api.create_branch(self._repo, branch=branch, exist_ok=True)
            self._commit(held, branch, f"Training in progress, step {step}")
        except Exception as error:  # whatever the network does, it must not cost the run
            warn(f"Step {step:,} was not pushed: {error}")
        finally:
            shutil.rmtree(held, ignore_errors=True)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        is_midway = args.hub_strategy != "end" and state.global_step < state.max_steps
        is_free = self._midway is None or self._midway.done()
        if self._repo and is_midway and is_free and not self._local_base and any(folder.glob("*.safetensors")):
            held = Path(tempfile.mkdtemp(dir=args.output_dir, prefix=".pushing."))  # Trainer may remove the checkpoint
            for name, path in _model_files(folder).items():
                try:
                    os.link(path, held / name)
                except OSError:  # a file system without links
                    shutil.copyfile(path, held / name)
            self._midway = self._thread.submit(self._push_step, held, state.global_step)

    def wait(self) -> None:
        self._thread.shutdown()

    def publish(self, folder: Path, predictor: Predictor, run: RunRecord) -> None:
        if not self._repo:
            return
        if not self._local_base:
            return retrying(lambda: self._commit(folder, self._revision, "End of training", run))
        note("The adapter's base is a local folder, so the merged model is pushed.")
        with tempfile.TemporaryDirectory(dir=folder, prefix=".merged.") as merged:
            predictor.save_pretrained(merged)
            retrying(lambda: self._commit(Path(merged), self._revision, "End of training", run))
