"""Finds the files behind a path, a glob, a folder or a Hub id, split by split."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from datasets import DownloadConfig
from datasets.data_files import DataFilesDict, sanitize_patterns
from huggingface_hub import DatasetCard, HfApi, HfFileSystem
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError

from ..errors import JevError, warn
from .names import is_data_file, is_sheet, sort_into_splits
from .offline import remembered

Token = str | bool | None
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SPLIT_ORDER = {"train": 0, "validation": 1, "test": 2}


def display_name(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def pin(url: str, token: Token = None) -> str:
    """Return an `hf://` file at its branch's present commit. Without the commit, caches go on serving an older one."""
    if not url.startswith("hf://datasets/") or re.search(r"@[0-9a-f]{40}/", url):
        return url
    place: Any = HfFileSystem(token=token).resolve_path(url)  # its class differs between releases
    return f"{_hub_root(place.repo_id, place.revision, token)}/{place.path_in_repo}"


def _hub_root(repo: str, revision: str | None, token: Token) -> str:
    return f"hf://datasets/{repo}@{HfApi(token=token).dataset_info(repo, revision=revision).sha}"


def _card_config(root: str, config: str | None, token: Token) -> dict[str, Any]:
    """Return the entry for `config` in the data set's card; empty if the card declares none."""
    card = f"{root}/README.md"
    text = ""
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


def walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield every file that is not hidden. Links are followed, except back into a folder that holds them."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_dir() and not entry.name.startswith((".", "__")):
            yield from walk(entry.path, (*above, real))
        elif not entry.is_dir() and not entry.name.startswith("."):
            yield entry.path


def _matching(patterns: dict[str, list[str]], base: str, token: Token) -> dict[str, list[str]]:
    literal = base if "://" in base else glob.escape(base)
    try:
        matched = DataFilesDict.from_patterns(patterns, literal, download_config=DownloadConfig(token=token))
    except FileNotFoundError:
        return {}
    return {str(split): list(names) for split, names in matched.items()}


def _class_folders(base: str) -> dict[str, list[str]]:
    """Return each split's folder, if it holds a folder of texts for each class."""

    def inside(folder: str) -> list[str]:
        entries = os.scandir(folder) if os.path.isdir(folder) else ()
        return [entry.path for entry in entries if entry.is_dir() and not entry.name.startswith((".", "__"))]

    splits = sort_into_splits({path: os.path.basename(path) for path in inside(base) if len(inside(path)) > 1})
    if splits and len(splits.get("train", ())) <= 1:
        return splits
    return {"train": [base]} if len(inside(base)) > 1 else {}


def _by_name(base: str, token: Token, tables: bool, left_out: str | None) -> dict[str, list[str]]:
    is_local = "://" not in base
    if is_local:
        paths = list(walk(base)) if os.path.isdir(base) else []
    else:
        paths = _matching({"all": ["**"]}, base, token).get("all", [])
    sheets = list(filter(is_sheet, paths)) * is_local
    others = [path for path in paths if is_data_file(path)]
    others = [path for path in others if path != left_out]
    paths = (sheets or others) if tables else (others or sheets)
    if is_local and not paths:
        return _class_folders(base)
    splits = sort_into_splits({path: path.removeprefix(base).replace(os.sep, "/").lstrip("/") for path in paths})
    claimed = {path for paths in splits.values() for path in paths}
    if is_local and (left := [display_name(path) for path in paths if path not in claimed]):
        warn(f"Not read, as their names give no split: {', '.join(left[:20])}" + ", ..." * (len(left) > 20))
    return splits


def _folder(
    root: str, config: str | None, token: Token, tables: bool = False, left_out: str | None = None
) -> dict[str, list[str]]:
    entry = _card_config(root, config, token)
    base = f"{root}/{entry['data_dir']}" if entry.get("data_dir") else root
    if declared := entry.get("data_files"):
        by_split = _matching(sanitize_patterns(declared), base, token).items()
        splits = {split: [name for name in names if is_data_file(name) or is_sheet(name)] for split, names in by_split}
    else:
        splits = _by_name(base, token, tables, left_out)
    if not any(splits.values()):
        raise JevError("no data files", "expected .jsonl, .json or .parquet, which may end in .gz or .zst", base)
    order = sorted(splits, key=lambda split: _SPLIT_ORDER.get(split, 3))
    return {split: splits[split] for split in order if splits[split]}


def _glob(pattern: str) -> list[str]:
    """Return the part of a pattern that names a real folder is taken as it is."""
    folder = os.path.dirname(pattern)
    while folder != os.path.dirname(folder) and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return sorted(glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True))


def is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text)) and not (os.path.exists(text) or is_data_file(text) or is_sheet(text))


def _files(pattern: str, token: Token) -> list[str]:
    if "://" in pattern:

        def find() -> dict[str, list[str]]:
            return {"train": list(DataFilesDict.from_patterns({"files": [pin(pattern, token)]})["files"])}

        return (remembered([pattern], find) if pattern.startswith("hf://") else find())["train"]
    if os.path.isfile(pattern):
        return [os.path.abspath(pattern)]
    matches = [os.path.abspath(path) for path in _glob(pattern) if os.path.isfile(path)]
    if not matches:
        raise FileNotFoundError(f"{pattern}: no such file or folder")
    return [path for path in matches if is_data_file(path)] or matches


def resolve(
    source: Any,
    config: str | None = None,
    revision: str | None = None,
    token: Token = None,
    tables: bool = False,
    left_out: str | None = None,
) -> dict[str, list[str]]:
    """Return the files of each split. Files that are named one by one, or by a glob, make the train split.

    Args:
        tables: Of a folder that has both, take the CSV files and workbooks, and not the JSON and Parquet files.
        left_out: A file in the folder that is not data.
    """
    if isinstance(source, Sequence) and not isinstance(source, str):
        return {"train": [name for item in source for name in _files(os.fspath(item), token)]}
    text = os.path.expanduser(os.fspath(source))
    if os.path.isdir(text):
        return _folder(os.path.abspath(text), config, token, tables, left_out)
    if is_hub_id(text):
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
