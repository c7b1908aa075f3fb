"""Decides which records of each source `mix` keeps, and what it changes in them. It holds no text meanwhile."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from ..display import progress
from ..errors import JevError, JevWarning, show
from ..io.outputs import store
from ..io.reading import valid
from ..reader import Reader
from ..records.questions import NOUL_OPTIONS, Question, as_text, weight_of
from ..records.record import QUESTION_TYPE, SCHEMA, digest, in_parts, state_digest, to_tables
from ..records.values import MAX_QUESTIONS, JsonObject, dumps, loads
from ..tables.cells import ABSENT, cell_at, label_text, look_of
from ..tables.columns import PLACEHOLDER
from .copies import NONE, originals
from .sources import Source
from .words import States

SPLITS = ("train", "validation", "test")
EVALUATION = len(SPLITS)  # the place, after those of the splits, of the sets that `exclude` names
_BATCH = 4000


def _with_column(rows: pa.Table, name: str, values: Any) -> pa.Table:
    return rows.set_column(SCHEMA.names.index(name), SCHEMA.field(name), values)


def _flat(rows: pa.Table) -> tuple[Any, np.ndarray]:
    """Return all the records' questions, and each one's record."""
    asked = rows["questions"].combine_chunks()
    return pc.list_flatten(asked), pc.list_parent_indices(asked).to_numpy()


def _with_questions(rows: pa.Table, questions: Any, owners: np.ndarray) -> pa.Table:
    offsets = pa.array(np.searchsorted(owners, np.arange(len(rows) + 1)), pa.int32())
    return _with_column(rows, "questions", pa.ListArray.from_arrays(offsets, questions))


def named(rows: pa.Table, name: str, replace: bool) -> pa.Table:
    """Give `name` as their source to the records that have none, or to all. Another one stays as `original_source`."""
    if not replace and not rows["source"].null_count:
        return rows
    sources = rows["source"].to_pylist()
    extras = rows["extra"].to_pylist()
    added = f',"source":{dumps(name)}}}'
    for row, (source, extra) in enumerate(zip(sources, extras)):
        if source is None and '"source"' not in (extra or ""):
            extras[row] = (extra or '{"state":null,"questions":null}')[:-1] + added
        elif source is None or (replace and source != name):
            fields = loads(extra or '{"state":null,"questions":null}')
            earlier = {} if source is None else {"original_source": fields.get("original_source", source)}
            extras[row] = dumps({**fields, "source": name, **earlier})
    shown = [name if replace or source is None else source for source in sources]
    rows = _with_column(rows, "source", pa.array(shown, pa.string()))
    return _with_column(rows, "extra", pa.array(extras, pa.string()))


def _filled(wording: str, fields: JsonObject) -> str:
    """Return a wording with the field that each pair of braces names. Braces around anything but a name stay."""

    def fill(match: re.Match[str]) -> str:
        value = cell_at(fields, match[1], ABSENT)
        if value is ABSENT and match[1].partition(".")[0].isidentifier():
            detail = f"`wordings` has {show(match[0])}, which is a label or none of the fields {show(list(fields))}"
            raise JevError("wrong setting", detail)
        return match[0] if value is ABSENT else "" if value is None else label_text(value)

    return PLACEHOLDER.sub(fill, wording)


def reworded(rows: pa.Table, wordings: Mapping[str, Sequence[str]], seed: int) -> pa.Table:
    """Give each question that has wordings one of them. The state draws it, so that repeats stay repeats."""
    if not wordings:
        return rows
    questions, owners = _flat(rows)
    instructions = questions.field("instructions").to_pylist()
    states: list[Any] = rows["state"].to_pylist()
    extras = rows["extra"].to_pylist()
    for place, (name, row) in enumerate(zip(questions.field("name").to_pylist(), owners.tolist())):
        if texts := wordings.get(name):
            text = texts[digest(f"{seed} {state_digest(states[row])}".encode()) % len(texts)]
            if isinstance(text, str) and "{" in text:
                state = loads(states[row])
                fields = (state if isinstance(state, dict) else {}) | loads(extras[row] or "{}")
                text = _filled(text, fields | {"state": state, "instructions": loads(instructions[place] or "null")})
            instructions[place] = dumps(text)
    fields = {part.name: questions.field(part.name) for part in QUESTION_TYPE}
    fields["instructions"] = pa.array(instructions, pa.string())
    return _with_questions(rows, pa.StructArray.from_arrays(list(fields.values()), fields=list(QUESTION_TYPE)), owners)


def _noul_of(choice: Question, name: str, is_true: bool, draw: float) -> Question:
    """Return a yes/no question about the choice's right option, or about the one of its others that `draw` picks.

    Options that have the same text are one answer.
    """
    described = [loads(description or "null") for description in choice.descriptions]
    texts = [option if text in (None, "") else as_text(text) for option, text in zip(choice.options, described)]
    answers = defaultdict(list)
    for option, text in enumerate(texts):
        answers[look_of(text)].append(option)
    right = answers.pop(look_of(texts[choice.right_option or 0]))
    options = right if is_true or not answers else list(answers.values())[int(draw * len(answers))]
    names = [choice.options[option] for option in options]
    shown = " or ".join(names) + (f": {texts[options[0]]}" if texts[options[0]] not in names else "")
    asked = as_text(loads(choice.instructions or "null") or "")
    instructions = dumps(f'{asked} Is the answer "{shown}"?'.lstrip())
    extra = None
    if weight_of(choice.extra) != 1:
        gold = "label" if choice.soft is None else "soft"
        extra = dumps({"type": None, "instructions": None, gold: None, "weight": loads(choice.extra or "")["weight"]})
    noul = Question(name, "noul", instructions, NOUL_OPTIONS, [None, None], int(options is right), None, None, extra)
    if choice.soft is None:
        return noul
    share = min(1, sum(choice.soft[option] for option in options) / sum(choice.soft))
    return noul._replace(label=None, soft=[1 - share, share])


def with_nouls(rows: pa.Table, share: float, random: np.random.Generator) -> pa.Table:
    """Add a noul for that share of the labelled choices. It asks about one option, which is right half the time."""
    if not share:
        return rows
    questions, owners = _flat(rows)
    is_labelled = pc.or_(questions.field("label").is_valid(), questions.field("soft").is_valid())
    is_open = np.asarray(pc.and_(pc.equal(questions.field("type"), pa.scalar("choice")), is_labelled))
    is_open = is_open & (pc.list_value_length(questions.field("options")).to_numpy() > 1)
    is_open &= np.bincount(owners)[owners] <= MAX_QUESTIONS // 2
    chosen = np.flatnonzero(is_open & (random.random(len(owners)) < share))
    taken = set(questions.field("name").unique().to_pylist())
    picked = questions.take(chosen)
    choices = map(Question, *(picked.field(name).to_pylist() for name in Question._fields))
    nouls = []
    for choice, (truth, draw) in zip(choices, random.random((len(chosen), 2)).tolist()):
        name = f"{choice.name}.noul"
        while name in taken:
            name += "_"
        nouls.append(_noul_of(choice, name, truth < 0.5, draw))
    owners = np.concatenate([owners, owners[chosen]])
    order = np.argsort(owners, kind="stable")
    joined = pa.concat_arrays([questions, pa.array(nouls, QUESTION_TYPE)])
    return _with_questions(rows, joined.take(order), owners[order])


class Status(IntEnum):
    KEPT = 0
    EXCLUDED = 1
    REPEATED = 2
    CAPPED = 3


def tables_of(records: Dataset) -> Iterator[pa.Table]:
    return in_parts(records.with_format("arrow").iter(_BATCH))


def _record_digests(rows: pa.Table) -> np.ndarray:
    """Return a hash of each record's state, questions, answers and weights. Names and other fields play no part."""
    join: Any = pc.binary_join_element_wise  # its stub takes no plain separator
    asked: Any = rows["questions"].combine_chunks()
    questions = asked.flatten()
    parts = [questions.field(name).cast(pa.string()).cast(pa.binary()) for name in ("type", "instructions", "label")]
    for name in ("options", "descriptions", "soft", "teacher"):
        lists = questions.field(name)
        items = lists.values.view(pa.binary(8)) if name in ("soft", "teacher") else lists.values
        texts = pa.ListArray.from_arrays(lists.offsets, items.cast(pa.binary()).fill_null(b""))
        parts.append(pc.binary_join(texts, pa.scalar(b"\xfe")))
    extras = questions.field("extra").dictionary_encode(null_encoding="encode")
    weights = pa.array([repr(weight_of(extra)).encode() for extra in extras.dictionary.to_pylist()], pa.binary())
    parts.append(weights.take(extras.indices))
    spelled = join(*parts, pa.scalar(b"\xff"), null_handling="replace")
    offsets = pc.subtract(asked.offsets, asked.offsets[0])
    by_record: Any = pc.binary_join(pa.ListArray.from_arrays(offsets, spelled), pa.scalar(b"\xfd"))
    distinct = by_record.dictionary_encode()
    of_questions = np.fromiter(map(digest, distinct.dictionary.to_pylist()), np.int64)[distinct.indices.to_numpy()]
    states: list[Any] = rows["state"].to_pylist()
    return np.fromiter(map(state_digest, states), np.int64) ^ of_questions


class SourceSplit:
    """One split of one source. After `survey`, each array has an entry for each of its records.

    Attributes:
        place: That of its kind of split in `SPLITS`, or `EVALUATION`.
        names, tasks: The sources that its records will name, each with a licence, and each record's place among those.
        splits: The place of the split that each record goes to.
        asked: The names of its questions, if the source has wordings.
        records, stored_rows: The records that were stored in a scratch folder, and their numbers.
    """

    def __init__(self, source: Source, name: str, reader: Reader, split: str, place: int, seed: int) -> None:
        self.source = source
        self.name = name
        self.reader = reader
        self.split = split
        self.place = place
        self.seed = seed
        self.asked = set[str]()
        self.stored_rows = np.zeros(0, np.int64)

    def _tables(self) -> Iterator[pa.Table]:
        """Yield the records with their wordings. Only several processes need the cache."""
        reader = self.reader
        wordings = self.source.wordings
        is_loaded = isinstance(reader.parts[self.split].rows, Dataset) and not reader.given
        try:
            if wordings and reader.conversion:
                reader.conversion.keep(
                    PLACEHOLDER.findall(" ".join(str(text) for name in wordings for text in wordings[name]))
                )
            tables = (
                tables_of(reader.stored(self.split))
                if is_loaded or reader.num_proc
                else to_tables(valid(reader.entries(self.split)))
            )
            for rows in progress(tables, self.name, unit="batches"):
                yield reworded(rows.cast(SCHEMA), wordings, self.seed)
        except JevError as error:
            raise error.at(f"the {self.split} split of {self.name}") from None

    def survey(self, states: States | None) -> Iterator[pa.Table]:
        """Read the records once, and yield them. A source that is a corpus keeps the licences of its own sources."""
        licences = self.reader.report.licences() if self.reader.report else {}
        known: dict[tuple[str, str | None], int] = {}
        tasks = [np.zeros(0, np.int32)]
        digests = [np.zeros(0, np.int64)]
        for rows in self._tables():
            own: Any = rows["source"].combine_chunks().fill_null(self.name).dictionary_encode()
            names = [
                (self.source.name or name, licences.get(name, self.source.licence))
                for name in own.dictionary.to_pylist()
            ]
            places = own.indices.to_numpy()
            tasks.append(np.array([known.setdefault(name, len(known)) for name in names], np.int32)[places])
            digests.append(_record_digests(rows))
            if states:
                for state, place in zip(rows["state"].to_pylist(), places.tolist()):
                    states.add(str(state), names[place][0])
            if self.source.wordings:
                self.asked.update(map(str, pc.struct_field(pc.list_flatten(rows["questions"]), "name").unique()))
            yield rows
        self.names = list(known)
        self.tasks = np.concatenate(tasks)
        self.digests = np.concatenate(digests)
        self.splits = np.full(len(self.tasks), self.place, np.int8)
        self.statuses = np.zeros(len(self.tasks), np.int8)

    def store_all(self, states: States | None, scratch: str) -> None:
        self.records = store(self.survey(states), scratch)
        self.stored_rows = np.arange(len(self.records))

    def store_only(self, is_wanted: np.ndarray, scratch: str) -> None:
        """Read the records again for those that are wanted, unless they were all stored."""

        def wanted() -> Iterator[pa.Table]:
            start = 0
            for rows in self._tables():
                if not np.array_equal(_record_digests(rows), self.digests[start : start + len(rows)]):
                    break
                yield rows.take(np.flatnonzero(is_wanted[start : start + len(rows)]))
                start += len(rows)
            if start != len(self.digests):
                raise JevError("data that changes", "it gave other records when it was read again", self.name)

        if is_wanted.any() and not len(self.stored_rows):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", JevWarning)  # the first pass gave them
                self.records = store(filter(len, wanted()), scratch)
            self.stored_rows = np.flatnonzero(is_wanted)

    def take(self, rows: np.ndarray) -> pa.Table:
        """Return these records, which must be stored and in their order."""
        places = np.searchsorted(self.stored_rows, rows)
        return self.records.with_format("arrow")[int(places[0]) : int(places[-1]) + 1].take(places - places[0])

    def hold_out(self, held: set[str]) -> None:
        """Move the training records of these sources to validation."""
        is_held = np.array([self.name in held or name in held for name, _ in self.names], bool)[self.tasks]
        self.splits[is_held & (self.splits == 0)] = SPLITS.index("validation")

    def kept(self, split: int) -> np.ndarray:
        return np.flatnonzero((self.statuses == Status.KEPT) & (self.splits == split))


class Candidates:
    """All the parts' records, end to end. The parts' own `statuses` become views of these.

    Attributes:
        starts: The number of each part's first record, and that after the last.
        matches: For each record that was excluded, the one that it copies.
    """

    def __init__(self, parts: Sequence[SourceSplit], seed: int) -> None:
        numbers: dict[str, int] = {}
        origins: dict[str, int] = {}
        sizes = [len(part.tasks) for part in parts]
        tasks = [[numbers.setdefault(name, len(numbers)) for name, _ in part.names] for part in parts]
        self.seed = seed
        self.tasks = np.concatenate([np.array(own, np.int32)[part.tasks] for own, part in zip(tasks, parts)])
        self.origins = np.repeat([origins.setdefault(part.name, len(origins)) for part in parts], sizes)
        self.caps = np.repeat([part.source.max_records or 0 for part in parts], sizes)
        self.splits = np.concatenate([part.splits for part in parts])
        self.digests = np.concatenate([part.digests for part in parts])
        self.statuses = np.concatenate([part.statuses for part in parts])
        self.starts = np.cumsum([0, *sizes])
        self.matches: dict[int, int] = {}
        for part, statuses in zip(parts, np.split(self.statuses, self.starts[1:])):
            part.statuses = statuses

    def drop_copies(self, states: States | None) -> bool:
        """Exclude the near copies of a later split's states or an evaluation set's, and tell whether there were any."""
        if states is None:
            return False
        found = originals(states, np.where(self.statuses == Status.KEPT, self.splits, NONE))
        copies = np.flatnonzero(found != NONE)
        self.statuses[copies] = Status.EXCLUDED
        self.statuses[self.splits == EVALUATION] = Status.EXCLUDED
        self.matches.update(zip(copies.tolist(), found[copies].tolist()))
        return bool(len(copies))

    def drop_repeats(self) -> None:
        """Keep the first of equal records. One in test or validation counts as earlier than any in train."""
        rows = np.flatnonzero(self.statuses == Status.KEPT)
        rows = rows[np.argsort(-self.splits[rows], kind="stable")]
        self.statuses[rows] = Status.REPEATED
        self.statuses[rows[np.unique(self.digests[rows], return_index=True)[1]]] = Status.KEPT

    def _groups(self, keys: np.ndarray, is_open: np.ndarray) -> list[np.ndarray]:
        """Return the rows of each key in each split, among those that are open and kept."""
        rows = np.flatnonzero(is_open & (self.statuses == Status.KEPT))
        both = keys[rows].astype(np.int64) * len(SPLITS) + self.splits[rows]
        order = np.argsort(both, kind="stable")
        return np.split(rows[order], np.flatnonzero(np.diff(both[order])) + 1) if len(rows) else []

    def _cap(self, rows: np.ndarray, most: int) -> None:
        """Keep a seeded sample of at most so many of the rows."""
        if len(rows) > most:
            random = np.random.default_rng([self.seed, int(self.origins[rows[0]])])
            self.statuses[rows] = Status.CAPPED
            self.statuses[random.choice(rows, most, replace=False)] = Status.KEPT

    def cap(self, most: int | None) -> None:
        """Apply each source's own cap, and `most` to those that have none. A cap holds for each split."""
        for rows in self._groups(self.origins, self.caps > 0):
            self._cap(rows, self.caps[rows[0]])
        for rows in self._groups(self.tasks, self.caps == 0) if most else ():
            self._cap(rows, most or 0)

    def balance(self, power: float, size: int | None) -> None:
        """Keep training records in proportion to each source's size to this power, and never more than it has.

        Without a `size` for the whole, the smallest source stays whole.
        """
        groups = self._groups(self.tasks, self.splits == 0)
        sizes = np.array(list(map(len, groups)))
        if not groups or (size is not None and size >= sizes.sum()):
            return
        weights = sizes**power
        scales = sizes / weights
        scale = scales.min()
        if size is not None:
            order = np.argsort(scales)  # at each of these scales, one more source is whole
            totals = np.cumsum(sizes[order]) + scales[order] * (weights.sum() - np.cumsum(weights[order]))
            scale = np.interp(size, [0, *np.maximum.accumulate(totals)], [0, *scales[order]])
        counts = np.diff(np.round(np.cumsum(np.minimum(sizes, scale * weights))), prepend=0)
        for rows, count in zip(groups, counts):
            self._cap(rows, int(count))
