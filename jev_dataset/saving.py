"""`save`: records, or a table, as a file in any dialect or as Parquet."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import datasets

from .display.results import Written
from .display.terminal import progress
from .errors import setting
from .io.outputs import PathLike, refuse_overwrite, staged_file
from .io.reading import Entry
from .io.skips import good_entries
from .io.writing import check_target, write_entries
from .loading import Data, Reader
from .tables.convert import Questions, read_questions, table_entries


def _from_table(
    reader: Reader, questions: PathLike | Questions, state: str | Sequence[str] | None
) -> dict[str, Iterator[Entry]]:
    if isinstance(questions, str | os.PathLike):
        state_in_file, questions = read_questions(os.fspath(questions))
        state = state or state_in_file
    path = reader.path
    if path is None and isinstance(reader.source, dict):
        tables = reader.source
    elif path is None or os.path.isfile(path) or (path.endswith((".csv", ".tsv")) and not os.path.exists(path)):
        tables = {reader.split or "train": reader.source}
    elif os.path.isdir(path):
        raise ValueError(f"{path} is a folder; convert one table at a time, or use jev_dataset.from_table")
    else:
        hub = {"revision": reader.revision, "split": reader.split, "token": reader.token}
        loaded = datasets.load_dataset(path, reader.config, **hub)
        tables = {reader.split: loaded} if reader.split else loaded
    splits = table_entries(tables, state, questions)
    return {split: good_entries(entries, reader.on_error, path) for split, entries in splits.items()}


def save(
    data: Data,
    output: PathLike,
    *,
    to: str = "jev",
    questions: PathLike | Questions | None = None,
    state: str | Sequence[str] | None = None,
    split: str | None = None,
    **reading: Any,
) -> Written:
    """Write records to a file, as `jev-dataset convert` does.

    Args:
        output: Its extension picks the form: .parquet, or .jsonl or .json with an optional .gz or .zst. For several
            splits, put `{split}` in the name.
        to: The dialect to write: "jev", "kev" or "gold".
        questions, state: If `data` is a table, what its columns mean, as in `from_table` or as a YAML file.

    >>> jev_dataset.save("data", "{split}.parquet")
    Wrote 80 records (train 48, validation 16, test 16) to {split}.parquet
    """
    reader, output = Reader(data, split, **reading), os.fspath(output)
    check_target(output, to)
    if not questions and reader.name.lower().endswith((".csv", ".tsv")):
        raise ValueError(f"{data} is a table; say what its columns mean with {setting('questions', 'questions.yaml')}")
    splits = _from_table(reader, questions, state) if questions else reader.good()
    if len(splits) > 1 and "{split}" not in output:
        advice = f"choose one with {setting('split')}, or put {{split}} in the output's name"
        raise ValueError(f"{reader.name} has the splits {', '.join(splits)}; {advice}")
    counts = {}
    with contextlib.ExitStack() as stack:
        for name, entries in splits.items():
            path = output.replace("{split}", name)
            if questions:
                refuse_overwrite(path, [given for given in (data, questions) if isinstance(given, str | os.PathLike)])
            else:
                reader.protect(path)
            counts[name] = write_entries(progress(entries, name), stack.enter_context(staged_file(path)), to)
    return Written(counts, output)
