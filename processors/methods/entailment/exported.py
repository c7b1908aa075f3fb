"""Lays a batch out in the rows that the backbone reads, and scores those with an export. None of it needs torch."""

import heapq
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa

from ... import ragged
from ...artifacts.export import OpenDescription, TokenizerFile
from ...encoding.assembly import sequence_features
from ...encoding.columns import as_trained
from ...encoding.prompts import prompt_of
from ...encoding.spans import Markers, find_spans
from ...encoding.stats import records_of
from ...encoding.tokenizing import PlainText
from ...scorers.base import Logits, unscored
from ...scorers.onnx import ExportScorer
from . import METHOD
from .layout import EntailmentAssembly, Pairs, Role

_ROW = 256  # short records share a row of about this many tokens
_LONGEST_PIECE = 512  # tokens of a record's branches that stay behind one copy of its state
PAIR_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
_OF_TREE = ["input_ids", "token_type_ids", "pair_roles", "position_ids", "part_start", "last_viewer"]
Arrays = dict[str, np.ndarray]  # what the layout has arranged, as one row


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


class EntailmentExport(ExportScorer):
    def __init__(self, folder: Path, budget: int | None = None) -> None:
        super().__init__(folder, budget)
        self.about = about = OpenDescription.read(folder)
        tokenizer: Any = TokenizerFile(self.tokenizer, about)
        self.layout = METHOD.layout_class(about.settings.option_layout)(tokenizer, prompt_of(about.prompt))
        self.bias_shares = self.layout.bias_shares
        self._markers = Markers(*about.markers)
        self._plain = PlainText(tokenizer, self._markers)
        self._features = sequence_features(max(self._markers) + 1)

    def _pairs(self, arrays: Arrays, ends: np.ndarray) -> np.ndarray:
        """Return each hypothesis's score."""
        starts, sizes = find_pairs(arrays["pair_roles"], arrays["position_ids"], arrays["decide_index"], ends)
        scores = np.zeros(len(ends))
        for members in self._batches(sizes.sum(1)):
            places, is_real = pair_places(starts[members], sizes[members])
            ids = np.where(is_real, arrays["input_ids"][0, places], self.layout.frame.filler)
            inputs = (ids, is_real, arrays["token_type_ids"][0, places] * is_real)
            (scores[members],) = self._run(["scores"], dict(zip(PAIR_INPUTS, inputs)))
        return scores

    def _tree(self, arrays: Arrays, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each hypothesis's score, and each state's vector. `records` has the record of each token."""
        roles = arrays["pair_roles"][0]
        scores = np.zeros(len(roles))
        sums = np.zeros((records[-1] + 1, self.session.get_outputs()[1].shape[1]), np.float32)
        rows, places = tree_rows([arrays[name] for name in _OF_TREE])
        for row, padded in zip(rows.swapaxes(0, 1), places):
            read = padded[padded >= 0]
            scores[read], hidden = self._run(["scores", "hidden"], {"row": row[:, : len(read)]})
            in_state = roles[read] == Role.STATE
            np.add.at(sums, records[read[in_state]], hidden[in_state])
        return scores[roles == Role.BRANCH], sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def score(self, table: pa.Table, first_record: int = 0, reverse: bool = False) -> Logits:
        """Score a table of records. No option sees another, so their order cannot matter."""
        columns = as_trained(table, self.about.renames)
        layout = self.layout
        assembly = EntailmentAssembly(
            columns, layout.prompt, self._plain, self._markers, None, layout, self.about.settings
        )
        sequences = assembly.table(self._features, first_record)
        result = unscored(assembly, sequences)
        ids = ragged.values_of(sequences["input_ids"]).astype(np.int64)
        flat, spans = layout.arrange(ids, find_spans(ids, self._markers, False), columns.kinds[result.answered])
        arrays = {name: values[None] for name, values in flat.items()}
        ends = hypothesis_ends(arrays["pair_roles"], arrays["last_viewer"])
        if cast(Pairs, layout).has_branches and len(ends):
            sizes = np.diff(spans.records, append=len(flat["input_ids"]))
            scores, vectors = self._tree(arrays, np.repeat(records_of(sequences), sizes))
        else:
            scores, vectors = self._pairs(arrays, ends), None
        options = np.searchsorted(spans.option_ends, ends)
        totals, counts = (np.bincount(options, weights, len(spans.option_ends)) for weights in (scores, None))
        result.values[result.scored] = totals / counts.clip(1)
        return result._replace(vectors=vectors)
