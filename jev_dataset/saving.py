"""`save`: records, or a table, as a file in any dialect or as Parquet."""

import contextlib
import os
from pathlib import Path

from typing_extensions import Unpack

from .display.results import Written
from .display.terminal import progress
from .errors import setting
from .io.outputs import PathLike
from .io.remote import prepare_output, published
from .io.writing import check_target, write_entries
from .keywords import checks_keywords
from .reader import Data, Reader, ReadingOptions, rereadable
from .sharding import PartsJob, ShardFolder, wants_parts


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
