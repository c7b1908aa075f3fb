"""`predict`: a response for each record of any source, or a table with the answers beside its own columns."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from typing_extensions import Unpack

from jev_dataset.display.results import Written
from jev_dataset.display.terminal import note, progress
from jev_dataset.errors import JevError, setting
from jev_dataset.io.outputs import PathLike, staged_file, writing
from jev_dataset.io.writing import json_writer
from jev_dataset.keywords import checks_keywords
from jev_dataset.reader import Data, Reader, rereadable
from jev_dataset.reader.options import for_other_data
from jev_dataset.records.values import JsonObject, encode, loads
from jev_dataset.tables.sources import Table
from jev_dataset.tables.writing import append_columns, as_arrow, is_table_name, write_table

from ..options import AnsweringOptions, Hub, Opening
from ..policy.answers import Response
from ..predictor import Model, Predictor
from ..scorers.examples import Examples
from ..scorers.tabular import AnswerColumns, keys_of
from .opening import defaults_of, paths_of

_RECORDS = 128


def _responses(predictor: Predictor, reader: Reader, split: str, in_place: bool) -> Iterator[Response]:
    with reader.locating():
        if in_place:
            yield from predictor.in_place(reader.in_place(split))
        else:
            tables = reader.tables(split)
            small = (table.slice(start, _RECORDS) for table in tables for start in range(0, len(table), _RECORDS))
            for logits in predictor.stream_logits(small):
                yield from predictor.responses(logits)


def _record_rows(reader: Reader, split: str) -> Iterator[Mapping[str, Any]]:
    """Yield each record's own fields, as its file has them."""
    for entry in reader.scan()[split]:
        if isinstance(entry.result, JevError):
            yield ({} if entry.result.id is None else {"id": entry.result.id}) | {"state": entry.text}
        else:
            fields = loads(entry.result.extra or "{}") | {"state": loads(entry.result.state)}
            yield {name: cell for name, cell in fields.items() if name != "questions"}


def _write_table(responses: Iterator[Response], reader: Reader, split: str, output: PathLike) -> int:
    """Write the table with its answers.

    The columns are known only after the last answer, so the responses wait in a scratch file.
    """
    read = reader.conversion.tables[split] if reader.conversion else []
    tables = [Table(table.source, table.wanted._replace(as_typed=True)) for table in read]
    arrow = as_arrow(tables) if os.fspath(output).lower().endswith(".parquet") else None
    questions = dict[str, str]()
    count = 0
    keys = set[str]()

    def own_rows() -> Iterator[Mapping[str, Any]]:
        return (row for table in tables for _, row in table.as_stored()) if tables else _record_rows(reader, split)

    with writing(output), tempfile.TemporaryFile() as scratch:
        for response in responses:
            scratch.write(encode(response) + b"\n")
            for name, answer in response["answers"].items():
                questions[name] = answer["type"] if questions.get(name, answer["type"]) == answer["type"] else "choice"
            keys.update(keys_of(response))
            count += 1
        table_columns = dict.fromkeys(arrow[0].names if arrow else (name for row in own_rows() for name in row))
        added = AnswerColumns(table_columns, questions, keys)

        def cells() -> Iterator[JsonObject]:
            scratch.seek(0)
            return (added.cells(loads(line)) for line in scratch)

        if arrow:
            append_columns(output, *arrow, added.schema, cells())
        else:
            typed = {key: name for table in tables for key, name in table.typed.items()}
            columns = {key: typed.get(key, key) for key in (*table_columns, *added.names)}
            write_table(output, columns, lambda: ({**row, **new} for row, new in zip(own_rows(), cells(), strict=True)))
    return count


@checks_keywords
def predict(
    model: Model,
    data: Data,
    output: PathLike | None = None,
    *,
    explain: bool = False,
    examples: Data | None = None,
    split: str | None = None,
    **options: Unpack[AnsweringOptions],
) -> Iterator[Response] | Written:
    """Answer records or a table's rows, in their order and in bounded memory.

    Args:
        output: A .csv, .tsv, .xlsx or .parquet file gets the data's own columns, and four more for each question.
            Any other name gets the responses as JSON Lines. Without it they are yielded.
        explain: Give each answer its `evidence`, the passages that it rests on.
        examples: Labelled data, such as the training data. Each response gets the three rows most like its state.
        split: By default the only one, or test.
        options: For reading the data, and for loading the model.

    >>> [list(response["answers"]) for response in processors.predict(model, records[:1])]
    [['team', 'angry', 'urgency']]
    """
    as_table = bool(output and is_table_name(output))
    labelled = None if examples is None else Reader.of(examples, None, for_other_data(options))
    reader = Reader.of(rereadable(data) if as_table else data, split, options)
    reader.defaults = defaults_of(model, Hub.of(options))
    reader.labels = "ignored"
    if output:
        for source in filter(None, (reader, labelled)):
            source.protect(output, *paths_of(model))
    split = reader.choose("test")
    reader.survey()
    predictor = Predictor.open(model, Opening.of(options)).explaining(explain)
    if labelled:
        labelled.defaults = reader.defaults
        labelled.unknown_labels = "add"
        predictor = predictor.copy()
        predictor.examples = Examples(predictor.scorer, labelled.stored(labelled.choose("train")))
    responses = _responses(predictor, reader, split, as_table or bool(reader.conversion))
    count = 0
    if not output:
        return responses
    if as_table:
        if not predictor.policy.thresholds:
            note(f"Every row needs review, until `calibrate` with {setting('error_rate')} has measured thresholds.")
        return Written(
            {split: _write_table(progress(responses, "Answering"), reader, split, output)}, os.fspath(output)
        )
    with staged_file(output) as path, json_writer(path, lines_only=True) as write:
        for response in progress(responses, "Answering"):
            write(response)
            count += 1
    return Written({split: count}, os.fspath(output))
