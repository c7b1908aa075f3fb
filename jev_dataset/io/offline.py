"""Remembers which files a Hub data set had, so that the downloaded ones can be read with `HF_HUB_OFFLINE=1`."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import datasets
from huggingface_hub import constants, try_to_load_from_cache

from ..errors import warn
from .digests import digest_of
from .outputs import staged_file

Files = dict[str, list[str]]
_PINNED = re.compile(r"hf://datasets/([^@]+)@([0-9a-f]{40})/(.+)")


def _downloaded(url: str) -> str:
    parts = _PINNED.fullmatch(url)
    cached = parts and try_to_load_from_cache(parts[1], parts[3], revision=parts[2], repo_type="dataset")
    return cached if isinstance(cached, str) else ""


def remembered(source: list[str | None], find: Callable[[], Files]) -> Files:
    """Return what `find` gives for a source. Offline, the local copies of what it gave last time."""
    path = Path(datasets.config.HF_DATASETS_CACHE, "jev-sources", f"{digest_of([json.dumps(source).encode()])}.json")
    if not (constants.HF_HUB_OFFLINE or datasets.config.HF_HUB_OFFLINE):
        files = find()
        with suppress(OSError), staged_file(path) as scratch:  # a cache that cannot be written must not stop a stream
            scratch.write_text(json.dumps(files), encoding="utf-8")
        return files
    files = json.loads(path.read_bytes()) if path.exists() else {}
    local = {split: paths for split, urls in files.items() if all(paths := list(map(_downloaded, urls)))}
    if not local:
        raise FileNotFoundError(f"{source[0]}: no such file or folder, and offline it is not a cached Hub data set")
    if missing := [split for split in files if split not in local]:
        warn(f"Offline, these splits of {source[0]} are not read, as they were never downloaded: {', '.join(missing)}")
    return local
