"""What ties a batch's questions back to their records and their sources, since `Trainer` passes on only tensors."""

import json
from collections.abc import Sequence

import numpy as np

from .. import ragged


def spelled_sources(sources: str | Sequence[str | None] | None, questions: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a row's distinct sources as bytes, and each question's place among them. A pack has one a question."""
    of_questions = [sources] * questions if sources is None or isinstance(sources, str) else list(sources)
    names: dict[str | None, int] = {}
    places = np.array([names.setdefault(name, len(names)) for name in of_questions], np.int64)
    return np.frombuffer(json.dumps(list(names)).encode(), np.uint8), places


def read_sources(rows: Sequence[np.ndarray], row_of: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return each question's source from what `spelled_sources` gave for each row. It is empty where there is none."""
    names = [json.loads(row.astype(np.uint8).tobytes()) for row in rows]
    every = np.array([name or "" for of_row in names for name in of_row], "O")
    return every[ragged.offsets_of(np.array(list(map(len, names)), np.int64))[row_of] + places]
