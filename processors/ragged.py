"""Lists of lists as flat arrays with lengths."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Return where each list starts, followed by where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return `range(start, start + length)` for each pair, end to end."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def owners(lengths: np.ndarray) -> np.ndarray:
    """Return, for each element, the index of its list."""
    return np.repeat(np.arange(len(lengths)), lengths)


def sums(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return each list's sum, which is 0 for an empty list."""
    totals = np.zeros(len(lengths), np.float64 if values.dtype.kind == "f" else np.int64)
    filled = lengths > 0
    totals[filled] = np.add.reduceat(values, offsets_of(lengths)[:-1][filled], dtype=totals.dtype)
    return totals


def maxima(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return each list's largest value. No list may be empty."""
    return np.maximum.reduceat(values, offsets_of(lengths)[:-1])


def argmaxima(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the index, within each list, of its first largest value."""
    starts = offsets_of(lengths)[:-1]
    at_top = np.where(values == np.repeat(maxima(values, lengths), lengths), np.arange(len(values)), len(values))
    return np.minimum.reduceat(at_top, starts) - starts


def log_softmax(logits: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - np.repeat(maxima(logits, lengths), lengths)
    return shifted - np.repeat(np.log(sums(np.exp(shifted), lengths)), lengths)


def lengths_of(lists: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return the length of each list in an Arrow column; 0 for a null."""
    return np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)


def values_of(lists: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return the lists of an Arrow column, end to end."""
    return np.asarray(pc.list_flatten(lists))


def as_lists(values: np.ndarray | pa.Array, lengths: np.ndarray) -> pa.Array:
    flat = pa.array(values) if isinstance(values, np.ndarray) else values
    return pa.ListArray.from_arrays(pa.array(offsets_of(lengths), pa.int32()), flat)


def in_groups(sizes: list[int], budget: int, call_cost: int, extra: int = 0) -> Iterator[slice]:
    """Yield runs of `sizes`, which fall, to pad to one length. A run's padding costs no more than another call would.

    A run has at most `budget` tokens, for which each member counts `extra` more.
    """
    start = 0
    while start < len(sizes):
        stop = start + 1
        padding = 0
        while stop < min(len(sizes), start + budget // max(1, sizes[start] + extra)):
            if (padding := padding + sizes[start] - sizes[stop]) > call_cost:
                break
            stop += 1
        yield slice(start, stop)
        start = stop
