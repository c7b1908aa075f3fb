"""Token statistics. Every sequence carries its own, so totals survive batching, processes and the cache."""

from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, fields

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Value

from jev_dataset.records.record import Splits


def records_of(sequences: pa.Table) -> np.ndarray:
    """Return each sequence's record."""
    return np.cumsum(sequences.flatten()["stats.processed"].to_numpy(), dtype=np.int64) - 1


@dataclass(frozen=True, eq=False)
class TokenStats(Mapping[str, int]):
    """Counts from encoding, for `JevProcessor` and `CompletionProcessor` alike. `+` adds them.

    As a mapping it holds the first eleven counters, and those of the others that are not 0.

    Attributes:
        processed, successful, discarded: Records seen, kept, and left out.
        raw_chars_count, raw_bytes_count: The text given, before any cut. 0 for input given as ids.
        normalized_chars_count, normalized_bytes_count: The same, since no processor normalises text.
        num_tokens, num_pad_tokens: Tokens in the sequences, padding included, and the padding among them.
        loss_valid_tokens, num_masked_tokens: Places with a gold target, and all the others.
        questions, skipped_questions: Questions encoded, and left out for being too long.
        split_records: Records that needed more than one sequence.
        cut_texts, cut_options, cut_tokens: States (or completion examples) and options cut, and the tokens lost.
            Of a text of more than 65,536 characters only the ends may be tokenized, and the rest is then estimated.
        merged_options: Options that a cut made identical to another of the same question.
        unknown_tokens: Pieces of text that the tokenizer could not read, such as Chinese on an English model.
        unreadable_states: States in which more than a tenth of the tokens are unknown.
        unreadable_options: Options that unknown tokens made identical to another of the same question.

    >>> processor = processors.JevProcessor(processors.ByteTokenizer())
    >>> processors.TokenStats.of(processor.encode_dataset(jev_dataset.load("data"))).questions
    240
    """

    discarded: int = 0
    processed: int = 0
    successful: int = 0
    raw_chars_count: int = 0
    raw_bytes_count: int = 0
    num_pad_tokens: int = 0
    num_masked_tokens: int = 0
    loss_valid_tokens: int = 0
    num_tokens: int = 0
    normalized_chars_count: int = 0
    normalized_bytes_count: int = 0
    questions: int = 0
    skipped_questions: int = 0
    split_records: int = 0
    cut_texts: int = 0
    cut_options: int = 0
    cut_tokens: int = 0
    merged_options: int = 0
    unknown_tokens: int = 0
    unreadable_options: int = 0
    unreadable_states: int = 0

    def __add__(self, other: "TokenStats") -> "TokenStats":
        return TokenStats(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other))))

    def __getitem__(self, name: str) -> int:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return (name for place, (name, count) in enumerate(vars(self).items()) if place < 11 or count)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @classmethod
    def of(cls, encoded: pa.Table | Splits) -> "TokenStats":
        """Return the totals of an encoded table, `Dataset`, stream, or dict of splits."""
        if isinstance(encoded, Mapping):
            return sum((cls.of(split) for split in encoded.values()), cls())
        if not isinstance(encoded, pa.Table):
            return sum(map(cls.of, encoded.select_columns("stats").with_format("arrow").iter(10_000)), cls())
        stored = [field.name for field in encoded["stats"].type]  # older data lacks the later counters
        return cls(**{name: pc.sum(pc.struct_field(encoded["stats"], name)).as_py() or 0 for name in stored})

    def unreadable(self) -> str:
        """Return what the tokenizer could not read, as a sentence; empty unless it is a real share or merges
        options.
        """
        share = max(self.unreadable_states / max(1, self.processed), self.unknown_tokens / max(1, self.num_tokens))
        if not self.unreadable_options and share < 0.01:
            return ""
        merged = f", and {self.unreadable_options:,} options read the same as another" * bool(self.unreadable_options)
        message = f"{self.unknown_tokens:,} tokens became its unknown token{merged}"
        return f"The tokenizer cannot read all of the text: {message}. Choose a backbone that knows this language."

    def losses(self) -> str:
        """Return what was cut, left out or not understood, in sentences; empty if nothing was."""
        counts = {
            "texts cut": self.cut_texts,
            "options cut": self.cut_options,
            "tokens lost to cuts": self.cut_tokens,
            "options made identical to another by a cut": self.merged_options,
            "questions skipped": self.skipped_questions,
            "records discarded": self.discarded,
        }
        listed = ", ".join(f"{name}: {count:,}" for name, count in counts.items() if count)
        rough = " For a very long text, the tokens lost are an estimate." * (
            self.cut_tokens > 0 and self.raw_chars_count > 1 << 16
        )
        cut = f"Not everything fits the limits. Of {self.processed:,} records, {listed}.{rough}" if listed else ""
        return f"{cut} {self.unreadable()}".strip()


STATS_FEATURE = {field.name: Value("int32") for field in fields(TokenStats)}


def stats_column(sequences: int, counts: Mapping[str, np.ndarray]) -> pa.StructArray:
    columns = [
        np.asarray(counts[name], np.int32) if name in counts else np.zeros(sequences, np.int32)
        for name in STATS_FEATURE
    ]
    return pa.StructArray.from_arrays([pa.array(column) for column in columns], list(STATS_FEATURE))
