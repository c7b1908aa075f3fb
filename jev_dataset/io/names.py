"""What a file's name says: which kind of file it is, and which split it belongs to."""

import os
import re

_PACKED = r"(\.(gz|zstd?))?$"
_DATA_FILE = re.compile(rf"\.(jsonl?|ndjson|jev|parquet){_PACKED}", re.IGNORECASE)
_CSV_FILE = re.compile(rf"\.(csv|tsv|tab){_PACKED}", re.IGNORECASE)
_METADATA = re.compile(r"(dataset_infos?|dataset_dict|state|config|manifest)\.json")
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")
_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "development"),
    "test": ("test", "testing", "eval", "evaluation"),
}


def is_json_or_parquet(name: str) -> bool:
    return bool(_DATA_FILE.search(name))


def is_data_file(name: str) -> bool:
    return is_json_or_parquet(name) and not _METADATA.fullmatch(os.path.basename(name))


def is_workbook(name: str) -> bool:
    return name.lower().endswith((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"))


def is_sheet(name: str) -> bool:
    """Tell whether a file is a CSV file or a workbook, and not the lock file that Excel keeps beside an open one."""
    return (bool(_CSV_FILE.search(name)) or is_workbook(name)) and not os.path.basename(name).startswith("~$")


def _split_of(relative: str) -> str | None:
    """Return the split that a path names. The outermost part of a path that names exactly one split decides."""
    for part in relative.split("/"):
        words = re.split(r"[-._ 0-9]+", part.lower())
        if len(named := [split for split, known in _WORDS.items() if not set(known).isdisjoint(words)]) == 1:
            return named[0]
    return None


def sort_into_splits(files: dict[str, str]) -> dict[str, list[str]]:
    """Return the files of each split, given each one's path within its folder.

    If no name gives a split, all are train.
    """
    shards = {path: shard[1] for path, relative in files.items() if (shard := _SHARD.fullmatch(relative))}
    named = shards or {path: split for path, relative in files.items() if (split := _split_of(relative))}
    splits: dict[str, list[str]] = {}
    for path, split in sorted((named or dict.fromkeys(files, "train")).items()):
        splits.setdefault(split, []).append(path)
    return splits
