"""Writes a model's probabilities into records as their `teacher`, and picks up where a killed run stopped."""

import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from jev_dataset import JevWarning
from jev_dataset.files import read_items
from jev_dataset.outputs import staged_file
from jev_dataset.reading import Entry, read_entries
from jev_dataset.records import digest
from jev_dataset.schema import to_table
from jev_dataset.values import encode, loads
from jev_dataset.writing import check_target, json_writer, write_entries

from .encoding.stats import TokenStats
from .prediction import Predictor

_BATCH = 64


def _as_written(entry: Entry) -> dict[str, Any]:
    """The record as its file spelled it, if a teacher can be added to that; otherwise its canonical form."""
    try:
        written = loads(entry.text)
    except ValueError:  # several lines of the rows dialect
        written = {}
    fits = isinstance(written.get("questions"), dict) and not isinstance(written.get("answers"), dict)
    return written if fits else entry.record.canonical()


def _labelled(predictor: Predictor, batch: list[Entry], first: int) -> dict[str, Any]:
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


def _model_key(predictor: Predictor) -> int:
    """Changes with the head, the temperatures, the settings, and a sample of every weight."""
    weights = [
        tensor.flatten()[:: 1 + tensor.numel() // 64].float().tolist()
        for tensor in predictor.model.state_dict().values()
    ]
    return digest(encode([weights, predictor.model.config.temperatures, vars(predictor.processor.settings)]))


def _finished(journal: BinaryIO, key: int) -> dict[str, Any] | None:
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


def label(predictor: Predictor, entries: Iterator[Entry], output: str) -> dict[str, int]:
    """Finished batches go to a hidden journal beside `output`, which itself appears only at the end."""
    check_target(output)
    target = Path(output)
    target.parent.mkdir(parents=True, exist_ok=True)
    path = target.with_name(f".{target.name}.journal")
    model, stats, counts = _model_key(predictor), TokenStats(), {"records": 0, "resumed": 0, "replaced": 0}
    with FileLock(f"{path}.lock", timeout=0), open(path, "r+b" if path.exists() else "w+b") as journal:
        while batch := list(itertools.islice(entries, _BATCH)):
            key = digest(encode([model, [(entry.text, entry.result) for entry in batch]]))
            if done := _finished(journal, key):
                counts["resumed"] += len(batch)
            else:
                done = _labelled(predictor, batch, counts["records"])
                journal.write(b"%d %s\n" % (key, encode(done)))
                journal.flush()
            counts["records"] += len(batch)
            counts["replaced"] += done["replaced"]
            stats += TokenStats(**done["stats"])
        journal.truncate()
        _write_output(journal, target)
    os.remove(path)
    Path(f"{path}.lock").unlink(missing_ok=True)
    if stats.losses():
        warnings.warn(stats.losses(), JevWarning, stacklevel=2)
    if counts["replaced"]:
        warnings.warn(
            f"{counts['replaced']:,} questions had a teacher already, which was replaced.", JevWarning, stacklevel=2
        )
    return counts
