"""`pack`: several sequences in one. A pack is its members' columns end to end."""

import itertools
from collections import deque
from collections.abc import Sequence

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jev_dataset.records.record import Splits

from . import ragged
from .encoding.batching import sampled
from .encoding.spans import find_spans
from .processor import JevProcessor

_CANDIDATES = 256
_TARGETS = ("gold", "teacher", "teacher_mix", "weights", "class_weights")
PACKED_COLUMNS = ("input_ids", "question_types", "state_digests", *_TARGETS)
_CARRIED_COLUMNS = (*PACKED_COLUMNS, "asked", "source")
_WINDOW = 8192
_ARRANGED_TOKENS = 1 << 18  # at a time, since a layout makes many arrays of that length


def _best_fill(room: int, lengths: list[int]) -> list[int]:
    """Return the subset of `lengths` with the largest sum within `room`.

    Bit n of a `reachable` says that n is a sum.
    """
    reachable = [1]
    within = (1 << (room + 1)) - 1
    for length in lengths:
        if reachable[-1] >> room:
            break
        reachable.append((reachable[-1] | reachable[-1] << length) & within if length <= room else reachable[-1])
    total = reachable[-1].bit_length() - 1
    chosen = []
    for index in reversed(range(len(reachable) - 1)):
        if not reachable[index] >> total & 1:
            chosen.append(index)
            total -= lengths[index]
    return chosen[::-1]


def fill_bins(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Return groups of indices whose lengths sum to at most `budget`. A longer one gets a group to itself.

    They are taken nearly in order, so that shuffled data stays shuffled; sorting by length would make each step see
    one kind of record. Half of a bin is filled in strict order, and the rest by an exact search of the next ones.
    """
    waiting = deque(range(len(lengths)))
    bins = []
    while waiting:
        members = [waiting.popleft()]
        room = budget - lengths[members[0]]
        while waiting and room - lengths[waiting[0]] >= min(budget // 2, 16 * lengths[waiting[0]]):
            room -= lengths[waiting[0]]
            members.append(waiting.popleft())
        candidates = [waiting.popleft() for _ in range(min(_CANDIDATES, len(waiting)))]
        chosen = set(_best_fill(max(room, 0), [lengths[index] for index in candidates]))
        members += [index for place, index in enumerate(candidates) if place in chosen]
        waiting.extendleft(reversed([index for place, index in enumerate(candidates) if place not in chosen]))
        bins.append(members)
    return bins


def fullness(lengths: Sequence[int], budget: int) -> float:
    """Return the share of the bins' room that holds tokens, leaving out the last bin, which takes what remains."""
    sizes = [sum(lengths[index] for index in members) for members in fill_bins(lengths, budget)]
    sizes = sizes[:-1] or sizes
    return sum(sizes) / sum(max(size, budget) for size in sizes)


def fitting_budget(lengths: Sequence[int], target: int) -> int:
    """Return the multiple of 16 nearest to `target` at which these lengths fill 99% of each bin, or else the best.

    Records of 450 tokens fill only 88% of 1,024, whatever the algorithm, but 99% of 912.
    """
    budgets = sorted(range(target * 3 // 64 * 16, target * 3 // 2 + 1, 16), key=lambda budget: abs(budget - target))
    best = (0.0, target)
    for budget in filter(None, budgets):
        best = max(best, (fullness(lengths, budget), budget))
        if best[0] >= 0.99:
            break
    return best[1]


def _arranged_lengths(table: pa.Table, processor: JevProcessor, max_options: int | None) -> np.ndarray:
    row = as_one_pack(table)
    kinds = row["question_types"]
    stored = find_spans(row["input_ids"], processor.markers, processor.bos_token_id is not None)
    arrays, spans = processor.layout.arrange(row["input_ids"].astype(np.int64), stored, kinds)
    first_records = np.searchsorted(stored.records, ragged.offsets_of(ragged.lengths_of(table["input_ids"]))[:-1])
    lengths = np.diff(spans.records[first_records], append=len(arrays["input_ids"]))
    if max_options is None:
        return lengths
    sizes = spans.option_ends - spans.options + 1
    is_shown = sampled(spans.option_counts, kinds, row["gold"] + row["teacher"], max_options, 1 / sizes)
    return lengths - ragged.sums(sizes * ~is_shown, ragged.lengths_of(table["gold"]))


def shown_lengths(table: pa.Table, processor: JevProcessor, max_options: int | None = None) -> np.ndarray:
    """Return each sequence's tokens in a batch, where a layout may have put others in the markers' place.

    With `max_options`, that is the most that the collator can leave.
    """
    lengths = ragged.lengths_of(table["input_ids"])
    if processor.layout.reads_markers and max_options is None:
        return lengths
    starts = np.unique(ragged.offsets_of(lengths)[:-1] // _ARRANGED_TOKENS, return_index=True)[1]
    parts = (table[start:stop] for start, stop in itertools.pairwise([*starts, len(table)]))
    return np.concatenate([_arranged_lengths(part, processor, max_options) for part in parts])


def with_a_digest_a_question(table: pa.Table) -> pa.Table:
    """Return sequences with their state's digest once for each question, as packs have it."""
    if "state_digests" not in table.column_names:
        return table
    counts = ragged.lengths_of(table["question_types"])
    stored = ragged.lengths_of(table["state_digests"])
    digests = np.repeat(ragged.values_of(table["state_digests"]), np.repeat(counts // stored.clip(1), stored))
    return table.drop_columns("state_digests").append_column("state_digests", ragged.as_lists(digests, counts))


def join_sequences(table: pa.Table, bins: list[list[int]]) -> pa.Table:
    order = np.concatenate(bins)
    members = np.array([len(bin) for bin in bins])
    joined = {}
    table = with_a_digest_a_question(table)
    if "source" in table.column_names and not pa.types.is_list(table["source"].type):
        counts = ragged.lengths_of(table["question_types"])
        sources = table["source"].combine_chunks().take(ragged.owners(counts)).cast(pa.string())
        table = table.drop_columns("source").append_column("source", ragged.as_lists(sources, counts))
    for name in _CARRIED_COLUMNS:
        if name in table.column_names:
            lists = table[name].take(order)
            joined[name] = ragged.as_lists(
                pc.list_flatten(lists.combine_chunks()), ragged.sums(ragged.lengths_of(lists), members)
            )
    return pa.table(joined)


def as_one_pack(table: pa.Table) -> dict[str, np.ndarray]:
    """Return all of a table's sequences end to end, as the collator takes them."""
    table = with_a_digest_a_question(table)
    return {name: ragged.values_of(table[name]) for name in PACKED_COLUMNS if name in table.column_names}


def pack_table(table: pa.Table, processor: JevProcessor, budget: int, max_options: int | None) -> pa.Table:
    return join_sequences(table, fill_bins(shown_lengths(table, processor, max_options).tolist(), budget))


def pack(encoded: Splits, processor: JevProcessor, budget: int, max_options: int | None = None) -> Splits:
    """Join sequences into packs of at most `budget` tokens in a batch. Records in one pack never see each other.

    Shuffle first: sequences are joined with their neighbours. One that is longer than the budget stays whole and alone.
    Of the columns that `encode_dataset` kept, a pack has only `source`, with one entry for each question.

    Args:
        encoded: A `Dataset`, a stream, or a dict of either, from `processor.encode_dataset`.
        max_options: The collator's setting. The budget then counts the longest options that it may sample.

    >>> processor = processors.JevProcessor(processors.ByteTokenizer())
    >>> packs = processors.pack(processor.encode_dataset(jev_dataset.load("data")), processor, budget=1024)
    >>> max(map(len, packs["train"]["input_ids"])) <= 1024 and len(packs["train"]) < 48
    True
    """
    if isinstance(encoded, dict):
        return type(encoded)({name: pack(split, processor, budget, max_options) for name, split in encoded.items()})
    if budget < 1:
        raise ValueError(f"the token budget must be positive, not {budget}")
    known = dict(encoded.features or processor.features)
    known |= {"source": datasets.List(datasets.Value("string"))} if "source" in known else {}
    # A stream would remove these columns from the result, where they have the same names.
    stored_only = {"desc": "Packing", "remove_columns": encoded.column_names}
    packed = encoded.with_format("arrow").map(
        pack_table,
        batched=True,
        batch_size=_WINDOW,
        features=datasets.Features({name: known[name] for name in _CARRIED_COLUMNS if name in known}),
        fn_kwargs={"processor": processor, "budget": budget, "max_options": max_options},
        **(stored_only if isinstance(encoded, datasets.Dataset) else {}),
    )
    return packed.with_format(None)
