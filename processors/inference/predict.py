"""`predict`: a response for each record of any source."""

import os
from collections.abc import Iterator
from typing import Any

from jev_dataset.display.results import Written
from jev_dataset.display.terminal import progress
from jev_dataset.io.outputs import PathLike, staged_file
from jev_dataset.io.reading import valid
from jev_dataset.io.writing import json_writer
from jev_dataset.loading import Data, Reader
from jev_dataset.records.schema import to_tables

from .answers import Response
from .predictor import Model, Predictor, open_model, path_of

_RECORDS = 128


def _responses(predictor: Predictor, reader: Reader, split: str) -> Iterator[Response]:
    tables = to_tables(valid(reader.good()[split]))
    small = (table.slice(start, _RECORDS) for table in tables for start in range(0, len(table), _RECORDS))
    with reader.locating():
        for found in predictor.stream_logits(small):
            yield from predictor.responses(found)


def predict(
    model: Model, data: Data, output: PathLike | None = None, *, split: str | None = None, **options: Any
) -> Iterator[Response] | Written:
    """Answer records, in their order and in bounded memory.

    Args:
        output: A JSON Lines file for the responses. Without it they are yielded.
        split: By default the only one, or test.
        options: For reading the data, and for loading the model.

    >>> [list(response["answers"]) for response in processors.predict(model, records[:1])]
    [['team', 'angry', 'urgency']]
    """
    reader = Reader.taking(data, split, options)
    if output:
        reader.protect(output, path_of(model))
        if os.fspath(output).lower().endswith(".parquet"):
            raise ValueError("responses are written as JSON; give a .jsonl file")
    split = reader.choose("test")
    responses, count = _responses(open_model(model, **options), reader, split), 0
    if not output:
        return responses
    with staged_file(output) as path, json_writer(path, lines_only=True) as write:
        for response in progress(responses, "Answering"):
            write(response)
            count += 1
    return Written({split: count}, os.fspath(output))
