"""`label`: writes a model's probabilities into records as their `teacher`, and picks up where a killed run stopped."""

import itertools
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

from datasets import Dataset, DatasetDict
from filelock import FileLock
from typing_extensions import Unpack

from jev_dataset.display.results import Block, Line, Result
from jev_dataset.display.terminal import progress
from jev_dataset.errors import warn
from jev_dataset.io.files import read_items
from jev_dataset.io.outputs import PathLike, staged_file
from jev_dataset.io.reading import Entry, read_entries
from jev_dataset.io.writing import check_target, json_writer, write_entries
from jev_dataset.keywords import checks_keywords, pick
from jev_dataset.loading import load
from jev_dataset.reader import Data, Reader
from jev_dataset.records.record import digest
from jev_dataset.records.values import JsonObject, encode, loads

from ..encoding.stats import TokenStats
from ..inference.opening import defaults_of, paths_of
from ..options import Hub, Opening, ServerOptions, TeacherOptions
from ..predictor import Model
from .choice import open_teacher, refuse_unused
from .teacher import Teacher

_BATCH = 64
_BATCH_CHARACTERS = 16 << 20


class _Batch(TypedDict):
    records: list[JsonObject]
    replaced: int
    stats: dict[str, int]


@dataclass(repr=False)
class Labelled(Result):
    """`resumed` counts the records that an earlier run had done, and `replaced` the questions that had a teacher.

    `failed` counts the records that a server or a chat model did not answer.
    """

    output: str
    records: int = 0
    resumed: int = 0
    replaced: int = 0
    failed: int = 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _blocks(self) -> Iterator[Block]:
        earlier = f", {self.resumed:,} of them from an earlier run" if self.resumed else ""
        yield Line(f"Wrote {self.records:,} model-labelled records to {self.output}{earlier}.")
        if self.failed:
            yield Line(f"{self.failed:,} of them got no teacher. The same job again asks only for those.")


def _as_written(entry: Entry) -> dict[str, Any]:
    """Return the record as its file spelled it, if a teacher can be added to that; otherwise its canonical form."""
    try:
        written = loads(entry.text)
    except ValueError:  # several lines of the rows dialect
        written = {}
    asked = written.get("questions")
    fits = isinstance(asked, dict) and list(asked) == [question.name for question in entry.record.questions]
    fits = (
        fits and all("type" in question for question in asked.values()) and not isinstance(written.get("answers"), dict)
    )
    return written if fits else entry.record.canonical()


def _labelled(teacher: Teacher, batch: list[Entry], first: int) -> _Batch:
    by_question, stats = teacher.shares([entry.record for entry in batch], first)
    probabilities = iter(by_question)
    records = []
    replaced = 0
    for entry in batch:
        records.append(_as_written(entry))
        for question, shares in zip(entry.record.questions, probabilities):
            if shares is not None:
                replaced += question.teacher is not None
                spelled = {"noul": shares[-1], "score": shares, "choice": dict(zip(question.options, shares))}
                records[-1]["questions"][question.name]["teacher"] = spelled[question.type]
    return {"records": records, "replaced": replaced, "stats": vars(stats)}


def _next_batch(entries: Iterator[Entry]) -> list[Entry]:
    batch = []
    size = 0
    for entry in itertools.islice(entries, _BATCH):
        batch.append(entry)
        if (size := size + entry.size) >= _BATCH_CHARACTERS:
            break
    return batch


def _finished(journal: BinaryIO, key: int) -> _Batch | None:
    """Return the journal's next batch, if it is whole and was made from the same model and input.

    If not, it ends here.
    """
    at = journal.tell()
    line = journal.readline()
    if line.endswith(b"\n") and line.startswith(b"%d " % key):
        return loads(line.partition(b" ")[2])
    journal.seek(at)
    journal.truncate()
    return None


def _write_output(journal: BinaryIO, output: Path) -> None:
    journal.seek(0)
    with staged_file(output) as path:
        lines = path.with_name("lines.jsonl") if check_target(output)[1] else path
        with json_writer(lines) as write:
            for line in journal:
                for record in loads(line.partition(b" ")[2])["records"]:
                    write(record)
        if lines != path:
            with open(lines, "rb") as file:
                write_entries(read_entries(read_items(file), str(output)), path)


def _label_into(teacher: Teacher, entries: Iterator[Entry], output: PathLike) -> Labelled:
    """Label the entries.

    Finished batches go to a hidden journal beside `output`, which itself appears only at the end.
    """
    target = Path(output).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    path = target.with_name(f".{target.name}.journal")
    stats = TokenStats()
    counts = Labelled(os.fspath(output))
    replies = target.with_name(f".{target.name}.replies")
    with FileLock(f"{path}.lock", timeout=0), open(path, "r+b" if path.exists() else "w+b") as journal:
        teacher.start_job(replies)
        while batch := _next_batch(entries):
            key = digest(encode([teacher.key, [(entry.text, entry.result) for entry in batch]]))
            if done := _finished(journal, key):
                counts.resumed += len(batch)
            else:
                done = _labelled(teacher, batch, counts.records)
                journal.write(b"%d %s\n" % (key, encode(done)))
                journal.flush()
            counts.records += len(batch)
            counts.replaced += done["replaced"]
            stats += TokenStats(**done["stats"])
        journal.truncate()
        counts.failed = teacher.failed
        counts.resumed = counts.resumed + teacher.recalled
        teacher.report("which are kept without a teacher")
        _write_output(journal, target)
    teacher.start_job("")
    if not counts.failed:
        replies.unlink(missing_ok=True)
    os.remove(path)
    Path(f"{path}.lock").unlink(missing_ok=True)
    if stats.losses():
        warn(stats.losses())
    if counts.replaced:
        warn(f"{counts.replaced:,} questions had a teacher already, which was replaced.")
    return counts


@checks_keywords
def label(
    teacher: Model,
    data: Data,
    output: PathLike | None = None,
    *,
    split: str | None = None,
    **options: Unpack[TeacherOptions],
) -> Dataset | DatasetDict | Labelled:
    """Write a model's probabilities into records as their `teacher`. All else stays as it is.

    Args:
        teacher: One of our models, a sentence encoder, a chat model, or the URL of a System One server.
        output: A .jsonl, .jsonl.gz or .parquet file. After a kill, the same call goes on where it stopped.
        split: By default the only one, or train. Of a dict of splits, all are labelled unless there is an `output`.
        options: For reading the data, and for loading the model. A server takes `server_model` and `concurrency`,
            and its key from the environment variable TYPESAFE_API_KEY.

    Returns:
        The records, as a `Dataset` or for a dict of splits a `DatasetDict`; or, with `output`, what was written.

    >>> taught = processors.label(model, records)
    >>> list(jev_dataset.to_record(taught[0])["questions"]["team"]["teacher"])
    ['billing', 'shipping', 'account', 'software']
    """
    refuse_unused([teacher], options)
    reader = Reader.of(data, split, options)
    reader.defaults = defaults_of(teacher, Hub.of(options))
    reader.labels = "optional"
    if output:
        check_target(os.fspath(output))
        reader.protect(output, *paths_of(teacher))
    whole = isinstance(data, Mapping) and "state" not in data and not split and not output
    if not whole:
        reader.choose("train")
    opened = open_teacher(teacher, Opening.of(options), pick(ServerOptions, options))
    labelled = DatasetDict()
    for name, entries in reader.good().items():
        with reader.locating(), tempfile.TemporaryDirectory() as scratch:
            written = _label_into(opened, progress(entries, "Labelling"), output or Path(scratch, "records.jsonl"))
            if output:
                return written
            labelled[name] = load(written.output, split="train", dialect=reader.dialect)
    return labelled if whole else labelled[reader.split]
