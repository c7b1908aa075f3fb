"""`push`: records as a config of a Hub repository, laid out as `datasets` does it, so plain `load_dataset` opens them.

The commits are our own. `push_to_hub` cannot append, and it either deletes the splits that it was not given or makes
a commit for each split. Each commit here is planned from the repository's head and names that as its parent, so
pushes that overlap both land. Every shard knows its own counts, so the card's are worked out anew each time.
"""

import itertools
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash
from datasets.config import MAX_SHARD_SIZE, UPLOADS_MAX_NUMBER_PER_COMMIT
from datasets.utils.py_utils import convert_file_size_to_int
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.hf_api import RepoFile
from typing_extensions import Unpack

from . import markdown
from .card import Card, SplitSize, folder_of
from .corpus.census import Census
from .display import Written, note, progress
from .errors import checks_keywords, setting, warn
from .io.files import CORPUS_FILE
from .io.notes import no_records
from .io.outputs import PathLike, file_digest, staged_folder
from .io.pieces import footer_of, is_stored
from .io.reading import Entry
from .io.remote import Files, Token, open_for_ranges, read_text, retrying
from .io.report import MixReport
from .io.writing import parquet_writer
from .reader import Data, Reader, ReadingOptions
from .records.record import Record
from .records.values import encode

_CARD = "README.md"
_NOTE_KEY = b"jev_shard"
_MODULUS = 1 << 128
_MOST_FILES = UPLOADS_MAX_NUMBER_PER_COMMIT - 2  # beside the card and the report
_COUNTED_AT_ONCE = 256


class _Note(msgspec.Struct):
    """What a shard says of itself in its footer.

    Attributes:
        digest: The sum of its records' hashes. That of a push is then the same however the push was cut into shards.
        report: In the first shard of a push, the report of `mix` on that split's sources.
    """

    format_version: int
    digest: str
    totals: list[int]
    report: str | None


class _Facts(NamedTuple):
    size: SplitSize
    digest: int
    report: str | None


def _facts_of(address: str, token: Token = None) -> _Facts | None:
    """Return what a file's footer says, or None unless it is Parquet in today's schema."""
    with open_for_ranges(address, token) as file:
        footer = footer_of(file)
        file_bytes = file.seek(0, os.SEEK_END)
    if footer is None or not is_stored(footer):
        return None
    arrow_bytes = sum(footer.row_group(number).total_byte_size for number in range(footer.num_row_groups))
    written = (footer.metadata or {}).get(_NOTE_KEY)
    own = written and msgspec.json.decode(written, type=_Note)
    if not own or own.totals[0] != footer.num_rows:  # another tool wrote the file, or changed it and kept the footer
        return _Facts(SplitSize(footer.num_rows, arrow_bytes, file_bytes, None), 0, None)
    return _Facts(SplitSize(footer.num_rows, arrow_bytes, file_bytes, own.totals), int(own.digest, 16), own.report)


def _total(shards: list[_Facts]) -> SplitSize:
    sizes = [shard.size for shard in shards]
    totals = [size.totals for size in sizes if size.totals]
    return SplitSize(
        sum(size.records for size in sizes),
        sum(size.arrow_bytes for size in sizes),
        sum(size.file_bytes for size in sizes),
        list(map(sum, zip(*totals))) if len(totals) == len(sizes) else None,
    )


def _holds(shards: list[_Facts], new: list[_Facts]) -> bool:
    """Tell whether some run of the shards has exactly the new shards' records."""
    wanted = sum(shard.digest for shard in new)
    sums = {total % _MODULUS for total in itertools.accumulate((shard.digest for shard in shards), initial=0)}
    return any((total + wanted) % _MODULUS in sums for total in sums)


def _write_shard(entries: Iterator[Entry], path: Path, most_bytes: int, report: str | None) -> None:
    census = Census()
    recent: list[Record] = []
    digest = 0
    size = 0
    footer: dict[bytes, bytes] = {}
    with parquet_writer(path, footer) as write:
        for entry in entries:
            write(entry.record, entry.size)
            digest += xxhash.xxh3_128_intdigest(encode(entry.record))
            recent.append(entry.record)
            if len(recent) == _COUNTED_AT_ONCE:
                census.add(recent)
                recent = []
            if (size := size + entry.size) >= most_bytes:
                break
        census.add(recent)
        footer[_NOTE_KEY] = msgspec.json.encode(_Note(1, f"{digest % _MODULUS:x}", census.counts().totals(), report))


def _write_shards(folder: str, most_bytes: int, reader: Reader, split: str) -> list[Path]:
    entries = progress(reader.entries(split), split)
    report = reader.report
    own = Path(tempfile.mkdtemp(dir=folder))
    paths: list[Path] = []
    for first in entries:
        of_split = report.of_split(split).to_json() if report and not paths and reader.is_first_shard else None
        paths.append(own / f"{len(paths)}.parquet")
        _write_shard(itertools.chain([first], entries), paths[-1], most_bytes, of_split)
    return paths


class _Head(NamedTuple):
    """A repository at one commit. `files` has each file's blob id."""

    root: str
    files: Mapping[str, str]
    card: str
    is_gated: bool = False


class _Step(NamedTuple):
    """One commit. `additions` are local files by their names in the repository."""

    additions: dict[str, Path]
    texts: dict[str, str]
    deletions: list[str]
    is_switched: bool
    stale: list[str]


class _Update:
    """Plans the commits that bring new shards into a config.

    Where they are too many for one commit, the card goes on naming the earlier files until all the new ones are there.
    """

    def __init__(self, repo: str, config: str, shards: dict[str, list[Path]], append: bool, token: Token) -> None:
        self.added = dict.fromkeys(shards, 0)
        self._repo = repo
        self._config = config
        self._folder = folder_of(config)
        self._shards = shards
        self._append = append
        self._token = token
        self._facts = {str(path): _facts_of(str(path)) for paths in shards.values() for path in paths}
        self._digests = {path: file_digest(path)[:8] for paths in shards.values() for path in paths}
        self._names: dict[str, dict[str, Path]] = {}
        self._done: _Step | None = None
        first = next(iter(shards.values()))[0]
        self._example = next(Reader(first).scan("train")).record

    def _read(self, head: _Head, splits: Files, new: Mapping[str, Path]) -> dict[str, list[_Facts]]:
        """Return the facts of each split's files. A file's footer is fetched once, however often the head moves."""
        keys = {
            name: str(new[name]) if name in new else head.files[name] for names in splits.values() for name in names
        }
        unread = {key: f"{head.root}/{name}" for name, key in keys.items() if key not in self._facts}
        with ThreadPoolExecutor(8) as pool:
            self._facts |= zip(unread, pool.map(partial(_facts_of, token=self._token), unread.values()))
        for name in (name for name, key in keys.items() if not self._facts[key]):
            names = f", config={self._config!r}, config_name={self._config!r}" * (self._config != "default")
            raise ValueError(
                f"{name} in {self._repo} is not Parquet in today's schema, so `load_dataset` could not open it beside "
                f"new shards. First rewrite it with jev_dataset.push({self._repo!r}, {self._repo!r}{names}), or choose "
                f"another {setting('config_name')}"
            )
        return {
            split: [facts for name in names if (facts := self._facts[keys[name]])] for split, names in splits.items()
        }

    def _name(self, head: _Head, card: Card, most_files: int) -> None:
        """Name the new shards. A name that ends in its file's digest takes the place of no other file."""
        live = card.files(self._config)
        kept = self._read(head, {split: live.get(split, []) for split in self._shards if self._append}, {})
        taken = {name for other in card.others(self._config) for names in card.files(other).values() for name in names}
        self._names = {}
        for split, paths in self._shards.items():
            new = [facts for path in paths if (facts := self._facts[str(path)])]
            is_there = self._append and _holds(kept[split], new)
            self.added[split] = 0 if is_there else _total(new).records
            numbers = [int(own[1]) + 1 for name in live.get(split, []) if (own := self._own(split).fullmatch(name))]
            first = max(numbers, default=0) if self._append else 0
            stems = [f"{self._folder}/{split}-{first + n:05d}-of-{first + len(paths):05d}" for n in range(len(paths))]
            if self._append or len(self._digests) > most_files or taken & {f"{stem}.parquet" for stem in stems}:
                stems = [f"{stem}-{self._digests[path]}" for stem, path in zip(stems, paths)]
            self._names[split] = {} if is_there else {f"{stem}.parquet": path for stem, path in zip(stems, paths)}

    def _check_formats(self, card: Card) -> None:
        """Mind that `load_dataset` reads every config in the format of the first."""
        unlike = card.in_other_formats()
        others = [config for config in unlike if config != self._config]
        if others and card.others("")[0] == self._config in unlike:
            raise ValueError(
                f"`load_dataset` would then read the config {others[0]!r} of {self._repo} as Parquet, which it is not. "
                f"First rewrite that one, or choose another {setting('config_name')}"
            )
        if others and card.others("")[0] in others:
            warn(
                f"`load_dataset` reads every config of {self._repo} in the format of {others[0]!r}, so it cannot open "
                "these Parquet shards until that config is Parquet too. `jev_dataset.load` opens them."
            )

    def _own(self, split: str) -> re.Pattern[str]:
        return re.compile(rf"{re.escape(self._folder)}/{split}-(\d+)(-of-\d+)?(-[0-9a-f]+)?\.parquet")

    def _stale(self, head: _Head, card: Card, wanted: Files, new: Mapping[str, Path]) -> list[str]:
        """Return the earlier shards of the splits that are replaced, apart from any that another config needs."""
        needed = {name for names in wanted.values() for name in names}
        for other in card.others(self._config):
            if not card.follows(other, self._config, new):
                needed.update(*card.files(other).values())
        patterns = [] if self._append else list(map(self._own, self._shards))
        return [name for name in head.files if name not in needed and any(own.fullmatch(name) for own in patterns)]

    def next_step(self, head: _Head, most_files: int) -> _Step:
        card = Card(head.card, head.files)
        if self._done is None:
            self._check_formats(card)
            self._name(head, card, most_files)
        is_tidying = bool(self._done and self._done.is_switched)
        new = {} if is_tidying else {name: path for names in self._names.values() for name, path in names.items()}
        live = card.files(self._config)
        wanted = dict(live)
        for split, names in () if is_tidying else self._names.items():
            wanted[split] = list(dict.fromkeys([*(live.get(split, []) if self._append else []), *names]))
        facts = self._read(head, wanted, new)
        missing = [name for name, path in new.items() if name not in head.files or self._digests[path] not in name]
        is_switched = len(missing) <= most_files
        stale = self._stale(head, card, wanted, new)
        stale = [name for name in self._done.stale if name in stale] if self._done and is_tidying else stale
        deletions = stale[: max(0, most_files - len(missing))]
        listing = {*head.files, *missing[:most_files]} - set(deletions)
        for other in card.others(self._config):
            if card.files(other, listing) != card.files(other) or new.keys() & head.files:
                if card.follows(other, self._config, new or list(itertools.chain(*wanted.values()))):
                    card.forget_sizes(other)
                elif card.files(other, listing) != card.files(other):
                    card.declare(other, card.files(other), listing)
        texts = {}
        if is_switched:
            card.declare(self._config, wanted, listing)
            report = MixReport.of_texts(shard.report for shard in itertools.chain(*facts.values()) if shard.report)
            card.describe(self._config, {split: _total(shards) for split, shards in facts.items()}, report)
            if not (self._append and card.has_usage):  # a gated repository's card is open to all
                card.show_usage(
                    self._repo, self._config, next(iter(self._shards)), None if head.is_gated else self._example
                )
            if report:
                texts[f"{self._folder}/{CORPUS_FILE}"] = report.to_json()
            elif f"{self._folder}/{CORPUS_FILE}" in head.files:
                deletions = [*deletions, f"{self._folder}/{CORPUS_FILE}"]
        else:
            card.declare(self._config, live or {"train": [f"{self._folder}/unfinished.parquet"]}, listing)
        texts[_CARD] = str(card)
        additions = {name: new[name] for name in missing[:most_files]}
        return _Step(additions, texts, deletions, is_switched, [name for name in stale if name not in deletions])

    def preview(self, folder: Path) -> None:
        """Put in a folder what a new repository would get."""
        step = self.next_step(_Head("", {}, _title(self._repo)), len(self._digests))
        (folder / self._folder).mkdir()
        for name, path in step.additions.items():
            path.rename(folder / name)
        for name, text in step.texts.items():
            (folder / name).write_bytes(text.encode())

    def note_done(self, step: _Step) -> None:
        self._done = step

    @property
    def is_finished(self) -> bool:
        return bool(self._done and self._done.is_switched and not self._done.stale)


class _Upload:
    """Makes an update's commits on a branch, or on a pull request that its first commit opens."""

    def __init__(self, repo: str, update: _Update, revision: str | None, create_pr: bool, token: Token) -> None:
        self._api = HfApi(token=token)
        self._repo = repo
        self._update = update
        self._revision = revision
        self._create_pr = create_pr
        self._token = token
        self._uploaded: dict[tuple[str, str | None], CommitOperationAdd] = {}  # by name, and by the file they replace
        self._place = ""

    def _commit(self) -> None:
        about = self._api.dataset_info(self._repo, revision=self._revision)
        root = f"hf://datasets/{self._repo}@{about.sha}"
        tree = self._api.list_repo_tree(self._repo, recursive=True, revision=about.sha, repo_type="dataset")
        files = {entry.path: entry.blob_id for entry in tree if isinstance(entry, RepoFile)}
        card = read_text(f"{root}/{_CARD}", self._token) if _CARD in files else _title(self._repo)
        if card is None:
            raise OSError(f"the card of {self._repo} could not be read, so nothing was pushed")
        step = self._update.next_step(_Head(root, files, card, bool(about.gated)), _MOST_FILES)
        self._place = self._place or f"{self._api.endpoint}/datasets/{self._repo}/commit/{about.sha}"
        if step.additions or step.deletions or step.texts[_CARD] != card:
            keys = [(name, files.get(name)) for name in step.additions]
            for key in set(keys) - self._uploaded.keys():  # a commit that is tried again does not send them again
                self._uploaded[key] = CommitOperationAdd(key[0], step.additions[key[0]])
            operations: list[CommitOperation] = [self._uploaded[key] for key in keys]
            operations += [CommitOperationAdd(name, text.encode()) for name, text in step.texts.items()]
            operations += map(CommitOperationDelete, step.deletions)
            made = self._api.create_commit(
                self._repo,
                operations,
                commit_message="Upload jev records",
                repo_type="dataset",
                revision=self._revision,
                create_pr=self._create_pr,
                parent_commit=about.sha,
            )
            self._uploaded = {}
            self._place = made.pr_url or (self._place if "/discussions/" in self._place else made.commit_url)
            self._revision = made.pr_revision or self._revision
            self._create_pr = self._create_pr and not made.pr_revision
        self._update.note_done(step)

    def run(self, private: bool | None) -> str:
        """Make the commits, and return the address of the last one or of the pull request."""
        if not retrying(partial(self._api.repo_exists, self._repo, repo_type="dataset")):
            retrying(partial(self._api.create_repo, self._repo, repo_type="dataset", private=private, exist_ok=True))
        if self._revision and not self._revision.startswith("refs/pr/") and not self._create_pr:
            retrying(
                partial(self._api.create_branch, self._repo, branch=self._revision, repo_type="dataset", exist_ok=True)
            )
        while not self._update.is_finished:
            retrying(self._commit)
        return self._place


def _title(repo: str) -> str:
    return f"# {markdown.code(repo)}\n"


def _check_names(repo: str, config_name: str, splits: list[str]) -> None:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo):
        raise ValueError(f"{repo!r} is not a Hub id such as org/name")
    if not re.fullmatch(r"(?!__)\w[\w.-]*", config_name) or config_name == "data":
        rule = "has only letters, digits, _, . and -, and is not 'data', which is the default config's folder"
        raise ValueError(f"{setting('config_name')} {rule}, unlike {config_name!r}")
    if bad := [split for split in splits if not re.fullmatch(r"\w+", split) or split == "all"]:
        rule = "has only letters, digits and _, and is not 'all', which `datasets` keeps for all splits together"
        raise ValueError(f"a split's name on the Hub {rule}, unlike {bad[0]!r}")


@checks_keywords
def push(
    data: Data,
    repo: str,
    *,
    config_name: str = "default",
    append: bool = False,
    private: bool | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    max_shard_size: int | str | None = None,
    dry_run: PathLike | None = None,
    split: str | None = None,
    **reading: Unpack[ReadingOptions],
) -> Written:
    """Publish records on the Hub as Parquet shards. They replace only the same splits of the same config.

    The card gets the counts, and for a corpus from `mix` its sources with their licences. That part lies between
    markers, and the rest of the card stays as it is.

    Args:
        config_name: The config to write. `config` is the one to read, if `data` is on the Hub too.
        append: Put the records after those that are there. Records that one earlier push brought are not added again.
        private: If the repository is new, make it private.
        revision, create_pr: The branch to write to, and whether to open a pull request in place of changing it.
        max_shard_size: The bytes of a shard before compression, such as the default "500MB".
        dry_run: Write to this new folder what a new repository would get, and send nothing.

    >>> jev_dataset.push("data", "org/name", dry_run="preview").splits
    {'train': 48, 'validation': 16, 'test': 16}
    """
    reader = Reader(data, split, **reading)
    _check_names(repo, config_name, reader.wanted)
    size = str(max_shard_size or MAX_SHARD_SIZE)
    most_bytes = int(size) if size.isdigit() else convert_file_size_to_int(size)
    output = staged_folder(dry_run) if dry_run else tempfile.TemporaryDirectory()
    with output as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
        shards = {}
        for name in reader.wanted:
            shards[name] = list(
                itertools.chain(*reader.in_processes(name, partial(_write_shards, scratch, most_bytes)))
            )
            if not shards[name]:
                raise no_records(reader.path, name)
        update = _Update(repo, config_name, shards, append, reader.token)
        if dry_run:
            update.preview(Path(folder))
            return Written(update.added, os.fspath(dry_run))
        place = _Upload(repo, update, revision, create_pr, reader.token).run(private)
    for name in (name for name, count in update.added.items() if not count):
        note(f"The {name} split of {repo} has these records already.")
    return Written(update.added, place)
