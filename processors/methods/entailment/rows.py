"""Lays a batch out again in the rows that the backbone reads: one for each pair, or short ones for the tree."""

import heapq

import numpy as np

from ... import ragged
from .layout import Role

_ROW = 256  # short records share a row of about this many tokens
_LONGEST_PIECE = 512  # tokens of a record's branches that stay behind one copy of its state


def hypothesis_ends(roles: np.ndarray, last_viewer: np.ndarray) -> np.ndarray:
    """Return each hypothesis's last place in the flattened batch."""
    return np.flatnonzero((roles >= Role.OPTION) & (last_viewer == np.arange(roles.shape[1])))


def find_pairs(
    roles: np.ndarray, positions: np.ndarray, decides: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return where each pair's state, instructions and option start in the flattened batch, and their sizes.

    The first three arguments are `[B, L]`, and `ends` has each hypothesis's last place.
    """
    index = np.arange(roles.size)
    decides = decides.ravel() + index - index % roles.shape[1]
    roles = roles.ravel()
    positions = positions.ravel()
    state_starts = np.maximum.accumulate(np.where(positions == 0, index, 0))[ends]
    state_sizes = np.maximum.accumulate(np.where(roles == Role.STATE, index, 0))[ends] - state_starts + 1
    question_starts = np.searchsorted(decides, decides[ends])
    instruction_sizes = np.bincount(decides, roles == Role.INSTRUCTIONS).astype(np.int64)[decides[ends]]
    option_sizes = positions[ends] + 1 - state_sizes - instruction_sizes
    starts = np.stack([state_starts, question_starts, ends + 1 - option_sizes], 1)
    return starts, np.stack([state_sizes, instruction_sizes, option_sizes], 1)


def pair_places(starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a padded row for each pair: where its tokens are in the flattened batch, and which are not padding."""
    lengths = sizes.sum(1)
    is_real = np.arange(lengths.max()) < lengths[:, None]
    places = np.zeros(is_real.shape, np.int64)
    places[is_real] = ragged.ranges(starts.ravel(), sizes.ravel())
    return places, is_real


def _pieces(roles: np.ndarray, positions: np.ndarray, last_viewer: np.ndarray) -> list[np.ndarray]:
    """Return the tokens of each record, or of each part of a long one together with all that they see."""
    read = np.flatnonzero(roles != Role.BLANK)
    pieces = []
    for record in np.split(read, np.flatnonzero(positions[read] == 0)[1:]):
        branches = np.flatnonzero(roles[record] == Role.BRANCH)
        cuts = branches[1:][np.diff((branches - branches[:1].sum()) // _LONGEST_PIECE) > 0]
        for start, stop in zip([0, *cuts], [*cuts, len(record)]):
            pieces.append(record[:stop][last_viewer[record[:stop]] >= record[start]])
    return pieces


def _rows(pieces: list[np.ndarray]) -> np.ndarray:
    """Share the pieces out among rows of like length, and return each slot's token and piece. Padding has -1."""
    sizes = list(map(len, pieces))
    rows: list[list[np.ndarray]] = [[] for _ in range(max(1, round(sum(sizes) / max(_ROW, *sizes))))]
    fills = [(0, row) for row in range(len(rows))]
    for number in np.argsort(sizes, kind="stable")[::-1]:
        fill, row = fills[0]
        heapq.heapreplace(fills, (fill + sizes[number], row))
        rows[row].append(np.stack([pieces[number], np.full(sizes[number], number)]))
    slots = np.full((2, len(rows), max(fills)[0]), -1)
    for fill, row in fills:
        slots[:, row, :fill] = np.concatenate(rows[row], 1)
    return slots


def tree_rows(arrays: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return short rows of a batch, and where each of their tokens is in the flattened batch. Padding has -1 there.

    `arrays` are the ids, types, roles, positions, and first and last viewers, each `[B, L]`. The rows have the same
    six, and then each token's index among its viewers.
    """
    index = np.arange(arrays[0].size)
    tokens = np.stack([*(array.ravel() for array in arrays), index])
    tokens[4:6] += index - index % arrays[0].shape[1]
    _, _, roles, positions, _, last_viewer, _ = tokens
    places, piece_of = _rows(_pieces(roles, positions, last_viewer))
    rows = tokens[:, places]
    rows[4:] += piece_of * len(index)  # so that no piece sees another's copy of their state
    rows[:, places < 0] = np.array([0, 0, 0, 0, -1, -1, -1])[:, None]
    return rows, places
