"""64-bit keys for runs of tokens."""

import numpy as np

from .. import ragged


def splitmix(values: np.ndarray) -> np.ndarray:
    """Mix 64-bit values with splitMix64's finaliser.

    Saved heads hold keys that were made with it, so it can never change.
    """
    values = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def keys_of(ids: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return a key for each run of `ids`. No run may be empty."""
    mixed = splitmix(ids[ragged.ranges(starts, sizes)].astype(np.int64) << 32 | ragged.ranges(sizes * 0, sizes))
    return np.add.reduceat(mixed, ragged.offsets_of(sizes)[:-1])
