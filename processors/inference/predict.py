"""`predict`: a response for each record of any source, or a table with the answers beside its own columns."""

import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
from typing_extensions import Unpack

from jev_dataset.display import Written, note, paced, progress
from jev_dataset.errors import JevError, checks_keywords, setting
from jev_dataset.io.outputs import PathLike, digest_of, writing
from jev_dataset.io.reading import Entry, valid
from jev_dataset.io.remote import prepare_output, published
from jev_dataset.io.writing import json_writer
from jev_dataset.reader import Data, Purpose, Reader, rereadable
from jev_dataset.reader.parts import for_other_data
from jev_dataset.records.record import to_tables
from jev_dataset.records.values import JsonObject, encode, loads
from jev_dataset.saving import PartsJob, ShardFolder, wants_parts
from jev_dataset.tables.asking import DefaultQuestions
from jev_dataset.tables.sources import Table
from jev_dataset.tables.writing import append_columns, as_arrow, is_table_name, types_of, write_table

from ..artifacts.folder import read_questions
from ..artifacts.policy import Response
from ..artifacts.questions import ORIGIN_FIELD
from ..backbones import OURS, kind_of
from ..options import AnsweringOptions, Hub, ModelArguments
from ..predictor import Model, Predictor, split_names
from ..scorers.tabular import AnswerColumns, Examples, keys_of

_Ask = Callable[[Iterable[Entry]], Iterator[Response]]


def defaults_of(model: Model, hub: Hub) -> DefaultQuestions:
    """Return a model's questions and table settings. Of several models, they are those of the first that has any."""
    model = split_names(model)
    if isinstance(model, Predictor):
        return model.question_set.defaults
    if isinstance(model, str | os.PathLike):
        return read_questions(model, hub).defaults if kind_of(model, hub) in OURS else DefaultQuestions()
    of_members = (defaults_of(member, hub) for member in model)
    return next((defaults for defaults in of_members if defaults.questions), DefaultQuestions())


def path_of(model: Model | None) -> str | None:
    """Return where a model's files are, or None for a predictor in memory or a list of models."""
    model = model and split_names(model)
    return os.fspath(model) if isinstance(model, str | os.PathLike) else None


def paths_of(model: Model | None) -> list[str]:
    """Return the places of all of a model's files, which no output may overwrite."""
    model = model and split_names(model)
    members = [model] if model is None or isinstance(model, str | os.PathLike | Predictor) else model
    return list(filter(None, map(path_of, members)))


def answers_digest(predictor: Predictor) -> str:
    """Return a digest that changes whenever a predictor's answers may."""
    return digest_of([encode([predictor.scorer.fingerprint(), predictor.policy.to_json()])])


def _responses(predictor: Predictor, reader: Reader, split: str, in_place: bool) -> Iterator[Response]:
    with reader.locating():
        if in_place:
            yield from predictor.in_place(reader.entries(split, keeps_bad=True))
        else:
            for logits in predictor.stream_logits(paced(to_tables(valid(reader.entries(split))))):
                yield from predictor.responses(logits)


def _record_rows(reader: Reader, split: str) -> Iterator[Mapping[str, Any]]:
    """Yield each record's own fields, as its file has them."""
    for entry in reader.scan(split):
        if isinstance(entry.result, JevError):
            yield ({} if entry.result.id is None else {"id": entry.result.id}) | {"state": entry.text}
        else:
            fields = loads(entry.result.extra or "{}") | {"state": loads(entry.result.state)}
            yield {name: cell for name, cell in fields.items() if name not in ("questions", ORIGIN_FIELD)}


def _rows_of(tables: Iterator[pa.Table], span: range) -> Iterator[pa.Table]:
    """Yield the rows of these numbers, counted through all the tables."""
    before = 0
    for table in tables:
        if len(chosen := table[max(0, span.start - before) : max(0, span.stop - before)]):
            yield chosen
        before += len(table)


def _write_table(
    responses: Iterator[Response], reader: Reader, split: str, output: PathLike, whole: Reader, ask: _Ask
) -> int:
    """Write the table with its answers.

    The columns are known only after the last answer, so the responses wait in a scratch file. A part with no
    rows takes the columns of the `whole` data's first row.
    """
    read = reader.conversion.tables[split] if reader.conversion else []
    tables = [Table(table.source, table.wanted._replace(as_typed=True)) for table in read]
    is_parquet = os.fspath(output).lower().endswith(".parquet")
    arrow = as_arrow(tables) if is_parquet else None
    span = reader.span(split) if tables else range(0)
    questions = dict[str, str]()
    count = 0
    keys = set[str]()

    def table_rows() -> Iterator[Mapping[str, Any]]:
        return (row for table in tables for _, row in table.as_stored())

    def own_rows() -> Iterator[Mapping[str, Any]]:
        return itertools.islice(table_rows(), span.start, span.stop) if tables else _record_rows(reader, split)

    def every_row() -> Iterator[Mapping[str, Any]]:
        """Yield the rows that decide the columns and their types, which are the same in all the parts of a table."""
        return table_rows() if tables else own_rows() if count else itertools.islice(_record_rows(whole, split), 1)

    def note_columns(response: Response) -> None:
        for name, answer in response["answers"].items():
            questions[name] = answer["type"] if questions.get(name, answer["type"]) == answer["type"] else "choice"
        keys.update(keys_of(response))

    with writing(output), tempfile.TemporaryFile() as scratch:
        for response in responses:
            scratch.write(encode(response) + b"\n")
            note_columns(response)
            count += 1
        for response in () if count else ask(itertools.islice(whole.scan(split), 1)):
            note_columns(response)
        table_columns = dict.fromkeys(arrow[0].names if arrow else (name for row in every_row() for name in row))
        added = AnswerColumns(table_columns, questions, keys)

        def cells() -> Iterator[JsonObject]:
            scratch.seek(0)
            return (added.cells(loads(line)) for line in scratch)

        if arrow:
            append_columns(output, arrow[0], _rows_of(arrow[1], span), added.schema, cells())
        else:
            typed = {key: name for table in tables for key, name in table.typed.items()}
            columns = {key: typed.get(key, key) for key in (*table_columns, *added.names)}
            types = {**types_of(every_row()), **dict(zip(added.names, added.schema.types))} if is_parquet else {}
            write_table(
                output, columns, lambda: ({**row, **new} for row, new in zip(own_rows(), cells(), strict=True)), types
            )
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
    num_shards: int | None = None,
    shard_index: int | None = None,
    **options: Unpack[AnsweringOptions],
) -> Iterator[Response] | Written:
    """Answer records or a table's rows, in their order and in bounded memory.

    Args:
        output: A .csv, .tsv, .xlsx or .parquet file gets the data's own columns, and four more for each question.
            Any other name gets the responses as JSON Lines. Without it they are yielded. It may be at an address, such
            as `s3://`. With `num_shards` or under a launcher, it is a folder of Parquet parts with those columns.
        explain: Give each answer its `evidence`, the passages that it rests on.
        examples: Labelled data, such as the training data. Each response gets the three rows most like its state.
        split: By default the only one, or test.
        num_shards, shard_index: Machines can share the work on a folder, as for `jev_dataset.save`.
        options: For reading the data, and for loading the model.

    >>> [list(response["answers"]) for response in processors.predict(model, records[:1])]
    [['team', 'angry', 'urgency']]
    """
    in_parts = wants_parts(output, num_shards, shard_index, by_default=False)
    as_table = in_parts or bool(output and is_table_name(output))
    defaults = defaults_of(model, Hub.of(options))
    of_examples = Purpose(defaults, unknown_labels="add")
    labelled = None if examples is None else Reader.of(examples, None, for_other_data(options), of_examples)
    reader = Reader.of(rereadable(data) if as_table else data, split, options, Purpose(defaults, "ignored"))
    folder = ShardFolder(output, num_shards, shard_index, reader.token) if output and in_parts else None
    if output and not in_parts:
        for source in filter(None, (reader, labelled)):
            source.protect(output, *paths_of(model))
        prepare_output(os.fspath(output), reader.token)
    split = reader.choose("test")
    reader.survey()
    predictor = Predictor.open(model, ModelArguments.of(options)).explaining(explain)
    if labelled:
        predictor = predictor.copy()
        predictor.examples = Examples(predictor.scorer, labelled.stored(labelled.choose("train")))
    if not output:
        responses = _responses(predictor, reader, split, bool(reader.conversion))
        return responses if sys.stdout.isatty() else progress(responses, "Answering", reader.known_count(split))
    if as_table and not predictor.policy.thresholds:
        note(f"Every row needs review, until `calibrate` with {setting('error_rate')} has measured thresholds.")

    def write(source: Reader, name: str, path: Path) -> int:
        responses = _responses(predictor, source, name, as_table or bool(source.conversion))
        responses = progress(responses, "Answering", source.known_count(name))
        if as_table:
            return _write_table(responses, source, name, path, reader, predictor.in_place)
        with json_writer(path, lines_only=True) as write_line:
            return sum(1 for _ in map(write_line, responses))

    if folder:
        settings = encode([explain, labelled and labelled.digest(labelled.choose("train"))]).decode()
        return PartsJob(
            folder, reader, [split], {"another model": answers_digest(predictor), "other settings": settings}
        ).run(write)
    with published(output, reader.token) as path:
        return Written({split: write(reader, split, path)}, os.fspath(output))
