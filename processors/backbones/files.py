"""Finds a model's files, in a folder or on the Hub."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants, try_to_load_from_cache
from msgspec import ValidationError

from jev_dataset.io.outputs import PathLike

from ..options import LOCAL, Hub
from .errors import UnsupportedBackbone


def find_file(name: PathLike, file: str, hub: Hub = LOCAL) -> str | None:
    """Return a file of a model's folder or Hub repository, if it has one."""
    if os.path.isabs(name) and not os.path.isdir(name):
        raise FileNotFoundError(f"{name}: no such folder")
    if os.path.isdir(name):  # an export opens without the wait for transformers
        path = os.path.join(name, hub.subfolder or "", file)
        return path if os.path.isfile(path) else None
    from transformers.utils import cached_file

    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub.location())


@contextmanager
def reading(path: PathLike, text: str | bytes | None = None) -> Iterator[Any]:
    """Yield the object in one of a model's JSON files. Whatever goes wrong in taking it apart is blamed on the file."""
    try:
        if not isinstance(content := json.loads(Path(path).read_bytes() if text is None else text), dict):
            raise TypeError("it holds no JSON object")
        yield content
    except (
        json.JSONDecodeError,
        UnicodeError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        ValidationError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged: {cause}") from None


def read_json(name: PathLike, file: str, hub: Hub = LOCAL) -> dict[str, Any]:
    """Return the object in one of a model's JSON files. It is empty if the model has no such file."""
    if (path := find_file(name, file, hub)) is None:
        return {}
    with reading(path) as saved:
        return saved


def check_version(path: PathLike, saved: dict[str, Any], newest: int) -> int:
    """Take the format version out of a file's content, and return it if this release can read it."""
    version = saved.pop("format_version", None)
    if version not in range(1, newest + 1):
        raise ValueError(f"{path} has format version {version}; this release reads up to {newest}")
    return version


def check_config(name: PathLike, hub: Hub = LOCAL) -> str | None:
    """Return the `model_type` in a model's `config.json`.

    transformers would fail on a damaged one without naming it.
    """
    if (path := find_file(name, "config.json", hub)) is None:
        return None
    with reading(path) as config:
        return config["model_type"].strip()


def check_reachable(name: PathLike, file: str, hub: Hub = LOCAL) -> None:
    """Raise for a file that was not found, unless the folder or the Hub has said that there is none."""
    path = "/".join(filter(None, [hub.subfolder, file]))
    if os.path.isdir(name) or try_to_load_from_cache(
        os.fspath(name), path, Path(hub.cache_dir) if hub.cache_dir else None, hub.revision
    ):
        return
    if constants.HF_HUB_OFFLINE or hub.local_files_only:
        raise FileNotFoundError(
            f"{name} is not a folder, and its {file} is not in the cache; offline, it cannot be fetched"
        )


def commit_of(name: PathLike, hub: Hub = LOCAL) -> str | None:
    """Return the commit that a Hub model's files come from, or None for a folder. The cache names a folder after it."""
    path = None if os.path.isdir(name) else find_file(name, "config.json", hub)
    commit = re.search(r"snapshots[/\\]([0-9a-f]{40})[/\\]", path or "")
    return commit[1] if commit else None


def public_name(name: str) -> str:
    """Return a name that may be published. Of anything but a name on the Hub, that is only the last part."""
    if re.fullmatch(r"hf://.*|[^/\\]*|\w[\w.-]*/\w[\w.-]*", name) and not os.path.exists(name):
        return name
    return os.path.basename(os.path.abspath(name.partition("?")[0]))


def refuse_static_embeddings(name: PathLike, hub: Hub) -> None:
    path = find_file(name, "modules.json", hub)
    if path and b"StaticEmbedding" in Path(path).read_bytes():
        raise UnsupportedBackbone(f"{name} is a static embedding model, and has no transformer to run or to train")
