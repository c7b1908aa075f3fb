"""A data set as a Hub repository: Parquet shards and a card, which plain `load_dataset` opens."""

import fnmatch
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import yaml
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from typing_extensions import Unpack

from .analysis.census import Census, Counts
from .corpus.report import MixReport
from .display import markdown
from .display.results import Written
from .display.terminal import progress
from .io.outputs import PathLike, staged_folder
from .io.reading import Entry
from .io.sources import Token
from .io.writing import record_writer
from .keywords import checks_keywords
from .reader import Data, Reader, ReadingOptions
from .records.record import FORMAT_VERSION, Record

SHARD_BYTES = 500 << 20
_SOURCES = "Each source keeps its own licence. The counts are those of the records when the corpus was mixed."
_COLUMNS = [
    ["`id`, `source`, `group`", "text", "the record's name, where it comes from, and what a split keeps together"],
    ["`state`", "JSON text", "what the questions are about"],
    ["`questions[].name`, `.type`", "text", "`type` is `choice`, `score` or `noul` (yes/no)"],
    ["`questions[].instructions`", "JSON text", "the question; null if there is none"],
    ["`questions[].options`", "list of text", "option names, level indices, or `false` and `true`"],
    ["`questions[].descriptions`", "list of JSON text", "each option's description, or each level"],
    ["`questions[].label`", "int32", "an index into `options`"],
    ["`questions[].soft`, `.teacher`", "list of float64", "one weight an option; `soft` overrides `label`"],
    ["`extra`, `questions[].extra`", "JSON text", "every other field, and the order of fields"],
    ["`jev_format`", "int8", f"the format version, {FORMAT_VERSION}"],
]


def _write_split(entries: Iterator[Entry], folder: Path, split: str) -> tuple[Counts, Record]:
    census = Census()
    first = next(entries)
    paths: list[Path] = []
    for start in itertools.chain([first], entries):
        paths.append(folder / f"{split}-{len(paths):05d}.parquet")
        size = 0
        recent = []
        with record_writer(paths[-1]) as write:
            for entry in itertools.chain([start], entries):
                write(entry.record, entry.size)
                size += entry.size
                recent.append(entry.record)
                if len(recent) == 256:
                    census.add(recent)
                    recent = []
                if size >= SHARD_BYTES:
                    break
        census.add(recent)
    for path in paths:
        path.rename(path.with_name(f"{path.stem}-of-{len(paths):05d}.parquet"))
    return census.counts(), first.record


def _card(repo: str, summaries: dict[str, Counts], example: Record, report: MixReport | None) -> str:
    files = [{"split": split, "path": f"data/{split}-*"} for split in summaries]
    header = yaml.safe_dump({"tags": ["jev", "decision"], "configs": [{"config_name": "default", "data_files": files}]})
    counts = [[split, *(f"{count:,}" for count in summary.totals())] for split, summary in summaries.items()]
    shown = json.dumps(example.canonical(), indent=2, ensure_ascii=False)
    usage = f'from datasets import load_dataset\n\ndata = load_dataset("{repo}")'
    sections = [
        f"---\n{header}---",
        f"# {markdown.code(repo)}",
        "Typed decision records: each is one state, with `choice`, `score` and `noul` (yes/no) questions about it.",
        markdown.table(["split", *Counts.TOTALS], counts),
        *(["## Sources", _SOURCES, report.to_markdown()] if report else []),
        "## Loading",
        markdown.block(usage, "python"),
        "With the package jev-dataset, `jev_dataset.to_record(row)` gives a row as the record below.",
        "## Example",
        markdown.block(shown if len(shown) <= 6000 else shown[:6000] + "\n... (shortened)", "json"),
        "## Schema",
        markdown.table(["column", "type", "meaning"], _COLUMNS),
    ]
    return "\n\n".join(sections) + "\n"


def _write_repository(
    splits: Mapping[str, Iterator[Entry]], repo: str, folder: Path, report: MixReport | None
) -> dict[str, int]:
    """Write the shards and the card, and return each split's number of records."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo):
        raise ValueError(f"{repo!r} is not a Hub id such as org/name")
    if bad := [split for split in splits if not re.fullmatch(r"\w+", split)]:
        raise ValueError(f"a split's name on the Hub has only letters, digits and _, unlike {bad[0]!r}")
    (folder / "data").mkdir()
    written = {split: _write_split(entries, folder / "data", split) for split, entries in splits.items()}
    summaries = {split: summary for split, (summary, _) in written.items()}
    card = _card(repo, summaries, next(iter(written.values()))[1], report)
    (folder / "README.md").write_text(card, encoding="utf-8")
    return {split: summary.records for split, summary in summaries.items()}


def replacing(earlier: Iterable[str], files: Mapping[str, Path]) -> list[CommitOperation]:
    """Return the operations that put `files` in the place of `earlier`.

    They are for `create_commit`, since `upload_folder` makes several commits of a large folder.
    """
    removed = [CommitOperationDelete(name) for name in earlier if name not in files]
    return [*removed, *(CommitOperationAdd(name, path) for name, path in files.items())]


def _upload(folder: Path, repo: str, private: bool | None = None, token: Token = None) -> str:
    """Make one commit, which also removes the shards of an earlier push, and return its address."""
    api = HfApi(token=token)
    api.create_repo(repo, repo_type="dataset", private=private, exist_ok=True)
    files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    earlier = fnmatch.filter(api.list_repo_files(repo, repo_type="dataset"), "data/*-of-*.parquet")
    operations = replacing(earlier, files)
    return api.create_commit(repo, operations, commit_message="Upload jev records", repo_type="dataset").commit_url


@checks_keywords
def push(
    data: Data,
    repo: str,
    *,
    private: bool | None = None,
    dry_run: PathLike | None = None,
    split: str | None = None,
    **reading: Unpack[ReadingOptions],
) -> Written:
    """Publish records on the Hub as Parquet shards and a card, in one commit that replaces an earlier push.

    The card of a corpus from `mix` lists its sources, with their licences.

    Args:
        private: If the repository is new, make it private.
        dry_run: Write the same files to this new folder, and send nothing.

    >>> jev_dataset.push("data", "org/name", dry_run="preview").splits
    {'train': 48, 'validation': 16, 'test': 16}
    """
    reader = Reader(data, split, **reading)
    splits = {split: progress(entries, split) for split, entries in reader.good().items()}
    with staged_folder(dry_run) if dry_run else tempfile.TemporaryDirectory() as folder:
        counts = _write_repository(splits, repo, Path(folder), MixReport.of(data))
        place = os.fspath(dry_run) if dry_run else _upload(Path(folder), repo, private, reader.token)
    return Written(counts, place)
