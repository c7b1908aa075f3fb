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

HEAD_FILES = {"Kev": "head.pt", "K2-Type": "pointer_head.safetensors"}
LOADING = ("revision", "trust_remote_code", "dtype", "attn_implementation", "token")  # keywords of our functions
LIMITS = ("max_len", "max_state", "max_option", "truncate", "on_overflow")
OF_BACKBONE = ("option_layout", "query_prompt", "document_prompt")  # for an untrained one
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder", "trust_remote_code")


def hub_options(**options: Any) -> dict[str, Any]:
    """Those of the options that say where a model's files are, and whether its code may run."""
    return {key: value for key, value in options.items() if key in HUB_OPTIONS}


def find_file(name: PathLike, file: str, **options: Any) -> str | None:
    """A file of a model's folder or Hub repository, if it has one."""
    if os.path.isabs(name) and not os.path.isdir(name):
        raise FileNotFoundError(f"{name}: no such folder")
    if os.path.isdir(name):  # an export opens without the wait for transformers
        path = os.path.join(name, options.get("subfolder") or "", file)
        return path if os.path.isfile(path) else None
    from transformers.utils import cached_file

    place = {key: value for key, value in hub_options(**options).items() if key != "trust_remote_code"}
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **place)


@contextmanager
def reading(path: PathLike) -> Iterator[Any]:
    """The object in one of a model's JSON files. Whatever goes wrong in taking it apart is blamed on the file."""
    try:
        if not isinstance(content := json.loads(Path(path).read_bytes()), dict):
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


def check_version(path: PathLike, saved: dict[str, Any], newest: int) -> None:
    if (version := saved.pop("format_version", None)) not in range(1, newest + 1):
        raise ValueError(f"{path} has format version {version}; this release reads up to {newest}")


def check_config(name: PathLike, **options: Any) -> str | None:
    """The `model_type` in a model's `config.json`. transformers would fail on a damaged one without naming it."""
    if (path := find_file(name, "config.json", **options)) is None:
        return None
    with reading(path) as config:
        return config["model_type"].strip()


def check_reachable(name: PathLike, file: str, **options: Any) -> None:
    """For a file that was not found: raise unless the folder or the Hub has said that there is none."""
    path = "/".join(filter(None, [options.get("subfolder"), file]))
    if os.path.isdir(name) or try_to_load_from_cache(
        os.fspath(name), path, options.get("cache_dir"), options.get("revision")
    ):
        return
    if constants.HF_HUB_OFFLINE or options.get("local_files_only"):
        raise FileNotFoundError(
            f"{name} is not a folder, and its {file} is not in the cache; offline, it cannot be fetched"
        )


def commit_of(name: PathLike, **options: Any) -> str | None:
    """The commit that a Hub model's files come from; None for a folder. The cache names a folder after it."""
    path = None if os.path.isdir(name) else find_file(name, "config.json", **options)
    found = re.search(r"snapshots[/\\]([0-9a-f]{40})[/\\]", path or "")
    return found[1] if found else None


def public_name(name: str) -> str:
    """For a file that may be published: of a local path, only the last part."""
    return os.path.basename(os.path.abspath(name)) if os.path.exists(name) or os.path.isabs(name) else name


def refuse_unimported(name: str | os.PathLike[str], **hub: Any) -> None:
    for family, file in HEAD_FILES.items():
        if find_file(name, file, **hub):
            advice = f"make a model of it with `jev-dataset import {name} -o DIR`, or `processors.import_checkpoint`"
            raise FileNotFoundError(f"{name} looks like a {family} checkpoint; {advice}")
