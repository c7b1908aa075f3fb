"""A run's output folder: who may write to it, and where a model waits until it takes its place."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from jev_dataset.display.terminal import note
from jev_dataset.errors import setting
from jev_dataset.io.outputs import refuse_overwrite

from ..processor import JevProcessor
from .recipe import Recipe

STAGING = ".model.partial"
FROZEN = ".frozen.partial"


def _check(recipe: Recipe, folder: Path) -> None:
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
