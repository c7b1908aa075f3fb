"""Loads Parquet in our own schema by column, with each distinct question validated once.

A batch is passed on only if reading it row by row would change nothing. Any other batch is read row by row, which is
where every error comes from.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..records.questions import Question, canonical_question, parse_question
from ..records.record import FORMAT_VERSION, KEY_COLUMNS, Record, keys_of
from ..records.values import MAX_QUESTIONS, MAX_RECORD_BYTES, checked_dumps, loads
from .edited import first_extras
from .files import from_batches
from .reading import Entry, read_entries

_ROWS = 2000
_BATCH_BYTES = 16 << 20
_MEMO_BYTES = 4 << 20
_SAFE_BYTES = MAX_RECORD_BYTES // 20  # escapes and repeated option names cannot grow a record past the limit


def _halved(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    if len(batch) > 1 and batch.nbytes > _SAFE_BYTES:
        yield from _halved(batch.slice(0, len(batch) // 2))
        yield from _halved(batch.slice(len(batch) // 2))
    else:
        yield batch


def batches_of(parquet: pq.ParquetFile, row_groups: range) -> Iterator[pa.RecordBatch]:
    groups = map(parquet.metadata.row_group, row_groups)
    row_bytes = max(group.total_byte_size // max(1, group.num_rows) for group in groups)
    rows = max(1, min(_ROWS, _BATCH_BYTES // (row_bytes + 1)))
    for batch in parquet.iter_batches(rows, list(row_groups), use_threads=False):
        yield from _halved(batch)


def _lengths(lists: Any) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _keys(questions: Any) -> Any:
    """Return a key for each question, which is equal for those that differ at most in their weights.

    No UTF-8 text holds the bytes that part its fields.
    """
    join: Any = pc.binary_join_element_wise  # its stub takes no plain separator
    parts = [questions.field(name).cast(pa.binary()) for name in ("name", "type", "instructions", "extra")]
    for name in ("options", "descriptions"):
        lists = questions.field(name)
        texts = lists.values.cast(pa.binary()).fill_null(b"\xfd")
        parts.append(pc.binary_join(pa.ListArray.from_arrays(lists.offsets, texts), pa.scalar(b"\xfe")))
    label = questions.field("label")
    flags = [label.is_null(), questions.field("soft").is_null(), questions.field("teacher").is_null()]
    code = label.fill_null(0).to_numpy().astype(np.int64) * 8
    code += sum(flag.to_numpy(zero_copy_only=False).astype(np.int64) << bit for bit, flag in enumerate(flags))
    parts.append(pa.array(code).view(pa.binary(8)).cast(pa.binary()))
    return join(*parts, pa.scalar(b"\xff"), null_handling="replace", null_replacement="\0")


def _weights_fit(questions: Any, field: str) -> bool:
    given = questions.field(field).is_valid()
    lists = questions.field(field).filter(given)
    if not len(lists):
        return True
    counts = _lengths(lists)
    weights = lists.flatten().to_numpy(zero_copy_only=False)
    if (counts != _lengths(questions.field("options").filter(given))).any() or not counts.all():
        return False
    starts = np.cumsum(counts) - counts
    nouls = starts[pc.equal(questions.field("type").filter(given), pa.scalar("noul")).to_numpy(zero_copy_only=False)]
    in_range = ((weights >= 0) & (weights < 1e300)).all() and np.add.reduceat(weights, starts).all()
    return bool(in_range and (weights[nouls] == 1 - weights[nouls + 1]).all())


def _is_canonical_extra(text: str) -> bool:
    fields = loads(text)
    has_places = fields["state"] is None and fields["questions"] is None and len(fields) > 2
    return has_places and not fields.get("assets") and checked_dumps(fields, 1) == text


def _with_weights(questions: Any, which: np.ndarray, known: list[Question]) -> tuple[np.ndarray, list[Question]]:
    """Return the distinct questions, now told apart by their weights too."""
    for field in ("soft", "teacher"):
        if (lists := questions.field(field)).null_count < len(lists):
            texts = pa.ListArray.from_arrays(lists.offsets, lists.values.view(pa.binary(8)).cast(pa.binary()))
            joined: Any = pc.binary_join(texts, pa.scalar(b""))
            weights = joined.dictionary_encode().indices.to_numpy()
            _, first, both = np.unique(
                which.astype(np.int64) * len(which) + weights, return_index=True, return_inverse=True
            )
            given = zip(which[first].tolist(), lists.take(first).to_pylist())
            which = both
            known = [known[number]._replace(**{field: weights}) for number, weights in given]
    return which, known


class ColumnCheck:
    """Without `keeps_weights`, a record has the weights of each question's first appearance."""

    def __init__(self, keeps_weights: bool = False) -> None:
        self._keeps_weights = keeps_weights
        self._known: dict[bytes, Question] = {}
        self._known_bytes = 0

    def _distinct(self, questions: Any) -> tuple[np.ndarray, list[Question]] | None:
        encoded = _keys(questions).dictionary_encode()
        which = encoded.indices.to_numpy()
        keys = encoded.dictionary.to_pylist()
        if self._known_bytes > _MEMO_BYTES:
            self._known = {}
            self._known_bytes = 0
        if new := [index for index, key in enumerate(keys) if key not in self._known]:
            for index, fields in zip(new, questions.take(np.unique(which, return_index=True)[1][new]).to_pylist()):
                stored = Question(**fields)
                if (
                    not isinstance(stored.name, str)
                    or parse_question(stored.name, canonical_question(stored)) != stored
                ):
                    return None
                self._known[keys[index]] = stored
                self._known_bytes += len(keys[index])
        return which, [self._known[key] for key in keys]

    def _records(self, batch: pa.RecordBatch) -> list[Record] | None:
        batch.validate(full=True)
        asked: Any = batch["questions"]
        counts = _lengths(asked)
        questions = asked.flatten()
        has_nulls = questions.null_count or any(
            questions.field(name).null_count for name in ("options", "descriptions")
        )
        if has_nulls or counts.min() < 1 or counts.max() > MAX_QUESTIONS or batch.nbytes > _SAFE_BYTES:
            return None
        names = questions.field("name").dictionary_encode()
        places = np.sort(np.repeat(np.arange(len(counts)), counts) * len(names.dictionary) + names.indices.to_numpy())
        if batch["jev_format"].unique().to_pylist() != [FORMAT_VERSION] or (places[1:] == places[:-1]).any():
            return None
        states: list[Any] = batch["state"].to_pylist()
        extras: list[Any] = batch["extra"].to_pylist()
        if any(state == "null" or checked_dumps(loads(state), 2) != state for state in states):
            return None
        if not all(map(_is_canonical_extra, set(extras) - {None})):
            return None
        keys = list(zip(*(batch[name].to_pylist() for name in KEY_COLUMNS)))
        if keys != list(map(keys_of, extras, first_extras(batch))):
            return None
        if not (_weights_fit(questions, "soft") and _weights_fit(questions, "teacher")):
            return None
        if (distinct := self._distinct(questions)) is None:
            return None
        which, known = _with_weights(questions, *distinct) if self._keeps_weights else distinct
        flat = list(map(known.__getitem__, which.tolist()))
        spelled_weights = (flat[start:stop] for start, stop in pairwise([0, *np.cumsum(counts).tolist()]))
        return list(map(Record, states, spelled_weights, extras))

    def records(self, batch: pa.RecordBatch) -> list[Record] | None:
        """Return the batch's records, if it is sound."""
        try:
            return self._records(batch)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return None


def row_by_row(batch: pa.RecordBatch, name: str, before: int) -> Iterator[Entry]:
    return read_entries((item._replace(line=before + item.line) for item in from_batches(batch.schema, [batch])), name)


def stored_entries(batches: Iterable[tuple[int, pa.RecordBatch]], name: str) -> Iterator[Entry]:
    """Yield an entry for each row. Each batch comes with the number of rows before it. A good entry has no `text`."""
    check = ColumnCheck(keeps_weights=True)
    for before, batch in batches:
        if (records := check.records(batch)) is None:
            yield from row_by_row(batch, name, before)
        else:
            size = batch.nbytes // len(batch)
            yield from (Entry(name, line, "", record, (), (), size) for line, record in enumerate(records, before + 1))
