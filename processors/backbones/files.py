"""Finds a model's files, in a folder or on the Hub."""

import os
from typing import Any

from transformers.utils import cached_file

from jev_dataset.io.outputs import PathLike

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder", "trust_remote_code")


def hub_options(**options: Any) -> dict[str, Any]:
    """Those of the options that say where a model's files are, and whether its code may run."""
    return {key: value for key, value in options.items() if key in HUB_OPTIONS}


def find_file(name: PathLike, file: str, **options: Any) -> str | None:
    """A file of a model's folder or Hub repository, if it has one."""
    if os.path.isabs(name) and not os.path.isdir(name):
        raise FileNotFoundError(f"{name}: no such folder")
    place = {key: value for key, value in hub_options(**options).items() if key != "trust_remote_code"}
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **place)
