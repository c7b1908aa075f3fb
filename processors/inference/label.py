"""`label`: writes a model's probabilities into records as their `teacher`, and picks up where a killed run stopped."""

import itertools
import os
import tempfile
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, DatasetDict
from typing_extensions import Unpack

from jev_dataset.display import Block, Line, Result, progress
from jev_dataset.errors import JevError, checks_keywords, pick, setting, show, warn
from jev_dataset.io.files import Item
from jev_dataset.io.outputs import PathLike, digest_of, is_address
from jev_dataset.io.reading import Entry, read_entries
from jev_dataset.io.remote import prepare_output, published
from jev_dataset.io.writing import check_target, json_writer, write_entries
from jev_dataset.loading import load
from jev_dataset.reader import Data, Purpose, Reader, rereadable
from jev_dataset.records.record import Record
from jev_dataset.records.values import JsonObject, dumps, loads
from jev_dataset.saving import PartsJob, ShardFolder, wants_parts

from ..artifacts.questions import ORIGIN_FIELD
from ..options import Hub, ModelArguments, ServerOptions, TeacherOptions
from ..predictor import Model
from .predict import defaults_of, paths_of
from .teacher import Journal, Teacher
from .teachers import open_teacher, refuse_unused

_SAMPLE = 32  # the records by which the cost of a job is estimated


@dataclass(repr=False)
class Labelled(Result):
    """`resumed` counts the records that an earlier run had done, and `replaced` the questions that had a teacher.

    `failed` counts the records that a server or a chat model did not answer in full.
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
            yield Line(f"{self.failed:,} of them lack an answer. The same job again asks only for those.")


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


def _journal_of(output: PathLike) -> Path:
    """Return where an output's journal is: hidden beside it, or in the cache of `datasets` if the output is remote."""
    if is_address(output):
        return Path(datasets.config.HF_DATASETS_CACHE, "jev-journals", digest_of([os.fspath(output).encode()]))
    target = Path(output).resolve()
    return target.with_name(f".{target.name}.journal")


class _Labelling:
    """One call's work. A journal goes once its output is in place, unless some records are still to be asked."""

    def __init__(self, teacher: Teacher, added: JsonObject, only: Sequence[str]) -> None:
        self._teacher = teacher
        self._added = added
        self._only = frozenset(only)
        self._unasked = set(only)
        self._replaced = 0
        self._agreed: str | None = None
        self.job: PartsJob | None = None

    def _asked(self, record: Record) -> Record:
        """Return a record with only the questions to answer. The name `topics` also chooses `topics.jobs`."""
        if not self._only:
            return record
        asked = []
        for question in record.questions:
            if names := self._only & {question.name, question.name.partition(".")[0]}:
                self._unasked -= names
                asked.append(question)
        return record._replace(questions=asked)

    def _taught(self, reader: Reader, split: str) -> Generator[Item, None, None]:
        waiting: deque[Entry] = deque()

        def records() -> Iterator[Record]:
            for entry in reader.entries(split):
                waiting.append(entry)
                yield self._asked(entry.record)

        remaining = records()
        sample = list(itertools.islice(remaining, _SAMPLE))
        if reader.table or len(sample) < _SAMPLE:  # then every name has come up, before any request
            self._refuse_unasked(reader)
        total = len(sample) if len(sample) < _SAMPLE else reader.known_count(split)
        self._teacher.announce(sample, total)
        with closing(self._teacher.answers(itertools.chain(sample, remaining))) as every:
            for answers in progress(every, "Labelling", total):
                if self.job and self._teacher.version != self._agreed:
                    self._agreed = self._teacher.version
                    self.job.agree({"the answers of another model": str(self._agreed)})
                entry = waiting.popleft()
                record: dict[str, Any] = _as_written(entry) | self._added
                for question, shares in zip(self._asked(entry.record).questions, answers):
                    if shares is not None:
                        self._replaced += question.teacher is not None
                        spelled = {"noul": shares[-1], "score": shares, "choice": dict(zip(question.options, shares))}
                        record["questions"][question.name]["teacher"] = spelled[question.type]
                        record["questions"][question.name]["taught_by"] = self._teacher.model_name
                yield Item(entry.line, dumps(record), record)

    def write(self, reader: Reader, split: str, path: Path) -> int:
        """Write a split's records with their teacher to a local file, and count them."""
        before = self._teacher.records
        with closing(self._taught(reader, split)) as taught:
            if check_target(path)[1]:
                write_entries(read_entries(taught, reader.name, reader.dialect), path)
            else:
                with json_writer(path) as write:
                    for item in taught:
                        write(item.value)
        self._teacher.refuse_total_failure()
        self._refuse_unasked(reader)
        return self._teacher.records - before

    def _refuse_unasked(self, reader: Reader) -> None:
        if self._unasked and not self.job:  # a shard need not have every question
            raise JevError("no such question", f"{setting('only')} has {show(sorted(self._unasked))}", reader.name)

    @contextmanager
    def journaled(self, output: PathLike) -> Iterator[None]:
        path = _journal_of(output)
        path.parent.mkdir(parents=True, exist_ok=True)
        failed = self._teacher.failed
        with closing(Journal(path)) as self._teacher.journal:
            yield
        if self._teacher.failed == failed:
            path.unlink()

    def into_parts(self, folder: ShardFolder, reader: Reader, split: str) -> Labelled:
        chosen = {"other questions": dumps(sorted(self._only))} if self._only else {}
        self.job = PartsJob(folder, reader, [split], {"another teacher": self._teacher.key, **chosen})
        written = self.job.run(self.write, self.journaled, lambda part: _journal_of(part).exists())
        if self._unasked and self._teacher.records:
            warn(f"No record of these parts asks {show(sorted(self._unasked))}, which {setting('only')} has.")
        return self.result(folder.address, written.records)

    def into_file(self, output: PathLike, reader: Reader, split: str) -> Labelled:
        with reader.locating(), self.journaled(output), published(output, reader.token) as path:
            records = self.write(reader, split, path)
        return self.result(output, records)

    def result(self, output: PathLike, records: int) -> Labelled:
        teacher = self._teacher
        teacher.report("which are kept without those answers")
        if self._replaced:
            warn(f"{self._replaced:,} questions had a teacher already, which was replaced.")
        resumed = records - teacher.records + teacher.recalled
        return Labelled(os.fspath(output), records, resumed, self._replaced, teacher.failed)


def _refuse_losing_teachers(output: PathLike, reader: Reader, split: str, only: Sequence[str]) -> None:
    """Refuse to replace a file that has teachers for other questions, which the data would not bring along."""

    def taught(entries: Iterator[Entry]) -> set[str]:
        records = (
            entry.record for entry in itertools.islice(entries, _SAMPLE) if not isinstance(entry.result, JevError)
        )
        return {question.name for record in records for question in record.questions if question.teacher is not None}

    lost = taught(Reader(output).scan("train")) - taught(reader.scan(split))
    if lost := {name for name in lost if not {name, name.partition(".")[0]} & set(only)}:
        advice = "give it as the data, with another output"
        raise FileExistsError(f"{output} has a teacher for {show(sorted(lost))}; to keep that, {advice}")


@checks_keywords
def label(
    teacher: Model,
    data: Data,
    output: PathLike | None = None,
    *,
    only: Sequence[str] = (),
    split: str | None = None,
    num_shards: int | None = None,
    shard_index: int | None = None,
    **options: Unpack[TeacherOptions],
) -> Dataset | DatasetDict | Labelled:
    """Write a model's probabilities into records as their `teacher`, and its name as `taught_by`. All else stays.

    Args:
        teacher: One of our models, a sentence encoder, a chat model, or the URL of a server.
        output: A .jsonl, .jsonl.gz or .parquet file, or a folder of parts, as for `jev_dataset.save`. After a kill,
            the same call goes on where it stopped.
        only: The names of the questions to answer. The others keep any teacher that they have.
        split: By default the only one, or train. Of a dict of splits, all are labelled unless there is an `output`.
        num_shards, shard_index: Machines can share the work on a folder, as for `jev_dataset.save`.
        options: For reading the data, and for loading the model. A server takes `api`, `server_model` and
            `concurrency`. Its key is read from TYPESAFE_API_KEY, or with `api="chat"` from OPENAI_API_KEY.

    Returns:
        The records, as a `Dataset` or for a dict of splits a `DatasetDict`; or, with `output`, what was written.

    >>> taught = processors.label(model, records)
    >>> list(jev_dataset.to_record(taught[0])["questions"]["team"]["teacher"])
    ['billing', 'shipping', 'account', 'software']
    """
    refuse_unused([teacher], options)
    only = [only] if isinstance(only, str) else only
    in_parts = wants_parts(output, num_shards, shard_index)
    purpose = Purpose(defaults_of(teacher, Hub.of(options)), "optional")
    reader = Reader.of(rereadable(data) if in_parts or only else data, split, options, purpose)
    folder = ShardFolder(output, num_shards, shard_index, reader.token) if output and in_parts else None
    if output and not in_parts:
        check_target(os.fspath(output))
        reader.protect(output, *paths_of(teacher))
        prepare_output(os.fspath(output), reader.token)
    is_whole = isinstance(data, Mapping) and "state" not in data and not split and not output
    splits = reader.wanted if is_whole else [reader.choose("train")]
    if only and output and os.path.isfile(output):
        _refuse_losing_teachers(output, reader, splits[0], only)
    opened = open_teacher(teacher, ModelArguments.of(options), pick(ServerOptions, options))
    added: JsonObject = {}
    if table := reader.settled:  # so that a student reads the same tables
        added[ORIGIN_FIELD] = {name: value for name, value in table.to_dict().items() if name != "questions"}
    if folder:
        return _Labelling(opened, added, only).into_parts(folder, reader, splits[0])
    if output:
        return _Labelling(opened, added, only).into_file(output, reader, splits[0])
    labelled = DatasetDict()
    for name in splits:
        opened.start_job()
        with tempfile.TemporaryDirectory() as scratch:
            written = _Labelling(opened, added, only).into_file(Path(scratch, "records.jsonl"), reader, name)
            labelled[name] = load(written.output, split="train", dialect=reader.dialect)
        if reader.report:
            reader.report.attach(labelled[name])
    return labelled if is_whole else labelled[splits[0]]
