"""Finds the files behind a path, a glob, a folder or a Hub id, split by split."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from datasets import DownloadConfig
from datasets.data_files import DataFilesDict, get_data_patterns, sanitize_patterns
from huggingface_hub import DatasetCard, HfApi, HfFileSystem
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError

from ..errors import JevError, warn
from .offline import remembered

Token = str | bool | None
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|jev|parquet)(\.(gz|zstd?))?$", re.IGNORECASE)
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "config.json"}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SPLIT_ORDER = {"train": 0, "validation": 1, "test": 2}


def is_data_file(name: str) -> bool:
    return bool(_DATA_FILE.search(name)) and os.path.basename(name) not in _METADATA


def display_name(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def pin(url: str, token: Token = None) -> str:
    """An `hf://` file at its branch's present commit. Without the commit, caches go on serving an older one."""
    if not url.startswith("hf://datasets/") or re.search(r"@[0-9a-f]{40}/", url):
        return url
    place: Any = HfFileSystem(token=token).resolve_path(url)  # its class differs between releases
    return f"{_hub_root(place.repo_id, place.revision, token)}/{place.path_in_repo}"


def _hub_root(repo: str, revision: str | None, token: Token) -> str:
    return f"hf://datasets/{repo}@{HfApi(token=token).dataset_info(repo, revision=revision).sha}"


def _card_config(root: str, config: str | None, token: Token) -> dict[str, Any]:
    """The entry for `config` in the data set's card; empty if the card declares none."""
    card, text = f"{root}/README.md", ""
    if root.startswith("hf://"):
        hub = HfFileSystem(token=token)
        text = hub.read_text(card, encoding="utf-8") if hub.exists(card) else ""
    elif os.path.isfile(card):
        with open(card, encoding="utf-8") as file:
            text = file.read()
    declared = DatasetCard(text).data.get("configs") or [] if text.startswith("---") else []
    configs = {entry["config_name"]: entry for entry in declared}
    if not configs:
        return {} if config in (None, "default") else {"data_dir": config}
    defaults = [
        name for name, entry in configs.items() if len(configs) == 1 or entry.get("default") or name == "default"
    ]
    chosen = config or next(iter(defaults), None)
    if chosen not in configs:
        raise JevError("no such config" if config else "choose a config", f"there are {list(configs)}", root)
    return configs[chosen]


def _folder(root: str, config: str | None, token: Token) -> dict[str, list[str]]:
    entry = _card_config(root, config, token)
    base = f"{root}/{entry['data_dir']}" if entry.get("data_dir") else root
    download = DownloadConfig(token=token)
    try:
        declared = entry.get("data_files")
        patterns = sanitize_patterns(declared) if declared else get_data_patterns(base, download)
        found = DataFilesDict.from_patterns(patterns, base, download_config=download)
    except FileNotFoundError:
        found = {}
    splits = {str(split): [name for name in names if is_data_file(name)] for split, names in found.items()}
    if not any(splits.values()):
        raise JevError("no data files", "expected .jsonl, .json or .parquet, which may end in .gz or .zst", base)
    if not declared and not root.startswith("hf://"):
        _warn_unclaimed(base, {name for names in splits.values() for name in names})
    order = sorted(splits, key=lambda split: _SPLIT_ORDER.get(split, 3))
    return {split: splits[split] for split in order if splits[split]}


def _warn_unclaimed(base: str, claimed: set[str]) -> None:
    paths = [os.path.join(base, name) for name in sorted(os.listdir(base)) if is_data_file(name) and name[0] != "."]
    real = {os.path.realpath(name) for name in claimed}
    if left := [display_name(path) for path in paths if os.path.realpath(path) not in real]:
        warn(f"Not read, as their names give no split: {', '.join(left)}")


def _files(pattern: str, token: Token) -> list[str]:
    if "://" in pattern:

        def find() -> dict[str, list[str]]:
            return {"train": list(DataFilesDict.from_patterns({"files": [pin(pattern, token)]})["files"])}

        return (remembered([pattern], find) if pattern.startswith("hf://") else find())["train"]
    if os.path.isfile(pattern):
        return [os.path.abspath(pattern)]
    found = [os.path.abspath(path) for path in sorted(glob.glob(pattern, recursive=True)) if os.path.isfile(path)]
    if not found:
        raise FileNotFoundError(f"{pattern}: no such file or folder")
    return [path for path in found if is_data_file(path)] or found


def resolve(
    source: Any, config: str | None = None, revision: str | None = None, token: Token = None
) -> dict[str, list[str]]:
    """The files of each split. Files that are named one by one, or by a glob, make the train split."""
    if isinstance(source, Mapping):
        return {split: sum(resolve(files, token=token).values(), []) for split, files in source.items()}
    if isinstance(source, Sequence) and not isinstance(source, str):
        return {"train": [name for item in source for name in _files(os.fspath(item), token)]}
    text = os.path.expanduser(os.fspath(source))
    if os.path.isdir(text):
        return _folder(os.path.abspath(text), config, token)
    if _HUB_ID.fullmatch(text) and not os.path.exists(text) and not is_data_file(text):
        try:
            return remembered(
                [text, config, revision], lambda: _folder(_hub_root(text, revision, token), config, token)
            )
        except HfHubHTTPError as error:
            if isinstance(error, RevisionNotFoundError) or error.response.status_code not in (401, 403, 404):
                raise
            raise FileNotFoundError(f"{text}: no such file, folder or Hub data set that you may read") from None
    if config or revision:
        raise ValueError(f"{text} is a file, so it has no config or revision")
    return {"train": _files(text, token)}
