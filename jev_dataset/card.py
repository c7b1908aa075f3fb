"""A data set's card. Its header says which files each config reads, and our part of its text lies between markers."""

import glob
import itertools
import json
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from datasets import DatasetInfo, SplitDict, SplitInfo
from datasets.data_files import sanitize_patterns
from datasets.info import DatasetInfosDict
from fsspec.utils import glob_translate
from huggingface_hub import CardData, DatasetCard
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from . import markdown
from .corpus.census import Counts
from .io.files import is_data_file, is_sheet, sort_into_splits
from .io.remote import Files
from .io.report import MixReport
from .records.record import FEATURES, FORMAT_VERSION, Record

_Entry = dict[str, Any]
_USAGE = "usage"
_LONGEST_EXAMPLE = 6000
_ABOUT = "Typed decision records: each is one state, with `choice`, `score` and `noul` (yes/no) questions about it."
_SOURCES = "Each source keeps its own licence. The counts are those of the records when the corpus was mixed."
_TO_RECORD = "With the package jev-dataset, `jev_dataset.to_record(row)` gives a row as the record below."
_COLUMNS = [
    ["`id`, `source`, `group`", "text", "the record's name, where it comes from, and what a split keeps together"],
    ["`state`", "JSON text", "what the questions are about"],
    ["`questions[].name`, `.type`", "text", "`type` is `choice`, `score` or `noul` (yes/no)"],
    ["`questions[].instructions`", "JSON text", "the question; null if there is none"],
    ["`questions[].options`", "list of text", "option names, level indices, or `false` and `true`"],
    ["`questions[].descriptions`", "list of JSON text", "each option's description, or each level"],
    ["`questions[].label`", "int32", "an index into `options`, from 0"],
    ["`questions[].soft`, `.teacher`", "list of float64", "one weight an option; `soft` overrides `label`"],
    ["`extra`, `questions[].extra`", "JSON text", "every other field, and the order of fields"],
    ["`jev_format`", "int8", f"the format version, {FORMAT_VERSION}"],
]
_PANDAS = """import pandas as pd

rows = data["{split}"].to_pandas().explode("questions", ignore_index=True)
rows["question"] = [q["name"] for q in rows["questions"]]
rows["answer"] = [None if pd.isna(q["label"]) else q["options"][int(q["label"])] for q in rows["questions"]]"""
_DUCKDB = """SELECT id, state, q.name AS question, q.options[q.label + 1] AS answer  -- DuckDB's lists start at 1
FROM (SELECT *, unnest(questions) AS q FROM 'hf://datasets/{repo}/{folder}/{split}-*.parquet')"""
# What releases before the markers wrote, and a push writes anew. Whatever the owner has added stays.
_UNMARKED = [
    re.escape(_ABOUT) + r"\n\n\| split \| records \|.*\n(\|.*\n)+\n?",
    r"## Loading\n\n```python\nfrom datasets import load_dataset\n\ndata = .*\n```\n\n"
    + re.escape(_TO_RECORD)
    + "\n\n?",
    r"## Example\n\n(`{3,})json\n\{\n(  .*\n)+(\}|\.\.\. \(shortened\))\n\1\n\n?",
    r"## Schema\n\n\| column \| type \| meaning \|\n(\|.*\n)+(?<= \|\n)\n?",
]


class SplitSize(NamedTuple):
    """`totals` are those of `Counts`, unless some of the files do not know theirs."""

    records: int
    arrow_bytes: int
    file_bytes: int
    totals: Sequence[int] | None


def with_header(card: str) -> str:
    """Return a card with a header, since the card classes log a warning for one that has none."""
    return card if REGEX_YAML_BLOCK.search(card) else "---\n{}\n---\n" + card


def add_our_tags(header: CardData) -> None:
    tags = header.get("tags") or []
    header["tags"] = list(dict.fromkeys([*([tags] if isinstance(tags, str) else tags), "jev", "decision"]))


def folder_of(config: str) -> str:
    """Return the folder in which `datasets` keeps a config's shards."""
    return "data" if config == "default" else config


def _matching(patterns: Iterable[str], listing: Collection[str]) -> list[str]:
    rules = (re.compile(glob_translate(posixpath.normpath(pattern))) for pattern in patterns)
    return [path for rule in rules for path in sorted(listing) if rule.match(path)]


def _patterns_in(entry: _Entry) -> Files:
    folder = str(entry.get("data_dir") or "")
    declared = sanitize_patterns(entry["data_files"]) if entry.get("data_files") else {}
    return {split: [posixpath.join(folder, pattern) for pattern in declared[split]] for split in declared}


class Card:
    """The card of a repository that has these files. A card that names no config has the one that its files suggest."""

    def __init__(self, text: str, listing: Collection[str]) -> None:
        self._card = DatasetCard(with_header(text))
        self._listing = listing
        self._entries: dict[str, _Entry] = {
            str(entry["config_name"]): entry for entry in self._card.data.get("configs") or []
        }
        if not self._entries and any(is_data_file(name) or is_sheet(name) for name in listing):
            self._entries["default"] = {"config_name": "default"}

    def __str__(self) -> str:
        self._card.data["configs"] = list(self._entries.values())  # in their order, since the first picks the builder
        add_our_tags(self._card.data)
        return str(self._card)

    def in_other_formats(self) -> list[str]:
        """Return the configs that have files other than Parquet."""
        files = {config: itertools.chain(*self.files(config).values()) for config in self._entries}
        return [config for config in files if not all(name.endswith(".parquet") for name in files[config])]

    def others(self, config: str) -> list[str]:
        return [name for name in self._entries if name != config]

    def files(self, config: str, listing: Collection[str] | None = None) -> Files:
        """Return the files that each of a config's splits reads, or would read among another listing."""
        if config not in self._entries:
            return {}
        listing = self._listing if listing is None else listing
        entry = self._entries[config]
        if patterns := _patterns_in(entry):
            return {split: files for split in patterns if (files := _matching(patterns[split], listing))}
        inside = _matching([posixpath.join(str(entry.get("data_dir") or ""), "**")], listing)
        return sort_into_splits({path: path for path in inside if is_data_file(path) or is_sheet(path)})

    def follows(self, other: str, config: str, new: Collection[str]) -> bool:
        """Tell whether another config is a view over this one's files, such as one that joins several."""
        own = {path for paths in self.files(config).values() for path in paths}
        theirs = {path for paths in self.files(other, {*self._listing, *new}).values() for path in paths}
        in_folder = {path for path in theirs if posixpath.dirname(path) == folder_of(config)}
        return bool(_patterns_in(self._entries[other]) and theirs & set(new)) and in_folder <= own | set(new)

    def declare(self, config: str, splits: Files, listing: Collection[str]) -> None:
        """Make a config read exactly these files of the listing: by a pattern where one does that, or else by name."""
        entry = self._entries.setdefault(config, {"config_name": config})
        declared = _patterns_in(entry)
        data_files = []
        for split, files in splits.items():
            choices = [[f"{folder_of(config)}/{split}-*"], declared.get(split, []), list(map(glob.escape, files))]
            paths = next((paths for paths in choices if _matching(paths, listing) == files), choices[-1])
            data_files.append({"split": split, "path": paths[0] if len(paths) == 1 else paths})
        entry.pop("data_dir", None)
        entry["data_files"] = data_files

    def forget_sizes(self, config: str) -> None:
        """Take away a config's counts, since `load_dataset` refuses one whose files no longer have them."""
        infos = self._card.data.get("dataset_info") or []
        for info in infos if isinstance(infos, list) else [infos]:
            for key in ("splits", "download_size", "dataset_size"):
                if str(info.get("config_name", "default")) == config:
                    info.pop(key, None)

    def describe(self, config: str, sizes: Mapping[str, SplitSize], report: MixReport | None) -> None:
        """Give a config's columns and counts, both for `load_dataset` and for people."""
        splits = SplitDict({name: SplitInfo(name, size.arrow_bytes, size.records) for name, size in sizes.items()})
        info = DatasetInfo(features=FEATURES, splits=splits, config_name=config)
        info.download_size = sum(size.file_bytes for size in sizes.values())
        info.dataset_size = sum(size.arrow_bytes for size in sizes.values())
        DatasetInfosDict({config: info}).to_dataset_card_data(self._card.data)
        self._entries[config].pop("features", None)
        if config == "default" and re.search(_UNMARKED[0], self._card.text):
            for written in _UNMARKED:
                self._card.text = re.sub(written, "", self._card.text, count=1)
        unknown = ["-"] * (len(Counts.TOTALS) - 1)
        rows = [
            [name, *(f"{count:,}" for count in size.totals or [size.records]), *([] if size.totals else unknown)]
            for name, size in sizes.items()
        ]
        title = "## Records" if config == "default" else f"## Records of {markdown.code(config)}"
        sections = [title, markdown.table(["split", *Counts.TOTALS], rows)]
        sections += [_SOURCES, report.to_markdown()] if report else []
        self._card.text = markdown.with_section(self._card.text, f"config {config}", "\n\n".join(sections), _USAGE)

    @property
    def has_usage(self) -> bool:
        return markdown.has_section(self._card.text, _USAGE)

    def show_usage(self, repo: str, config: str, split: str, example: Record | None) -> None:
        names = ", ".join(map(json.dumps, [repo] if config == "default" else [repo, config]))
        sections = [
            "## Loading",
            _ABOUT,
            markdown.block(f"from datasets import load_dataset\n\ndata = load_dataset({names})", "python"),
            "These give a row for each question, in pandas and in DuckDB. A `state` is JSON text.",
            markdown.block(_PANDAS.format(split=split), "python"),
            markdown.block(_DUCKDB.format(repo=repo, folder=folder_of(config), split=split), "sql"),
        ]
        if example:
            shown = json.dumps(example.canonical(), indent=2, ensure_ascii=False)
            shown = shown if len(shown) <= _LONGEST_EXAMPLE else shown[:_LONGEST_EXAMPLE] + "\n... (shortened)"
            sections += ["## Example", _TO_RECORD, markdown.block(shown, "json")]
        sections += ["## Schema", markdown.table(["column", "type", "meaning"], _COLUMNS)]
        self._card.text = markdown.with_section(self._card.text, _USAGE, "\n\n".join(sections))
