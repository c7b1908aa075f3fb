"""From a file's name to its kind and its split, and from its bytes to its JSON values, one at a time."""

import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import JevError, show, warn
from ..records.record import damaged, to_record
from ..records.values import (
    MAX_RECORD_BYTES,
    Json,
    broken_json,
    check_record,
    dumps,
    is_unfinished,
    parse_exactly,
    repeated_keys,
    too_deep,
    too_large,
)

_PACKED = r"(\.(gz|zstd?))?$"
_DATA_FILE = re.compile(rf"\.(jsonl?|ndjson|jev|parquet){_PACKED}", re.IGNORECASE)
_CSV_FILE = re.compile(rf"\.(csv|tsv|tab){_PACKED}", re.IGNORECASE)
_METADATA = re.compile(r"(dataset_infos?|dataset_dict|state|config|manifest|jev_corpus|_jev_job)\.json")
CORPUS_FILE = "jev_corpus.json"
JOB_FILE = "_jev_job.json"  # pandas and pyarrow pass over a name that starts with _
PART = re.compile(r"(?P<split>\w+)-part-(?P<index>\d{5,})-of-(?P<count>\d{5,})-(?P<job>[0-9a-f]{8})\.parquet")
_VARIANT = re.compile(r"[-_.]((?:mis)?matched)(?![a-z])")
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")
_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "development"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}
_CHUNK = 1 << 20
_BLANK = r"(?:[\s\ufeff]|#[^\n]*\n)*"
# An array, or an object whose first line stops short and whose second line goes on with it.
_DOCUMENT = re.compile(_BLANK + r'(?:\[|\{(?:[^\n]*[,{\[:])?[ \t]*\n\s*["}])')
_GAP = re.compile(r"[\s\ufeff]*")


def is_json_or_parquet(name: str) -> bool:
    return bool(_DATA_FILE.search(name))


def is_data_file(name: str) -> bool:
    return is_json_or_parquet(name) and not _METADATA.fullmatch(os.path.basename(name))


def is_workbook(name: str) -> bool:
    return name.lower().endswith((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"))


def is_sheet(name: str) -> bool:
    """Tell whether a file is a CSV file or a workbook, and not the lock file that Excel keeps beside an open one."""
    return (bool(_CSV_FILE.search(name)) or is_workbook(name)) and not os.path.basename(name).startswith("~$")


def kind_of_split(relative: str) -> str | None:
    """Return train, validation or test for a split's name or a path, whose outermost part that names one decides."""
    for part in relative.split("/"):
        words = re.split(r"[-._ 0-9]+", part.lower())
        if len(named := [split for split, known in _WORDS.items() if not set(known).isdisjoint(words)]) == 1:
            return named[0]
    return None


def split_word(path: str) -> str | None:
    """Return what names the split in a file's name, as it is written there, such as "dev" or "test_matched"."""
    name = os.path.basename(path)
    for word in re.finditer(r"[A-Za-z]+", name):
        if any(word[0].lower() in known for known in _WORDS.values()):
            variant = _VARIANT.match(name, word.end())
            return word[0] + (variant[0] if variant else "")
    return None


def is_named(path: str, split: str) -> bool:
    """Tell whether a file has this split's own name, as `dev_r1.jsonl` and `dev_r1-00000-of-00001.parquet` do."""
    return bool(re.search(rf"(^|[-_.]){re.escape(split)}($|[-.])", os.path.basename(path)))


def _split_of(relative: str) -> str | None:
    """Return the split that a path names. The matched and the mismatched ones measure different things."""
    kind = kind_of_split(relative)
    variant = _VARIANT.search(relative.lower())
    return f"{kind}_{variant[1]}" if variant and kind in ("validation", "test") else kind


def sort_into_splits(files: dict[str, str]) -> dict[str, list[str]]:
    """Return the files of each split, given each one's path within its folder.

    If no name gives a split, all are train. A job's parts count where there is nothing else, or where they lie at the
    top, so that a job can write into a folder inside its input.
    """
    parts = {path: part["split"] for path in files if (part := PART.fullmatch(os.path.basename(path)))}
    if len(parts) < len(files):
        files = {path: relative for path, relative in files.items() if path not in parts or "/" not in relative}
    shards = {path: shard[1] for path, relative in files.items() if (shard := _SHARD.fullmatch(relative))}
    named = shards or {
        path: split for path, relative in files.items() if (split := parts.get(path) or _split_of(relative))
    }
    splits: dict[str, list[str]] = {}
    for path, split in sorted((named or dict.fromkeys(files, "train")).items()):
        splits.setdefault(split, []).append(path)
    return splits


class Item(NamedTuple):
    """A value and where it stood. `value` is a `JevError` if the text could not be parsed."""

    line: int
    text: str
    value: Any
    canonical: bool = False  # from a row in our schema, so that no field is taken for another dialect's
    repeated_keys: tuple[str, ...] = ()
    rounded: tuple[str, ...] = ()


def _item(line: int, text: str) -> Item:
    if len(text) > MAX_RECORD_BYTES // 4 and len(text.rstrip().encode(errors="replace")) > MAX_RECORD_BYTES:
        return Item(line, "", too_large())
    try:
        value, rounded = parse_exactly(text)
        return Item(line, text, value, False, repeated_keys(text, value), rounded)
    except RecursionError:
        return Item(line, text, too_deep())
    except JevError as error:
        return Item(line, text, error)


def _lines(head: str, stream: IO[str]) -> Iterator[Item]:
    buffered = io.StringIO(head)
    number = 1
    while True:
        line = buffered.readline()
        if not line.endswith("\n"):
            line += stream.readline(MAX_RECORD_BYTES + 1)
        if not line:
            return
        if len(line) > MAX_RECORD_BYTES + 1 or (len(line) > MAX_RECORD_BYTES and not line.endswith("\n")):
            yield Item(number, "", too_large())
            while line and not line.endswith("\n"):
                line = stream.readline(_CHUNK)
        elif (text := line.lstrip("\ufeff").strip()) and text[0] != "#":
            yield _item(number, text)
        number += 1


class _Documents:
    """The elements of arrays, and records that span lines, without holding more than one in memory."""

    def __init__(self, head: str, stream: IO[str]) -> None:
        self.text = head
        self.stream = stream
        self.at = 0
        self.line = 1
        self._unread = io.StringIO(newline="")

    def _read_more(self) -> bool:
        size = max(_CHUNK, min(pending := len(self.text) - self.at, MAX_RECORD_BYTES - pending))
        more = self._unread.read(size) or self.stream.read(size)
        self.text = self.text[self.at :] + more
        self.at = 0
        return bool(more)

    def _advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end

    def _peek(self) -> str:
        """Return the next character that is neither blank nor in a comment; empty at the end."""
        in_comment = False
        while self.at < len(self.text) or self._read_more():
            if in_comment or self.text[self.at] == "#":
                end = self.text.find("\n", self.at)
                in_comment = end < 0
                self._advance(len(self.text) if in_comment else end)
            elif (gap := _GAP.match(self.text, self.at)) and gap.end() > self.at:
                self._advance(gap.end())
            else:
                return self.text[self.at]
        return ""

    def _value(self) -> Item:
        while True:
            # Decoding builds every object. Of a long text, first ask a parser that builds none whether it ends.
            while len(self.text) - self.at > 4 * _CHUNK and is_unfinished(self.text[self.at :]):
                if len(self.text) - self.at > MAX_RECORD_BYTES:
                    raise too_large().at(line=self.line)
                if not self._read_more():
                    break
            try:
                _, end = json.JSONDecoder(parse_int=str).raw_decode(self.text, self.at)
                break
            except RecursionError:
                raise too_deep().at(line=self.line) from None
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.at, error.pos)
                cut_short = error.msg.startswith("Unterminated") or len(self.text) - error.pos < 16
                if cut_short and len(self.text) - self.at > MAX_RECORD_BYTES:
                    raise too_large().at(line=self.line) from None
                if not (cut_short and self._read_more()):
                    raise broken_json(error).at(line=line) from None
        item = _item(self.line, self.text[self.at : end])
        self._advance(end)
        if len(self.text) - end > 2 * _CHUNK:  # or each small value behind a large one would be taken for large
            self._unread = io.StringIO(self.text[end:] + self._unread.read(), newline="")
            self.text = ""
            self.at = 0
        return item

    def __iter__(self) -> Iterator[Item]:
        while first := self._peek():
            if first != "[":
                yield self._value()
                continue
            self.at += 1
            while self._peek() != "]":
                yield self._value()
                if (character := self._peek()) == ",":
                    self.at += 1
                elif character != "]":
                    detail = f"expected ',' or ']' but found {show(character) if character else 'the end of the file'}"
                    raise JevError("broken JSON", detail, line=self.line)
            self.at += 1


def from_objects(values: Iterable[Json]) -> Iterator[Item]:
    """Yield items for Python values: records in any dialect, or rows in our schema."""
    for number, value in enumerate(values, 1):
        stored = isinstance(value, Mapping) and "jev_format" in value and not isinstance(value.get("questions"), dict)
        try:
            if stored and isinstance(value, Mapping):
                asked: Any = value["questions"]
                value = record = to_record(value)
                if len(record["questions"]) < len(asked):
                    raise JevError("question asked twice", show([question["name"] for question in asked]))
            check_record(value)
            yield _item(number, dumps(value))._replace(canonical=stored)
        except JevError as error:
            yield Item(number, "", error)
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            yield Item(number, "", JevError("damaged row", show(error)))


def from_batches(schema: pa.Schema, batches: Iterable[pa.RecordBatch | pa.Table]) -> Iterator[Item]:
    """Return items for Arrow rows.

    A struct column has every row's keys in each row, so null questions are not asked.
    """
    rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
    if {"jev_format", "extra", "questions"} <= set(schema.names) and pa.types.is_struct(schema.field("questions").type):
        return iter([Item(1, "", damaged("the column 'questions' is no longer a list"))])
    if "questions" in schema.names and pa.types.is_struct(schema.field("questions").type):
        warn(
            "'questions' is a struct column: the program that wrote it gave every row the same order of questions "
            "and options, and the options of all rows. Prefer the JSON file it came from."
        )
        rows = (
            {**row, "questions": {name: item for name, item in (row["questions"] or {}).items() if item is not None}}
            for row in rows
        )
    return from_objects(rows)


def _parquet(file: IO[bytes]) -> Iterator[Item]:
    parquet = pq.ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False)
    return from_batches(parquet.schema_arrow, parquet.iter_batches(batch_size=256, use_threads=False))


def is_plain_lines(head: bytes) -> bool:
    """Tell whether a file that starts with `head` is uncompressed JSON Lines, which can be cut at any line end."""
    packed = head[:2] in _CODECS or head[:4] == b"PAR1"
    return not packed and not _DOCUMENT.match(head.decode(errors="replace").replace("\r\n", "\n"))


def read_items(file: IO[bytes], midway: bool = False) -> Iterator[Item]:
    """Yield the values in a file. A fault that hides the rest of the file ends the items with a fatal error.

    `midway` says that `file` is a later piece of a JSON Lines file. Its lines still count from 1.
    """
    try:
        magic = b"" if midway else file.read(4)
        file.seek(0)
        if magic == b"PAR1":
            yield from _parquet(file)
            return
        if magic[:2] in (b"\xff\xfe", b"\xfe\xff"):
            raise JevError("bytes that are not UTF-8", "the file is UTF-16; save it as UTF-8", line=1)
        if magic[:2] in _CODECS:
            file = pa.CompressedInputStream(file, _CODECS[magic[:2]])  # type: ignore[assignment, arg-type]
        with io.TextIOWrapper(file, encoding="utf-8", errors="surrogateescape") as stream:
            head = stream.read(1 << 16)
            yield from _Documents(head, stream) if not midway and _DOCUMENT.match(head) else _lines(head, stream)
    except JevError as error:
        error.fatal = True
        yield Item(error.line or 1, "", error)
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        yield Item(0, "", JevError("unreadable file", str(error), fatal=True))
