"""`predict`: a response for each record of any source, or a table with the answers beside its own columns."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from jev_dataset.display.results import Written
from jev_dataset.display.terminal import note, progress
from jev_dataset.errors import JevError, setting
from jev_dataset.io.outputs import PathLike, staged_file, writing
from jev_dataset.io.reading import valid
from jev_dataset.io.writing import json_writer
from jev_dataset.reader import Data, Reader, rereadable
from jev_dataset.records.schema import to_tables
from jev_dataset.records.values import encode, loads
from jev_dataset.tables.sources import Table
from jev_dataset.tables.writing import is_table_name, write_table

from ..decisions.answers import Response
from ..layouts.rendering import render
from .opening import Model, defaults_of, open_model, path_of
from .predictor import Predictor
from .tabular import AnswerColumns

_RECORDS = 128


def _responses(predictor: Predictor, reader: Reader, split: str, in_place: bool) -> Iterator[Response]:
    with reader.locating():
        if in_place:
            yield from predictor.in_place(reader.in_place(split))
        else:
            tables = to_tables(valid(reader.good()[split]))
            small = (table.slice(start, _RECORDS) for table in tables for start in range(0, len(table), _RECORDS))
            for found in predictor.stream_logits(small):
                yield from predictor.responses(found)


def _own_rows(reader: Reader, split: str) -> Iterator[Mapping[str, Any]]:
    """A table's rows as they are stored. A record gives its own fields and its state."""
    for table in reader.conversion.tables[split] if reader.conversion else ():
        yield from (row for _, row in Table(table.source, table.wanted._replace(as_typed=True)).as_stored())
    for entry in () if reader.conversion else reader.scan()[split]:
        if isinstance(entry.result, JevError):
            yield {"state": entry.text}
        else:
            fields = loads(entry.result.extra or "{}") | {"state": render(loads(entry.result.state))}
            yield {name: cell for name, cell in fields.items() if name != "questions"}


def _write_table(responses: Iterator[Response], reader: Reader, split: str, output: PathLike) -> int:
    """The columns are known only after the last answer, so the responses wait in a scratch file."""
    questions, count, has_skips = dict[str, None](), 0, False
    with writing(output), tempfile.TemporaryFile() as scratch:
        for response in responses:
            scratch.write(encode(response) + b"\n")
            questions |= dict.fromkeys(response["answers"])
            count, has_skips = count + 1, has_skips or "skipped" in response
        own = list({name: None for row in _own_rows(reader, split) for name in row})
        added = AnswerColumns(own, questions, has_skips)

        def rows() -> Iterator[Mapping[str, Any]]:
            scratch.seek(0)
            pairs = zip(_own_rows(reader, split), scratch, strict=True)
            return ({**row, **added.cells(loads(line))} for row, line in pairs)

        tables = reader.conversion.tables[split] if reader.conversion else []
        write_table(output, [*own, *added.names], rows, tables[0].schema if len(tables) == 1 else None)
    return count


def predict(
    model: Model, data: Data, output: PathLike | None = None, *, split: str | None = None, **options: Any
) -> Iterator[Response] | Written:
    """Answer records or a table's rows, in their order and in bounded memory.

    Args:
        output: A .csv, .tsv, .xlsx or .parquet file gets the data's own columns, and four more for each question.
            Any other name gets the responses as JSON Lines. Without it they are yielded.
        split: By default the only one, or test.
        options: For reading the data, and for loading the model.

    >>> [list(response["answers"]) for response in processors.predict(model, records[:1])]
    [['team', 'angry', 'urgency']]
    """
    as_table = bool(output and is_table_name(output))
    reader = Reader.taking(rereadable(data) if as_table else data, split, options)
    reader.defaults, reader.labels = defaults_of(model, **options), "ignored"
    if output:
        reader.protect(output, path_of(model))
    split = reader.choose("test")
    reader.survey()
    predictor = open_model(model, **options)
    responses, count = _responses(predictor, reader, split, as_table or bool(reader.conversion)), 0
    if not output:
        return responses
    if as_table:
        if not predictor.policy.thresholds:
            note(f"The model has no thresholds to mark rows by. `calibrate` with {setting('error_rate')} adds them.")
        return Written(
            {split: _write_table(progress(responses, "Answering"), reader, split, output)}, os.fspath(output)
        )
    with staged_file(output) as path, json_writer(path, lines_only=True) as write:
        for response in progress(responses, "Answering"):
            write(response)
            count += 1
    return Written({split: count}, os.fspath(output))
