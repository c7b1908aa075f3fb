"""Outputs that appear whole or not at all, and never in place of their input. The cache names its own by content."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import datasets
import pyarrow as pa
import xxhash
from datasets.table import MemoryMappedTable

from ..records.record import FEATURES, SCHEMA

PathLike = str | os.PathLike[str]
_NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


def is_address(place: PathLike) -> bool:
    """Tell whether a place is a URL, such as `hf://datasets/org/name`, and not a local path."""
    return "://" in os.fspath(place)


def local_target(output: PathLike) -> Path:
    """Return where a local output is really written. An address would become a local folder such as `hf:`."""
    if is_address(output):
        raise ValueError(f"{output}: this output must be local; only save, label, predict and encode take an address")
    return Path(os.path.realpath(output))


def _why_no_room(error: BaseException | None) -> int | None:
    """Say why a write failed, if it was for want of room.

    Libraries wrap a failed write in errors of their own, and some keep only its text.
    """
    while error is not None:
        for code in _NO_ROOM:
            if getattr(error, "errno", None) == code or os.strerror(code) in str(error):
                return code
        if isinstance(error, RuntimeError) and re.search("iostream error|file write failed", str(error)):
            return errno.EIO  # torch.save does not pass the cause on
        error = error.__cause__ or error.__context__
    return None


class WriteError(OSError):
    def __str__(self) -> str:
        return f"cannot write {self.filename}: {self.strerror}"


@contextmanager
def writing(place: PathLike) -> Iterator[None]:
    """Turn a write that fails for want of room into an `OSError` that names `place`."""
    try:
        yield
    except WriteError:
        raise
    except Exception as error:
        if code := _why_no_room(error):
            cause = "the disk or the file size limit refused it" if code == errno.EIO else os.strerror(code)
            raise WriteError(code, cause, os.fspath(place)) from error
        raise


def replace(new: Path, target: Path) -> None:
    """Put `new` in the place of a file or an empty folder, whose permissions it takes over."""
    if target.exists():
        shutil.copymode(target, new)
    if target.is_dir():
        target.rmdir()  # Windows does not replace a folder
    os.replace(new, target)


def refuse_overwrite(output: PathLike, inputs: Iterable[PathLike]) -> None:
    """Refuse an output that is also an input.

    Paths are compared as they are written to: resolved, even through a folder that does not exist.
    """
    target = os.path.realpath(output)
    for path in map(os.path.expanduser, inputs) if os.path.exists(target) else ():
        if os.path.exists(path) and os.path.samefile(path, target):
            raise ValueError(f"{output} is also an input; choose another output")


def check_file(output: PathLike) -> None:
    """Raise now what writing this file would raise at the end of a long job."""
    target = local_target(output)
    if target.is_dir():
        raise IsADirectoryError(f"{output} is a folder; give a file name")
    if target.exists() and not target.is_file():
        raise ValueError(f"{output} is a device or a pipe; give a file name")
    try:
        folder = next(parent for parent in target.parents if parent.exists())
        os.rmdir(tempfile.mkdtemp(prefix=f".{target.name}.", suffix=".partial", dir=folder))
    except OSError as error:
        raise WriteError(error.errno, error.strerror, os.fspath(output)) from None


@contextmanager
def staged(output: PathLike) -> Iterator[Path]:
    """Yield a path to write a file or a folder to, which takes `output`'s place if the block ends without an error."""
    target = local_target(output)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = tempfile.mkdtemp(prefix=f".{target.name}.", suffix=".partial", dir=target.parent)
    try:
        with writing(output):
            yield Path(scratch, target.name)
        replace(Path(scratch, target.name), target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def staged_file(output: PathLike) -> Iterator[Path]:
    check_file(output)
    with staged(output) as path:
        yield path


def check_new_folder(output: PathLike) -> None:
    target = local_target(output)
    if os.path.exists(target) and (not os.path.isdir(target) or os.listdir(target)):
        raise FileExistsError(f"{output} exists and is not an empty folder; choose another, or remove it")


@contextmanager
def staged_folder(output: PathLike) -> Iterator[Path]:
    check_new_folder(output)
    with staged(output) as path:
        path.mkdir()
        yield path


def digest_of(parts: Iterable[bytes | memoryview]) -> str:
    state = xxhash.xxh3_128()
    for part in parts:
        state.update(part)
    return state.hexdigest()


def file_digest(path: PathLike) -> str:
    """Return the digest of a local file's bytes. A URL stands for itself, since one on the Hub names its commit."""
    if "://" in str(path):
        return digest_of([str(path).encode()])
    with open(path, "rb") as file:
        return digest_of(iter(lambda: file.read(1 << 20), b""))


def files_digest(paths: Iterable[PathLike]) -> str:
    return digest_of(file_digest(path).encode() for path in paths)


def store(tables: Iterable[pa.Table], cache_dir: str | None = None) -> datasets.Dataset:
    root = Path(cache_dir or datasets.config.HF_DATASETS_CACHE, "jev-stored")
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as scratch, writing(root):
        new = Path(scratch, "records.arrow")
        with open(new, "wb") as file, pa.ipc.new_stream(file, SCHEMA) as writer:
            for table in tables:
                writer.write_table(table.cast(SCHEMA))
        digest = file_digest(new)
        if not (path := root / digest / new.name).exists():
            path.parent.mkdir(exist_ok=True)
            new.replace(path)
    table = MemoryMappedTable.from_file(str(path))
    return datasets.Dataset(table, datasets.DatasetInfo(features=FEATURES), fingerprint=digest)
