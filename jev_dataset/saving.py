"""`save`: records, or a table, as a file in any dialect or as Parquet."""

import contextlib
import os
import shutil

import pyarrow.parquet as pq
from typing_extensions import Unpack

from .display.results import Written
from .display.terminal import progress
from .errors import JevError, setting
from .io.columnar import is_stored
from .io.outputs import PathLike, staged_file
from .io.writing import check_target, write_entries
from .keywords import checks_keywords
from .reader import Data, Reader, ReadingOptions


@checks_keywords
def save(
    data: Data,
    output: PathLike,
    *,
    to: str = "jev",
    split: str | None = None,
    **reading: Unpack[ReadingOptions],
) -> Written:
    """Write records to a file, as `jev-dataset convert` does.

    Args:
        output: Its extension picks the form: .parquet, or .jsonl or .json with an optional .gz or .zst. For several
            splits, put `{split}` in the name.
        to: The dialect to write: "jev", "kev" or "gold".
        reading: For reading the data. If it is a table, `questions` says what its columns mean.

    >>> jev_dataset.save("data", "{split}.parquet")
    Wrote 80 records (train 48, validation 16, test 16) to {split}.parquet
    """
    reader = Reader(data, split, **reading)
    output = os.fspath(output)
    check_target(output, to)
    splits = reader.good()
    if len(splits) > 1 and "{split}" not in output:
        advice = f"choose one with {setting('split')}, or put {{split}} in the output's name"
        raise ValueError(f"{reader.name} has the splits {', '.join(splits)}; {advice}")
    counts = {}
    with contextlib.ExitStack() as stack:
        for name, entries in splits.items():
            path = output.replace("{split}", name)
            reader.protect(path)
            staged = stack.enter_context(staged_file(path))
            files = reader.files.get(name, [])
            if check_target(path)[1] and len(files) == 1 and not reader.given and is_stored(files[0]):
                # Rows that were read by column have no text. If all were, the file is already what we would write.
                sound = [not entry.text for entry in progress(entries, name)]
                if all(sound) and len(sound) == pq.read_metadata(files[0]).num_rows:
                    counts[name] = len(sound)
                    _ = shutil.copyfile(files[0], staged)
                    continue
                entries = (entry for entry in reader.scan()[name] if not isinstance(entry.result, JevError))
            counts[name] = write_entries(progress(entries, name), staged, to)
    return Written(counts, output)
