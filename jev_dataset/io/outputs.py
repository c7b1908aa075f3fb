"""Outputs that appear whole or not at all, and never in place of their input."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


def refuse_overwrite(output: PathLike, inputs: Iterable[PathLike]) -> None:
    for path in inputs:
        if os.path.exists(path) and os.path.exists(output) and os.path.samefile(path, output):
            raise ValueError(f"{output} is also an input; choose another output")


@contextmanager
def staged(output: PathLike) -> Iterator[Path]:
    """A path to write a file or a folder to, which takes `output`'s place if the block ends without an error."""
    target = Path(os.path.realpath(output))
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise ValueError(f"{output} is a device or a pipe; give a file name")
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = tempfile.mkdtemp(prefix=f".{target.name}.", suffix=".partial", dir=target.parent)
    try:
        yield Path(scratch, target.name)
        os.replace(Path(scratch, target.name), target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def staged_file(output: PathLike) -> Iterator[Path]:
    if os.path.isdir(output):
        raise IsADirectoryError(f"{output} is a folder; give a file name")
    with staged(output) as path:
        yield path


@contextmanager
def staged_folder(output: PathLike) -> Iterator[Path]:
    if os.path.exists(output) and (not os.path.isdir(output) or os.listdir(output)):
        raise FileExistsError(f"{output} exists and is not an empty folder; choose another, or remove it")
    with staged(output) as path:
        path.mkdir()
        yield path
