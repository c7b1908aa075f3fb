"""A run's output folder: who may write to it, and where a model waits until it takes its place."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from transformers import TrainingArguments

from jev_dataset.display import note
from jev_dataset.errors import setting
from jev_dataset.io.outputs import local_target, refuse_overwrite

from ..processor import JevProcessor
from .recipe import Recipe

CHECKPOINT_FILE = "jev_checkpoint.json"
STAGING = ".model.partial"
FROZEN = ".frozen.partial"


def _check(recipe: Recipe, folder: Path) -> None:
    local_target(recipe.arguments.output_dir)
    inputs = [recipe.start, *(source.data for source in recipe.sources)]
    refuse_overwrite(folder, [path for path in inputs if isinstance(path, str | os.PathLike)])
    names = os.listdir(folder) if folder.exists() else []
    if JevProcessor.file_name not in names and any(not name.startswith(("checkpoint-", "runs", ".")) for name in names):
        advice = f"choose another {setting('output_dir')}"
        raise FileExistsError(f"{folder} holds files that are not from a training run; {advice}")


def _clear_staging(folder: Path) -> None:
    for name in (STAGING, FROZEN):
        shutil.rmtree(folder / name, ignore_errors=True)


@contextlib.contextmanager
def claimed(recipe: Recipe) -> Iterator[Path]:
    """Yield the output folder, which no other run may use meanwhile. A run that fails early leaves no new folder."""
    folder = Path(recipe.arguments.output_dir)
    if recipe.arguments.process_index != 0:
        yield folder
        return
    _check(recipe, folder.resolve())
    is_new = not folder.exists()
    lock = FileLock(folder / ".train.lock", timeout=0)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except Timeout:
        raise FileExistsError(
            f"another run is training into {folder}; choose another {setting('output_dir')}"
        ) from None
    try:
        _clear_staging(folder)
        if (folder / JevProcessor.file_name).exists():
            note(f"The model in {folder} will be replaced when this run ends.")
        yield folder
    finally:
        _clear_staging(folder)
        with contextlib.suppress(OSError):  # Windows removes it on release
            os.unlink(lock.lock_file)
        lock.release()
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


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
    return (
        json.loads((checkpoint / CHECKPOINT_FILE).read_bytes())
        if checkpoint and (checkpoint / CHECKPOINT_FILE).exists()
        else {}
    )
