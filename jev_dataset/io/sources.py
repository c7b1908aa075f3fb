"""Finds the files behind a path, a glob, a folder or a Hub id, split by split."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from datasets import DownloadConfig
from datasets.data_files import resolve_pattern, sanitize_patterns
from huggingface_hub import DatasetCard
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from ..errors import JevError, show, warn
from .files import JOB_FILE, PART, is_data_file, is_sheet, sort_into_splits
from .outputs import is_address
from .remote import Files, Pins, Token, filesystem, names_in, read_text, remembered

ALL_CONFIGS = "*"
JOB_VERSION = 1
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SPLIT_ORDER = {"train": 0, "validation": 1, "test": 2}
_Config = dict[str, Any]


def display_name(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def read_job(folder: str, token: Token) -> dict[str, Any] | None:
    """Return what the job that wrote parts to a folder has noted there, if one did."""
    if (text := read_text(path := f"{folder}/{JOB_FILE}", token)) is None:
        return None
    try:
        job = json.loads(text)
        if job["format_version"] > JOB_VERSION:
            raise ValueError(f"it has format version {job['format_version']}, so upgrade jev-dataset")
    except (ValueError, KeyError, TypeError) as error:
        raise JevError("unreadable file", str(error), display_name(path), fatal=True) from None
    return job


def check_finished(files: Iterable[str], token: Token) -> None:
    """Refuse files that are among a job's parts, if their folder lacks some parts or mixes those of several jobs."""
    for folder in {os.path.dirname(path) for path in files if PART.fullmatch(os.path.basename(path))}:
        parts = list(filter(None, map(PART.fullmatch, names_in(folder, token))))
        if len({(part["count"], part["job"]) for part in parts}) > 1:
            detail = "they come from other data, another model or another number of shards"
            raise JevError("parts of different jobs", detail, display_name(folder), fatal=True)
        count = int(parts[0]["count"])
        job = read_job(folder, token)
        for split in job["splits"] if job else {part["split"] for part in parts}:
            if missing := sorted(set(range(count)) - {int(part["index"]) for part in parts if part["split"] == split}):
                listed = ", ".join(map(str, missing[:100])) + ", ..." * (len(missing) > 100)
                detail = f"its {split} split lacks part {listed} of {count}; run the job again to finish it"
                raise JevError("unfinished folder", detail, display_name(folder), fatal=True)


def _card_configs(root: str, token: Token) -> dict[str, _Config]:
    text = read_text(f"{root}/README.md", token) or ""
    declared = DatasetCard(text).data.get("configs") if REGEX_YAML_BLOCK.search(text) else None
    return {str(entry["config_name"]): entry for entry in declared or []}


def _chosen(configs: dict[str, _Config], config: str | None, root: str) -> _Config:
    """Return the entry for `config` in the data set's card; empty if the card declares none."""
    if not configs:
        return {} if config in (None, "default", ALL_CONFIGS) else {"data_dir": config}
    defaults = [
        name for name, entry in configs.items() if len(configs) == 1 or entry.get("default") or name == "default"
    ]
    chosen = config or next(iter(defaults), None)
    if chosen not in configs:
        detail = f"there are {show(list(configs))}, and {ALL_CONFIGS!r} joins them all"
        raise JevError("no such config" if config else "choose a config", detail, root)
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


def _matching(patterns: Iterable[str], base: str, token: Token) -> list[str]:
    """Return the files that patterns match. As in `datasets`, only one with a wildcard may match nothing."""
    literal = base if is_address(base) else glob.escape(base)
    files = []
    for pattern in patterns:
        try:
            files += resolve_pattern(pattern, literal, download_config=DownloadConfig(token=token))
        except FileNotFoundError:
            if not glob.has_magic(pattern):
                raise
    return files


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
    is_local = not is_address(base)
    if is_local and not os.path.isdir(base):
        return {}
    paths = list(walk(base)) if is_local else _matching(["**"], base, token)
    sheets = list(filter(is_sheet, paths)) * is_local
    others = [path for path in paths if is_data_file(path)]
    others = [path for path in others if path != left_out]
    paths = (sheets or others) if tables else (others or sheets)
    if is_local and not paths:
        return _class_folders(base)
    splits = sort_into_splits({path: path.removeprefix(base).replace(os.sep, "/").lstrip("/") for path in paths})
    claimed = {path for paths in splits.values() for path in paths}
    left = [display_name(path) for path in paths if path not in claimed and not PART.fullmatch(os.path.basename(path))]
    if is_local and left:
        warn(f"Not read, as their names give no split: {', '.join(left[:20])}" + ", ..." * (len(left) > 20))
    return splits


def _config_files(root: str, entry: _Config, token: Token, tables: bool, left_out: str | None) -> Files:
    base = f"{root}/{entry['data_dir']}" if entry.get("data_dir") else root
    if declared := entry.get("data_files"):
        splits = {
            split: [name for name in _matching(patterns, base, token) if is_data_file(name) or is_sheet(name)]
            for split, patterns in sanitize_patterns(declared).items()
        }
    else:
        splits = _by_name(base, token, tables, left_out)
    if not any(splits.values()):
        if read_job(base, token):
            raise JevError("unfinished folder", "it lacks every part; run the job again to finish it", base)
        raise JevError("no data files", "expected .jsonl, .json or .parquet, which may end in .gz or .zst", base)
    check_finished((path for paths in splits.values() for path in paths), token)
    return splits


def _folder(root: str, config: str | None, token: Token, tables: bool = False, left_out: str | None = None) -> Files:
    configs = _card_configs(root, token)
    if config == ALL_CONFIGS and configs:
        by_config = {name: _config_files(root, entry, token, tables, left_out) for name, entry in configs.items()}
        largest_first = sorted(by_config, key=lambda name: -sum(map(len, by_config[name].values())))
        # A file that several configs share, as one named "all" does, is read once, for the narrowest of them.
        owners = {path: name for name in largest_first for paths in by_config[name].values() for path in paths}
        splits = {
            f"{split}/{name}": [path for path in paths if owners[path] == name]
            for name, files in by_config.items()
            for split, paths in files.items()
        }
    else:
        splits = _config_files(root, _chosen(configs, config, root), token, tables, left_out)
    order = sorted(splits, key=lambda split: _SPLIT_ORDER.get(split.partition("/")[0], 3))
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
    if is_address(pattern):
        matches = resolve_pattern(pattern, "", download_config=DownloadConfig(token=token))
    elif os.path.isfile(pattern):
        return [os.path.abspath(pattern)]
    elif not (matches := [os.path.abspath(path) for path in _glob(pattern) if os.path.isfile(path)]):
        raise FileNotFoundError(f"{pattern}: no such file or folder")
    if glob.has_magic(pattern) and not pattern.startswith("http"):
        check_finished(matches, token)
    return [path for path in matches if is_data_file(path)] or matches


def _is_remote_folder(address: str, token: Token) -> bool:
    if address.startswith("http") or glob.has_magic(address) or is_data_file(address) or is_sheet(address):
        return False
    system, path = filesystem(address, token)
    return system.isdir(path)


def _at_address(address: str, config: str | None, revision: str | None, token: Token, pin: Pins) -> Files:
    def find() -> Files:
        pinned = pin(address, revision).rstrip("/")
        if _is_remote_folder(pinned, token):
            return _folder(pinned, config, token)
        if config:
            raise ValueError(f"{address} is a file, so it has no config")
        return {"train": _files(pinned, token)}

    name = address.removeprefix("hf://datasets/")
    if name == address:
        if not address.startswith("http"):
            filesystem(address, token)[0].invalidate_cache()  # or parts that others have written since would not show
        return find()
    try:
        return remembered([name, config, revision], find)
    except HfHubHTTPError as error:
        if isinstance(error, RevisionNotFoundError) or error.response.status_code not in (401, 403, 404):
            raise
        raise FileNotFoundError(f"{name}: no such file, folder or Hub data set that you may read") from None


def resolve(
    source: Any,
    config: str | None = None,
    revision: str | None = None,
    token: Token = None,
    tables: bool = False,
    left_out: str | None = None,
) -> Files:
    """Return the files of each split. Files that are named one by one, or by a glob, make the train split.

    Where all configs are asked for, the files of each are under "split/config".

    Args:
        tables: Of a folder that has both, take the CSV files and workbooks, and not the JSON and Parquet files.
        left_out: A file in the folder that is not data.
    """
    pin = Pins(token)
    if isinstance(source, Sequence) and not isinstance(source, str):
        files = []
        for text in map(os.fspath, source):
            found = _at_address(text, None, revision, token, pin) if is_address(text) else {"": _files(text, token)}
            if len(found) > 1:
                raise ValueError(f"{text} is a folder of splits, and a list takes only files")
            files += next(iter(found.values()))
        return {"train": files}
    text = os.path.expanduser(os.fspath(source))
    if os.path.isdir(text):
        return _folder(os.path.abspath(text), config, token, tables, left_out)
    if is_address(text) or is_hub_id(text):
        return _at_address(text if is_address(text) else f"hf://datasets/{text}", config, revision, token, pin)
    if config or revision:
        raise ValueError(f"{text} is a file, so it has no config or revision")
    return {"train": _files(text, token)}
