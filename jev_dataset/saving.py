"""`save`: records as a file in any dialect or as Parquet, or as the shards of a job that many machines share.

Nothing here schedules work. A shard is a function of its number, which a launcher or an executor hands out.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import pyarrow.parquet as pq
from typing_extensions import Unpack

from .display import Written, note, progress
from .errors import checks_keywords, setting, show
from .io.files import JOB_FILE, PART, is_data_file, is_sheet
from .io.notes import Notes, no_records
from .io.outputs import PathLike, digest_of, is_address
from .io.remote import Token, names_in, open_for_ranges, prepare_output, published
from .io.sources import JOB_VERSION, read_job
from .io.writing import check_target, write_entries
from .reader import Data, Reader, ReadingOptions, rereadable
from .reader.scanning import Shard


def launched() -> tuple[int, int]:
    """Return this process's rank and the number of processes, as `torchrun` and `accelerate launch` give them."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def wants_parts(
    output: PathLike | None, num_shards: int | None, shard_index: int | None, by_default: bool = True
) -> bool:
    """Tell whether an output is a folder of parts. `by_default` says what a local name with no extension is."""
    name = os.fspath(output or "")
    if not name or is_data_file(name) or is_sheet(name):
        if (num_shards or 1) > 1 or shard_index:
            given = f"{name} is one file" if name else "there is no output"
            raise ValueError(f"several shards or processes need a folder to write their parts to, and {given}")
        return False
    is_shared = num_shards is not None or shard_index is not None or name.endswith(("/", os.sep))
    return is_shared or (not Path(name).suffix and (by_default or is_address(name) or launched()[1] > 1))


class ShardFolder:
    """A local or remote folder of shards, and which of them this process writes.

    Without a `shard_index`, the processes of a launcher share the shards out, and a lone process takes them all.
    """

    def __init__(self, output: PathLike, num_shards: int | None, shard_index: int | None, token: Token) -> None:
        rank, processes = launched()
        self.address = os.fspath(output).rstrip("/") if is_address(output) else os.fspath(Path(output))
        self.count = processes if num_shards is None else num_shards
        self.token = token
        if self.count < 1:
            raise ValueError(f"{setting('num_shards')} must be at least 1, not {num_shards}")
        if shard_index is not None and not 0 <= shard_index < self.count:
            limits = f"from 0 to {self.count - 1}, since {setting('num_shards')} is {self.count}"
            raise ValueError(f"{setting('shard_index')} must be {limits}, not {shard_index}")
        self.indices = range(rank, self.count, processes) if shard_index is None else [shard_index]
        if os.path.isfile(self.address):
            raise NotADirectoryError(f"{output} is a file; give a folder")
        prepare_output(self.address, token)

    def place_of(self, name: str) -> str:
        return f"{self.address}/{name}"

    def writing(self, name: str, last: str = "") -> AbstractContextManager[Path]:
        """Return a context for writing a file or a flat folder, which appears whole. `last` is as for `published`."""
        return published(self.place_of(name), self.token, last)

    def readers(self, reader: Reader) -> Iterator[tuple[int, Reader]]:
        """Yield each of this process's shards with its reader. What the reads have to say is said once, at the end."""
        notes = Notes(reader.warnings())
        for index in self.indices:
            yield index, reader.shard(Shard(index, self.count), notes) if self.count > 1 else reader
        notes.warn(of_unlabelled=True)

    def refusal(self, difference: str) -> FileExistsError:
        return FileExistsError(f"{self.address} was written from {difference}; choose another folder, or remove it")


class PartsJob:
    """A job whose output is a Parquet part for each shard of each split.

    A note in the folder says what the parts are made from, and their names carry a digest of that. So parts of another
    job are refused even if two jobs start at the same moment, or their folders are copied into one.

    Args:
        facts: Digests of whatever shapes the output beside the data, each under the words for a difference in it.
    """

    def __init__(self, folder: ShardFolder, reader: Reader, splits: list[str], facts: Mapping[str, str]) -> None:
        if odd := [split for split in splits if not re.fullmatch(r"\w+", split)]:
            raise ValueError(f"a split's name in a folder of parts has only letters, digits and _, unlike {odd[0]!r}")
        reader.survey()
        self.folder = folder
        self._reader = reader
        self._splits = splits
        data = digest_of(f"{split} {reader.digest(split)}".encode() for split in splits)
        own = {"another number of shards": str(folder.count), "other data": data, **facts}
        self._digest = digest_of([json.dumps(own).encode()])[:8]
        self._present = names_in(folder.address, folder.token)
        for name in self._present:
            if (is_data_file(name) or is_sheet(name)) and not PART.fullmatch(name):
                raise FileExistsError(f"{folder.address} holds other data, such as {show(name)}; choose another folder")
        if not any(map(PART.fullmatch, self._present)):
            self._begin(own)
        self.agree(own)
        if any(part["job"] != self._digest for part in map(PART.fullmatch, self._present) if part):
            raise folder.refusal("other data or another model")

    def _begin(self, facts: Mapping[str, str]) -> None:
        """Note this job in a folder that has no part yet, whichever job has been there before."""
        if not facts.items() <= (read_job(self.folder.address, self.folder.token) or {}).get("facts", {}).items():
            self._note(facts)

    def _note(self, facts: Mapping[str, str]) -> None:
        report = self._reader.report
        job = {
            "splits": self._splits,
            "commit": self._reader.commit,
            "facts": facts,
            "report": report and report.to_json(),
        }
        with self.folder.writing(JOB_FILE) as path:
            path.write_text(json.dumps({"format_version": JOB_VERSION, **job}, indent=2) + "\n", encoding="utf-8")

    def agree(self, facts: Mapping[str, str]) -> None:
        """Refuse facts that differ from the folder's, and note those that are new, for the other shards to hold to."""
        job = read_job(self.folder.address, self.folder.token) or {"facts": {}, "commit": None}
        for difference in (words for words, digest in facts.items() if job["facts"].get(words, digest) != digest):
            has_moved = difference == "other data" and job["commit"] not in (None, self._reader.commit)
            raise self.folder.refusal(
                difference + f", which {setting('data_revision', job['commit'])} reads" * has_moved
            )
        if not facts.keys() <= job["facts"].keys():
            self._note({**job["facts"], **facts})

    def run(
        self,
        write: Callable[[Reader, str, Path], int],
        around: Callable[[str], AbstractContextManager[object]] = nullcontext,
        is_unfinished: Callable[[str], bool] = lambda part: False,
    ) -> Written:
        """Write this process's missing parts. The counts are those of all its parts, whenever they were written.

        Args:
            write: Writes a split of a shard's reader to a local file, which has the part's name, and counts its rows.
            around: Gives, for a part's address, a context that lasts until the part is in place.
            is_unfinished: Tells by its address whether a part that is there should be written again.
        """
        counts = dict.fromkeys(self._splits, 0)
        for index, reader in self.folder.readers(self._reader):
            for split in self._splits:
                name = f"{split}-part-{index:05d}-of-{self.folder.count:05d}-{self._digest}.parquet"
                place = self.folder.place_of(name)
                if name in self._present and not is_unfinished(place):
                    note(f"{place} is there already.")
                    with open_for_ranges(place, self.folder.token) as file:
                        counts[split] += pq.read_metadata(file).num_rows
                else:
                    with reader.locating(), around(place), self.folder.writing(name) as path:
                        counts[split] += (count := write(reader, split, path))
                        if not count and next(self._reader.scan(split), None) is None:
                            raise no_records(self._reader.path, split)
        return Written(counts, self.folder.address)


@checks_keywords
def save(
    data: Data,
    output: PathLike,
    *,
    to: str = "jev",
    split: str | None = None,
    num_shards: int | None = None,
    shard_index: int | None = None,
    **reading: Unpack[ReadingOptions],
) -> Written:
    """Write records to a file or to a folder of Parquet parts, as `jev-dataset convert` does.

    Args:
        output: A local path, or an address such as `hf://datasets/org/name/parts`. A file's extension picks the form:
            .parquet, or .jsonl or .json with an optional .gz or .zst. For several splits, put `{split}` in its name.
            A name with no extension is a folder of parts.
        to: The dialect to write: "jev", "kev" or "gold".
        num_shards, shard_index: Machines can share the work on a folder, each with its own index. By default a
            launcher's processes share it, and a lone process writes all the parts that are missing.
        reading: For reading the data. If it is a table, `questions` says what its columns mean.

    >>> jev_dataset.save("data", "{split}.parquet")
    Wrote 80 records (train 48, validation 16, test 16) to {split}.parquet
    """

    def write(reader: Reader, name: str, path: Path) -> int:
        return write_entries(progress(reader.entries(name), name), path, to)

    if wants_parts(output, num_shards, shard_index):
        check_target(".parquet", to)
        reader = Reader(rereadable(data), split, **reading)
        return PartsJob(ShardFolder(output, num_shards, shard_index, reader.token), reader, reader.wanted, {}).run(
            write
        )
    reader = Reader(data, split, **reading)
    output = os.fspath(output)
    check_target(output, to)
    if len(reader.wanted) > 1 and "{split}" not in output:
        advice = f"choose one with {setting('split')}, or put {{split}} in the output's name"
        raise ValueError(f"{reader.name} has the splits {', '.join(reader.wanted)}; {advice}")
    prepare_output(output, reader.token)
    counts = {}
    with contextlib.ExitStack() as stack:
        for name in reader.wanted:
            reader.protect(path := output.replace("{split}", name))
            counts[name] = write(reader, name, stack.enter_context(published(path, reader.token)))
    return Written(counts, output)
