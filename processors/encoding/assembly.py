"""Lays a batch of records out as sequences of token ids, with array operations only."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from datasets import Features, List, Value

from jev_dataset import JevError
from jev_dataset.errors import setting, show
from jev_dataset.records.questions import bad_weight, weight_of
from jev_dataset.records.record import is_blank
from jev_dataset.records.values import loads

from .. import ragged
from ..encoding.columns import State
from ..methods import layout_names
from .columns import Columns, distinct
from .layout import Layout
from .prompts import Context, Prompt
from .spans import Markers
from .stats import STATS_FEATURE, stats_column
from .tokenizing import PlainText

# Stored in saved processors and in every sequence. A change to the tokens or the columns raises it.
ENCODING_VERSION = 3
PROCESSOR_VERSION = 5
_CHOICES: dict[str, Collection[str]] = {
    "truncate": ("tail", "head", "middle"),
    "on_overflow": ("raise", "skip"),
}
_SPELLED_BYTES = 32 << 10  # of a batch, beyond one copy of each question that repeats


@dataclass(frozen=True)
class Settings:
    max_len: int
    max_state: int
    max_option: int
    max_positions: int | None
    option_layout: str
    truncate: str
    on_overflow: str

    def __post_init__(self) -> None:
        for name, allowed in {"option_layout": layout_names(), **_CHOICES}.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{setting(name)} must be one of {', '.join(allowed)}, not {getattr(self, name)!r}")
        for name in ("max_len", "max_state", "max_option", "max_positions"):
            value = getattr(self, name)
            if not (isinstance(value, int) and value > 0) and not (value is None and name == "max_positions"):
                raise ValueError(f"{setting(name)} must be a positive whole number, not {value!r}")


def sequence_features(vocabulary: int) -> Features:
    return Features(
        {
            "input_ids": List(Value("uint16" if vocabulary <= 1 << 16 else "int32")),
            "question_types": List(Value("int8")),
            "gold": List(Value("float32")),
            "teacher": List(Value("float32")),
            "weights": List(Value("float32")),
            "question_ids": List(Value("int16")),
            "state_digests": List(Value("int64")),
            "asked": List(Value("binary")),
            "stats": STATS_FEATURE,
            "jev_encoding": Value("int8"),
        }
    )


class Assembly:
    """One batch on its way from texts to sequences. Sizes count tokens, markers included."""

    def __init__(
        self,
        columns: Columns,
        prompt: Prompt,
        tokenize: PlainText,
        markers: Markers,
        bos: int | None,
        layout: Layout,
        settings: Settings,
    ) -> None:
        self.columns = columns
        self.markers = markers
        self.bos = bos
        self.settings = settings
        self.layout = layout
        self._tokenize = tokenize
        self._prefix = prompt.state_prefix
        self._suffix = prompt.state_suffix
        self.texts, self.states, self.instructions, self.options = columns.texts(prompt)
        longest_question = min(settings.max_len, settings.max_positions or settings.max_len)
        if layout.keeps_long_questions:
            longest_question = settings.max_positions or 1 << 24
        keep = max(settings.max_state, settings.max_option, longest_question)
        self.pool, self.lengths, self.whole_lengths = tokenize.ends(self.texts, keep)
        self.starts = ragged.offsets_of(self.lengths)[:-1]
        self._unknown = ragged.sums(self.pool == tokenize.unknown_id, self.lengths)
        if contexts := prompt.contexts():
            self._drop_contexts(contexts)
        self._read_states(prompt)
        self._read_options(prompt)
        self.record_of = ragged.owners(columns.question_counts)
        self.opening = 1 if bos is None else 2

        self.state_sizes = self.opening + np.minimum(
            self.lengths[self.states], settings.max_state - prompt.marker_in_limit
        )
        self.option_sizes = 2 + np.minimum(self.lengths[self.options], settings.max_option)
        frame = 2 + self.whole_lengths[self.instructions]
        self.question_sizes = frame + ragged.sums(self.option_sizes, columns.option_counts)
        self.positions = layout.positions_needed(
            self.state_sizes[self.record_of], frame, self.option_sizes, columns.option_counts, columns.kinds
        )

    def _read_states(self, prompt: Prompt) -> None:
        """Find each state's tokens. A subclass may give a state other tokens than its text's."""

    def _read_options(self, prompt: Prompt) -> None:
        """Find each option's tokens. A subclass may give an option other tokens than its text's."""

    def _drop_contexts(self, contexts: Sequence[Context]) -> None:
        """Leave out the tokens that only gave a text its context.

        The texts are listed once for each role, each time without the tokens of that role's context.
        """
        sizes = self._tokenize([text for before, after in contexts for text in (before, f"a\n{after}", "a\n")])[1]
        front, back = (
            np.repeat(context_sizes, len(self.texts)) for context_sizes in (sizes[::3], sizes[1::3] - sizes[2::3])
        )
        self.instructions = self.instructions + len(self.texts)
        self.options = self.options + 2 * len(self.texts)
        self.texts = self.texts * 3
        self.starts = np.tile(self.starts, 3) + front
        self._unknown = np.tile(self._unknown, 3)
        self.lengths, self.whole_lengths = (
            np.maximum(0, np.tile(lengths, 3) - front - back) for lengths in (self.lengths, self.whole_lengths)
        )

    def question_tokens(self) -> list[Hashable]:
        """Return, for each question, a value that is equal where the model would read the same."""

        def tokens(text: int) -> bytes:
            return self.pool[self.starts[text] :][: self.lengths[text]].tobytes()

        options = np.split(self.options, ragged.offsets_of(self.columns.option_counts)[1:-1])
        parts = zip(self.columns.kinds, self.instructions, options)
        return [(kind, tokens(text), frozenset(map(tokens, offered))) for kind, text, offered in parts]

    def described_states(self) -> list[State]:
        whole = self.whole_lengths[self.states]
        cut = f"{self.settings.truncate} {self.settings.max_state}"
        facts = zip(self.columns.states, (whole + self.opening > self.state_sizes).tolist(), whole.tolist())
        return [State(is_blank(loads(text)), cut * is_cut, tokens) for text, is_cut, tokens in facts]

    def _fitting(self, first_record: int | None) -> np.ndarray:
        behind = self.state_sizes[self.record_of]
        fits = (behind + self.question_sizes <= self.settings.max_len) | self.layout.keeps_long_questions
        fits &= self.columns.option_counts <= self.layout.most_options[self.columns.kinds]
        if self.settings.max_positions is not None:
            fits &= self.positions <= self.settings.max_positions
        if self.settings.on_overflow == "raise" and not fits.all():
            raise self._too_long(int(fits.argmin()), first_record)
        return fits

    def _too_long(self, question: int, first_record: int | None) -> JevError:
        record = int(self.record_of[question])
        state = self.state_sizes[record]
        size = self.question_sizes[question]
        most = self.layout.most_options[self.columns.kinds[question]]
        if (count := self.columns.option_counts[question]) > most:
            need = f"{count:,} options pass this layout's {most:,}"
            need += f"; use another {setting('option_layout')}"
        elif state + size > self.settings.max_len and not self.layout.keeps_long_questions:
            limit = f"the limit of {self.settings.max_len:,}; raise {setting('max_len')}"
            need = f"{size:,} tokens behind a state of {state:,} pass {limit}"
        else:
            limit = f"the backbone's {self.settings.max_positions:,}; {self.layout.too_long_advice}"
            need = f"{self.positions[question]:,} positions, with a state of {state:,}, pass {limit}"
        extra = loads(self.columns.table["extra"][record].as_py() or "{}")
        place = f"the record with state {show(self.texts[self.states[record]])}"
        if first_record is not None:
            place = f"record {first_record + record + 1}"
        error = JevError(
            "question does not fit, even alone",
            f"{need}, lower {setting('max_state')}, or skip such questions with {setting('on_overflow', 'skip')}",
            place + (f" (id {show(extra['id'])})" if "id" in extra else ""),
            question=self.columns.questions.field("name")[question].as_py(),
        )
        error.record = None if first_record is None else first_record + record
        return error

    def _weights(self, first_record: int | None) -> np.ndarray:
        """Return each question's `weight`. That of a question with nothing to learn is not read."""
        columns = self.columns
        which, extras = distinct(columns.questions.field("extra"))
        weights = np.array(list(map(weight_of, extras)), np.float32)[which]
        if (is_bad := np.isnan(weights)).any():
            is_bad &= ragged.sums(columns.gold + columns.teacher, columns.option_counts) > 0
        if is_bad.any():
            question = int(is_bad.argmax())
            error = bad_weight(loads(extras[which[question]])["weight"])
            error.record = None if first_record is None else first_record + int(self.record_of[question])
            place = None if error.record is None else f"record {error.record + 1}"
            raise error.at(place, question=columns.questions.field("name")[question].as_py())
        return np.nan_to_num(weights, nan=1)

    def _sequences(self, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each sequence's record and number of questions. A record that overflows goes on in a new sequence."""
        counts = ragged.sums(kept, self.columns.question_counts)
        sizes = self.question_sizes[kept]
        starts = ragged.offsets_of(counts)
        room = self.settings.max_len - self.state_sizes
        sequences_of_record = np.ones(len(counts), np.int64)
        opens = []
        for record in np.flatnonzero((ragged.sums(sizes, counts) > room) & (counts > 0)):
            used = 0
            for question, size in enumerate(sizes[starts[record] : starts[record + 1]].tolist(), starts[record]):
                if used and used + size > room[record]:
                    opens.append(question)
                    sequences_of_record[record] += 1
                    used = 0
                used += size
        return ragged.owners(sequences_of_record), np.diff(np.sort(np.concatenate([starts, np.array(opens, np.int64)])))

    def _ids(self, records: np.ndarray, counts: np.ndarray, kept: np.ndarray, dtype: str) -> pa.Array:
        sizes = self.question_sizes[kept]
        option_counts = self.columns.option_counts[kept]
        shown = np.repeat(kept, self.columns.option_counts)
        state_sizes = np.where(counts > 0, self.state_sizes[records], self.opening)
        sequence_sizes = state_sizes + ragged.sums(sizes, counts)
        sequence_at = ragged.offsets_of(sequence_sizes)
        ids = np.empty(sequence_at[-1], dtype)

        def place(first: np.ndarray, part_sizes: np.ndarray, parts: np.ndarray) -> np.ndarray:
            offsets = ragged.offsets_of(part_sizes)
            return offsets[:-1] + np.repeat(first - offsets[ragged.offsets_of(parts)[:-1]], parts)

        def copy(to: np.ndarray, source: np.ndarray, lengths: np.ndarray) -> None:
            taken = ragged.ranges(source, lengths)
            ids[taken + np.repeat(to - source, lengths)] = self.pool[taken]

        text_at = sequence_at[:-1] + self.opening
        texts = self.states[records]
        length = state_sizes - self.opening
        if self.bos is not None:
            ids[text_at - 2] = self.bos
        ids[text_at - 1] = self.markers.state
        front = {"tail": length, "head": length * 0, "middle": (length + 1) // 2}[self.settings.truncate]
        if self._prefix:
            front = np.maximum(front, np.minimum(length, self._tokenize([self._prefix.rstrip()])[1][0]))
        if self._suffix:
            front = np.minimum(front, np.maximum(0, length - self._tokenize([f"a{self._suffix}a"])[1][0] + 2))
        copy(text_at, self.starts[texts], front)
        copy(text_at + front, self.starts[texts] + self.lengths[texts] - (length - front), length - front)

        question_at = place(text_at + length, sizes, counts)
        texts = self.instructions[kept]
        ids[question_at] = self.markers.question
        ids[question_at + sizes - 1] = self.markers.decide
        copy(question_at + 1, self.starts[texts], self.lengths[texts])

        sizes = self.option_sizes[shown]
        option_at = place(question_at + 1 + self.lengths[texts], sizes, option_counts)
        ids[option_at] = self.markers.option
        ids[option_at + sizes - 1] = self.markers.end_option
        copy(option_at + 1, self.starts[self.options[shown]], sizes - 2)
        return ragged.as_lists(ids, sequence_sizes)

    def _merged(self, cut_options: np.ndarray) -> np.ndarray:
        """Return, for each question, how many options read the same as another only because they were cut."""
        merged = np.zeros(len(cut_options), np.int64)
        option_at = ragged.offsets_of(self.columns.option_counts)
        for question in np.flatnonzero(cut_options):
            texts = set(self.options[option_at[question] : option_at[question + 1]].tolist())
            whole = {self.pool[self.starts[text] :][: self.lengths[text]].tobytes() for text in texts}
            shown = Counter(tokens[: self.settings.max_option * self.pool.itemsize] for tokens in whole)
            merged[question] = sum(count for count in shown.values() if count > 1)
        return merged

    def _unreadable(self, unknown: np.ndarray) -> np.ndarray:
        """Return, for each question, how many of its options are different texts with the same, partly
        unknown, tokens.
        """
        counts = self.columns.option_counts
        same = np.arange(len(self.texts))
        first_with: dict[bytes, int] = {}
        for text in np.intersect1d(np.flatnonzero(unknown), self.options) if unknown.any() else ():
            same[text] = first_with.setdefault(self.pool[self.starts[text] :][: self.lengths[text]].tobytes(), text)
        if len(first_with) == 0:
            return np.zeros(len(counts), np.int64)
        questions, texts = np.divmod(np.unique(ragged.owners(counts) * len(same) + self.options), len(same))
        alike, sizes = np.unique(questions * len(same) + same[texts], return_counts=True)
        return np.bincount(alike // len(same), sizes * (sizes > 1), len(counts)).astype(np.int64)

    def _record_stats(self, kept: np.ndarray, sequences: np.ndarray) -> dict[str, np.ndarray]:
        def by_question(values: np.ndarray) -> np.ndarray:
            return ragged.sums(values, self.columns.option_counts)

        def by_record(values: np.ndarray) -> np.ndarray:
            return ragged.sums(values, self.columns.question_counts)

        def total(sizes: np.ndarray) -> np.ndarray:
            return sizes[self.states] + by_record(sizes[self.instructions] + by_question(sizes[self.options]))

        chars = total(np.array([len(text) for text in self.texts], np.int64))
        octets = total(np.array([len(text.encode()) for text in self.texts], np.int64))
        answered = by_record(kept) > 0
        state_lost = (self.whole_lengths[self.states] + self.opening - self.state_sizes) * answered
        option_lost = self.whole_lengths[self.options] + 2 - self.option_sizes
        cut_options = by_question(option_lost > 0) * kept
        unknown = self._unknown
        return {
            "processed": np.ones(len(sequences)),
            "successful": answered,
            "discarded": ~answered,
            "raw_chars_count": chars,
            "raw_bytes_count": octets,
            "normalized_chars_count": chars,
            "normalized_bytes_count": octets,
            "skipped_questions": by_record(~kept),
            "split_records": sequences > 1,
            "cut_texts": state_lost > 0,
            "cut_options": by_record(cut_options),
            "cut_tokens": state_lost + by_record(by_question(option_lost) * kept),
            "merged_options": by_record(self._merged(cut_options)),
            "unknown_tokens": total(unknown) if unknown.any() else np.zeros(len(sequences)),
            "unreadable_states": 10 * unknown[self.states] > self.lengths[self.states],
            "unreadable_options": by_record(self._unreadable(unknown)),
        }

    def table(self, features: Features, first_record: int | None = None) -> pa.Table:
        """Return the sequences.

        A record whose questions were all skipped keeps one sequence, with no question in it.
        """
        columns = self.columns
        kept = self._fitting(first_record)
        records, counts = self._sequences(kept)
        ids = self._ids(records, counts, kept, features["input_ids"].feature.dtype)
        shown = np.repeat(kept, columns.option_counts)
        options = ragged.sums(columns.option_counts[kept], counts)
        numbers = np.arange(len(kept)) - ragged.offsets_of(columns.question_counts)[self.record_of]

        is_first = np.diff(records, prepend=-1) > 0
        stats = {
            name: values[records] * is_first for name, values in self._record_stats(kept, np.bincount(records)).items()
        }
        tokens = ragged.lengths_of(ids)
        labelled = ragged.sums((ragged.sums(columns.gold, columns.option_counts) > 0)[kept], counts)
        stats.update(
            questions=counts, num_tokens=tokens, loss_valid_tokens=labelled, num_masked_tokens=tokens - labelled
        )
        arrays: list[pa.Array] = [
            ids,
            ragged.as_lists(columns.kinds[kept], counts),
            ragged.as_lists(columns.gold[shown].astype(np.float32), options),
            ragged.as_lists(columns.teacher[shown].astype(np.float32), options),
            ragged.as_lists(self._weights(first_record)[kept], counts),
            ragged.as_lists(numbers[kept].astype(np.int16), counts),
            ragged.as_lists(columns.state_digests[records[counts > 0]], counts.clip(max=1)),
            ragged.as_lists((columns.asked or columns).sparingly_spelled(_SPELLED_BYTES).filter(kept), counts),
            stats_column(len(records), stats),
            pa.array(np.full(len(records), ENCODING_VERSION, np.int8)),
        ]
        return pa.Table.from_arrays(arrays, schema=features.arrow_schema)
