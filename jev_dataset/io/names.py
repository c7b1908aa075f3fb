"""What a file's name says: which kind of file it is, and which split it belongs to."""

import os
import re

_PACKED = r"(\.(gz|zstd?))?$"
_DATA_FILE = re.compile(rf"\.(jsonl?|ndjson|jev|parquet){_PACKED}", re.IGNORECASE)
_CSV_FILE = re.compile(rf"\.(csv|tsv|tab){_PACKED}", re.IGNORECASE)
_METADATA = re.compile(r"(dataset_infos?|dataset_dict|state|config|manifest|jev_corpus|_jev_job)\.json")
CORPUS_FILE = "jev_corpus.json"
JOB_FILE = "_jev_job.json"  # pandas and pyarrow pass over a name that starts with _
PART = re.compile(r"(?P<split>\w+)-part-(?P<index>\d{5,})-of-(?P<count>\d{5,})-(?P<job>[0-9a-f]{8})\.parquet")
_VARIANT = re.compile(r"[-_.]((?:mis)?matched)(?![a-z])")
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


def kind_of_split(relative: str) -> str | None:
    """Return train, validation or test for a split's name or a path, whose outermost part that names one decides."""
    for part in relative.split("/"):
        words = re.split(r"[-._ 0-9]+", part.lower())
        if len(named := [split for split, known in _WORDS.items() if not set(known).isdisjoint(words)]) == 1:
            return named[0]
    return None


def split_word(path: str) -> str | None:
    """Return what names the split in a file's name, as it is written there, such as "dev" or "test_matched"."""
    name = os.path.basename(path)
    for word in re.finditer(r"[A-Za-z]+", name):
        if any(word[0].lower() in known for known in _WORDS.values()):
            variant = _VARIANT.match(name, word.end())
            return word[0] + (variant[0] if variant else "")
    return None


def is_named(path: str, split: str) -> bool:
    """Tell whether a file has this split's own name, as `dev_r1.jsonl` and `dev_r1-00000-of-00001.parquet` do."""
    return bool(re.search(rf"(^|[-_.]){re.escape(split)}($|[-.])", os.path.basename(path)))


def _split_of(relative: str) -> str | None:
    """Return the split that a path names. The matched and the mismatched ones measure different things."""
    kind = kind_of_split(relative)
    variant = _VARIANT.search(relative.lower())
    return f"{kind}_{variant[1]}" if variant and kind in ("validation", "test") else kind


def sort_into_splits(files: dict[str, str]) -> dict[str, list[str]]:
    """Return the files of each split, given each one's path within its folder.

    If no name gives a split, all are train. A job's parts count where there is nothing else, or where they lie at the
    top, so that a job can write into a folder inside its input.
    """
    parts = {path: part["split"] for path in files if (part := PART.fullmatch(os.path.basename(path)))}
    if len(parts) < len(files):
        files = {path: relative for path, relative in files.items() if path not in parts or "/" not in relative}
    shards = {path: shard[1] for path, relative in files.items() if (shard := _SHARD.fullmatch(relative))}
    named = shards or {
        path: split for path, relative in files.items() if (split := parts.get(path) or _split_of(relative))
    }
    splits: dict[str, list[str]] = {}
    for path, split in sorted((named or dict.fromkeys(files, "train")).items()):
        splits.setdefault(split, []).append(path)
    return splits
