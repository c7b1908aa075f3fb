"""What a read has to say at its end: the bad records that it left out, and what the good ones would lose unsaid."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ..errors import JevError, setting, show, warn
from ..records.questions import FIELDS, Question, as_text, distribution, position
from ..records.record import Record
from ..records.values import Json, JsonObject, loads
from .reading import Entry, noting_changes

UNLABELLED = "questions without a label"
UNREAD = "unread field that looks like labels"
MEDIA = "pictures and other media are not read"
ONE_OPTION = "choice with one option"
_MEDIA = re.compile(r'"((?:image|img|video|audio|picture|photo|screenshot|attachment)s?(?:_(?:url|path|file)s?)?)":')
_LABEL_LIKE = re.compile(r"label|answer|target|gold|truth|correct|expected|verdict|solution|^(class|y|output)$", re.I)
_NOT_LABELS = re.compile(r"(^|_)(id|index|weight|source|src|split|name|version|count)$")
_SEARCHED = 2000
_MOST_KINDS = 50
_label = attrgetter("label")
_options = attrgetter("options")
_LISTED = 20


class RecordWarning(NamedTuple):
    """Something that was seen `times` times, and where it first was."""

    cause: str
    subject: str
    times: int
    file: str
    line: int | None
    question: str | None


def _is_answer(value: Json, question: Question) -> bool:
    levels = [as_text(loads(text or "null")) for text in question.descriptions]
    options = levels if question.type == "score" else question.options
    try:
        if isinstance(value, dict | list) or (question.type == "noul" and isinstance(value, float)):
            distribution(question.type, value, options, "soft")
        else:
            position(question.type, value, options)
    except JevError:
        return False
    return True


def _unread_on_record(fields: JsonObject, bare: list[Question], prefix: str = "") -> Iterator[str]:
    names = {question.name for question in bare}
    for key, value in fields.items():
        if value in (None, "", [], {}) or _NOT_LABELS.search(key):
            continue
        is_keyed = isinstance(value, dict) and not names.isdisjoint(value)
        is_option = isinstance(value, str) and any(
            question.type == "choice" and value in question.options for question in bare
        )
        if is_keyed or is_option or key in names or _LABEL_LIKE.search(key):
            yield prefix + key
        elif isinstance(value, dict) and prefix.count(".") < 2:
            yield from _unread_on_record(value, bare, f"{prefix}{key}.")


def _unread_on_question(question: Question) -> Iterator[str]:
    for key, value in loads(question.extra or "{}").items():
        is_candidate = key not in FIELDS and value is not None and not _NOT_LABELS.search(key)
        if is_candidate and (_LABEL_LIKE.search(key) or _is_answer(value, question)):
            yield key


class RecordWarnings:
    """Show it every record with `add`, and then `warn`.

    Args:
        about_labels: False for a job that needs no labels.
        from_table: The user has said where the labels are, so no other field is suspected.
    """

    def __init__(self, about_labels: bool = True, from_table: bool = False) -> None:
        self.about_labels = about_labels
        self._searches = 0 if from_table else _SEARCHED
        self.questions = 0
        self.by_kind: dict[tuple[str, str], RecordWarning] = {}

    def note(self, warning: RecordWarning) -> None:
        key = warning.cause, warning.subject
        if known := self.by_kind.get(key):
            self.by_kind[key] = known._replace(times=known.times + warning.times)
        elif len(self.by_kind) < _MOST_KINDS or warning.cause == UNLABELLED:
            self.by_kind[key] = warning

    def update(self, other: "RecordWarnings") -> None:
        self.questions += other.questions
        for warning in other.by_kind.values():
            self.note(warning)

    def _unlabelled(self, record: Record, file: str, line: int | None) -> None:
        bare = [
            question
            for question in record.questions
            if question.label is None and question.soft is None and question.teacher is None
        ]
        if not bare:
            return
        self.note(RecordWarning(UNLABELLED, "", len(bare), file, line, bare[0].name))
        if self._searches > 0 and (record.extra or any(question.extra for question in bare)):
            self._searches -= 1
            for path in _unread_on_record(loads(record.extra or "{}"), bare):
                self.note(RecordWarning(UNREAD, path, 1, file, line, None))
            for question in bare:
                for key in _unread_on_question(question):
                    self.note(RecordWarning(UNREAD, key, 1, file, line, question.name))

    def add(self, record: Record, file: str, line: int | None) -> None:
        questions = record.questions
        self.questions += len(questions)
        if self.about_labels and None in map(_label, questions):
            self._unlabelled(record, file, line)
        if record.extra and (keys := _MEDIA.findall(record.extra)):
            fields = loads(record.extra)
            for key in filter(fields.get, set(keys)):
                self.note(RecordWarning(MEDIA, key, 1, file, line, None))
        if 1 in map(len, map(_options, questions)):
            for question in questions:
                if question.type == "choice" and len(question.options) == 1:
                    self.note(RecordWarning(ONE_OPTION, question.name, 1, file, line, question.name))

    def passes(self, table: pa.Table) -> bool:
        """Count a table's questions, and say True, if none of its records could raise a warning. It is far quicker."""
        asked: Any = pc.list_flatten(table["questions"].combine_chunks())
        label, soft, teacher = (asked.field(name).is_null() for name in ("label", "soft", "teacher"))
        has_bare = pc.any(pc.and_(pc.and_(label, soft), teacher)).as_py()
        has_media = pc.any(pc.match_substring_regex(table["extra"], _MEDIA.pattern)).as_py()
        if has_bare or has_media or pc.min(pc.list_value_length(asked.field("options"))).as_py() == 1:
            return False
        self.questions += len(asked)
        return True

    def _detail(self, warning: RecordWarning) -> str:
        if warning.cause == UNLABELLED:
            return f"{warning.times:,} of {self.questions:,}, from here on; they are neither trained on nor scored"
        if warning.cause == MEDIA:
            times = f"{warning.times:,} of the records"
            return f"{show(warning.subject)} is in {times}, and a model sees only the state's text"
        if warning.cause == ONE_OPTION:
            return f"in {warning.times:,} of the records; its answer is certain, so nothing is learnt from it"
        if warning.question is not None:
            return f"{show(warning.subject)}; to have it read, rename it to `label`, or to `soft` for a distribution"
        advice = 'put each question\'s label under `expected`, as in "expected": {QUESTION: LABEL}'
        return f"{show(warning.subject)}; to have it read, {advice}"

    def problems(self) -> list[JevError]:
        return [JevError(value.cause, self._detail(value), *value[3:]) for value in self.by_kind.values()]

    def warn(self, of_unlabelled: bool = False) -> None:
        """Warn of what was doubtful.

        Loading unlabelled records is common. Unless asked, their count is given only beside a suspect field.
        """
        says_count = of_unlabelled or any(cause == UNREAD for cause, _ in self.by_kind)
        for problem in self.problems():
            if says_count or problem.cause != UNLABELLED:
                warn(str(problem))

    def watching(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Yield the same entries, and add the good ones."""
        for entry in entries:
            if not isinstance(entry.result, JevError):
                self.add(entry.record, entry.file, entry.line or None)
            yield entry


def check_on_error(on_error: str) -> None:
    if on_error not in ("raise", "skip"):
        raise ValueError(f"{setting('on_error')} must be 'raise' or 'skip', not {on_error!r}")


@dataclass
class Notes:
    """The notes of several pieces add up, so a read says the same however many processes shared it."""

    warnings: RecordWarnings = field(default_factory=RecordWarnings)
    skipped: int = 0
    first_skipped: list[str] = field(default_factory=list)

    def checked(self, entries: Iterable[Entry], on_error: str) -> Iterator[Entry]:
        """Yield the entries. A bad one is raised or counted, but one that hides the rest of its file is raised."""
        for entry in noting_changes(entries):
            if isinstance(error := entry.result, JevError):
                if error.fatal or on_error == "raise":
                    raise error
                self.skipped += 1
                self.first_skipped += [str(error)] * (len(self.first_skipped) < _LISTED)
            yield entry

    def update(self, other: "Notes") -> None:
        self.skipped += other.skipped
        self.first_skipped = [*self.first_skipped, *other.first_skipped][:_LISTED]
        self.warnings.update(other.warnings)

    def warn(self, of_unlabelled: bool = False) -> None:
        if self.skipped:
            lines = [f"Skipped {self.skipped:,} bad record{'s' * (self.skipped > 1)}:", *self.first_skipped]
            if self.skipped > _LISTED:
                lines.append(f"and {self.skipped - _LISTED:,} more; `jev-dataset validate` lists them all")
            warn("\n  ".join(lines))
        self.warnings.warn(of_unlabelled)


def good_entries(entries: Iterable[Entry]) -> Iterator[Entry]:
    return (entry for entry in entries if not isinstance(entry.result, JevError))


def no_records(name: str | None, split: str | None) -> JevError:
    return JevError("no records", f"in the {split} split" if split else "", name)


def read_whole(
    entries: Iterable[Entry], warnings: RecordWarnings, on_error: str, if_empty: JevError, of_unlabelled: bool = False
) -> Iterator[Entry]:
    """Yield a whole split's entries, as `Notes.checked` does, and warn at their end. It must have a good record."""
    notes = Notes(warnings)
    yield from warnings.watching(notes.checked(entries, on_error))
    notes.warn(of_unlabelled)
    if not warnings.questions:
        raise if_empty
