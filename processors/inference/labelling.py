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

from jev_dataset.display.results import Block, Line, Result
from jev_dataset.display.terminal import progress
from jev_dataset.errors import warn
from jev_dataset.io.files import read_items
from jev_dataset.io.outputs import PathLike, staged_file
from jev_dataset.io.reading import Entry, read_entries
from jev_dataset.io.writing import check_target, json_writer, write_entries
from jev_dataset.loading import Data, Reader, load
from jev_dataset.records.record import digest
from jev_dataset.records.schema import to_table
from jev_dataset.records.values import JsonObject, encode, loads

from ..encoding.stats import TokenStats
from .predictor import Model, Predictor, open_model, path_of

_BATCH, _BATCH_CHARACTERS = 64, 16 << 20


class _Batch(TypedDict):
    records: list[JsonObject]
    replaced: int
    stats: dict[str, int]


@dataclass(repr=False)
class Labelled(Result):
    """`resumed` counts the records that an earlier run had done, and `replaced` the questions that had a teacher."""

    output: str
    records: int = 0
    resumed: int = 0
    replaced: int = 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _blocks(self) -> Iterator[Block]:
        earlier = f", {self.resumed:,} of them from an earlier run" if self.resumed else ""
        yield Line(f"Wrote {self.records:,} model-labelled records to {self.output}{earlier}.")


def _as_written(entry: Entry) -> dict[str, Any]:
    """The record as its file spelled it, if a teacher can be added to that; otherwise its canonical form."""
    try:
        written = loads(entry.text)
    except ValueError:  # several lines of the rows dialect
        written = {}
    fits = isinstance(written.get("questions"), dict) and not isinstance(written.get("answers"), dict)
    return written if fits else entry.record.canonical()


def _labelled(predictor: Predictor, batch: list[Entry], first: int) -> _Batch:
    found = predictor.logits(to_table([entry.record for entry in batch]), first)
    probabilities, records, replaced = iter(predictor.probabilities(found)), [], 0
    for entry in batch:
        records.append(_as_written(entry))
        for question, shares in zip(entry.record.questions, probabilities):
            if shares is not None:
                replaced += question.teacher is not None
                teacher = {"noul": shares[-1], "score": shares, "choice": dict(zip(question.options, shares))}
                records[-1]["questions"][question.name]["teacher"] = teacher[question.type]
    return {"records": records, "replaced": replaced, "stats": vars(found.stats)}


def _next_batch(entries: Iterator[Entry]) -> list[Entry]:
    batch, size = [], 0
    for entry in itertools.islice(entries, _BATCH):
        batch.append(entry)
        if (size := size + len(entry.text)) >= _BATCH_CHARACTERS:
            break
    return batch


def _model_key(predictor: Predictor) -> int:
    """Changes with the head, the temperatures, the settings, and a sample of every weight."""
    weights = [
        tensor.flatten()[:: 1 + tensor.numel() // 64].float().tolist()
        for tensor in predictor.model.state_dict().values()
    ]
    return digest(encode([weights, predictor.model.config.temperatures, vars(predictor.processor.settings)]))


def _finished(journal: BinaryIO, key: int) -> _Batch | None:
    """The journal's next batch, if it is whole and was made from the same model and input. If not, it ends here."""
    at, line = journal.tell(), journal.readline()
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


def _label_into(predictor: Predictor, entries: Iterator[Entry], output: PathLike) -> Labelled:
    """Finished batches go to a hidden journal beside `output`, which itself appears only at the end."""
    target = Path(output)
    target.parent.mkdir(parents=True, exist_ok=True)
    path = target.with_name(f".{target.name}.journal")
    model, stats, counts = _model_key(predictor), TokenStats(), Labelled(os.fspath(output))
    with FileLock(f"{path}.lock", timeout=0), open(path, "r+b" if path.exists() else "w+b") as journal:
        while batch := _next_batch(entries):
            key = digest(encode([model, [(entry.text, entry.result) for entry in batch]]))
            if done := _finished(journal, key):
                counts.resumed += len(batch)
            else:
                done = _labelled(predictor, batch, counts.records)
                journal.write(b"%d %s\n" % (key, encode(done)))
                journal.flush()
            counts.records += len(batch)
            counts.replaced += done["replaced"]
            stats += TokenStats(**done["stats"])
        journal.truncate()
        _write_output(journal, target)
    os.remove(path)
    Path(f"{path}.lock").unlink(missing_ok=True)
    if stats.losses():
        warn(stats.losses())
    if counts.replaced:
        warn(f"{counts.replaced:,} questions had a teacher already, which was replaced.")
    return counts


def label(
    teacher: Model, data: Data, output: PathLike | None = None, *, split: str | None = None, **options: Any
) -> Dataset | DatasetDict | Labelled:
    """Write a model's probabilities into records as their `teacher`. All else stays as it is.

    Args:
        output: A .jsonl, .jsonl.gz or .parquet file. After a kill, the same call goes on where it stopped.
        split: By default the only one, or train. Of a dict of splits, all are labelled unless there is an `output`.
        options: For reading the data, and for loading the model.

    Returns:
        The records, as a `Dataset` or for a dict of splits a `DatasetDict`; or, with `output`, what was written.

    >>> taught = processors.label(model, records)
    >>> list(jev_dataset.to_record(taught[0])["questions"]["team"]["teacher"])
    ['billing', 'shipping', 'account', 'software']
    """
    reader = Reader.taking(data, split, options)
    if output:
        check_target(os.fspath(output))
        reader.protect(output, path_of(teacher))
    whole = isinstance(data, Mapping) and "state" not in data and not split and not output
    if not whole:
        reader.choose("train")
    predictor, labelled = open_model(teacher, **options), DatasetDict()
    for name, entries in reader.good().items():
        with reader.locating(), tempfile.TemporaryDirectory() as scratch:
            written = _label_into(predictor, progress(entries, "Labelling"), output or Path(scratch, "records.jsonl"))
            if output:
                return written
            labelled[name] = load(written.output, split="train", dialect=reader.dialect)
    return labelled if whole else labelled[reader.split]
